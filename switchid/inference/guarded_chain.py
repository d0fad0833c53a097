"""The distribution of modes whose guards depend on the hidden state.

This is the recurrent switching linear system of Linderman et al. (2017). Given the modes, the
states are no longer Gaussian. `kernels.state_guards` approximates them by their moments.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from switchid.core.types import Array
from switchid.inference.observations import LinearSystem, Observations, build_path_block
from switchid.kernels.guarded_paths import approximate_guard_factors
from switchid.kernels.guards import ANY_SOURCE
from switchid.kernels.state_guards import StateGuards
from switchid.transitions.chain import Chain


@dataclass(frozen=True)
class StateGuardedChain(Chain):
    """A chain of T samples whose transition probabilities come from `guards`.

    `log_transition` is 0 where a transition is possible and -inf elsewhere, so the inherited
    methods for exact inference do not apply.
    """

    guards: StateGuards = field(kw_only=True)

    @classmethod
    def from_guards(cls, log_initial: Array, guards: StateGuards) -> StateGuardedChain:
        support = np.isfinite(guards.log_base).any(0)
        for source, target in zip(guards.sources, guards.targets):
            support[slice(None) if source == ANY_SOURCE else source, target] = True
        return cls(log_initial, np.where(support, 0.0, -np.inf)[None], guards=guards)

    def exclude_mode(self, mode: int) -> StateGuardedChain:
        """Remove the guards into `mode`, and censor it in the base matrix."""
        guards, is_kept = self.guards, self.guards.targets != mode
        base = Chain(self.log_initial, guards.log_base).exclude_mode(mode)
        kept = StateGuards(
            guards.sources[is_kept],
            guards.targets[is_kept],
            guards.state_coefficients[is_kept],
            guards.widths[is_kept],
            np.ascontiguousarray(guards.offsets[:, is_kept]),
            guards.missing_mask,
            base.log_transition,
        )
        return self.from_guards(base.log_initial, kept)


def slice_guards(chain: Chain, start: int, stop: int) -> StateGuards | None:
    """Return the guards of the transitions into these samples, or None for a Markov chain."""
    if not isinstance(chain, StateGuardedChain):
        return None
    guards = chain.guards
    return guards._replace(
        offsets=guards.offsets[start:stop], missing_mask=guards.missing_mask[start:stop]
    )


class GuardFactors(NamedTuple):
    """The Gaussian approximation of the guards along one mode sequence.

    Attributes
    ----------
    sqrt_information : (T, G, n + 1), on z[t] from s[t+1]; None for a Markov chain
    log_likelihood : log p(y, s | u) without the records' first modes; NaN for a Markov chain
    """

    sqrt_information: Array | None
    log_likelihood: float


def compute_guard_factors(
    system: LinearSystem, chain: Chain, observations: Observations, path: Array
) -> GuardFactors:
    """Approximate the guards of `chain` along `path`, (T,) int64."""
    if not isinstance(chain, StateGuardedChain):
        return GuardFactors(None, np.nan)
    n, start_mask = system.n_states, observations.start_mask
    layout = build_path_block(system, observations, path, slice(None))
    factors = np.zeros((len(path), len(chain.guards.targets), n + 1))
    log_likelihood = approximate_guard_factors(
        *system.get_static_sizes(),
        layout.matrices,
        layout.samples,
        start_mask,
        chain.guards,
        system.allocate_observation_cache(),
        np.empty((system.n_modes, n, n + 1)),
        np.empty(system.n_modes),
        factors,
    )
    return GuardFactors(factors, log_likelihood)
