"""The exact E-step of a user's `SwitchingRegression`.

The forward-backward algorithm gives the weights ``w[t, k] = p(mode[t] = k | y)``, and the emission
objective is ``sum_t sum_k w[t, k] log p(y[t] | past, k)``. Its Fisher information has a closed form
for Gaussian emissions, and is otherwise the covariance of the scores of simulated outputs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from switchid.core.dataset import UNKNOWN_MODE, Dataset
from switchid.core.threads import split_range
from switchid.core.torch_utils import seed_torch, to_array
from switchid.core.types import Array
from switchid.custom.fisher_scoring import differentiate_scalar
from switchid.custom.problem import (
    CustomProblem,
    CustomStatistics,
    ParameterPoint,
    ProblemContext,
    compute_weighted_gram,
)
from switchid.distributions.emission_inference import (
    EMISSION_BLOCK_SIZE,
    compute_emission_log_likelihoods,
)
from switchid.distributions.lagged_samples import LaggedSamples
from switchid.transitions.chain import Chain
from switchid.transitions.labels import mask_by_labels
from switchid.transitions.statistics import TransitionStatistics

# The number of derivatives in memory at once.
_MAX_JACOBIAN_SIZE = 2**22


@dataclass(frozen=True)
class RegressionSettings:
    """The settings of the E-step and of the information matrix."""

    # The forward-backward kernels give an impossible mode about 1e-100, which must count as zero.
    min_probability: float = 1e-30
    # Outputs are simulated repeatedly on a short record, until the information has this many.
    min_simulated_count: int = 1000
    # The weight of the other modes in a given path, so that every mode has samples to fit.
    path_smoothing: float = 1e-3


SETTINGS = RegressionSettings()


class _Block(NamedTuple):
    """Consecutive samples of one batch, with their (samples, K) weights."""

    batch_index: int
    samples: slice
    weights: Array


class RegressionProblem(CustomProblem):
    """EM with the modes summed out. A point caches its (K, T) log-likelihoods."""

    def __init__(
        self, context: ProblemContext, dataset: Dataset, generator: np.random.Generator
    ) -> None:
        super().__init__(context, dataset, generator)
        self._constant_samples: dict[tuple[int, bool], LaggedSamples] = {}

    def evaluate_point(self, vector: Array) -> ParameterPoint:
        """Evaluate the model, and condition a `GuardedChain` on each batch's outputs."""
        point = super().evaluate_point(vector)
        for index, (batch, evaluation) in enumerate(zip(self.batches, point.evaluations)):
            if (guarded := evaluation.outputs.guarded) is not None:
                samples = self._get_samples(index, point, for_prediction=True)
                chain = guarded.build_chain(samples, batch.offsets)
                point.evaluations[index] = evaluation._replace(chain=chain)
        return point

    def _get_samples(
        self, index: int, point: ParameterPoint, for_prediction: bool = False
    ) -> LaggedSamples:
        if (key := (index, for_prediction)) in self._constant_samples:
            return self._constant_samples[key]
        batch, outputs = self.batches[index], point.evaluations[index].outputs
        u = outputs.u if batch.depends_on_u else torch.from_numpy(batch.u).to(point.unconstrained)
        y = torch.from_numpy(batch.y).to(u)
        samples = LaggedSamples.from_signals(
            y, u, outputs.emission.lags, batch.offsets, for_prediction
        )
        if not batch.depends_on_u:
            self._constant_samples[key] = samples
        return samples

    def _get_log_likelihoods(self, point: ParameterPoint) -> list[Array]:
        if point.cache is None:
            point.cache = [
                compute_emission_log_likelihoods(each.outputs.emission, self._get_samples(i, point))
                for i, each in enumerate(point.evaluations)
            ]
        return list(point.cache)

    def get_valid_mask(self, point: ParameterPoint) -> Array:
        masks = [self._get_samples(index, point).valid_mask for index in range(len(self.batches))]
        return torch.cat(masks).cpu().numpy()

    def run_e_step(self, parameters: ParameterPoint) -> tuple[CustomStatistics, float]:
        statistics, total = CustomStatistics([], []), parameters.log_prior.item()
        for batch, evaluation, log_likelihoods in zip(
            self.batches, parameters.evaluations, self._get_log_likelihoods(parameters)
        ):
            probs, counts, log_likelihood = evaluation.chain.to_chain().run_forward_backward(
                mask_by_labels(log_likelihoods.copy(), batch.labels), batch.offsets
            )
            probs[probs < SETTINGS.min_probability] = 0.0
            statistics.modes.append(probs)
            statistics.transition_counts.append(
                TransitionStatistics.from_posterior(probs, counts, batch.offsets)
            )
            total += log_likelihood
        return statistics, total

    def compute_path_statistics(self, modes: Array, point: ParameterPoint) -> CustomStatistics:
        if (labels := self.dataset.labels) is not None:
            modes = np.where(labels == UNKNOWN_MODE, modes, labels)
        statistics, smoothing = CustomStatistics([], []), SETTINGS.path_smoothing
        for batch, evaluation, path, log_likelihoods in zip(
            self.batches,
            point.evaluations,
            self.split_samples(modes),
            self._get_log_likelihoods(point),
        ):
            probs = (np.eye(self.n_modes)[:, path] + smoothing) / (1 + self.n_modes * smoothing)
            statistics.modes.append(probs * np.isfinite(log_likelihoods))
            counts = self.count_transitions(batch, evaluation.chain, path, 1.0)
            statistics.transition_counts.append(counts)
        return statistics

    def compute_mode_probs(self, point: ParameterPoint) -> Array:
        return np.concatenate([probs.T for probs in self.run_e_step(point)[0].modes])

    def compute_batch_log_likelihood(
        self, chain: Chain, index: int, point: ParameterPoint
    ) -> float:
        log_likelihoods = self._get_log_likelihoods(point)[index].copy()
        return chain.compute_log_likelihood(log_likelihoods, self.batches[index].offsets)

    def compute_emission_objective(
        self, statistics: CustomStatistics, point: ParameterPoint
    ) -> float:
        pairs = zip(statistics.modes, self._get_log_likelihoods(point))
        return float(sum(np.vdot(probs, np.where(probs > 0, each, 0.0)) for probs, each in pairs))

    def _iter_blocks(
        self, statistics: CustomStatistics, point: ParameterPoint, block_size: int
    ) -> Iterator[_Block]:
        for index, probs in enumerate(statistics.modes):
            valid_mask = self._get_samples(index, point).valid_mask.cpu().numpy()
            for samples in split_range(len(valid_mask), block_size):
                if valid_mask[samples].any():
                    yield _Block(index, samples, (probs[:, samples] * valid_mask[samples]).T)

    def _iter_jacobian_blocks(
        self, statistics: CustomStatistics, point: ParameterPoint
    ) -> Iterator[_Block]:
        size_per_sample = len(point.unconstrained) * self.n_modes * self.dataset.y.shape[1]
        block_size = min(_MAX_JACOBIAN_SIZE // size_per_sample + 1, EMISSION_BLOCK_SIZE)
        return self._iter_blocks(statistics, point, block_size)

    def _compute_log_densities(
        self, index: int, selection: slice | Tensor, outputs: Tensor | None, point: ParameterPoint
    ) -> Tensor:
        samples = self._get_samples(index, point).select_samples(selection)
        return point.evaluations[index].outputs.emission.compute_log_densities(samples, outputs)

    def compute_emission_gradient(
        self, statistics: CustomStatistics, point: ParameterPoint
    ) -> Array:
        total = np.zeros(len(point.unconstrained))
        for index, samples, weights in self._iter_blocks(statistics, point, EMISSION_BLOCK_SIZE):
            log_densities = self._compute_log_densities(index, samples, None, point)
            objective = (log_densities * torch.from_numpy(weights).to(log_densities)).sum()
            total += differentiate_scalar(objective, point.unconstrained)
        return total

    def compute_emission_information(
        self, statistics: CustomStatistics, point: ParameterPoint
    ) -> Array:
        total = np.zeros((len(point.unconstrained),) * 2)
        for block in self._iter_jacobian_blocks(statistics, point):
            if point.evaluations[0].outputs.emission.is_normal:
                total += self._compute_normal_information(block, point)
            else:
                total += self._estimate_information(block, point)
        return total

    def _compute_normal_information(self, block: _Block, point: ParameterPoint) -> Array:
        """Return the weighted sum of ``(dmean dmean' + 2 dscale dscale') / scale ** 2``."""

        def compute_parameters(other: ParameterPoint) -> tuple[Tensor, Tensor]:
            emission = other.evaluations[block.batch_index].outputs.emission
            samples = self._get_samples(block.batch_index, other).select_samples(block.samples)
            return emission.compute_normal_parameters(samples)

        scales = compute_parameters(point)[1].detach()
        weights = block.weights[..., None] / to_array(scales) ** 2
        mean_jacobian = self.compute_jacobian(lambda other: compute_parameters(other)[0], point)
        information = compute_weighted_gram(mean_jacobian, weights)
        selection = slice(None)
        if not scales.stride(0):  # A scale that is constant in time needs one derivative.
            selection, weights = slice(1), weights.sum(0)
        scale_jacobian = self.compute_jacobian(
            lambda other: compute_parameters(other)[1][selection], point
        )
        return information + 2 * compute_weighted_gram(scale_jacobian, weights)

    def _estimate_information(self, block: _Block, point: ParameterPoint) -> Array:
        """Return the weighted covariance of the scores of outputs drawn from the emission."""
        index, device = block.batch_index, point.unconstrained.device
        repeats = math.ceil(SETTINGS.min_simulated_count / len(self.dataset.y))
        indices = torch.arange(block.samples.start, block.samples.stop, device=device)
        indices = indices.repeat(repeats)
        samples = self._get_samples(index, point).select_samples(indices)
        evaluation = point.evaluations[index]
        if not point.unconstrained.is_cpu:  # The CPU's generator gives all devices the same draws.
            model, batch = self.build_model(point), self.batches[index]
            u = batch.u if batch.depends_on_u else None
            evaluation = model.program.evaluate_model(model.params, u)
        try:
            with seed_torch(self.generator):
                emission = evaluation.outputs.emission
                outputs = emission.sample_outputs(samples.past_y.cpu(), samples.past_u.cpu())
        except NotImplementedError:  # The data are draws from the emission, once it fits them.
            outputs = None
        function = partial(self._compute_log_densities, index, indices, outputs)
        weights = np.tile(block.weights, (repeats, 1)) / repeats
        return compute_weighted_gram(self.compute_jacobian(function, point), weights)

    def compute_emission_scores(self, statistics: CustomStatistics, point: ParameterPoint) -> Array:
        scores = np.zeros((len(self.dataset.y), len(point.unconstrained)))
        batch_scores = self.split_samples(scores)
        for index, samples, weights in self._iter_jacobian_blocks(statistics, point):
            function = partial(self._compute_log_densities, index, samples, None)
            jacobian = to_array(self.compute_jacobian(function, point)).reshape(-1, *weights.shape)
            batch_scores[index][samples] = np.einsum("dtk,tk->td", jacobian, weights)
        return scores
