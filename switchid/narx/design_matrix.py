"""The standardized design matrix of a NARX regression.

Each term phi_j and each output is standardized as a whole,

    z_j(t) = (phi_j(t) - center_j) / scale_j,

so a column remains the same monomial and the map back to the original units is exact. Centering
requires an intercept in every equation. An equation without a constant term in the original
units is one that passes through their origin, a linear constraint on the coefficients.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.errors import InputError
from switchid.core.limits import check_memory
from switchid.core.linalg import GRAM_RESOLUTION
from switchid.core.threads import map_blocks, map_parallel
from switchid.core.types import Array
from switchid.kernels import polynomial
from switchid.kernels.scaling import standardize_column
from switchid.model.terms import CONSTANT, Notation, Term, encode_terms
from switchid.narx.inference import PolynomialEngine, join_signals
from switchid.narx.model import NarxModel
from switchid.narx.noise import NoiseModel
from switchid.narx.settings import SETTINGS
from switchid.transitions.base import TransitionModel

_TRANSPOSE_BLOCK_LENGTH = 2048
# Enough samples to contain two adjacent levels of a quantized output.
_QUANTIZATION_SAMPLE_COUNT = 10_000


@dataclass(frozen=True)
class Equations:
    """The regression parameters of all modes, in the coordinates of a `DesignMatrix`.

    Attributes
    ----------
    active : (K, outputs, terms) bool
        The terms of each equation.
    coefficients : (K, outputs, terms)
        The intercept is generally nonzero even where the constant term is inactive.
    noise_covariance : (K, outputs, outputs)
    degrees_of_freedom : (K,), or None for Gaussian noise
    """

    active: Array
    coefficients: Array
    noise_covariance: Array
    degrees_of_freedom: Array | None = None


@dataclass(frozen=True)
class DesignMatrix:
    """The regressors and the outputs of a dataset.

    Attributes
    ----------
    terms : sequence of Term
        Starts with the constant, even if the constant is not a candidate.
    columns : (terms + outputs, T)
        Zero where `valid_mask` is False.
    centers, scales : (terms + outputs,)
    valid_mask : (T,) bool
        The samples that enter the likelihood.
    required_lags : (pairs, 2)
        The (signal index, lag) pairs that are observed at every valid sample.
    """

    dataset: Dataset
    terms: Sequence[Term]
    columns: Array
    centers: Array
    scales: Array
    valid_mask: Array
    required_lags: Array

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, terms: Sequence[Term], required_lags: Array, scale: bool = True
    ) -> DesignMatrix:
        """Evaluate `terms` on `dataset`, and standardize the columns if `scale` is True."""
        terms = [CONSTANT, *(term for term in terms if term != CONSTANT)]
        outputs = [Term(((output, 0),)) for output in range(len(dataset.outputs))]
        terms_and_outputs = [*terms, *outputs]
        column_count, sample_count = len(terms_and_outputs), len(dataset.y)
        check_memory(
            2 * column_count * sample_count,
            f"{len(terms):,} terms on {sample_count:,} samples",
            "Lower lags or degree.",
        )
        signals = join_signals(dataset.y, dataset.u)
        valid_mask = compute_valid_mask(dataset, required_lags)
        columns = np.empty((column_count, sample_count))
        encoded_terms = encode_terms(terms_and_outputs)

        def fill_column(index: int) -> tuple[float, float]:
            block = slice(index, index + 1)
            polynomial.evaluate_terms(signals, encoded_terms[block], columns[block])
            if scale and terms_and_outputs[index] != CONSTANT:
                return standardize_column(columns[index], valid_mask, True)[:2]
            columns[index, ~valid_mask] = 0.0
            return 0.0, 1.0

        scalings = map_parallel(fill_column, range(column_count), columns.size / 8)
        centers, scales = map(np.array, zip(*scalings))
        if not np.isfinite(scales).all():
            term = terms_and_outputs[np.isfinite(scales).argmin()]
            raise InputError(
                f"The values of {Notation(dataset.outputs, dataset.inputs).format_term(term)} "
                "overflow float64. Rescale the data, lower degree, or omit that term."
            )
        return cls(dataset, terms, columns, centers, scales, valid_mask, required_lags)

    @cached_property
    def notation(self) -> Notation:
        return Notation(self.dataset.outputs, self.dataset.inputs)

    @property
    def n_terms(self) -> int:
        return len(self.terms)

    @property
    def n_outputs(self) -> int:
        return len(self.dataset.outputs)

    @cached_property
    def n_scored(self) -> int:
        """The number of valid samples."""
        return int(self.valid_mask.sum())

    @cached_property
    def rows(self) -> Array:
        """`columns` transposed to (T, terms + outputs), for kernels that gather samples."""
        rows = np.empty(self.columns.shape[::-1])

        def transpose_block(block: slice) -> None:
            rows[block] = self.columns[:, block].T

        map_blocks(transpose_block, len(rows), _TRANSPOSE_BLOCK_LENGTH)
        return rows

    @cached_property
    def origin(self) -> Array:
        """The standardized coordinates, (terms + outputs,), of the original units' origin."""
        return np.append(1.0, -self.centers[1:] / self.scales[1:])

    @cached_property
    def log_jacobian(self) -> float:
        """The log-likelihood in the original units minus that in standardized coordinates."""
        return -self.n_scored * float(np.log(self.scales[self.n_terms :]).sum())

    def evaluate_terms(self, terms: Sequence[Term]) -> Array:
        """Evaluate any `terms` in the original units: (terms, T), NaN where a lag is missing."""
        dataset, values = self.dataset, np.empty((len(terms), len(self.valid_mask)))
        polynomial.evaluate_terms(join_signals(dataset.y, dataset.u), encode_terms(terms), values)
        for term, term_values in zip(terms, values):
            for record in dataset.iter_slices():
                term_values[record][: term.max_lag] = np.nan
        return values

    def select_terms(self, term_mask: Array) -> DesignMatrix:
        """Return the design of the terms in `term_mask`, (terms,), which includes the constant."""
        column_mask = np.append(term_mask, np.ones(self.n_outputs, bool))
        return replace(
            self,
            terms=[term for term, is_selected in zip(self.terms, term_mask) if is_selected],
            columns=self.columns[column_mask],
            centers=self.centers[column_mask],
            scales=self.scales[column_mask],
        )

    def unscale_coefficients(self, coefficients: Array) -> Array:
        """Convert (..., outputs, terms) `coefficients` to the original units."""
        term_count = self.n_terms
        unscaled = coefficients / self.scales[:term_count]
        unscaled[..., 0] = coefficients @ self.origin[:term_count] - self.origin[term_count:]
        return unscaled * self.scales[term_count:, None]

    def build_model(
        self, equations: Equations, transitions: TransitionModel, switch_terms: Sequence[Term] = ()
    ) -> NarxModel:
        """Build the model in the original units, with `switch_terms` as transition features."""
        used_indices = np.flatnonzero(equations.active.any((0, 1)))
        unscaled = self.unscale_coefficients(equations.coefficients)
        coefficients = np.where(equations.active, unscaled, 0.0)[..., used_indices]
        output_scales = self.scales[self.n_terms :]
        noise_scale = equations.noise_covariance * np.outer(output_scales, output_scales)
        engine = PolynomialEngine(
            [self.terms[index] for index in used_indices.tolist()],
            np.ascontiguousarray(coefficients),
            NoiseModel(noise_scale, equations.degrees_of_freedom),
            transitions,
            switch_terms,
            self.required_lags,
        )
        return NarxModel.from_engine(engine, self.notation)

    def extract_equations(self, model: NarxModel) -> Equations:
        """Invert `build_model`. Terms of `model` that are not in this design are omitted."""
        engine, term_count = model.polynomial, self.n_terms
        unscaled = np.zeros((engine.n_modes, self.n_outputs, term_count))
        column_indices = {term: column for column, term in enumerate(self.terms)}
        for index, term in enumerate(engine.terms):
            if term in column_indices:
                unscaled[..., column_indices[term]] = engine.coefficients[..., index]
        coefficients = unscaled * self.scales[:term_count]
        coefficients[..., 0] += unscaled @ self.centers[:term_count] - self.centers[term_count:]
        output_scales = self.scales[term_count:]
        return Equations(
            unscaled != 0,
            coefficients / output_scales[:, None],
            engine.noise.scale / np.outer(output_scales, output_scales),
            engine.noise.degrees_of_freedom,
        )


def compute_valid_mask(dataset: Dataset, required_lags: Array) -> Array:
    """Mark the samples, (T,), whose (pairs, 2) `required_lags` are observed in their own record."""
    signals = join_signals(dataset.y, dataset.u)
    valid_mask = polynomial.find_complete_samples(signals, required_lags, 0)
    for record in dataset.iter_slices():
        valid_mask[record][: required_lags[:, 1].max()] = False
    return valid_mask


def compute_variance_floor(design: DesignMatrix, reference_variance: Array) -> Array:
    """Compute the lower bound on each output's noise variance, in standardized coordinates.

    Without a bound, a mode that fits a stuck sensor has an infinite likelihood. The bound is a
    small fraction of `reference_variance`, or the quantization variance if that is larger.

    Parameters
    ----------
    reference_variance : (outputs,)
        A typical noise variance of the record.

    Returns
    -------
    (outputs,)
    """
    relative_floor = SETTINGS.relative_variance_floor * reference_variance
    return np.maximum(relative_floor, compute_resolution_variance(design, reference_variance))


def compute_resolution_variance(design: DesignMatrix, reference_variance: Array) -> Array:
    """Compute the (outputs,) variance of the rounding error in the standardized outputs."""
    outputs = design.columns[design.n_terms :, design.valid_mask][:, :_QUANTIZATION_SAMPLE_COUNT]
    increments = np.diff(np.sort(outputs))
    is_distinct = increments > 10 * GRAM_RESOLUTION
    step = np.min(increments, axis=1, where=is_distinct, initial=np.inf)
    step[is_distinct.all(1)] = 0.0  # an output without repeated values is not quantized
    # A few distinct levels without noise are modes, not a quantization grid.
    variance = np.minimum(step**2 / 12, SETTINGS.max_quantization_fraction * reference_variance)
    return np.maximum(variance, SETTINGS.min_standardized_variance)
