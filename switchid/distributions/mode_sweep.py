"""The Markov kernel on the mode sequence of a jump Markov linear model.

One sweep of the Rao-Blackwellized conditional particle filter with ancestor sampling (Svensson,
Schön and Lindsten, 2014) maps a reference path s' to a path s, and leaves p(s | y, u) invariant.
`CPFAS` and the E-step of SAEM both apply this object.
"""

from dataclasses import dataclass

import numpy as np

from switchid.core.containers import read_signals
from switchid.core.errors import InputError
from switchid.core.torch_utils import to_array
from switchid.core.types import Array
from switchid.distributions.sites import ModelSites
from switchid.inference import mode_sampling
from switchid.inference.linear import DEFAULT_CPFAS_PARTICLES, estimate_log_likelihood
from switchid.inference.missing_inputs import check_no_missing_inputs
from switchid.inference.observations import LinearSystem, Observations
from switchid.transitions.chain import Chain


@dataclass(frozen=True)
class ModeSweep:
    """The CPF-AS kernel of one model on T samples.

    Attributes
    ----------
    system : LinearSystem
    chain : Chain
    observations : Observations
        With any labels applied.
    n_particles : int
        At least 2.
    """

    system: LinearSystem
    chain: Chain
    observations: Observations
    n_particles: int = DEFAULT_CPFAS_PARTICLES

    @classmethod
    def from_sites(
        cls,
        sites: ModelSites,
        n_particles: int,
        offsets: Array | None = None,
        labels: Array | None = None,
    ) -> ModeSweep:
        """Read the chain, the system and the data from a traced model with a `SwitchingLinear`.

        Parameters
        ----------
        sites : ModelSites
        n_particles : int
        offsets : (records + 1,) int array, optional
            The record boundaries, if the traced data are several records joined along time.
        labels : (T,) int array, optional
            Known modes, with -1 where unknown.
        """
        chain, outputs = sites.chain["fn"].to_chain(), sites.observed["fn"]
        y, u = read_signals(sites.observed["value"], "y", "y")[0], to_array(outputs.u)
        check_no_missing_inputs(u, "row {}".format, y)
        observations = Observations.from_arrays(y, u, offsets)
        system = outputs.matrices.to_system(len(chain.log_initial))
        labeled = mode_sampling.apply_labels(observations, labels, chain)
        return cls(system, chain, labeled, n_particles)

    def initialize_path(self) -> Array:
        """Return a (T,) path of high posterior probability, by one greedy sweep."""
        return mode_sampling.run_greedy_sweep(self.system, self.chain, self.observations)

    def sample_path(self, reference: Array | None, generator: np.random.Generator) -> Array:
        """Apply one sweep to the (T,) int64 `reference`; None selects `initialize_path()`."""
        length, n_modes = len(self.observations), self.system.n_modes
        if reference is None:
            reference = self.initialize_path()
        if reference.shape != (length,) or not 0 <= reference.min() <= reference.max() < n_modes:
            raise InputError(
                f"A path must be {length} modes from 0 to {n_modes - 1}; got shape "
                f"{reference.shape} with values from {reference.min()} to {reference.max()}."
            )
        return mode_sampling.run_cpfas_sweep(
            self.system, self.chain, self.observations, reference, self.n_particles, generator
        )

    def compute_path_log_prior(self, path: Array) -> float:
        """Return log p(path) under the chain."""
        return float(
            mode_sampling.compute_path_log_probs(self.chain, self.observations, path).sum()
        )

    def estimate_mode_probs(self, generator: np.random.Generator) -> Array:
        """Return the (T, K) smoothed mode probabilities."""
        model = self.system, self.chain, self.observations
        return mode_sampling.sample_paths(*model, None, generator)[0]

    def estimate_log_likelihood(self, generator: np.random.Generator) -> tuple[float, float]:
        """Return a particle estimate of log p(y | u), and its variance."""
        return estimate_log_likelihood(self.system, self.chain, self.observations, generator)
