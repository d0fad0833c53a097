"""The test of whether a signal predicts the switches.

Under the model, the filtered mode probabilities f[t] have the predicted ones p[t] as their mean,
whatever the past. A score test of f - p screens the candidate signals x. For the best one, the
predictions are changed to

    q[t, j] proportional to p[t, j] exp(b[i, j] + w[i, j] x[t]),

where i is the most probable mode at t - 1. The one-step log-likelihood then increases by the sum
over t of log(sum over j of f[t, j] q[t, j] / p[t, j]), which is maximized over b and w.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import rel_entr

from switchid.core.errors import FitWarning, WarningCode
from switchid.core.types import Array
from switchid.fitting.residual_data import SETTINGS, Finding, ResidualData

_MAX_ITERATIONS = 30
# Bounds the logits of standardized signals, which diverge where a threshold separates the modes.
_MAX_LOGIT = 30.0
_MAX_DEVIATION = 4.0
# The score statistic understates a strong dependence, so this many candidates are fitted.
_FITTED_CANDIDATE_COUNT = 3
_MIN_PROBABILITY = 1e-12


def find_switch_dependence(data: ResidualData) -> Finding | None:
    """Return the finding for the lagged signal, or difference of two, that best predicts modes."""
    n_modes = data.model.n_modes
    candidates = [[(signal, lag)] for signal in data.outputs for lag in (1, 2)]
    candidates += [[(signal, 1), (signal, 2)] for signal in data.outputs]
    candidates += [[(signal, lag)] for signal in data.inputs for lag in (0, 1, 2)]
    samples = np.flatnonzero(data.weights.any((0, 1)))
    if n_modes == 1 or not candidates or not len(samples):
        return None
    features = np.array([np.subtract.reduce(data.build_lags(each)) for each in candidates])
    filtered, predicted = data.filtered.mode_probs, data.filtered.predicted_probs
    sources = filtered[samples - 1].argmax(1)
    groups = [group for mode in range(n_modes) if len(group := samples[sources == mode]) > 1]
    blocks = [(_standardize(features[:, each]), filtered[each], predicted[each]) for each in groups]
    scores = sum((_compute_scores(*block) for block in blocks), np.zeros(len(candidates)))

    penalty = n_modes * (n_modes - 1) * data.parameter_penalty + np.log(len(candidates))
    gains = {}
    for index in np.argsort(-scores)[:_FITTED_CANDIDATE_COUNT]:
        signal, lag = candidates[index][0]
        is_promising = scores[index] > n_modes * (n_modes - 1) + SETTINGS.min_gain
        if is_promising and (lag or not data.is_fed_back(signal)):
            gains[index] = sum(_maximize_gain(x[index], *probs) for x, *probs in blocks)
    if not gains:
        return None
    index = max(gains, key=gains.__getitem__)
    log_loss = rel_entr(filtered[samples], predicted[samples] + _MIN_PROBABILITY).sum()
    gain, effect = gains[index] - penalty, min(gains[index] / log_loss, 1.0)
    if gain < SETTINGS.min_gain or effect < SETTINGS.min_effect:
        return None
    terms = [data.format_term(each) for each in candidates[index]]
    advice = {
        "narx": f"Include {terms} in switch_on.",
        "state_space": 'switch_on="auto" searches for guards on the inputs and the states.',
    }.get(data.model.family, "Make the transition probabilities of the chain depend on it.")
    message = (
        f"The switches depend on {' - '.join(terms)}: it explains {effect:.0%} of the log loss of "
        f"the predicted modes, or {gains[index]:.0f} nats. {advice}"
    )
    return Finding(gain, FitWarning(message, WarningCode.SIGNAL_DEPENDENT_SWITCHING))


def _standardize(features: Array) -> Array:
    centered = features - features.mean(1, keepdims=True)
    scales = np.sqrt(np.einsum("it,it->i", centered, centered) / centered.shape[1])
    centered /= np.where(scales > 0, scales, 1.0)[:, None]
    return centered.clip(-_MAX_DEVIATION, _MAX_DEVIATION)


def _compute_scores(features: Array, filtered: Array, predicted: Array) -> Array:
    """Return the approximate gain of each of the (candidates, T) `features`, in nats."""
    errors = filtered - predicted
    variances = (errors**2).sum(0) + _MIN_PROBABILITY
    n_modes = errors.shape[1]
    return ((features @ errors) ** 2 / variances).sum(1) * (n_modes - 1) / (2 * n_modes)


def _maximize_gain(feature: Array, filtered: Array, predicted: Array) -> float:
    """Maximize the gain over b and w of one source mode."""
    regressors = np.array([np.ones(len(feature)), feature])
    probs = np.array([filtered.T, predicted.T]) + _MIN_PROBABILITY

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        tilted = probs * np.exp(parameters.reshape(-1, 2) @ regressors)
        totals = tilted.sum(1, keepdims=True)
        posterior, prior = tilted / totals
        return np.log(totals[1] / totals[0]).sum(), ((prior - posterior) @ regressors.T).ravel()

    initial = np.zeros(2 * filtered.shape[1])
    bounds, options = [(-_MAX_LOGIT, _MAX_LOGIT)] * len(initial), {"maxiter": _MAX_ITERATIONS}
    return -float(minimize(compute_loss, initial, jac=True, bounds=bounds, options=options).fun)
