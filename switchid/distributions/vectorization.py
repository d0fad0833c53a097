"""Parameter draws that Pyro vectorizes over an outer plate.

``Predictive(parallel=True)`` and ``vectorize_particles=True`` run a model once for N draws. A
scalar site then has shape (N,), and plain broadcasting would align that axis with the mode axis.
This module identifies the tensors that have a draw axis, and inserts singleton axes after it.

A tensor has a draw axis if it shares memory with the value of a vectorized site, or if its first
axis has size N and cannot be the mode axis. With N equal to the number of modes, a tensor that the
model has computed from a scalar site cannot be told from a constant, and is rejected.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pyro.poutine.runtime import _PYRO_STACK, get_plates
from pyro.poutine.trace_messenger import TraceMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode

from switchid.core.errors import InputError

_VECTORIZATION_PLATES = ("_num_predictive_samples", "num_particles_vectorized")


@dataclass(frozen=True)
class DrawPlate:
    """The active vectorization plate, and the sites that were sampled inside it.

    Attributes
    ----------
    size : int
        The number of draws, N.
    batch_ndim : int
        The number of batch axes, of which the draw axis is the first.
    values : dict
        The value of each continuous latent site, by name.
    mode_count : int or None
        The number of modes of the traced chain, if the model has sampled one.
    """

    size: int
    batch_ndim: int
    values: dict[str, Tensor]
    mode_count: int | None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return (self.size,) + (1,) * (self.batch_ndim - 1)

    def has_draw_axis(self, tensor: Tensor, mode_count: int | None) -> bool:
        """Return whether axis 0 of `tensor` indexes the draws and not `mode_count` modes."""
        if tensor.shape[:1] != (self.size,):
            return False
        return self.size != mode_count or any(
            _shares_memory(tensor, value) for value in self.values.values()
        )

    def check_unambiguous(self, tensors: Iterable[Tensor], argument: str) -> None:
        """Raise unless each scalar site is a view of one of `tensors`.

        Callers use this if a tensor of unknown origin has a first axis of size N = K.
        """
        tensors = list(tensors)
        for name, value in self.values.items():
            if value.numel() == self.size and not any(_shares_memory(t, value) for t in tensors):
                raise InputError(
                    f"{argument} has an axis of size {self.size}, which may be the mode axis or "
                    f"the {self.size} vectorized draws of the site {name!r}. Give every value "
                    f"that is computed from it a mode axis of size 1 after the draw axis, or use "
                    f"a number of draws other than {self.size}."
                )


def get_draw_plate() -> DrawPlate | None:
    """Return the vectorization plate, if it is the only active plate and has several draws."""
    # Pyro has no public accessor for the trace that is being recorded.
    tracers = [handler for handler in _PYRO_STACK if isinstance(handler, TraceMessenger)]
    plates = [plate for plate in get_plates() if plate.vectorized] if tracers else []
    if len(plates) != 1 or plates[0].name not in _VECTORIZATION_PLATES or plates[0].size == 1:
        return None
    values, mode_count = {}, None
    for name, site in tracers[-1].trace.nodes.items():
        if site["type"] != "sample" or site_is_subsample(site):
            continue
        value = site["value"]
        if hasattr(site["fn"], "n_modes"):
            mode_count = site["fn"].n_modes
        elif isinstance(value, Tensor) and value.shape[:1] == (plates[0].size,):
            # Predictive marks the draws that it conditions on as observed.
            values[name] = value
    return DrawPlate(plates[0].size, -(plates[0].dim or -1), values, mode_count)


def pad_draw_axis(tensor: Tensor, ndim: int) -> Tensor:
    """Insert singleton axes after axis 0, so that `tensor` has at least `ndim` axes."""
    return tensor[(slice(None), *[None] * (ndim - tensor.ndim))]


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


class CapturedTensorMode(TorchFunctionMode):
    """Applies `substitute` to each tensor that a function reads from its enclosing scope.

    Parameters
    ----------
    arguments : iterable of Tensor
        The arguments of the function, which are not substituted. Nor are its intermediate results.
    """

    def __init__(self, substitute: Callable[[Tensor], Tensor], arguments: Iterable[Tensor]) -> None:
        super().__init__()
        self._substitute = substitute
        # The references prevent the reuse of an id.
        self._local_tensors = {id(tensor): tensor for tensor in arguments}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {key: self._replace_captured(value) for key, value in (kwargs or {}).items()}
        inputs = self._replace_captured(tuple(args))
        result = func(*inputs, **keywords)
        for output in result if isinstance(result, tuple | list) else [result]:
            if isinstance(output, Tensor):
                self._local_tensors[id(output)] = output
        return result

    def _replace_captured(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._replace_captured(item) for item in value)
        if isinstance(value, Tensor) and id(value) not in self._local_tensors:
            return self._substitute(value)
        return value
