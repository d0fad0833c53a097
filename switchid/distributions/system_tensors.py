"""Validation and packing of the matrices of a jump Markov linear model."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from switchid.core.errors import InputError
from switchid.core.limits import MAX_STATES, check_limit
from switchid.core.torch_utils import to_array
from switchid.core.types import Array
from switchid.core.validation import check_covariances, parse_float_array
from switchid.distributions.vectorization import DrawPlate, pad_draw_axis
from switchid.inference.observations import LinearSystem

type Matrix = Tensor | ArrayLike

# The trailing axes of each argument.
_AXES = {
    "A": ("states", "states"),
    "B": ("states", "inputs"),
    "C": ("outputs", "states"),
    "D": ("outputs", "inputs"),
    "Q": ("states", "states"),
    "R": ("outputs", "outputs"),
    "state_offset": ("states",),
    "output_offset": ("outputs",),
    "initial_mean": ("states",),
    "initial_cov": ("states", "states"),
}
MATRIX_NAMES = tuple(_AXES)
_REQUIRED_NAMES = ("A", "C", "Q", "R")
_NAMES_WITHOUT_MODE_AXIS = ("initial_mean", "initial_cov")
# Relative to the standard deviations. It admits covariances that were computed in float32.
_SYMMETRY_TOLERANCE = 1e-5


class SystemTensors(NamedTuple):
    """A `LinearSystem` as differentiable float64 tensors with a common batch shape.

    Attributes
    ----------
    dynamics_matrix : (..., K + 1, states, states + inputs + 1)
        [A, B, state_offset] for each mode, then [0, 0, initial_mean].
    Q : (..., K + 1, states, states)
        Q for each mode, then `initial_cov`.
    output_matrix : (..., K, outputs, states + inputs + 1)
        [C, D, output_offset].
    R : (..., K, outputs, outputs)
    """

    dynamics_matrix: Tensor
    Q: Tensor
    output_matrix: Tensor
    R: Tensor

    @classmethod
    def from_keywords(
        cls,
        arguments: Mapping[str, Matrix | None],
        n_inputs: int | None,
        n_modes: int | None = None,
        *,
        check_symmetry: bool = True,
        draw_plate: DrawPlate | None = None,
    ) -> SystemTensors:
        """Check the shapes of the keywords of `SwitchingLinear`, and apply their defaults.

        Parameters
        ----------
        arguments : mapping
            Values by the names in `MATRIX_NAMES`.
        n_inputs, n_modes : int or None
            None infers the size from `arguments`.
        check_symmetry : bool
            Whether to reject asymmetric covariances. They are symmetrized in either case.
        draw_plate : DrawPlate, optional
            The plate over which Pyro has vectorized the model.
        """
        tensors = {
            name: _convert_matrix(value, name)
            for name, value in arguments.items()
            if value is not None
        }
        sizes = _infer_sizes(tensors, n_inputs)
        if draw_plate is not None:
            tensors = _align_draw_axes(tensors, arguments, draw_plate)
        A = tensors["A"]
        identity = torch.eye(sizes["states"], dtype=A.dtype, device=A.device)
        tensors.setdefault("initial_cov", identity)
        for name, axes in _AXES.items():
            shape = tuple(sizes[axis] for axis in axes)
            tensor = tensors[name].to(A.device) if name in tensors else A.new_zeros(shape)
            if tensor.shape[-len(shape) :] != shape:
                raise InputError(
                    f"{name} must end in the shape {shape}, which is ({', '.join(axes)}); got "
                    f"{tuple(tensor.shape)}."
                )
            if name in ("Q", "R", "initial_cov"):
                if check_symmetry:
                    _check_symmetric(to_array(tensor), name)
                tensor = (tensor + tensor.mT) / 2
            tensor = tensor[..., None] if len(shape) == 1 else tensor
            tensors[name] = tensor.unsqueeze(-3) if name in _NAMES_WITHOUT_MODE_AXIS else tensor
        *batch_shape, mode_count = _broadcast_leading_shapes(tensors, n_modes)

        def concatenate_columns(*names: str, count: int = mode_count) -> Tensor:
            blocks = [tensors[name].expand(*batch_shape, count, -1, -1) for name in names]
            return torch.cat(blocks, -1)

        initial_dynamics = torch.nn.functional.pad(
            concatenate_columns("initial_mean", count=1), (sizes["states"] + sizes["inputs"], 0)
        )
        return cls(
            torch.cat([concatenate_columns("A", "B", "state_offset"), initial_dynamics], -3),
            torch.cat([concatenate_columns("Q"), concatenate_columns("initial_cov", count=1)], -3),
            concatenate_columns("C", "D", "output_offset"),
            concatenate_columns("R"),
        )

    def check_covariances(self) -> None:
        """Raise for an indefinite covariance. NaN is accepted, and gives a NaN density."""
        Q, R = to_array(self.Q), to_array(self.R)
        if R.size and np.isfinite(Q.sum() + R.sum()):
            check_covariances(Q[..., :-1, :, :], "Q", singular=True)
            check_covariances(Q[..., -1, :, :], "initial_cov", singular=True)
            check_covariances(R, "R")

    def to_system(self, n_modes: int | None = None) -> LinearSystem:
        """Convert to NumPy arrays. Matrices that are all shared are repeated `n_modes` times."""
        mode_count = self.R.shape[-3]
        n_modes = n_modes or mode_count
        if self.R.shape[:-3].numel() != 1 or mode_count not in (1, n_modes):
            raise InputError(
                f"The matrices must describe one model with {n_modes} mode(s); got the leading "
                f"shape {tuple(self.R.shape[:-2])}."
            )
        dynamics, Q, output, R = (to_array(tensor).reshape(tensor.shape[-3:]) for tensor in self)
        modes = np.arange(n_modes) % mode_count
        dynamics_indices = np.append(modes, mode_count)
        return LinearSystem(
            dynamics[dynamics_indices], Q[dynamics_indices], output[modes], R[modes]
        )


def parse_system_matrix(value: Matrix, name: str) -> Array:
    """Return a finite float64 copy of the argument `name`, one of `MATRIX_NAMES`."""
    has_mode_axis = name not in _NAMES_WITHOUT_MODE_AXIS
    if has_mode_axis and isinstance(value, list | tuple):
        shapes = [_get_nested_shape(item) for item in value]
        if len(set(shapes)) > 1 and all(len(shape) == len(_AXES[name]) for shape in shapes):
            listing = ", ".join(f"{shape} in mode {mode}" for mode, shape in enumerate(shapes))
            raise InputError(
                f"{name} must have the same shape ({', '.join(_AXES[name])}) in every mode; got "
                f"{listing}. Pad the smaller systems with zeros."
            )
    return parse_float_array(value, name)


def _get_nested_shape(value: object) -> tuple[int, ...]:
    """Return the shape of an array, or of nested lists along their first items."""
    if isinstance(value, list | tuple):
        return (len(value), *(_get_nested_shape(value[0]) if value else ()))
    return tuple(getattr(value, "shape", ()))


def _convert_matrix(value: Matrix, name: str) -> Tensor:
    if isinstance(value, Tensor) and not value.is_complex():
        return value.to(torch.float64)
    return torch.from_numpy(parse_system_matrix(value, name))


def _infer_sizes(tensors: Mapping[str, Tensor], n_inputs: int | None) -> dict[str, int]:
    for name, axes in _AXES.items():
        if name in _REQUIRED_NAMES and name not in tensors:
            raise InputError(f"{name} is required; got None.")
        if name in tensors and tensors[name].ndim < len(axes):
            raise InputError(
                f"{name} must have the axes ({', '.join(axes)}), after an optional mode axis; got "
                f"shape {tuple(tensors[name].shape)}."
            )
    if n_inputs is None:
        n_inputs = next((tensors[name].shape[-1] for name in "BD" if name in tensors), 0)
    state_count, output_count = tensors["A"].shape[-1], tensors["C"].shape[-2]
    if not state_count or not output_count:
        raise InputError(
            f"A model requires at least one state and one output; got {state_count} state(s) and "
            f"{output_count} output(s)."
        )
    check_limit(state_count, MAX_STATES, "states", "Reduce the number of states.")
    return {"states": state_count, "inputs": n_inputs, "outputs": output_count}


def _broadcast_leading_shapes(
    tensors: Mapping[str, Tensor], n_modes: int | None
) -> tuple[int, ...]:
    shapes = {name: tuple(tensor.shape[:-2]) for name, tensor in tensors.items()}
    try:
        return np.broadcast_shapes((n_modes or 1,), *shapes.values())
    except ValueError:
        shapes = {name: shape for name, shape in shapes.items() if shape not in ((), (1,))}
        raise InputError(
            f"The mode axis must have {f'size {n_modes}' if n_modes else 'the same size'} in "
            f"every argument that has one; got the leading shapes {shapes}."
        ) from None


def _align_draw_axes(
    tensors: Mapping[str, Tensor], arguments: Mapping[str, Matrix | None], plate: DrawPlate
) -> dict[str, Tensor]:
    """Insert a mode axis into shared matrices that have a draw axis."""
    originals = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    aligned, ambiguous_names, has_explicit_mode_axis = dict(tensors), [], False
    for name, original in originals.items():
        leading_shape = original.shape[: -len(_AXES[name])]
        if leading_shape[:1] != (plate.size,):
            continue
        ndim = plate.batch_ndim + len(_AXES[name])
        if name in _NAMES_WITHOUT_MODE_AXIS:
            aligned[name] = pad_draw_axis(tensors[name], ndim)
        elif len(leading_shape) > 1 or plate.has_draw_axis(
            original, plate.mode_count or plate.size
        ):
            aligned[name] = pad_draw_axis(tensors[name], ndim + 1)
            has_explicit_mode_axis |= leading_shape == (*plate.batch_shape, 1)
        else:
            ambiguous_names.append(name)
    if ambiguous_names and not has_explicit_mode_axis:
        plate.check_unambiguous(originals.values(), " or ".join(ambiguous_names))
    return aligned


def _check_symmetric(covariances: Array, name: str) -> None:
    scale = np.sqrt(np.abs(np.diagonal(covariances, axis1=-2, axis2=-1)))
    asymmetry = np.abs(covariances - covariances.swapaxes(-1, -2))
    if (asymmetry > _SYMMETRY_TOLERANCE * scale[..., None] * scale[..., None, :]).any():
        raise InputError(
            f"{name} must be symmetric; the largest asymmetry is {np.nanmax(asymmetry):.3g}."
        )
