"""A test for a piecewise dependence of the outputs on a weighted sum of past signals.

Under a correct model, the one-step innovations e[t] have mean zero given the filtered state at
t - 1 and the inputs. The samples are divided into B bins by the quantiles of the weighted sum, and
the bins' sums S[b] give the score statistic::

    sum over b of S[b]' (sum over t in b of e[t] e[t]')^-1 S[b]        chi-squared with B p degrees
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri

from switchid.core.linalg import GRAM_RESOLUTION
from switchid.core.types import Array
from switchid.inference.linear import LinearEngine
from switchid.state_space.guarded_saem import GuardData
from switchid.state_space.saem import StateSpaceParameters


@dataclass(frozen=True)
class NonlinearitySettings:
    """The constants of the test.

    Attributes
    ----------
    bin_count : int
        Several bins per mode resolve a step at an unknown threshold.
    significance : float
        For each direction. A false alarm costs only the time of a search.
    particles_per_mode : int
    """

    bin_count: int = 12
    significance: float = 1e-4
    particles_per_mode: int = 2


NONLINEARITY = NonlinearitySettings()


def measure_nonlinearity(
    data: GuardData, parameters: StateSpaceParameters, directions: Array
) -> Array:
    """Return each direction's statistic divided by its critical value, (D,).

    `directions`, (D, F), holds weights of the features of `data`, and `parameters` has no guards.
    """
    problem, system, bin_count = data.problem, parameters.system, NONLINEARITY.bin_count
    particle_count = NONLINEARITY.particles_per_mode * system.n_modes
    engine = LinearEngine(system, parameters.chain, particle_count, problem.generator)
    outputs = engine.predict_records(problem.observations)
    deviations = np.sqrt(np.diagonal(outputs.prediction_cov, axis1=1, axis2=2))
    innovations = np.nan_to_num((problem.observations.y - outputs.prediction) / deviations)
    values = data.signals.stack_values(outputs.states)
    is_valid = np.isfinite(values).all(0) & ~problem.observations.start_mask
    innovations, statistics = innovations[is_valid], np.zeros(len(directions))
    ridge = GRAM_RESOLUTION * np.eye(system.n_outputs)
    for index, sums in enumerate(directions @ values[:, is_valid] if is_valid.any() else ()):
        bins = np.searchsorted(np.quantile(sums, np.arange(1, bin_count) / bin_count), sums)
        for each in range(bin_count):
            selected = innovations[bins == each]
            total = selected.sum(0)
            statistics[index] += total @ np.linalg.solve(
                selected.T @ selected + (1 + len(selected)) * ridge, total
            )
    return np.asarray(statistics / chdtri(bin_count * system.n_outputs, NONLINEARITY.significance))
