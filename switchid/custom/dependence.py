"""What the distributions of a user's model depend on, besides its parameters.

They must not depend on y, on the modes or on random numbers. If they do not depend on u either,
and the model only forwards columns of u to its switching distribution, then one evaluation serves
all records, and the model can filter a stream.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from switchid.core.errors import InputError
from switchid.core.torch_utils import seed_torch, to_array
from switchid.core.types import Array
from switchid.custom.program import EVALUATION_ERRORS, PROBE_LENGTH, Evaluation, Program
from switchid.custom.torch_internals import (
    get_operation_name,
    is_in_place,
    iter_tensors,
    iter_value_operands,
)
from switchid.distributions.sites import MODEL_TEMPLATES


class _ReadDetector(TorchFunctionMode):
    """Detects any operation that reads or writes the values of `tensor` or of a view of it.

    Test inputs cannot show that a function ignores its argument, since it may branch on any
    condition. The absence of such an operation does.
    """

    def __init__(self, tensor: Tensor) -> None:
        super().__init__()
        self.has_read = False
        self._address = tensor.untyped_storage().data_ptr()
        self._views = {id(tensor): tensor} if tensor.numel() else {}

    def is_view(self, tensor: Tensor) -> bool:
        return id(tensor) in self._views

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if any(map(self.is_view, iter_value_operands(func, args, kwargs, result))):
            results = [each for each in iter_tensors(result) if each.numel()]
            is_write = is_in_place(get_operation_name(func)) or {"out", "inplace"} & kwargs.keys()
            if is_write or next(iter_tensors(result), None) is None:
                self.has_read = True
            elif all(each.untyped_storage().data_ptr() == self._address for each in results):
                self._views |= {id(each): each for each in results}
            else:
                self.has_read = True
        return result


class Forwarding(NamedTuple):
    """An evaluation that holds for any u, whose `columns` the model passes on unchanged."""

    columns: list[int]
    evaluation: Evaluation


@torch.no_grad()
def trace_forwarding(
    program: Program, values: Mapping[str, Tensor], length: int
) -> Forwarding | None:
    """Evaluate the model for all records of `length` samples, or return None if it reads u."""
    # Distinct entries identify the elements that a view selects.
    probe = 1.0 + np.arange(length * program.n_inputs).reshape(length, program.n_inputs)
    u = program.to_tensor(probe)
    try:
        with _ReadDetector(u) as detector:
            evaluation = program.run_handler(program.create_handler(values), u)
    except Exception:  # The evaluation on real inputs reports any error that is not the probe's.
        return None
    forwarded = evaluation.outputs.u
    if detector.has_read or (forwarded.numel() and not detector.is_view(forwarded)):
        return None
    columns = [int(entry - 1) % program.n_inputs for entry in forwarded[0].tolist()]
    is_unchanged = np.array_equal(to_array(forwarded), probe[:, columns])
    return Forwarding(columns, evaluation) if is_unchanged else None


def find_forwarding(
    program: Program, values: Mapping[str, Tensor], lengths: Iterable[int]
) -> Forwarding | None:
    """Evaluate the model once for short records and for those of the given `lengths`.

    The result is None if the model reads the values of u, or depends on the length.
    """
    first = trace_forwarding(program, values, PROBE_LENGTH)
    if first is None:
        return None
    fingerprint = first.evaluation.compute_fingerprint()
    for length in {PROBE_LENGTH + 1, *lengths} - {PROBE_LENGTH}:
        other = trace_forwarding(program, values, length)
        if other is None or other.columns != first.columns:
            return None
        if not _are_equal(other.evaluation.compute_fingerprint(), fingerprint):
            return None
    return first


@torch.no_grad()
def check_causality(program: Program, values: Mapping[str, Tensor], u: Array, y: Array) -> None:
    """Reject a model that depends on random numbers, on the modes or on the values of `y`.

    Parameters
    ----------
    u, y : (T, inputs) and (T, outputs)
        One record.
    """

    def compute_fingerprint(seed: int, y: Array | None, mode: int) -> list[Array]:
        with seed_torch(np.random.default_rng(seed)):
            evaluation = program.evaluate_model(values, u, y, mode)
        return evaluation.compute_fingerprint(include_inputs=True)

    def has_effect(y: Array | None, mode: int) -> bool:
        try:
            return not _are_equal(expected, compute_fingerprint(0, y, mode))
        except EVALUATION_ERRORS:
            return True

    expected = compute_fingerprint(1, y, 0)
    if has_effect(y, 0):
        raise InputError(
            "The model draws random numbers. Declare an unknown with pyro.sample or pyro.param."
        )
    if has_effect(y, 1):
        raise InputError(
            "The model reads the value of the modes. Give each matrix a mode axis. "
            f"{MODEL_TEMPLATES}"
        )
    if has_effect(None, 0):
        raise InputError(
            "The model reads the values of y, so it may be noncausal. An emission has the earlier "
            "outputs in past_y. To let them drive the transitions, use si.GuardedChain."
        )


def _are_equal(first: list[Array], second: list[Array]) -> bool:
    return len(first) == len(second) and all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-12, atol=0.0, equal_nan=True)
        for a, b in zip(first, second)
    )
