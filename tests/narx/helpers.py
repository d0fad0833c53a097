"""Functions that the NARX tests share."""

import warnings

import numpy as np

import switchid as si


def fit_problem(problem, **arguments):
    """Fit a simulated problem with its own settings, overridden by `arguments`."""
    return si.fit_narx(problem.y, u=problem.u, **(problem.settings | arguments))


def fit_recording_warnings(y, **arguments):
    """Return the fit, and the messages of its warnings joined by `WarningCode`."""
    with warnings.catch_warnings(record=True, action="always", category=si.FitWarning) as caught:
        fit = si.fit_narx(y, **arguments)
    messages = {}
    for warning in caught:
        code = warning.message.code
        messages[code] = messages.get(code, "") + str(warning.message)
    return fit, messages


def assert_finite(fit):
    assert np.isfinite(fit.log_likelihood) and np.isfinite(fit.bic)
    assert np.isfinite(fit.model.polynomial.coefficients).all()
    assert np.isfinite(np.vstack(fit.mode_probs)).all()
    assert (np.linalg.eigvalsh(fit.model.polynomial.noise.scale) > 0).all()
