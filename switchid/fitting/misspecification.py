"""Selection of the best-supported cause of a model's misfit.

Each test extends the fitted model in one way, and reports the gain in log-likelihood less the BIC
penalty of the added parameters. The cause with the largest gain is reported, because one omission
usually makes several tests significant.
"""

import numpy as np
from scipy.special import betaln

from switchid.core.dataset import Dataset
from switchid.core.errors import FitWarning, WarningCode
from switchid.core.threads import limit_library_threads
from switchid.fitting.estimate import Estimate
from switchid.fitting.omitted_terms import find_omitted_terms
from switchid.fitting.residual_data import SETTINGS, Finding, ResidualData
from switchid.fitting.sensor_noise import find_sensor_noise
from switchid.fitting.switch_dependence import find_switch_dependence

# Past residuals stand in for any omitted dynamics, with few parameters. A named cause is preferred
# if it has at least this fraction of their gain.
_MIN_NAMED_FRACTION = 0.5
_DEGREES_OF_FREEDOM = np.array([1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 12.0, 30.0])
_SCALE_ITERATIONS = 10
# Below the kurtosis of 6 that `max_degrees_of_freedom` implies, which samples underestimate.
_MIN_KURTOSIS = 4.0


@limit_library_threads()
def diagnose_misfit(estimate: Estimate, dataset: Dataset, seed: int) -> FitWarning | None:
    """Return the warning for the best-supported cause, or None if no effect is relevant."""
    data = ResidualData.from_estimate(estimate, dataset, seed)
    findings = [find_switch_dependence(data)]
    for output in data.outputs:
        omitted = list(find_omitted_terms(data, output))
        findings += omitted
        if data.model.family == "narx":
            findings.append(find_sensor_noise(data, output, has_misfit=bool(omitted)))
        if "noise" not in estimate.choices:
            findings.append(_find_heavy_tails(data, output))
    best = max(filter(None, findings), key=_rank_finding, default=None)
    return None if best is None else best.warning


def _rank_finding(finding: Finding) -> float:
    is_named = finding.warning.code is not WarningCode.AUTOCORRELATED_RESIDUALS
    return finding.gain if is_named else _MIN_NAMED_FRACTION * finding.gain


def _find_heavy_tails(data: ResidualData, output: int) -> Finding | None:
    """Compare Student and Gaussian distributions of the standardized residuals."""
    weights = data.weights[:, output].ravel()
    squares = (data.residuals[:, output] ** 2 / data.variances[:, output]).ravel()
    count = weights.sum()
    squares = squares * count / (weights @ squares)
    if weights @ squares**2 < _MIN_KURTOSIS * count or not data.has_gaussian_noise():
        return None
    freedom, scale = _DEGREES_OF_FREEDOM[:, None], np.ones((len(_DEGREES_OF_FREEDOM), 1))
    for _ in range(_SCALE_ITERATIONS):
        irls_weights = weights / (freedom + squares / scale)
        scale = (irls_weights @ squares / irls_weights.sum(1))[:, None]
    log_densities = -(freedom + 1) / 2 * np.log1p(squares / (freedom * scale))
    log_densities -= betaln(freedom / 2, 0.5) + np.log(freedom * scale) / 2
    gains = log_densities @ weights + count * np.log(2 * np.pi * np.e) / 2
    gain, best_freedom = gains.max() - data.parameter_penalty, _DEGREES_OF_FREEDOM[gains.argmax()]
    if gain < SETTINGS.min_gain or best_freedom > SETTINGS.max_degrees_of_freedom:
        return None
    advice = {
        "narx": 'Pass noise="student".',
        "state_space": 'fit_narx models this with noise="student".',
    }.get(data.model.family, "Use a StudentT emission.")
    message = (
        f"The residuals of {data.get_name(output)!r} have heavy tails: a Student distribution with "
        f"{best_freedom:.0f} degrees of freedom fits them better than the Gaussian, by "
        f"{gains.max():.0f} nats. {advice}"
    )
    return Finding(gain, FitWarning(message, WarningCode.HEAVY_TAILS))
