"""The inference engine of a switching regression whose emission is a user's torch function."""

import numpy as np
import torch
from torch import Tensor

from switchid.core.errors import InputError
from switchid.core.results import Simulation
from switchid.core.threads import split_range
from switchid.core.torch_utils import seed_torch, to_array
from switchid.core.types import Array
from switchid.distributions.emission import Emission
from switchid.distributions.lagged_samples import LaggedSamples
from switchid.inference.regression import FilterState, RegressionEngine, Window
from switchid.transitions.chain import Chain

# Samples per call of an emission. This bounds the memory that a neural network allocates.
EMISSION_BLOCK_SIZE = 2**15


def compute_emission_log_likelihoods(emission: Emission, samples: LaggedSamples) -> Array:
    """Return log p(y[t] | past, mode), (K, T), with 0 for samples outside ``valid_mask``."""
    emission.check_no_mixing()
    log_likelihoods = np.zeros((emission.n_modes, len(samples.y)))
    valid_mask = samples.valid_mask.cpu().numpy()
    with torch.no_grad():
        for block in split_range(len(valid_mask), EMISSION_BLOCK_SIZE):
            if valid_mask[block].any():
                densities = emission.compute_log_densities(samples.select_samples(block))
                log_likelihoods[:, block] = to_array(densities.T)
    log_likelihoods[:, ~valid_mask] = 0.0
    if not (log_likelihoods < np.inf).all():
        mode, index = np.argwhere(~(log_likelihoods < np.inf))[0]
        raise InputError(
            f"emission returned the log density {log_likelihoods[mode, index]} in mode {mode}."
        )
    return log_likelihoods


class EmissionEngine(RegressionEngine):
    """Inference with `emission`, whose arguments have the dtype and the device of `reference`."""

    def __init__(self, emission: Emission, chain: Chain, reference: Tensor) -> None:
        emission.check_no_mixing()
        self.emission, self.chain, self._reference = emission, chain, reference
        self.n_modes, self.lags = emission.n_modes, emission.lags
        self.log_initial = chain.log_initial

    def to_tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self._reference)

    def _build_samples(self, window: Window, for_prediction: bool = False) -> LaggedSamples:
        y, u = self.to_tensor(window.y), self.to_tensor(window.u)
        samples = LaggedSamples.from_signals(y, u, self.lags, for_prediction=for_prediction)
        return samples.select_samples(slice(window.context_length, None))

    def _slice_log_transition(self, start_index: int, sample_count: int) -> Array:
        log_transition = self.chain.log_transition
        if len(log_transition) == 1:
            return log_transition
        return log_transition[start_index : start_index + sample_count]

    def build_future_chain(self, state: FilterState, sample_count: int) -> Chain:
        log_transition = self._slice_log_transition(state.sample_count, sample_count)
        return self.continue_chain(state, log_transition)

    def compute_mode_log_likelihoods(self, window: Window) -> Array:
        return compute_emission_log_likelihoods(self.emission, self._build_samples(window))

    def compute_log_transition(self, window: Window) -> Array:
        return self._slice_log_transition(window.start_index, len(window.y) - window.context_length)

    def compute_step_transitions(self, index: int, past_y: Tensor, past_u: Tensor) -> Tensor:
        """Return the (N, K, K) transitions into sample `index`, for N arguments of the emission."""
        transition = self.to_tensor(np.exp(self._slice_log_transition(index, 1)))
        return transition.expand(len(past_y), -1, -1)

    def compute_moments(self, window: Window) -> tuple[Array, Array]:
        samples = self._build_samples(window, for_prediction=True)
        past_mask, output_count = samples.past_mask.cpu().numpy(), self.emission.n_outputs
        means = np.full((len(past_mask), self.n_modes, output_count), np.nan)
        covariances = np.full((*means.shape, output_count), np.nan)
        for block in split_range(len(past_mask), EMISSION_BLOCK_SIZE):
            if past_mask[block].any():
                past = samples.past_y[block], samples.past_u[block]
                means[block], covariances[block] = self.emission.compute_moments(*past)
        means[~past_mask] = np.nan
        return np.ascontiguousarray(means.transpose(1, 2, 0)), covariances

    def get_complete_history(self, state: FilterState, n_inputs: int) -> tuple[Array, Array]:
        """Return the result of `get_history`, which must have no missing value."""
        past_y, past_u = self.get_history(state, self.emission.n_outputs, n_inputs)
        if np.isnan(past_y).any() or np.isnan(past_u).any():
            raise InputError(
                f"The last {self.lags} sample(s) of the history contain a missing value. "
                f"Truncate the history so that it ends with {self.lags} complete sample(s)."
            )
        return past_y, past_u

    def sample_future(
        self,
        state: FilterState,
        u: Array,
        n_samples: int,
        generator: np.random.Generator,
        modes: Array | None = None,
        noise: bool = True,
    ) -> Simulation:
        past_y, past_u = self.get_complete_history(state, u.shape[1])
        if modes is None:
            chain = self.build_future_chain(state, len(u))
            paths = chain.sample_prior(n_samples, len(u), generator)
        else:
            paths = np.tile(modes, (n_samples, 1))
        initial_y = self.to_tensor(past_y[:, None])
        inputs = self.to_tensor(np.concatenate((past_u, u))[:, None])
        with seed_torch(generator):
            mode_tensor = torch.from_numpy(paths.T).to(self._reference.device)
            y = self.emission.simulate_outputs(mode_tensor, initial_y, inputs, noise)
        return Simulation(to_array(y.transpose(0, 1)), paths)

    def predict_future_moments(
        self, state: FilterState, u: Array
    ) -> tuple[Array | None, Array | None]:
        probs = self.build_future_chain(state, len(u)).compute_marginals(len(u))
        if self.lags:
            return probs, None
        missing_y = np.full((len(u), self.emission.n_outputs), np.nan)
        means, _ = self.compute_moments(Window(missing_y, u))
        return probs, np.einsum("tk,kpt->tp", probs, means) if np.isfinite(means).all() else None
