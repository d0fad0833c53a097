"""The constants of the choice of lags and of the noise distribution."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FormSettings:
    """Settings of `narx.form_selection` and of its tests."""

    # The longest lag that is tested. It covers a yearly period in weekly samples.
    max_lag: int = 60
    # Each test starts from an order that is higher by this much.
    order_step: int = 3
    # Added lags leave at least this fraction of the samples, and this many for each mode.
    min_retained_fraction: float = 0.5
    min_samples_per_mode: int = 10
    # Added lags bring the candidates to at most this number, or this multiple of the default's.
    max_candidate_count: int = 300
    max_candidate_growth: int = 3
    # A longer dataset is tested on segments with this many samples, or regressor values.
    max_sample_count: int = 20_000
    max_value_count: int = 4_000_000
    # Before the modes are known, a lag must lower the log of the residual variance by this much.
    # Switching alone makes weaker lags significant in a one-mode regression.
    min_pooled_gain: float = 0.05
    # The correlation, and its significance in standard errors, that indicate a switching gain.
    min_switching_correlation: float = 0.2
    min_switching_significance: float = 5.0
    # That test clips the residuals at this quantile of their magnitude.
    winsorized_quantile: float = 0.95
    # Bounds on the stepwise regressions of one test, and on the refits with more lags.
    max_screening_passes: int = 12
    max_lag_rounds: int = 3

    # In standard errors of the kurtosis. Gaussian noise causes a Student refit in 0.6% of fits.
    min_kurtosis_significance: float = 2.5
    # In standard errors of 1 / nu. Above it, Student noise is kept without a Gaussian refit.
    clear_tail_significance: float = 15.0
    # In robust standard deviations. Larger residuals may be outliers, and are no evidence of tails.
    max_tail_distance: float = 5.0
    # Modes with a shorter mean dwell time, in samples, may be components of a noise mixture.
    max_mixture_dwell: float = 4.0

    # The noise filters that are tried when sizes are compared. Values near 1 describe a drift.
    moving_average_roots: tuple[float, ...] = (
        -0.9,
        -0.7,
        -0.4,
        0,
        0.4,
        0.7,
        0.85,
        0.93,
        0.97,
        0.99,
    )
    # The (pole, zero) from which the filter and the coefficients are alternately estimated.
    initial_noise_filters: tuple[tuple[float, float], ...] = ((0.0, 0.0), (1.0, 0.9))
    noise_filter_iterations: int = 3


FORM_SETTINGS = FormSettings()
