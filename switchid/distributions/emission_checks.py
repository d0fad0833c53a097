"""Tests of a user's emission function on synthetic samples, and its vectorization over draws."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.distributions import Distribution

from switchid.core.errors import InputError
from switchid.core.global_state import pyro_lock
from switchid.distributions.vectorization import CapturedTensorMode, DrawPlate, pad_draw_axis

type EmissionFunction = Callable[[Tensor, Tensor], Distribution]

# What torch raises for arguments of an unsuitable shape or value.
ARGUMENT_ERRORS = (RuntimeError, IndexError, ValueError)
# Nearly every distribution has one of these outputs in its support.
_TEST_OUTPUTS = (1.0, 0.37)
# The mixing check costs a quarter of a gradient evaluation on a short record.
_UNVALIDATED_CHECK_INTERVAL = 32
_unvalidated_call_counts: WeakKeyDictionary[object, int] = WeakKeyDictionary()


class SampleMixingError(InputError):
    """The emission's value at one sample depends on the other samples of the same call."""


@contextmanager
def disable_validation() -> Iterator[None]:
    """Disable torch's argument validation, for synthetic samples and draws that may diverge."""
    with pyro_lock:
        previous = Distribution._validate_args
        Distribution.set_default_validate_args(False)
        try:
            yield
        finally:
            Distribution.set_default_validate_args(previous)


def is_mixing_check_due(function: EmissionFunction) -> bool:
    """Return whether this evaluation of `log_prob` should check `function`.

    MCMC disables validation and rebuilds the emission for every gradient. Without validation, only
    the first evaluation of the function's code and then a fixed fraction of them are checked.
    """
    if Distribution._validate_args:
        return True
    key = getattr(function, "__code__", type(function))
    count = _unvalidated_call_counts.get(key, 0)
    _unvalidated_call_counts[key] = count + 1
    return count % _UNVALIDATED_CHECK_INTERVAL == 0


@torch.no_grad()
def compute_fingerprint(distribution: Distribution, reference: Tensor) -> Tensor:
    """Return log densities at fixed outputs, (..., test outputs), which identify `distribution`.

    `reference` gives the dtype and the device. Validation must be disabled.
    """
    shape = (len(_TEST_OUTPUTS), *distribution.batch_shape, *distribution.event_shape)
    outputs = reference.new_tensor(_TEST_OUTPUTS).reshape(-1, *[1] * (len(shape) - 1))
    return distribution.log_prob(outputs.expand(shape)).movedim(0, -1)


def are_fingerprints_close(first: Tensor, second: Tensor) -> bool:
    """Compare to half the float32 precision, or to 1e-8 in float64. Shapes must broadcast."""
    tolerance = torch.finfo(first.dtype).eps ** 0.5
    return bool(torch.allclose(first, second, tolerance, tolerance, equal_nan=True))


def call_with_substitution(
    function: EmissionFunction,
    substitute: Callable[[Tensor], Tensor],
    past_y: Tensor,
    past_u: Tensor,
) -> Distribution:
    """Call `function`, with `substitute` applied to the tensors that it has captured."""
    with CapturedTensorMode(substitute, (past_y, past_u)):
        return function(past_y, past_u)


class DrawAlignment:
    """Vectorizes an emission that was written for one draw of its parameters.

    A captured tensor with a draw axis and no room for the mode axis, such as the (N,) value of a
    scalar site, is padded to (N, ..., 1). The emission may also have done that itself, so both
    variants are compared with evaluations for single draws.
    """

    def __init__(self, function: EmissionFunction, plate: DrawPlate, mode_count: int) -> None:
        self._function, self._plate, self._mode_count = function, plate, mode_count
        self._captured: list[Tensor] = []

    @staticmethod
    def is_required(plate: DrawPlate) -> bool:
        """Return whether the draw axis of any site would broadcast against another axis."""
        return any(value.ndim <= plate.batch_ndim for value in plate.values.values())

    def select_draw(self, index: int) -> EmissionFunction:
        """Return the emission with draw `index` in place of each tensor that needs padding."""

        def substitute(tensor: Tensor) -> Tensor:
            self._captured.append(tensor)
            return tensor[index] if self._needs_padding(tensor) else tensor

        return partial(call_with_substitution, self._function, substitute)

    def vectorize_emission(self, past_y: Tensor, past_u: Tensor) -> EmissionFunction:
        """Return the variant that equals the single draws at one sample, (1, lags, columns)."""
        size = self._plate.size
        indices = range(size) if size == self._mode_count else (0, size - 1)
        shape = (1, *self._plate.batch_shape)
        past_y, past_u = (pad_draw_axis(past, len(shape) + 2) for past in (past_y, past_u))

        def evaluate_fingerprints(function: EmissionFunction) -> Tensor:
            fingerprint = compute_fingerprint(function(past_y, past_u), past_u)
            return fingerprint.expand(*shape, self._mode_count, -1)[0]

        padded = partial(call_with_substitution, self._function, self._pad_tensor)
        for candidate in (self._function, padded):
            try:
                expected = [evaluate_fingerprints(self.select_draw(i))[i] for i in indices]
                actual = evaluate_fingerprints(candidate)[list(indices)]
            except ARGUMENT_ERRORS:
                continue
            if are_fingerprints_close(actual, torch.stack(expected)):
                self._check_unambiguous()
                return candidate
        raise InputError(
            f"emission does not broadcast over {size} vectorized draws of the sites "
            f"{list(self._plate.values)}. Give each parameter a last axis for the modes, such as "
            "noise[..., None] for a scalar, or evaluate the draws sequentially."
        )

    def _needs_padding(self, tensor: Tensor) -> bool:
        if not 0 < tensor.ndim <= self._plate.batch_ndim:
            return False
        return self._plate.has_draw_axis(tensor, self._mode_count if tensor.ndim == 1 else None)

    def _pad_tensor(self, tensor: Tensor) -> Tensor:
        if not self._needs_padding(tensor):
            return tensor
        return pad_draw_axis(tensor, self._plate.batch_ndim + 1)

    def _check_unambiguous(self) -> None:
        shapes = {tensor.shape for tensor in self._captured if not self._needs_padding(tensor)}
        if (self._plate.size,) in shapes and (*self._plate.batch_shape, 1) not in shapes:
            self._plate.check_unambiguous(self._captured, "A tensor in emission")
