"""The affine map between the user's units and the unit-variance signals on which a fit runs."""

from dataclasses import dataclass, replace

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.linalg import find_dependent_columns
from switchid.core.types import Array
from switchid.inference.observations import LinearSystem
from switchid.kernels.scaling import compute_scaling

# A randomized search amplifies rounding errors in its data. Scaled signals are rounded to this
# resolution, far below the noise floor, so that a change of units gives the identical search.
_RESOLUTION = 2.0**-22


@dataclass(frozen=True)
class Scaling:
    """``scaled = (signal - center) / scale``.

    Attributes
    ----------
    y_center, y_scale : (outputs,) arrays
    u_center, u_scale : (inputs,) arrays
        A dropped input has an infinite scale.
    """

    y_center: Array
    y_scale: Array
    u_center: Array
    u_scale: Array

    @classmethod
    def from_dataset(cls, dataset: Dataset, *, center: bool, drop_collinear: bool) -> Scaling:
        """Standardize `dataset`.

        Parameters
        ----------
        dataset : Dataset
        center : bool
            Must be False for a model without offsets.
        drop_collinear : bool
            Drop each input that is zero after centering, or a combination of earlier ones.
        """
        y_center, y_scale, _ = compute_scaling(dataset.y, center=center)
        u_center, u_scale, is_constant = compute_scaling(dataset.u, center=center)
        if drop_collinear:
            u = (dataset.u[~np.isnan(dataset.u).any(1)] - u_center) / u_scale
            u[:, is_constant] = 0.0
            u_scale[find_dependent_columns(u.T @ u)] = np.inf
        return cls(y_center, y_scale, u_center, u_scale)

    @property
    def dropped_mask(self) -> Array:
        """(inputs,) bool array."""
        return np.isinf(self.u_scale)

    def scale_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` in scaled units, with its missing values."""
        y = np.rint((dataset.y - self.y_center) / self.y_scale / _RESOLUTION) * _RESOLUTION
        u = np.rint((dataset.u - self.u_center) / self.u_scale / _RESOLUTION) * _RESOLUTION
        return replace(dataset, y=y, u=u)

    def compute_log_jacobian(self, y: Array) -> float:
        """Return the term that converts a scaled log-likelihood of `y` to the user's units."""
        return -float((~np.isnan(y)).sum(0) @ np.log(self.y_scale))

    def unscale_system(self, system: LinearSystem) -> LinearSystem:
        """Convert a system of the scaled signals to the user's units."""
        u_gain = 1 / self.u_scale
        u_shift = -self.u_center * u_gain
        return _transform_signals(system, self.y_scale, self.y_center, u_gain, u_shift)

    def scale_system(self, system: LinearSystem) -> LinearSystem:
        """Invert `unscale_system`. No input may be dropped."""
        y_gain = 1 / self.y_scale
        y_shift = -self.y_center * y_gain
        return _transform_signals(system, y_gain, y_shift, self.u_scale, self.u_center)


def _transform_signals(
    system: LinearSystem, y_gain: Array, y_shift: Array, u_gain: Array, u_shift: Array
) -> LinearSystem:
    """Apply ``u_gain u + u_shift`` before `system`, and ``y_gain y + y_shift`` after it."""
    dynamics, output_matrix = system.dynamics_matrix.copy(), system.output_matrix.copy()
    inputs = slice(system.n_states, -1)
    for matrices in (dynamics, output_matrix):
        matrices[..., -1] += matrices[..., inputs] @ u_shift
        matrices[..., inputs] *= u_gain
    output_matrix *= y_gain[:, None]
    output_matrix[..., -1] += y_shift
    return LinearSystem(dynamics, system.Q, output_matrix, system.R * np.outer(y_gain, y_gain))
