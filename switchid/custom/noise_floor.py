"""A lower bound on the noise of an arbitrary emission, by dithering the outputs.

The likelihood of a stuck sensor or of noiseless data is unbounded. The built-in families bound it
by a floor on their covariance parameters, but a user's model has no known noise parameter: its
scale may be any function of the parameters and the past, in any distribution. The fit therefore
uses y + e, with independent noise e of density q. For every emission p, Gibbs' inequality gives::

    E[log p(y + e)] <= E[log q(e)]

so the expected objective is bounded whatever the parameterization.
"""

from dataclasses import replace

import numpy as np
from pyro.distributions import constraints

from switchid.core.dataset import Dataset
from switchid.core.types import Array
from switchid.custom.parameters import get_base_constraint
from switchid.custom.program import Evaluation

# The standard deviation of the dither, relative to that of the outputs or of their increments.
RELATIVE_DITHER = 1e-6
# In nats. The dither lowers the likelihood by more only if a fitted noise level is as small.
MAX_DITHER_LOSS = 3.0


def dither_outputs(
    dataset: Dataset, evaluation: Evaluation, generator: np.random.Generator
) -> Dataset:
    """Add the dither to outputs that are real or positive under the model's `evaluation`."""
    support: constraints.Constraint = constraints.real
    if not evaluation.has_states:
        support = get_base_constraint(evaluation.outputs.emission.support)
    if support not in (constraints.real, constraints.positive, constraints.nonnegative):
        return dataset
    y = dataset.y
    increments = np.diff(y, axis=0, prepend=np.nan)
    increments[dataset.offsets[:-1]] = np.nan
    magnitude = np.fmax.reduce(abs(y), initial=0.0)
    magnitude[magnitude == 0] = 1.0
    scale = np.fmin(_compute_deviation(y), _compute_deviation(increments))
    noise = RELATIVE_DITHER * np.where(scale > 0, scale, magnitude)
    noise = noise * generator.standard_normal(y.shape)
    return replace(
        dataset, y=y + noise if support is constraints.real else y * (1 + noise / magnitude)
    )


def _compute_deviation(values: Array) -> Array:
    """Return each column's standard deviation, or NaN if it is zero or the column is missing."""
    deviation = np.ma.masked_invalid(values).std(0).filled(0.0)
    return np.where(deviation > 0, deviation, np.nan)
