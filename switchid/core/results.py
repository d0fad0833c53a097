"""Result types. Engines fill them with arrays, and models with the user's container type."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from switchid.core.errors import InputError
from switchid.core.types import Array


@dataclass
class Filtered[Values = Array]:
    """Causal estimates: each depends on no later sample.

    Attributes
    ----------
    mode_probs : (T, K)
        p(s[t] | y[0..t]).
    predicted_probs : (T, K)
        p(s[t] | y[0..t-1]).
    prediction : (T, outputs)
        The mean of y[t] given y[0..t-1].
    prediction_cov : (T, outputs, outputs), or (T,) for a one-dimensional `y`
    residuals : (T, outputs)
        `y` minus `prediction`.
    log_likelihoods : (T,)
        log p(y[t] | y[0..t-1]), or zero for a sample that is not in the likelihood.
    states : (T, states) or None
        The mean state given y[0..t]; None for a model without states.
    """

    mode_probs: Values
    predicted_probs: Values
    prediction: Values
    prediction_cov: Values
    residuals: Values
    log_likelihoods: Values
    states: Values | None = None


@dataclass
class Smoothed[Values = Array]:
    """Estimates given the whole record.

    Attributes
    ----------
    mode_probs : (T, K)
    modes : (T,)
        The most probable mode of each sample.
    states : (T, states) or None
        The mean state; None for a model without states.
    """

    mode_probs: Values
    modes: Values
    states: Values | None = None
    compute_state_covs: Callable[[], Values] | None = field(default=None, repr=False)

    @cached_property
    def state_covs(self) -> Values | None:
        """The (T, states, states) covariances, computed on first use; None without states."""
        return None if self.compute_state_covs is None else self.compute_state_covs()


@dataclass
class Simulation[Values = Array]:
    """A simulated record. An engine returns several, along a leading axis.

    Attributes
    ----------
    y : (T, outputs), or (T,) for one output
    modes : (T,)
    states : (T, states) or None
    """

    y: Values
    modes: Values
    states: Values | None = None


@dataclass
class Forecast[Values = Array]:
    """The predictive distribution of future outputs.

    Attributes
    ----------
    mean : (steps, outputs)
    mode_probs : (steps, K)
    samples : (draws, steps, outputs)
        The sampled trajectories that did not diverge.
    diverged_fraction : float
        The fraction of the `n_samples` trajectories that diverged and were excluded.
    """

    mean: Values
    mode_probs: Values
    samples: Values
    diverged_fraction: float
    _draws: Array = field(repr=False)
    _wrap_output: Callable[[Array], Values] = field(repr=False)

    @cached_property
    def median(self) -> Values:
        """The (steps, outputs) median of `samples`."""
        return self._wrap_output(np.median(self._draws, axis=0))

    def interval(self, level: float = 0.9) -> tuple[Values, Values]:
        """Compute the central prediction interval of each step.

        Parameters
        ----------
        level : float
            The probability inside the interval, between 0 and 1.

        Returns
        -------
        low, high : (steps, outputs)
        """
        if not isinstance(level, float | np.floating) or not 0 < level < 1:
            raise InputError(f"level must be between 0 and 1, such as 0.9; got {level!r}.")
        # Weibull plotting positions give the nominal coverage for any number of draws.
        low, high = np.quantile(
            self._draws, [(1 - level) / 2, (1 + level) / 2], axis=0, method="weibull"
        )
        return self._wrap_output(low), self._wrap_output(high)
