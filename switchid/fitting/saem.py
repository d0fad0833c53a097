"""Rao-Blackwellized particle SAEM (Svensson, Schön and Lindsten, 2014).

`fit_state_space` and `fit` both run this algorithm. Iteration k is::

    s[k]     = one sweep of CPF-AS from s[k-1], under theta[k-1]
    S[k]     = (1 - step[k]) S[k-1] + step[k] S(s[k])
    theta[k] = M-step(S[k])

`run_em` sets the step sizes. A subclass defines the statistics S and the M-step, and nothing else.

Step 2 of the paper weights all N paths of a sweep. In a fully adapted filter they have equal
weights and differ only in their last few samples, so the one path of step 4 represents them all.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.types import Array
from switchid.distributions.mode_sweep import ModeSweep
from switchid.fitting.em import SAEMProblem
from switchid.transitions.labels import is_fully_labeled
from switchid.transitions.statistics import TRANSITION_PSEUDOCOUNT


@dataclass(frozen=True)
class ParticleSAEMSettings:
    """The constants of the E-step and of the stopping rule.

    Attributes
    ----------
    n_particles : int
        The default for the sweeps. With 3, successive paths are so correlated that the estimate
        drifts toward one of them; 8 mix more than twice as fast, for a fifth more time.
    evaluation_interval : int
        In iterations. One estimate costs about as much as ten sweeps.
    long_sample_count, long_evaluation_interval : int
        Beyond this many samples, one path's statistics have little variance to average out and a
        sweep is slow, so the interval is shorter.
    """

    n_particles: int = 8
    evaluation_interval: int = 15
    long_sample_count: int = 200_000
    long_evaluation_interval: int = 2


PARTICLE_SAEM = ParticleSAEMSettings()


class SAEMState(Protocol):
    """Parameter values with the state of the Markov chain on the modes."""

    @property
    def reference_paths(self) -> list[Array] | None:
        """One (T,) path for each sweep, or None before the first iteration."""


class ParticleSAEMProblem[Parameters: SAEMState, Statistics](SAEMProblem[Parameters, Statistics]):
    """The E-step and the likelihood estimate of a jump Markov linear model.

    A subclass's statistics hold the sampled paths, and its M-step passes them on as the
    `reference_paths` of its result.
    """

    def __init__(self, dataset: Dataset, n_modes: int, generator: np.random.Generator) -> None:
        self.dataset, self.n_modes, self.generator = dataset, n_modes, generator
        self.is_exact = n_modes == 1 or is_fully_labeled(dataset.labels)
        self.evaluation_interval = PARTICLE_SAEM.evaluation_interval
        if len(dataset.y) > PARTICLE_SAEM.long_sample_count:
            self.evaluation_interval = PARTICLE_SAEM.long_evaluation_interval

    @abstractmethod
    def get_sweeps(self, parameters: Parameters) -> list[ModeSweep]:
        """Return one kernel for each group of records that share a system and a chain."""

    @abstractmethod
    def compute_statistics(
        self, parameters: Parameters, paths: list[Array], pseudocount: float
    ) -> tuple[Statistics, float]:
        """Return the statistics of `paths`, and log p(y | u, paths).

        `pseudocount` is added to the count of each allowed transition.
        """

    @abstractmethod
    def compute_objective_offset(self, parameters: Parameters) -> float:
        """Return the terms of the objective beyond the sweeps' likelihood, such as a log prior."""

    def run_e_step(self, parameters: Parameters) -> tuple[Statistics, float]:
        sweeps = self.get_sweeps(parameters)
        paths = parameters.reference_paths or [sweep.initialize_path() for sweep in sweeps]
        # Exact EM has no pseudocount, which would let its likelihood decrease.
        pseudocount = 0.0
        if not self.is_exact:
            paths = [sweep.sample_path(path, self.generator) for sweep, path in zip(sweeps, paths)]
            pseudocount = TRANSITION_PSEUDOCOUNT
        statistics, log_joint = self.compute_statistics(parameters, paths, pseudocount)
        log_joint += sum(sweep.compute_path_log_prior(path) for sweep, path in zip(sweeps, paths))
        return statistics, log_joint + self.compute_objective_offset(parameters)

    def estimate_log_likelihood(self, parameters: Parameters) -> tuple[float, float]:
        sweeps = self.get_sweeps(parameters)
        estimates, variances = zip(
            *(each.estimate_log_likelihood(self.generator) for each in sweeps)
        )
        return sum(estimates) + self.compute_objective_offset(parameters), sum(variances)

    def compute_mode_probs(self, parameters: Parameters, /) -> Array:
        """Return the (T, K) smoothed mode probabilities of all records."""
        sweeps = self.get_sweeps(parameters)
        return np.concatenate([sweep.estimate_mode_probs(self.generator) for sweep in sweeps])
