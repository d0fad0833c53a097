"""The statistics and the M-step with which `fit` runs `fitting.saem` on a `SwitchingLinear`.

The complete-data objective is log p(y, modes) with the states integrated out, as in step 2 of
Svensson, Schön and Lindsten (2014). Treating the states as missing data too would give sufficient
statistics, but that density does not exist for a singular Q, which physical models often have. The
stochastic approximation therefore averages the Fisher scoring steps (Gu and Kong, 1998)::

    theta[k] = theta[k-1] + step[k] * information^-1 * gradient of log p(y, s[k] | theta[k-1])
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from switchid.core.dataset import UNKNOWN_MODE, Dataset
from switchid.core.torch_utils import to_array
from switchid.core.types import Array
from switchid.custom import fisher_scoring
from switchid.custom.problem import CustomProblem, CustomStatistics, ParameterPoint, ProblemContext
from switchid.distributions.mode_sweep import ModeSweep
from switchid.fitting.saem import ParticleSAEMProblem
from switchid.inference.kalman import PathPosterior, smooth_path
from switchid.inference.missing_inputs import check_no_missing_inputs
from switchid.inference.mode_sampling import apply_labels
from switchid.inference.observations import Observations
from switchid.inference.sensitivity import Sensitivity, iter_sensitivities
from switchid.transitions.chain import Chain

# For a guessed mode sequence, whose transition counts are less reliable than a sampled one's.
_GUESS_PSEUDOCOUNT = 1.0


class _PointCache:
    """The sweeps of one parameter point, and its smoother passes on the most recent paths."""

    def __init__(self, sweeps: list[ModeSweep]) -> None:
        self.sweeps = sweeps
        self._paths: list[Array] = []
        self._posteriors: list[PathPosterior] = []

    def smooth_paths(self, paths: list[Array]) -> list[PathPosterior]:
        if paths is not self._paths:
            self._posteriors = [
                smooth_path(sweep.system, sweep.observations, path, sums=True)
                for sweep, path in zip(self.sweeps, paths)
            ]
            self._paths = paths
        return self._posteriors


class CustomLinearProblem(ParticleSAEMProblem[ParameterPoint, CustomStatistics], CustomProblem):
    """A user's model with a `SwitchingLinear`. Each batch of records has its own sweep."""

    def __init__(
        self, context: ProblemContext, dataset: Dataset, generator: np.random.Generator
    ) -> None:
        CustomProblem.__init__(self, context, dataset, generator)
        ParticleSAEMProblem.__init__(self, dataset, context.n_modes, generator)
        self._observations: dict[int, Observations] = {}

    def _get_cache(self, point: ParameterPoint) -> _PointCache:
        if point.cache is None:
            point.cache = _PointCache(
                [self._build_sweep(i, point) for i in range(len(self.batches))]
            )
        return point.cache

    def _build_sweep(self, index: int, point: ParameterPoint) -> ModeSweep:
        batch, evaluation = self.batches[index], point.evaluations[index]
        chain, matrices = evaluation.chain.to_chain(), evaluation.outputs.matrices
        matrices.check_covariances()
        if batch.depends_on_u or index not in self._observations:
            u = to_array(evaluation.outputs.u) if batch.depends_on_u else batch.u
            start = self.dataset.offsets[index]
            check_no_missing_inputs(
                u, lambda time: self.dataset.format_location(start + time), batch.y
            )
            observations = Observations.from_arrays(batch.y, u, batch.offsets)
            self._observations[index] = apply_labels(observations, batch.labels, chain)
        system = matrices.to_system(self.n_modes)
        return ModeSweep(system, chain, self._observations[index], self.context.n_particles)

    def get_sweeps(self, parameters: ParameterPoint) -> list[ModeSweep]:
        return self._get_cache(parameters).sweeps

    def compute_statistics(
        self, parameters: ParameterPoint, paths: list[Array], pseudocount: float
    ) -> tuple[CustomStatistics, float]:
        statistics = self._count_paths(paths, parameters, pseudocount)
        return statistics, self.compute_emission_objective(statistics, parameters)

    def compute_objective_offset(self, parameters: ParameterPoint) -> float:
        return parameters.log_prior.item()

    def average_statistics(
        self, old: CustomStatistics, new: CustomStatistics, step: float
    ) -> CustomStatistics:
        return new._replace(step_size=step)

    def run_m_step(
        self, statistics: CustomStatistics, parameters: ParameterPoint
    ) -> ParameterPoint:
        return replace(super().run_m_step(statistics, parameters), reference_paths=statistics.modes)

    def _count_paths(
        self, paths: list[Array], point: ParameterPoint, pseudocount: float
    ) -> CustomStatistics:
        counts = [
            self.count_transitions(batch, evaluation.chain, path, pseudocount)
            for batch, evaluation, path in zip(self.batches, point.evaluations, paths)
        ]
        return CustomStatistics(paths, counts)

    def compute_path_statistics(self, modes: Array, point: ParameterPoint) -> CustomStatistics:
        if (labels := self.dataset.labels) is not None:
            modes = np.where(labels == UNKNOWN_MODE, modes, labels)
        return self._count_paths(self.split_samples(modes), point, _GUESS_PSEUDOCOUNT)

    def get_valid_mask(self, point: ParameterPoint) -> Array:
        return np.asarray(~np.isnan(self.dataset.y).all(1))

    def smooth_states(self, statistics: CustomStatistics, point: ParameterPoint) -> Array:
        """Return the (T, n) smoothed state means, given the mode sequences of `statistics`."""
        posteriors = self._get_cache(point).smooth_paths(statistics.modes)
        return np.concatenate([posterior.means for posterior in posteriors])

    def compute_batch_log_likelihood(
        self, chain: Chain, index: int, point: ParameterPoint
    ) -> float:
        sweep = replace(self.get_sweeps(point)[index], chain=chain)
        return sweep.estimate_log_likelihood(self.generator)[0]

    def compute_emission_objective(
        self, statistics: CustomStatistics, point: ParameterPoint
    ) -> float:
        posteriors = self._get_cache(point).smooth_paths(statistics.modes)
        return sum(posterior.log_likelihood for posterior in posteriors)

    def _flatten_system(self, index: int, point: ParameterPoint) -> Tensor:
        """Concatenate a batch's `LinearSystem` entries, and its inputs if they have a gradient."""
        outputs = point.evaluations[index].outputs
        tensors = list(outputs.matrices)
        if len(outputs.matrices.R) < self.n_modes:  # every matrix is shared
            modes = [0] * self.n_modes
            tensors = [tensor[[*modes, 1] if len(tensor) > 1 else modes] for tensor in tensors]
        if outputs.u.requires_grad:
            tensors.append(outputs.u)
        return torch.cat([tensor.flatten() for tensor in tensors])

    def compute_emission_gradient(
        self, statistics: CustomStatistics, point: ParameterPoint
    ) -> Array:
        surrogate = point.unconstrained.new_zeros(())
        for index, posterior in enumerate(self._get_cache(point).smooth_paths(statistics.modes)):
            outputs = copy(point.evaluations[index].outputs)
            if outputs.u.requires_grad:
                outputs.modes = torch.from_numpy(statistics.modes[index])
                surrogate = surrogate + outputs.log_prob(self.batches[index].y)
                continue
            gradients = [
                gradient.ravel()
                for sums in (posterior.state, posterior.output)
                for gradient in (sums.matrix_gradient, sums.twice_covariance_gradient / 2)
            ]
            system_gradient = torch.from_numpy(np.concatenate(gradients)).to(surrogate)
            surrogate = surrogate + self._flatten_system(index, point) @ system_gradient
        return fisher_scoring.differentiate_scalar(surrogate, point.unconstrained)

    def _iter_sensitivities(
        self, statistics: CustomStatistics, point: ParameterPoint
    ) -> Iterator[Sensitivity]:
        for index, (sweep, path) in enumerate(zip(self.get_sweeps(point), statistics.modes)):
            jacobian = to_array(self.compute_jacobian(partial(self._flatten_system, index), point))
            start = self.dataset.offsets[index]
            yield from iter_sensitivities(sweep.system, sweep.observations, path, jacobian, start)

    def compute_emission_information(
        self, statistics: CustomStatistics, point: ParameterPoint
    ) -> Array:
        """Return the (d, d) information of Gaussian innovations (Harvey, 1989, section 3.4)."""
        size = len(point.unconstrained)
        information = np.zeros((size, size))
        for _, _, means, log_variances in self._iter_sensitivities(statistics, point):
            means, log_variances = means.reshape(size, -1), log_variances.reshape(size, -1)
            information += means @ means.T + log_variances @ log_variances.T / 2
        return information

    def compute_emission_scores(self, statistics: CustomStatistics, point: ParameterPoint) -> Array:
        scores = np.zeros((len(self.dataset.y), len(point.unconstrained)))
        for samples, innovations, means, log_variances in self._iter_sensitivities(
            statistics, point
        ):
            terms = innovations * means + (innovations**2 - 1) * log_variances / 2
            scores[samples] = terms.sum(2).T
        return scores
