"""Inference in a state-space model with guards, whose chain depends on the record's inputs."""

from typing import NamedTuple

import numpy as np

from switchid.core.results import Filtered, Simulation, Smoothed
from switchid.core.types import Array
from switchid.inference.base import Engine
from switchid.inference.linear import LinearEngine, ParticleFilterState
from switchid.inference.observations import LinearSystem
from switchid.state_space.guard_features import GuardFeatures
from switchid.transitions.chain import Chain
from switchid.transitions.feature_dependent import hold_last_features
from switchid.transitions.guards import GuardedTransitions


class GuardedFilterState(NamedTuple):
    """The particle filter, with what the guards need of the past.

    Attributes
    ----------
    u : (at most lags, inputs), the most recent inputs
    last_values : (input terms, 1), the last complete values of the input terms, or NaN
    """

    particles: ParticleFilterState
    u: Array
    last_values: Array


class GuardedEngine(Engine[GuardedFilterState]):
    """A `LinearEngine` whose chain is rebuilt for the samples of each call."""

    def __init__(
        self,
        system: LinearSystem,
        transitions: GuardedTransitions,
        features: GuardFeatures,
        n_particles: int | None,
        generator: np.random.Generator,
    ) -> None:
        self.system, self.transitions, self.features = system, transitions, features
        self.n_modes = system.n_modes
        chain = self.build_chain(np.zeros((1, system.n_inputs)))
        self._engine = LinearEngine(system, chain, n_particles, generator)

    def build_chain(self, u: Array) -> Chain:
        """Return the chain of a whole record with the (T, inputs) `u`."""
        return self.features.build_chain(self.transitions, self.features.evaluate_inputs(u))

    def _select_record(self, u: Array) -> LinearEngine:
        self._engine.chain, self._engine.chain_start = self.build_chain(u), 0
        return self._engine

    def _continue_record(self, state: GuardedFilterState, u: Array) -> GuardedFilterState:
        """Give the engine the chain of the inputs after `state`, and return their history."""
        inputs = np.concatenate((state.u, u))
        values = self.features.evaluate_inputs(inputs)[:, len(state.u) :]
        values = np.hstack((state.last_values, values))
        self._engine.chain = self.features.build_chain(self.transitions, values)
        self._engine.chain_start = state.particles.sample_count - 1
        recent = inputs[max(len(inputs) - self.features.lags, 0) :].copy()
        return state._replace(u=recent, last_values=hold_last_features(values)[:, -1:].copy())

    def initialize_filter(self) -> GuardedFilterState:
        return GuardedFilterState(
            self._engine.initialize_filter(),
            np.empty((0, self.system.n_inputs)),
            np.full((len(self.features.input_terms), 1), np.nan),
        )

    def filter_samples(
        self, state: GuardedFilterState, y: Array, u: Array
    ) -> tuple[GuardedFilterState, Filtered]:
        history = self._continue_record(state, u)
        particles, filtered = self._engine.filter_samples(state.particles, y, u)
        return history._replace(particles=particles), filtered

    def compute_log_likelihood(self, y: Array, u: Array) -> float:
        return self._select_record(u).compute_log_likelihood(y, u)

    def smooth_samples(self, y: Array, u: Array, labels: Array | None = None) -> Smoothed:
        return self._select_record(u).smooth_samples(y, u, labels)

    def decode_modes(self, y: Array, u: Array, labels: Array | None = None) -> Array:
        return self._select_record(u).decode_modes(y, u, labels)

    def sample_future(
        self,
        state: GuardedFilterState,
        u: Array,
        n_samples: int,
        generator: np.random.Generator,
        modes: Array | None = None,
        noise: bool = True,
    ) -> Simulation:
        self._continue_record(state, u)
        return self._engine.sample_future(state.particles, u, n_samples, generator, modes, noise)

    def predict_future_moments(
        self, state: GuardedFilterState, u: Array
    ) -> tuple[Array | None, Array | None]:
        self._continue_record(state, u)
        return self._engine.predict_future_moments(state.particles, u)
