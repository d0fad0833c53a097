"""Equality constraints between the modes of a jump Markov linear model, and its parameter count.

A tie must hold in every state basis and for every origin of the signals, because a fit changes
both. Q therefore cannot be diagonal. Shifting z or u adds a multiple of A or B to `state_offset`,
and of C or D to `output_offset`, so an offset can be shared only if those two matrices are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.core.validation import format_value
from switchid.inference.observations import LinearSystem

# The coefficients of (z, u, 1), and the noise covariance.
STATE_NAMES = ("A", "B", "state_offset", "Q")
OUTPUT_NAMES = ("C", "D", "output_offset", "R")
SHAREABLE_NAMES = ("A", "B", "C", "D", "Q", "R", "state_offset", "output_offset")
OFFSET_REQUIREMENTS = {"state_offset": {"A", "B"}, "output_offset": {"C", "D"}}


class EquationTies(NamedTuple):
    """The ties of one equation. `shared_mask`, (d,), marks the shared columns of its matrix."""

    shared_mask: Array
    is_cov_shared: bool
    is_cov_diagonal: bool

    def project_matrices(self, matrices: Array) -> Array:
        """Replace the shared columns of the (K, size, d) `matrices` by their mean."""
        return np.where(self.shared_mask, _average_modes(matrices), matrices)

    def project_covs(self, covs: Array) -> Array:
        """Impose the ties on the (K, size, size) `covs`."""
        if self.is_cov_shared:
            covs = _average_modes(covs).repeat(len(covs), axis=0)
        return covs * np.eye(covs.shape[1]) if self.is_cov_diagonal else covs


def _average_modes(values: Array) -> Array:
    """Return the mean over axis 0, without rounding error where all modes are equal."""
    return values[:1] + (values - values[:1]).mean(0)


@dataclass(frozen=True)
class Ties:
    """The parameters that are equal in all modes, and whether R is diagonal."""

    shared: frozenset[str] = frozenset()
    is_diagonal: bool = False

    @classmethod
    def from_system(cls, system: LinearSystem) -> Ties:
        """Return the ties that the values of `system` satisfy exactly."""
        n = system.n_states
        blocks: dict[str, Array] = {}
        for names, matrices, covs in (
            (STATE_NAMES, system.dynamics_matrix[:-1], system.Q[:-1]),
            (OUTPUT_NAMES, system.output_matrix, system.R),
        ):
            blocks |= dict(zip(names, (*np.split(matrices, [n, -1], axis=2), covs)))
        shared = frozenset(name for name, block in blocks.items() if (block == block[0]).all())
        return cls(shared, not np.tril(system.R, -1).any())

    def release_dependent_offsets(self) -> Ties:
        """Release each offset whose equation has a matrix that is not shared."""
        released = {name for name, each in OFFSET_REQUIREMENTS.items() if not each <= self.shared}
        return replace(self, shared=self.shared - released)

    def split_equations(self, system: LinearSystem) -> tuple[EquationTies, EquationTies]:
        """Return the ties of the state equation and of the output equation of `system`."""

        def build_ties(names: Sequence[str], is_diagonal: bool) -> EquationTies:
            is_shared = [name in self.shared and system.n_modes > 1 for name in names]
            mask = np.repeat(is_shared[:3], (system.n_states, system.n_inputs, 1))
            return EquationTies(mask, is_shared[3], is_diagonal)

        return build_ties(STATE_NAMES, False), build_ties(OUTPUT_NAMES, self.is_diagonal)

    def project_system(self, system: LinearSystem) -> LinearSystem:
        """Average the shared parameters over the modes, and make R diagonal if it must be."""
        state, output = self.split_equations(system)
        dynamics, Q = system.dynamics_matrix.copy(), system.Q.copy()
        dynamics[:-1], Q[:-1] = state.project_matrices(dynamics[:-1]), state.project_covs(Q[:-1])
        output_matrix = output.project_matrices(system.output_matrix)
        return LinearSystem(dynamics, Q, output_matrix, output.project_covs(system.R))

    def count_mode_parameters(self, system: LinearSystem) -> int:
        """Count the entries that belong to one mode alone."""
        sizes = count_entries(system, self.is_diagonal)
        return sum(sizes[name] for name in sizes if system.n_modes == 1 or name not in self.shared)

    def count_parameters(self, system: LinearSystem) -> int:
        """Count the entries of all modes, less the freedom of the state basis."""
        sizes = count_entries(system, self.is_diagonal)
        count = sum(sizes.values()) - sizes["A"] - sizes["state_offset"]
        if system.n_modes > 1:
            return count + (system.n_modes - 1) * self.count_mode_parameters(system)
        # One mode has no more than its innovations form, with a gain and a covariance for Q and R.
        p = system.n_outputs
        return min(count, count - sizes["Q"] - sizes["R"] + sizes["C"] + p * (p + 1) // 2)


NO_TIES = Ties()


def count_entries(system: LinearSystem, is_diagonal: bool) -> dict[str, int]:
    """Count the entries of each parameter of a mode, without the regressors that are unused."""
    n, p = system.n_states, system.n_outputs
    is_used = system.dynamics_matrix[:-1].any((0, 1)) | system.output_matrix.any((0, 1))
    widths = n, int(is_used[n:-1].sum()), int(is_used[-1])
    state = *(n * width for width in widths), n * (n + 1) // 2
    output = *(p * width for width in widths), p if is_diagonal else p * (p + 1) // 2
    return dict(zip(STATE_NAMES + OUTPUT_NAMES, state + output))


@dataclass(frozen=True)
class TieRange:
    """The ties that a fit must keep, and all that it may keep."""

    required: Ties
    permitted: Ties

    @classmethod
    def from_arguments(
        cls, shared: str | Sequence[str] | None, diagonal: str | Sequence[str] | None
    ) -> TieRange:
        """Validate the arguments of `fit_state_space`. None permits every tie and requires none."""
        names = _parse_names(shared, "shared", SHAREABLE_NAMES)
        is_diagonal = bool(_parse_names(diagonal, "diagonal", ("R",)))
        for offset, matrices in OFFSET_REQUIREMENTS.items():
            if offset in names and not matrices <= names:
                raise InputError(
                    f"shared may contain {offset!r} only together with {sorted(matrices)}, since "
                    f"it otherwise depends on the signals' origin; got {format_value(shared)}."
                )
        permitted = frozenset(SHAREABLE_NAMES) if shared is None else names
        return cls(Ties(names, is_diagonal), Ties(permitted, is_diagonal or diagonal is None))

    def restrict_to(self, ties: Ties) -> TieRange:
        """Permit only the required ties and those of `ties`."""
        shared = self.required.shared | (self.permitted.shared & ties.shared)
        is_diagonal = self.required.is_diagonal or (self.permitted.is_diagonal and ties.is_diagonal)
        return replace(self, permitted=Ties(shared, is_diagonal).release_dependent_offsets())


def _parse_names(
    value: str | Sequence[str] | None, argument: str, allowed: Sequence[str]
) -> frozenset[str]:
    names = [] if value is None else [value] if isinstance(value, str) else value
    is_list = isinstance(names, list | tuple | set | frozenset)
    if not is_list or not all(isinstance(name, str) and name in allowed for name in names):
        raise InputError(
            f"{argument} must be a list of names from {list(allowed)}; got {format_value(value)}."
        )
    return frozenset(names)
