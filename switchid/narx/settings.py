"""The constants that affect the NARX estimate after the structure search."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EstimationSettings:
    """Settings of EM and of term refinement."""

    # From just above 2, where the variance is finite, to effectively Gaussian noise.
    degrees_of_freedom_bounds: tuple[float, float] = (2.05, 500.0)
    # A relative error of 0.1% in the degrees of freedom is far below their standard error.
    log_degrees_of_freedom_tolerance: float = 1e-3
    # The variance floor as a fraction of the record's typical noise variance. It is lowered after
    # EM for a mode whose residuals show a smaller but nonzero variance.
    relative_variance_floor: float = 1e-6
    # A mode needs this many samples per coefficient for that, since fewer can be interpolated.
    min_samples_per_coefficient: float = 10.0
    # The quantization variance counts toward the floor up to this fraction of the typical variance.
    max_quantization_fraction: float = 0.25
    # The float64 rounding error of a residual sum of squares, relative to the output's variance.
    min_standardized_variance: float = 1e-16
    # Convergence tolerance in nats per sample, if that exceeds the tolerance of `run_em`. It is
    # 0.05 nats in a million samples, which changes no parameter by a standard error.
    tolerance_per_sample: float = 5e-8
    # The same with guards. EM sharpens a soft guard by steps that stay this small for hundreds of
    # iterations, and the guard search has already maximized over it directly.
    guarded_tolerance_per_sample: float = 3e-5
    # A term must increase twice the log-likelihood by log(T) plus this multiple of
    # log(candidates). The value admits a false term in about one fit in a thousand.
    multiplicity_penalty: float = 3.0
    # Added for each degree above 1, so that the lower degree wins among nearly collinear terms.
    degree_penalty: float = 0.5
    # Estimating the omitted coefficients of a multi-output model predicts better than dropping them
    # if their squared t-statistics average more than this (Akaike's criterion).
    min_dense_variance: float = 2.0
    # In a dense model, twice the log prior odds that a term belongs in every equation.
    dense_prior_penalty: float = 4.0
    # A mode with fewer samples per term is left out of that test.
    min_dense_samples_per_term: float = 3.0
    # Outputs are linearly dependent if a unit combination of the standardized outputs has a
    # smaller variance, as a rounded total and its parts do.
    dependent_output_variance: float = 1e-6
    # Bound on the number of accepted changes of structure.
    max_refinement_rounds: int = 20
    # A proposed structure is evaluated by a short EM run with this limit and this tolerance in
    # nats, and is accepted if the objective increases by more than the tolerance.
    trial_iterations: int = 30
    trial_tolerance: float = 0.1
    # The number of terms that a proposal adds regardless of their penalty, before it removes any.
    lookahead: int = 3
    # The fraction of samples, those with the largest regressors, that the trimmed proposal omits.
    trimmed_fraction: float = 0.02
    # If a mode's mean probability on its own samples is below `overfit_purity`, EM also runs for
    # `overfit_iterations` with the terms selected at a fraction of the penalty, and then prunes.
    overfit_purity: float = 0.93
    overfit_iterations: int = 6
    overfit_penalty_factor: float = 0.15
    # A transition with a smaller expected count is on the boundary, and has no standard error.
    min_transition_count: float = 0.05
    # The largest design matrix, in entries, with which all candidates are refined on all samples.
    max_design_size: float = 4e7


SETTINGS = EstimationSettings()
