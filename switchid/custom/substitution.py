"""Substitution of the tensors that Pyro's effect handlers cannot reach.

A handler intercepts `pyro.param` and `pyro.sample`, but not an `nn.Parameter` or a float32 tensor
that the model has captured. A torch function mode replaces those in each operation that uses them,
so the user's modules and tensors are never modified.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from switchid.custom.torch_internals import (
    IDENTITY_ATTRIBUTE,
    get_operation_name,
    is_in_place,
    is_view_of,
)

# What Pyro queries on a module's own parameters. No computed value depends on these.
_METADATA = {"requires_grad", IDENTITY_ATTRIBUTE, "shape", "size", "dim", "ndim", "__len__"}
# These operations select a dtype or a device themselves.
_CONVERSIONS = {"to", "cpu", "double", "as_tensor", "detach", "contiguous", "numpy", "is_complex"}


class TensorSubstitutionMode(TorchFunctionMode):
    """Replaces module parameters by given values, and promotes tensors to float64 on `device`.

    Attributes
    ----------
    has_substituted : bool
        Whether any tensor was replaced or promoted.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.has_substituted = device, False
        # Each entry keeps its parameter alive, so that its id is not reused.
        self._replacements: dict[int, tuple[Tensor, Tensor]] = {}
        self._used_parameters: dict[int, Tensor] = {}

    def __contains__(self, parameter: Tensor) -> bool:
        return id(parameter) in self._replacements

    def add_replacement(self, parameter: Tensor, value: Tensor) -> None:
        self._replacements[id(parameter)] = parameter, value
        self.has_substituted = True

    def find_unregistered_parameters(self) -> list[Tensor]:
        """Return the trainable module parameters that were used and have no replacement."""
        used = self._used_parameters.values()
        return [each for each in used if each not in self and each.requires_grad]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = get_operation_name(func), kwargs or {}
        if name in _METADATA:
            return func(*args, **kwargs)
        promote = name not in _CONVERSIONS
        target_count = 1 if is_in_place(name) else 0
        new_args = [self._substitute_argument(each, promote) for each in args[target_count:]]
        new_kwargs = {key: self._substitute_argument(each, promote) for key, each in kwargs.items()}
        result = func(*args[:target_count], *new_args, **new_kwargs)
        if target_count or not promote:
            return result
        is_promoted = args and new_args[0] is not args[0] and args[0] not in self
        if is_promoted and is_view_of(result, new_args[0]):
            # A write through a view of the promoted copy would be lost.
            return func(*args, **kwargs)
        return self._promote_tensor(result) if isinstance(result, Tensor) else result

    def _substitute_argument(self, value: Any, promote: bool) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._substitute_argument(each, promote) for each in value)
        if not isinstance(value, Tensor):
            return value
        if value in self:
            return self._replacements[id(value)][1]
        if isinstance(value, nn.Parameter):
            self._used_parameters[id(value)] = value
        return self._promote_tensor(value) if promote else value

    def _promote_tensor(self, value: Tensor) -> Tensor:
        dtype = torch.float64 if value.is_floating_point() else value.dtype
        if value.dtype == dtype and value.device == self.device:
            return value
        self.has_substituted = True
        return value.to(self.device, dtype)
