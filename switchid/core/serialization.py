"""Atomic file writes, and the versioned JSON document of a model file."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from switchid.core.errors import InputError

type PathLike = str | os.PathLike[str]

FORMAT_NAME = "switchid-model"
FORMAT_VERSION = 2


class ModelDocument(NamedTuple):
    """The content of a model file.

    Attributes
    ----------
    family : str
    fields : dict
        The signal names and the family's parameters.
    components : dict
        The fields of each family-independent component, by name. Version 1 has none.
    version : int
    """

    family: str
    fields: dict[str, Any]
    components: dict[str, dict[str, Any]]
    version: int = FORMAT_VERSION


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block completes."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is a directory or a device, not a regular file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_model(path: PathLike, document: ModelDocument) -> None:
    """Write a model file atomically. Tensors and arrays become nested lists."""
    content = {
        "format": FORMAT_NAME,
        "version": document.version,
        "family": document.family,
        "fields": document.fields,
        "components": document.components,
    }
    text = json.dumps(content, indent=1, allow_nan=False, default=lambda array: array.tolist())
    write_text(path, text + "\n")


def read_model(path: PathLike) -> ModelDocument:
    """Read a model file of any supported version, and validate its top-level structure."""
    try:
        content = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is cut short or is not valid JSON: {error}.") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT_NAME:
        raise InputError(f"{path} is not a switchid model file.")
    version = content.get("version")
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version!r}, and this release reads versions 1 to "
            f"{FORMAT_VERSION}. Upgrade switchid."
        )
    family, fields = content.get("family"), content.get("fields")
    if not isinstance(family, str) or not isinstance(fields, dict):
        raise InputError(f"{path} is corrupt: 'family' must be a string and 'fields' an object.")
    components = {} if version == 1 else content.get("components")
    if not isinstance(components, dict) or not all(
        isinstance(component, dict) for component in components.values()
    ):
        raise InputError(f"{path} is corrupt: 'components' must map names to objects.")
    return ModelDocument(family, fields, components, version)
