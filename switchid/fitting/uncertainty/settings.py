"""The settings of the parameter ensemble and of the spread calibration."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EnsembleSettings:
    """The settings of the parameter draws, for d parameters and T samples."""

    # Beyond this T / d, parameter uncertainty widens a one-step interval by less than 0.2%.
    max_samples_per_parameter: int = 500
    # The draws take about 4 d filter runs, which for a larger model would outlast its fit.
    max_parameter_count: int = 150
    # The scores use the first `score_budget / d` samples, and at least `min_score_samples`.
    score_budget: int = 60_000
    min_score_samples: int = 1000
    # Each member adds to the time of a forecast. Few suffice when d / T is small.
    min_member_count: int = 8
    max_member_count: int = 20
    members_per_parameter_ratio: int = 400
    # The estimation error adds about d / T to the error variance of a forecast, and overfitting
    # takes as much from the estimated noise variance, so the final prediction error calls for 2.
    # Selecting terms and mode sequences overfits further, and with 2 short records covered 88%.
    covariance_inflation: float = 3.0
    # Of the finite differences, relative to a coordinate's scale. It is small enough that a
    # particle filter almost always keeps the same particles.
    difference_step: float = 1e-6
    # The prior standard deviation of logarithms and logits, which bounds those with few events.
    logarithmic_prior_std: float = 1.0
    # A coordinate is fixed if its scores sum to more than this fraction of their magnitudes.
    max_score_imbalance: float = 0.9
    # The principal axes are tested at this many standard deviations.
    axis_length: float = 2.0
    # The quadratic approximation holds while the log-likelihood falls by at most this multiple of
    # its prediction, plus the tolerance in nats.
    max_decrease_ratio: float = 2.0
    decrease_tolerance: float = 2.0
    # A bound on the standard deviation of a particle filter's log-likelihood per 1,000 samples.
    particle_noise: float = 1.0
    # The candidates, relative to the diagonal of the information, and the draws that test each.
    damping_values: tuple[float, ...] = (1e-10, 1e-6, 1e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)
    trial_count: int = 5
    # Limits on the halvings of one step, and on the draws per member.
    max_halving_count: int = 12
    max_attempts_per_member: int = 4


@dataclass(frozen=True)
class SpreadSettings:
    """The settings of the calibration on multi-step errors."""

    # The interval whose coverage is matched.
    level: float = 0.9
    # Forecasts start at this many origins within the first `max_samples` samples.
    origin_count: int = 128
    max_samples: int = 20_000
    draw_count: int = 100
    # Errors at a long horizon overlap, so only every `long_origin_stride`-th origin computes them.
    short_horizon: int = 16
    long_origin_stride: int = 4
    max_horizon: int = 128
    # A horizon is calibrated if the samples hold this many disjoint forecasts of its length.
    min_forecast_count: int = 4
    # A factor below 1 must be significant by this many standard errors of the coverage.
    narrowing_threshold: float = 2.0
    # The factors are searched on a geometric grid with steps of 2%.
    min_factor: float = 0.1
    max_factor: float = 20.0
    grid_size: int = 269


ENSEMBLE_SETTINGS, SPREAD_SETTINGS = EnsembleSettings(), SpreadSettings()
