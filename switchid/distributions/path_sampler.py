"""The Markov kernel on the modes of a traced model, given its continuous sites.

Other sites, such as a second sensor or a `pyro.factor`, may depend on the modes. The target is::

    p(s | y, u) g(s)

If g(s) is a product of factors g[t](s[t]), these are absorbed into the transition weights, and the
CPF-AS sweep remains exact. For any other dependence, Metropolis-Hastings updates of segments
evaluate the whole model, about T times per sweep. The sweep cannot serve as their proposal,
because ancestor sampling is not known to be reversible when the states are integrated out.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from pyro.distributions.util import scale_and_mask
from torch.distributions import Independent

from switchid.core.containers import read_signals
from switchid.core.random import create_generator
from switchid.core.torch_utils import to_array
from switchid.core.types import Array
from switchid.distributions.mode_sweep import ModeSweep
from switchid.distributions.sites import ModelSites, Site
from switchid.transitions.chain import Chain

# Traces the model at the current continuous values, with the given (T,) mode sequence.
type PathTracer = Callable[[Array], ModelSites]

# Log densities that agree to float32 precision count as equal.
_are_close = partial(np.allclose, rtol=1e-6, atol=1e-6)


class _PathTerms(NamedTuple):
    """Everything in one trace that could depend on the mode sequence.

    Attributes
    ----------
    step_log_probs : (T,)
        The log densities of the other sites that have a time axis.
    remaining_log_prob : float
        The log density of the other sites that have none.
    parameters : list of arrays
        The inputs, the matrices and the observed value of the outputs.
    """

    step_log_probs: Array
    remaining_log_prob: float
    parameters: list[Array]

    @classmethod
    def from_sites(cls, sites: ModelSites) -> _PathTerms:
        outputs = sites.observed["fn"]
        sample_count = outputs.event_shape[0]
        step_log_probs, remaining_log_prob = np.zeros(sample_count), 0.0
        for site in sites.others.values():
            log_probs = _compute_elementwise_log_probs(site)
            if sample_count in log_probs.shape:
                log_probs = np.moveaxis(log_probs, log_probs.shape.index(sample_count), 0)
                step_log_probs += log_probs.reshape(sample_count, -1).sum(1)
            else:
                remaining_log_prob += log_probs.sum()
        y = read_signals(sites.observed["value"], "y", "y")[0]
        parameters = [y, *map(to_array, (outputs.u, *outputs.matrices))]
        return cls(step_log_probs, remaining_log_prob, parameters)


def _compute_elementwise_log_probs(site: Site) -> Array:
    distribution = site["fn"]
    if site["mask"] is None and isinstance(site["scale"], int | float):
        while isinstance(distribution, Independent):
            distribution = distribution.base_dist
    log_probs = distribution.log_prob(site["value"])
    return to_array(scale_and_mask(log_probs, site["scale"], site["mask"]))


class PathSampler:
    """Samples the modes of a `SwitchingLinear` model at fixed values of its continuous sites.

    Parameters
    ----------
    trace_path : PathTracer
    path : (T,)
        Any mode sequence.
    n_particles : int
    is_factorized : bool or None
        Whether g(s) is a product over time steps. None tests it on constant and random paths.

    Attributes
    ----------
    is_factorized : bool
        Becomes False as soon as a sampled path contradicts it.
    """

    def __init__(
        self, trace_path: PathTracer, path: Array, n_particles: int, is_factorized: bool | None
    ) -> None:
        self._trace_path, sites = trace_path, trace_path(path)
        self._has_other_sites, self._terms = bool(sites.others), _PathTerms.from_sites(sites)
        self._sweep = ModeSweep.from_sites(sites, n_particles)
        self._prior = self._sweep.chain
        mode_count, sample_count = len(self._prior.log_initial), len(path)
        self._log_factors = np.zeros((mode_count, sample_count))
        self.is_factorized = is_factorized is not False
        if not self.is_factorized:
            return
        test_paths = []
        if is_factorized is None or self._terms.step_log_probs.any():
            test_paths = [np.full(sample_count, mode) for mode in range(mode_count)]
        if is_factorized is None:
            test_paths.append(create_generator(0, "cpfas").integers(mode_count, size=sample_count))
        test_terms = [_PathTerms.from_sites(trace_path(test_path)) for test_path in test_paths]
        for mode, terms in enumerate(test_terms[:mode_count]):
            self._log_factors[mode] = terms.step_log_probs
        self.is_factorized = bool(np.isfinite(self._log_factors).all()) and all(
            map(self._matches_factors, [path, *test_paths], [self._terms, *test_terms])
        )
        if self.is_factorized and self._log_factors.any():
            weighted_chain = Chain(
                self._prior.log_initial + self._log_factors[:, 0],
                np.ascontiguousarray(self._prior.log_transition + self._log_factors.T[:, None]),
            )
            self._sweep = replace(self._sweep, chain=weighted_chain)

    def _matches_factors(self, path: Array, terms: _PathTerms) -> bool:
        return bool(
            np.isfinite(terms.remaining_log_prob)
            and _are_close(terms.remaining_log_prob - self._terms.remaining_log_prob, 0.0)
            and _are_close(terms.step_log_probs, self._log_factors[path, np.arange(len(path))])
            and all(
                np.array_equal(actual, expected, equal_nan=True)
                for actual, expected in zip(terms.parameters, self._terms.parameters)
            )
        )

    def sample_path(self, reference: Array | None, generator: np.random.Generator) -> Array:
        """Return the (T,) successor of `reference`. None selects a path of high probability."""
        path = self._sweep.sample_path(reference, generator)
        if self.is_factorized and self._has_other_sites:
            terms = _PathTerms.from_sites(self._trace_path(path))
            self.is_factorized = self._matches_factors(path, terms)
        if self.is_factorized:
            return path
        return self._run_metropolis_sweep(path if reference is None else reference, generator)

    def _run_metropolis_sweep(self, path: Array, generator: np.random.Generator) -> Array:
        """Update one segment per time step. The segment lengths are log-uniform."""
        mode_count, sample_count = self._log_factors.shape
        if mode_count == 1:
            return path
        log_prior, log_likelihood = self._evaluate_path(path)
        for start in range(sample_count):
            segment = slice(start, start + int((sample_count + 1) ** generator.random()))
            is_symmetric = generator.random() < 0.5
            propose_path = self._swap_modes if is_symmetric else self._resample_from_prior
            proposal = propose_path(path, segment, generator)
            if np.array_equal(proposal, path):
                continue
            proposed_log_prior, proposed_log_likelihood = self._evaluate_path(proposal)
            if proposed_log_prior == -np.inf:
                continue
            log_ratio = proposed_log_likelihood - log_likelihood
            if is_symmetric:
                log_ratio += proposed_log_prior - log_prior
            # An initial path of probability zero performs a random walk until it is feasible.
            if log_likelihood == -np.inf or log_ratio > -generator.exponential():
                path, log_prior, log_likelihood = (
                    proposal,
                    proposed_log_prior,
                    proposed_log_likelihood,
                )
        return path

    def _swap_modes(self, path: Array, segment: slice, generator: np.random.Generator) -> Array:
        """Exchange the first mode of `segment` and a random other mode, within `segment`."""
        mode_count, first = len(self._log_factors), path[segment.start]
        second = (first + generator.integers(1, mode_count)) % mode_count
        permutation, proposal = np.arange(mode_count), path.copy()
        permutation[[first, second]] = second, first
        proposal[segment] = permutation[path[segment]]
        return proposal

    def _resample_from_prior(
        self, path: Array, segment: slice, generator: np.random.Generator
    ) -> Array:
        """Draw `segment` from the chain, given the other modes. This respects zero transitions."""
        log_mask = np.where(np.arange(len(self._log_factors))[:, None] == path, 0.0, -np.inf)
        log_mask[:, segment] = 0.0
        return self._prior.sample_posterior(log_mask, generator).astype(np.int64)

    def _evaluate_path(self, path: Array) -> tuple[float, float]:
        """Return log p(path), and the log density of all other sites given `path`."""
        sites = self._trace_path(path)
        with torch.no_grad():
            log_prior, *log_likelihoods = (
                float(_compute_elementwise_log_probs(site).sum())
                for site in (sites.chain, sites.observed, *sites.others.values())
            )
        return log_prior, sum(log_likelihoods)
