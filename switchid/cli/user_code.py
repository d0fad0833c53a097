"""Functions from the user's Python files, referenced on the command line as FILE.py:NAME."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from switchid.core.errors import InputError
from switchid.core.serialization import read_model
from switchid.custom.model import CustomModel
from switchid.loading import load
from switchid.model.base import Model


@contextmanager
def open_user_function(reference: str | None) -> Iterator[Callable[..., Any] | None]:
    """Yield the referenced function, or None if `reference` is None.

    Within the context, an exception raised in that file becomes an InputError that names the line.
    """
    if reference is None:
        yield None
        return
    file_name, _, function_name = reference.rpartition(":")
    path = Path(file_name).resolve()
    if not path.is_file():
        raise InputError(f"There is no file {file_name}.")
    # Like a script that Python runs, the file may import modules from its own directory.
    sys.path.insert(0, str(path.parent))
    try:
        yield _load_function(path, function_name)
    except InputError:
        raise
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        line_numbers = [line for frame, line in frames if frame.f_code.co_filename == str(path)]
        if not line_numbers:
            raise
        raise InputError(
            f"{file_name}, line {line_numbers[-1]}: {type(error).__name__}: {error}"
        ) from None
    finally:
        sys.path.remove(str(path.parent))


def load_model(path: Path, model_function: Callable[..., Any] | None) -> Model:
    """Load a model file. `model_function` is the value of --model, for a custom model only."""
    family = read_model(path).family
    if (family == CustomModel.family) != (model_function is not None):
        raise InputError(
            f"{path} holds a {family} model. --model FILE.py:FUNCTION is required for a custom "
            "model, and invalid for any other."
        )
    return load(path, model=model_function)


def _load_function(path: Path, name: str) -> Callable[..., Any]:
    """Return the function `name`, or an instance if it is a class such as a `PyroModule`."""
    # A network draws its initial weights on construction, and a command must be reproducible.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            function = runpy.run_path(str(path), run_name="switchid_user").get(name)
            if isinstance(function, type):
                function = function()
        except SyntaxError as error:
            raise InputError(f"{path.name} is not valid Python: {error}.") from None
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            raise InputError(f"The class {name} requires arguments. Name an instance.") from None
    if not callable(function):
        raise InputError(f"{path.name} defines no function {name!r}.")
    return function
