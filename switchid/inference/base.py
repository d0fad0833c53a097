"""The inference interface of a switched model. Every model method is built on it."""

from abc import ABC, abstractmethod

import numpy as np

from switchid.core.results import Filtered, Simulation, Smoothed
from switchid.core.types import Array


class Engine[State](ABC):
    """Inference for one record at fixed parameters, on float64 NumPy arrays.

    `y` is (T, outputs) and `u` is (T, inputs), both C-contiguous, with NaN where missing.
    `labels` is (T,), with -1 where the mode is unknown. No method modifies its arguments.

    A filter state summarizes the samples so far, in memory that does not grow with their number.
    It is immutable, so a rejected update leaves a stream unchanged, and one state can start many
    forecasts.
    """

    n_modes: int

    @abstractmethod
    def initialize_filter(self) -> State:
        """Return the filter state before the first sample of a record."""

    @abstractmethod
    def filter_samples(self, state: State, y: Array, u: Array, /) -> tuple[State, Filtered]:
        """Filter the next samples. The result does not depend on how a record is split up."""

    @abstractmethod
    def smooth_samples(self, y: Array, u: Array, labels: Array | None = None) -> Smoothed:
        """Smooth a whole record."""

    @abstractmethod
    def decode_modes(self, y: Array, u: Array, labels: Array | None = None) -> Array:
        """Return the most probable mode sequence, (T,)."""

    @abstractmethod
    def sample_future(
        self,
        state: State,
        u: Array,
        n_samples: int,
        generator: np.random.Generator,
        /,
        modes: Array | None = None,
        noise: bool = True,
    ) -> Simulation:
        """Draw trajectories of the samples that follow `state`.

        Parameters
        ----------
        u : (T, inputs), the future inputs
        n_samples : the number of trajectories
        modes : (T,), a fixed mode sequence; None draws one per trajectory
        noise : whether to draw the state and output noise

        Returns
        -------
        Arrays with a leading axis of `n_samples`. A trajectory holds NaN or infinity from the
        time step at which it diverges, and the caller reports that.
        """

    def predict_future_moments(
        self, state: State, u: Array, /
    ) -> tuple[Array | None, Array | None]:
        """Return the exact mode probabilities, (T, K), and mean outputs, (T, outputs).

        Each is None if it has no closed form. A forecast then averages its trajectories.
        """
        return None, None

    def predict_mode_moments(self, y: Array, u: Array) -> tuple[Array, Array]:
        """Return the one-step moments given each mode, for a model without states.

        Returns
        -------
        means : (K, outputs, T)
        covariances : (1 or T, K, outputs, outputs)
        """
        raise NotImplementedError("With states, the moments depend on the earlier modes too.")

    def compute_log_likelihood(self, y: Array, u: Array) -> float:
        """Return log p(y | u) of a whole record."""
        _, filtered = self.filter_samples(self.initialize_filter(), y, u)
        return float(filtered.log_likelihoods.sum())
