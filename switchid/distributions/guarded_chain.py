"""A chain whose transition probabilities are a user's function of the past samples::

    p(s[t] = j | s[t-1] = i, past) = softmax(logits(past_y, past_u)[i])[j]

Given the outputs it is a time-varying Markov chain, so inference remains exact. Where a past value
is missing, the last transition matrix is held. Before a record has one, the mode is drawn from the
initial distribution.
"""

from collections.abc import Callable
from typing import NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike
from pyro.distributions import constraints
from torch import Tensor

from switchid.core.errors import InputError
from switchid.core.global_state import pyro_lock
from switchid.core.limits import MAX_LAG, check_limit
from switchid.core.results import Simulation
from switchid.core.torch_utils import seed_torch, to_array
from switchid.core.types import Array
from switchid.core.validation import format_value, parse_count
from switchid.distributions.base import SequenceDistribution, Shape
from switchid.distributions.emission import (
    MAX_INFERRED_OUTPUTS,
    MIXING_TEST_VALUES,
    Emission,
    SiteCache,
)
from switchid.distributions.emission_checks import (
    ARGUMENT_ERRORS,
    SampleMixingError,
    disable_validation,
)
from switchid.distributions.emission_inference import EmissionEngine
from switchid.distributions.lagged_samples import LaggedSamples, stack_lags
from switchid.distributions.markov_chain import MarkovChain
from switchid.inference.regression import FilterState, Window

type LogitsFunction = Callable[[Tensor, Tensor], Tensor]

_TEMPLATE = """
    def logits(past_y, past_u):  # the emission's arguments
        return intercepts + slopes * past_y[..., 0, 0, None, None]  # (..., K, K)

    chain = si.GuardedChain(logits, duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)"""


class GuardedChain(SequenceDistribution):
    """A sequence of `duration` modes whose transitions depend on the past outputs and inputs::

        s[0] ~ Categorical(initial_probs)
        s[t] ~ Categorical(logits=logits(past_y, past_u)[s[t - 1]])

    The modes and the outputs depend on each other, so the chain is an argument of
    `SwitchingRegression`, and not a sample site.

    Parameters
    ----------
    logits : callable
        Maps the emission's arguments `past_y`, (..., lags, outputs), and `past_u`,
        (..., lags + 1, inputs), to (..., K, K) logits, from the row's mode to the column's.
        A logit of -inf forbids a transition.
    duration : int
        The sequence length, T.
    initial_probs : array_like, shape (K,), default uniform
    """

    def __init__(
        self,
        logits: LogitsFunction,
        duration: int,
        *,
        initial_probs: Tensor | ArrayLike | None = None,
    ) -> None:
        if not callable(logits):
            raise InputError(
                f"logits must be a function; got {format_value(logits)}. For a tensor, use "
                f"MarkovChain(logits=).\n{_TEMPLATE}"
            )
        self.function, self.initial_probs = logits, initial_probs
        self.duration = parse_count(duration, "duration")
        super().__init__(torch.Size(), torch.Size([self.duration]), validate_args=False)

    def reject_site(self) -> NoReturn:
        """Raise the error for any use other than in `SwitchingRegression`."""
        raise InputError(
            "A GuardedChain is supported only as the first argument of SwitchingRegression:\n"
            f"{_TEMPLATE}\n\nWith SwitchingLinear, compute MarkovChain(logits=) from u. For guards "
            'on a hidden state, use fit_state_space(switch_on=["states"]).'
        )

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> constraints.Constraint:
        self.reject_site()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        self.reject_site()

    def log_prob(self, value: Tensor) -> Tensor:
        self.reject_site()


class GuardedEmission:
    """The transitions of a `GuardedChain` with the emission that shares their arguments.

    `build_emission` takes the number of modes. The other parameters are those of
    `SwitchingRegression`.

    Attributes
    ----------
    emission : Emission
    unit_chain : MarkovChain
        The chain if all past values are 1. It holds the initial distribution.
    """

    def __init__(
        self,
        chain: GuardedChain,
        u: Tensor,
        lags: int,
        n_outputs: int | None,
        build_emission: Callable[[int], Emission],
    ) -> None:
        self._function, self._site_cache, lags = (
            chain.function,
            SiteCache(),
            parse_count(lags, "lags", 0),
        )
        check_limit(lags, MAX_LAG, "lags", "Reduce lags.")
        past_u = u.new_ones(1, lags + 1, u.shape[-1])
        self.n_modes = self._find_mode_count(past_u, n_outputs)
        self.emission = build_emission(self.n_modes)
        if self.emission.batch_shape or u.ndim > 2:
            raise InputError(
                "A GuardedChain needs unbatched u and parameters; got u of shape "
                f"{tuple(u.shape)} and an emission of batch shape "
                f"{tuple(self.emission.batch_shape)}. Use Predictive(parallel=False)."
            )
        values = u.new_tensor(MIXING_TEST_VALUES)[:, None, None]
        past_y = u.new_ones(1, lags, self.emission.n_outputs)
        log_transition = self.compute_log_transition(past_y, past_u)
        with torch.no_grad():
            batched = self.compute_log_transition(values * past_y, values * past_u)
        if not torch.allclose(
            batched[:: len(values) - 1].exp(), log_transition.exp(), 1e-4, 1e-6, True
        ):
            raise SampleMixingError(
                "logits mixes samples: its result for one sample changes with the other samples "
                "in the leading axis of past_y and past_u. Reduce only over the last two axes."
            )
        initial_probs = chain.initial_probs
        if initial_probs is None:
            initial_probs = log_transition.new_full((self.n_modes,), 1 / self.n_modes)
        self.unit_chain = MarkovChain(
            logits=log_transition[0].nan_to_num(0.0, 0.0, -torch.inf),
            duration=chain.duration,
            initial_probs=initial_probs,
        )

    def _find_mode_count(self, past_u: Tensor, n_outputs: int | None) -> int:
        first_error = None
        for width in [n_outputs] if n_outputs else range(1, MAX_INFERRED_OUTPUTS + 1):
            try:
                with self._site_cache:
                    logits = self._function(past_u.new_ones(1, past_u.shape[1] - 1, width), past_u)
                return torch.as_tensor(logits).shape[-1]
            except (*ARGUMENT_ERRORS, TypeError) as error:
                first_error = first_error or error
        raise InputError(
            f"logits fails on past_y and past_u: {first_error}\n{_TEMPLATE}"
        ) from first_error

    def compute_log_transition(self, past_y: Tensor, past_u: Tensor) -> Tensor:
        """Return the (samples, K, K) float64 log transition probabilities."""
        expected = len(past_u), self.n_modes, self.n_modes
        try:
            with pyro_lock, self.emission.scope(), self._site_cache:
                logits = torch.as_tensor(self._function(past_y, past_u))
        except ARGUMENT_ERRORS as error:
            raise InputError(
                f"logits fails on past_y of shape {tuple(past_y.shape)} and past_u of shape "
                f"{tuple(past_u.shape)}: {error}\n{_TEMPLATE}"
            ) from error
        if logits.shape not in (expected, expected[1:]):
            raise InputError(
                f"logits returned shape {tuple(logits.shape)}; expected {expected}.\n{_TEMPLATE}"
            )
        return logits.double().log_softmax(-1).expand(expected)

    def compute_held_transitions(
        self, samples: LaggedSamples, offsets: Array | None = None, previous: Tensor | None = None
    ) -> Tensor:
        """Return the (T, K, K) log transitions into `samples`, built with `for_prediction`.

        `offsets` holds the first sample of each record, then T. `previous`, (K, K), is the matrix
        that is held before the first complete sample.
        """
        past_mask = samples.past_mask.cpu().numpy()
        if previous is None:
            previous = self.unit_chain.log_initial.expand(self.n_modes, -1)
        if not past_mask.any():
            return previous.expand(len(past_mask), -1, -1)
        values = self.compute_log_transition(samples.past_y, samples.past_u)
        if values.isnan().any():
            raise InputError("logits returned NaN, +inf, or a row that is entirely -inf.")
        is_updated = past_mask.copy()
        is_updated[0 if offsets is None else offsets[:-1]] = True
        times = np.maximum.accumulate(np.arange(len(past_mask)) * is_updated)
        return torch.cat([values, previous[None].to(values)])[np.where(past_mask[times], times, -1)]

    def build_chain(self, samples: LaggedSamples, offsets: Array | None = None) -> MarkovChain:
        """Return the chain given the outputs. See `compute_held_transitions` for the arguments."""
        return MarkovChain(
            logits=self.compute_held_transitions(samples, offsets)[1:],
            duration=len(samples.y),
            initial_probs=self.unit_chain.log_initial.exp(),
            validate_args=False,
        )

    @torch.no_grad()
    def simulate_records(
        self,
        previous_modes: Tensor | None,
        draw_count: int,
        y: Tensor,
        u: Tensor,
        noise: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Draw modes and outputs in turn.

        Parameters
        ----------
        previous_modes : (draw_count,), or None at the start of a record
        y : (lags, outputs), the outputs before the first simulated sample
        u : (lags + T, inputs)

        Returns
        -------
        modes : (draw_count, T)
        y : (draw_count, T, outputs). A draw is NaN from the sample at which it diverges.
        """
        emission, draws = self.emission, torch.arange(draw_count, device=u.device)
        emission.check_no_mixing()
        past_y, modes, paths, steps = y.flip(0).expand(draw_count, -1, -1), previous_modes, [], []
        generate_outputs = emission.sample_outputs if noise else emission.compute_means
        with disable_validation():
            for inputs in stack_lags(u, emission.lags)[emission.lags :]:
                past_u = inputs.expand(draw_count, -1, -1)
                if modes is None:
                    log_probs = self.unit_chain.log_initial.expand(draw_count, -1)
                else:
                    log_probs = self.compute_log_transition(past_y, past_u)[draws, modes]
                paths.append(
                    modes := (log_probs - torch.empty_like(log_probs).exponential_().log()).argmax(
                        -1
                    )
                )
                outputs = generate_outputs(past_y, past_u)[draws, modes].to(u.dtype)
                steps.append(outputs.masked_fill(log_probs.isnan().any(-1, True), torch.nan))
                newest = outputs.nan_to_num(1.0, 1.0, 1.0)[:, None]
                past_y = torch.cat([newest, past_y], 1)[:, : emission.lags]
        outputs = torch.stack(steps, 1)
        has_diverged = (~outputs.isfinite()).any(-1, True).cumsum(1) > 0
        return torch.stack(paths, 1), outputs.masked_fill(has_diverged, torch.nan)


class GuardedEmissionEngine(EmissionEngine):
    """Inference with a `GuardedEmission`. The filter state holds the last transition matrix."""

    def __init__(self, guarded: GuardedEmission, reference: Tensor) -> None:
        super().__init__(guarded.emission, guarded.unit_chain.to_chain(), reference)
        self._guarded = guarded

    @torch.no_grad()
    def compute_log_transition(self, window: Window) -> Array:
        last = window.last_features
        previous = None if last is None else torch.from_numpy(last).reshape(self.n_modes, -1)
        samples = self._build_samples(window, for_prediction=True)
        values = self._guarded.compute_held_transitions(samples, previous=previous)
        return np.array(to_array(values), order="C")

    def compute_step_transitions(self, index: int, past_y: Tensor, past_u: Tensor) -> Tensor:
        return self._guarded.compute_log_transition(past_y, past_u).exp().to(past_y)

    def find_last_features(self, window: Window) -> Array:
        return self.compute_log_transition(window)[-1].flatten()

    def sample_future(
        self,
        state: FilterState,
        u: Array,
        n_samples: int,
        generator: np.random.Generator,
        modes: Array | None = None,
        noise: bool = True,
    ) -> Simulation:
        if modes is not None:
            return super().sample_future(state, u, n_samples, generator, modes, noise)
        past_y, past_u = self.get_complete_history(state, u.shape[1])
        previous = None
        if state.sample_count:
            sources = generator.choice(self.n_modes, n_samples, p=np.exp(state.log_probs))
            previous = torch.from_numpy(sources).to(self._reference.device)
        signals = self.to_tensor(past_y), self.to_tensor(np.concatenate((past_u, u)))
        with seed_torch(generator):
            paths, y = self._guarded.simulate_records(previous, n_samples, *signals, noise)
        return Simulation(to_array(y), paths.cpu().numpy())

    def predict_future_moments(self, state: FilterState, u: Array) -> tuple[None, None]:
        return None, None
