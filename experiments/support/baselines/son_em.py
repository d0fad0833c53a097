"""SON-EM: coefficients that vary in time under a sum-of-norms penalty, then clustering.

This is the baseline [13] of Bianchi et al. (2020), who give the penalty and its weight. It is
assumed that EM fits a Gaussian mixture to the coefficients, and that each cluster's samples are
then fitted by least squares.
"""

import cvxpy
import numpy as np
from sklearn.mixture import GaussianMixture

# Coefficients that stay constant would otherwise give a cluster a singular covariance.
_VARIANCE_FLOOR = 1e-3


def fit_varying_coefficients(x, y, weight):
    """The (T, n) coefficients with the least squared error plus `weight` times their jumps."""
    coefficients = cvxpy.Variable(x.shape)
    errors = y - cvxpy.sum(cvxpy.multiply(x, coefficients), axis=1)
    jumps = cvxpy.norm(cvxpy.diff(coefficients, axis=0), axis=1)
    cost = cvxpy.sum_squares(errors) + weight * cvxpy.sum(jumps)
    cvxpy.Problem(cvxpy.Minimize(cost)).solve(solver="CLARABEL")
    return coefficients.value


def fit_model(x, y, n_modes, weight, seed):
    """The (T,) modes and (K, n) coefficients of outputs `y` on the (T, n) regressors `x`."""
    mixture = GaussianMixture(
        n_modes, covariance_type="tied", reg_covar=_VARIANCE_FLOOR, n_init=5, random_state=seed
    )
    modes = mixture.fit_predict(fit_varying_coefficients(x, y, weight))
    solutions = [np.linalg.lstsq(x[modes == k], y[modes == k])[0] for k in range(n_modes)]
    return modes, np.stack(solutions)
