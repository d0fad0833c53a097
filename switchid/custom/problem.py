"""Generalized EM for a user's Pyro model, with one Fisher-scoring step as the M-step.

The M-step increases::

    Q(theta) = E[log p(y | modes, theta)] + E[log p(modes | theta)] + log p(theta)

A subclass supplies the first term, the emission objective. The second depends only on the expected
transition counts. Gradients are exact. The information matrix only scales the steps, so it is
reused while it predicts their increases.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from switchid.core.dataset import Dataset
from switchid.core.limits import check_memory
from switchid.core.torch_utils import CPU, to_array
from switchid.core.types import Array
from switchid.custom.fisher_scoring import (
    SETTINGS,
    QuadraticModel,
    differentiate_scalar,
    differentiate_vector,
    find_step,
)
from switchid.custom.model import CustomModel
from switchid.custom.parameters import ParameterVector
from switchid.custom.program import EVALUATION_ERRORS, Evaluation, Program
from switchid.distributions.markov_chain import MarkovChain
from switchid.fitting.em import EMProblem
from switchid.transitions.chain import Chain
from switchid.transitions.statistics import TransitionStatistics, build_start_mask

# Of forward differences, for operations without a double backward.
_RELATIVE_STEP = 1e-6
# A parameter with more entries is left out of the history.
_MAX_LOGGED_SIZE = 32


class Batch(NamedTuple):
    """The samples that one evaluation of the model serves: one record, or all of them.

    Attributes
    ----------
    y : (T, outputs)
    u : (T, inputs)
        The model's argument if `depends_on_u`, and otherwise the forwarded columns.
    labels : (T,) or None
    offsets : (records + 1,)
    depends_on_u : bool
    """

    y: Array
    u: Array
    labels: Array | None
    offsets: Array
    depends_on_u: bool


class CustomStatistics(NamedTuple):
    """The result of an E-step, with one list entry per batch.

    Attributes
    ----------
    modes : list of (K, T) probabilities, or of (T,) sampled paths
    transition_counts : list of TransitionStatistics
    step_size : float
        Of the stochastic approximation.
    """

    modes: list[Array]
    transition_counts: list[TransitionStatistics]
    step_size: float = 1.0

    @property
    def occupancy(self) -> Array:
        """(K,), the expected number of samples in each mode."""
        return np.sum([counts.occupancy for counts in self.transition_counts], axis=0)

    def average_transition_counts(
        self, new: CustomStatistics, step: float
    ) -> list[TransitionStatistics]:
        """Return ``1 - step`` times these counts plus `step` times those of `new`."""
        pairs = zip(self.transition_counts, new.transition_counts)
        return [old.average_with(counts, step) for old, counts in pairs]


class CurvatureCache(NamedTuple):
    """The state that one M-step passes to the next.

    Attributes
    ----------
    information : (d, d)
    affects_emission : (d,) bool
    remaining_uses : int
        The number of M-steps before `information` is recomputed.
    damping : float
    increase : float
        Of the objective, in the last M-step.
    """

    information: Array
    affects_emission: Array
    remaining_uses: int
    damping: float
    increase: float = np.inf


@dataclass(eq=False)
class ParameterPoint:
    """Parameter values, with the model's evaluation for each batch.

    Attributes
    ----------
    unconstrained : (d,)
        The leaf of all gradients.
    reference_paths : list of (T,), optional
        The last sampled modes of each batch.
    cache
        What a subclass of `CustomProblem` has computed at this point.
    """

    unconstrained: Tensor
    values: dict[str, Tensor]
    evaluations: list[Evaluation]
    curvature: CurvatureCache | None = None
    reference_paths: list[Array] | None = None
    cache: Any = field(default=None, repr=False)

    @property
    def vector(self) -> Array:
        return to_array(self.unconstrained)

    @property
    def log_prior(self) -> Tensor:
        return sum(self.evaluations[0].priors.values(), self.unconstrained.new_zeros(()))


@dataclass(frozen=True)
class ProblemContext:
    """Everything about a fit but its data.

    Attributes
    ----------
    forwarded_columns : list of int, or None
        The columns of u that the model passes on, or None if it depends on u in another way.
    """

    program: Program
    parameter_vector: ParameterVector
    n_modes: int
    forwarded_columns: list[int] | None
    n_particles: int


class CustomProblem(EMProblem[ParameterPoint, CustomStatistics]):
    """A user's model with its data. `run_e_step` returns the log-likelihood plus the log prior."""

    is_exact = True

    def __init__(
        self, context: ProblemContext, dataset: Dataset, generator: np.random.Generator
    ) -> None:
        self.context, self.dataset, self.generator = context, dataset, generator
        self.parameter_vector, self.n_modes = context.parameter_vector, context.n_modes
        y, u, labels = dataset.y, dataset.u, dataset.labels
        if context.forwarded_columns is None:
            self.batches = [
                Batch(
                    y[record],
                    u[record],
                    None if labels is None else labels[record],
                    np.array([0, record.stop - record.start]),
                    depends_on_u=True,
                )
                for record in dataset.iter_slices()
            ]
        else:
            forwarded = np.ascontiguousarray(u[:, context.forwarded_columns])
            self.batches = [Batch(y, forwarded, labels, dataset.offsets, depends_on_u=False)]

    @abstractmethod
    def compute_emission_objective(
        self, statistics: CustomStatistics, point: ParameterPoint
    ) -> float:
        """Return E[log p(y | modes)]."""

    @abstractmethod
    def compute_emission_gradient(
        self, statistics: CustomStatistics, point: ParameterPoint
    ) -> Array:
        """Return the (d,) gradient of the emission objective."""

    @abstractmethod
    def compute_emission_information(
        self, statistics: CustomStatistics, point: ParameterPoint
    ) -> Array:
        """Return the (d, d) Fisher information of the emission objective."""

    @abstractmethod
    def compute_emission_scores(self, statistics: CustomStatistics, point: ParameterPoint) -> Array:
        """Return the (T, d) contributions of the samples to the emission gradient."""

    @abstractmethod
    def compute_path_statistics(self, modes: Array, point: ParameterPoint) -> CustomStatistics:
        """Return the statistics of the given (T,) `modes`."""

    @abstractmethod
    def compute_mode_probs(self, point: ParameterPoint) -> Array:
        """Return the (T, K) smoothed mode probabilities."""

    @abstractmethod
    def compute_batch_log_likelihood(
        self, chain: Chain, index: int, point: ParameterPoint
    ) -> float:
        """Return the log-likelihood of batch `index` if its modes follow `chain`."""

    @abstractmethod
    def get_valid_mask(self, point: ParameterPoint) -> Array:
        """Return the (T,) mask of the samples in the likelihood."""

    def replace_dataset(self, dataset: Dataset) -> Self:
        return type(self)(self.context, dataset, self.generator)

    def replace_program(self, program: Program) -> Self:
        return type(self)(replace(self.context, program=program), self.dataset, self.generator)

    def evaluate_point(self, vector: Array) -> ParameterPoint:
        """Evaluate the model at the (d,) unconstrained `vector`, with gradients."""
        program = self.context.program
        leaf = torch.tensor(vector, device=program.device, requires_grad=True)
        values = self.parameter_vector.compute_values(leaf)
        inputs = (batch.u if batch.depends_on_u else None for batch in self.batches)
        return ParameterPoint(leaf, values, [program.evaluate_model(values, u) for u in inputs])

    def split_samples(self, values: Array) -> list[Array]:
        """Split a (T, ...) array into one view per batch."""
        return np.split(values, np.cumsum([len(batch.y) for batch in self.batches])[:-1])

    def compute_jacobian(
        self, function: Callable[[ParameterPoint], Tensor], point: ParameterPoint
    ) -> Tensor:
        """Return the (d, N) derivatives of the N entries of ``function(point)``."""
        values, vector = function(point).flatten(), point.vector
        size = len(values) * len(vector)
        check_memory(4 * size, f"{size:,} derivatives", "Use fewer parameters or samples.")
        jacobian = differentiate_vector(values, point.unconstrained)
        if jacobian is None:
            steps = _RELATIVE_STEP * (abs(vector) + _RELATIVE_STEP**0.5)
            shifted = (function(self.evaluate_point(vector + step)) for step in np.diag(steps))
            jacobian = torch.stack(
                [(each.flatten() - values).detach() / step for each, step in zip(shifted, steps)]
            )
        return jacobian.nan_to_num(0.0, 0.0, 0.0)

    def compute_chain_and_prior_objective(
        self, statistics: CustomStatistics, point: ParameterPoint
    ) -> Tensor:
        """Return E[log p(modes)] + log p(theta)."""
        total = point.log_prior
        for evaluation, counts in zip(point.evaluations, statistics.transition_counts):
            weights = torch.from_numpy(_flatten_counts(*counts)).to(total)
            total = total + _flatten_log_probs(evaluation.chain).where(weights > 0, 0.0) @ weights
        return total

    def compute_objective(self, statistics: CustomStatistics, point: ParameterPoint) -> float:
        """Return Q(theta)."""
        emission = self.compute_emission_objective(statistics, point)
        return emission + self.compute_chain_and_prior_objective(statistics, point).item()

    def compute_gradient(self, statistics: CustomStatistics, point: ParameterPoint) -> Array:
        """Return the (d,) gradient of Q.

        With the exact statistics of `point`, it is that of the log posterior (Fisher's identity).
        """
        objective = self.compute_chain_and_prior_objective(statistics, point)
        gradient = differentiate_scalar(objective, point.unconstrained)
        return self.compute_emission_gradient(statistics, point) + gradient

    def _compute_chain_information(
        self, statistics: CustomStatistics, point: ParameterPoint
    ) -> Array:
        def get_log_probs(index: int, other: ParameterPoint) -> Tensor:
            return _flatten_log_probs(other.evaluations[index].chain).nan_to_num(neginf=0.0)

        total = np.zeros((len(point.unconstrained),) * 2)
        for index, (counts, initial_counts) in enumerate(statistics.transition_counts):
            departures = np.broadcast_to(counts.sum(-1, keepdims=True), counts.shape)
            trials = _flatten_counts(departures, np.full(self.n_modes, initial_counts.sum()))
            probs = to_array(_flatten_log_probs(point.evaluations[index].chain).exp())
            jacobian = self.compute_jacobian(partial(get_log_probs, index), point)
            total += compute_weighted_gram(jacobian, probs * trials)
        return total

    def compute_prior_information(self, point: ParameterPoint) -> Array:
        """Return the (d, d) Hessian of the log prior, with its eigenvalues made nonnegative."""

        def differentiate_prior(other: ParameterPoint) -> Tensor:
            return torch.autograd.grad(other.log_prior, other.unconstrained, create_graph=True)[0]

        if not point.log_prior.requires_grad:
            return np.zeros((len(point.unconstrained),) * 2)
        hessian = to_array(self.compute_jacobian(differentiate_prior, point))
        if np.array_equal(hessian, np.diag(hessian.diagonal())):
            return abs(hessian)
        scales = np.sqrt(np.where(hessian.diagonal() != 0, abs(hessian.diagonal()), 1.0))
        values, vectors = np.linalg.eigh(hessian / scales / scales[:, None])
        return (vectors * abs(values)) @ vectors.T * scales * scales[:, None]

    def get_information_matrix(
        self, statistics: CustomStatistics, point: ParameterPoint, *, recompute: bool = False
    ) -> CurvatureCache:
        """Return the curvature of `point`, recomputed if it has expired."""
        cached = point.curvature
        if cached is not None and cached.remaining_uses > 0 and not recompute:
            return cached
        emission = self.compute_emission_information(statistics, point)
        chain = self._compute_chain_information(statistics, point)
        return CurvatureCache(
            emission + chain + self.compute_prior_information(point),
            emission.diagonal() > 0,
            SETTINGS.information_uses,
            SETTINGS.initial_damping if cached is None else cached.damping,
        )

    def build_quadratic_model(
        self, statistics: CustomStatistics, point: ParameterPoint, curvature: CurvatureCache
    ) -> QuadraticModel:
        weight = SETTINGS.regularization if self.is_exact else SETTINGS.sampled_regularization
        return QuadraticModel(
            self.compute_gradient(statistics, point),
            curvature.information,
            weight * self.parameter_vector.is_constrained,
            statistics.step_size,
        )

    @np.errstate(all="ignore")  # A trial step may overflow, and is then rejected.
    def run_m_step(
        self, statistics: CustomStatistics, parameters: ParameterPoint
    ) -> ParameterPoint:
        objective = self.compute_objective(statistics, parameters)
        try_step = partial(self._try_step, statistics, parameters.vector, objective)
        for recompute in (False, True):
            curvature = self.get_information_matrix(statistics, parameters, recompute=recompute)
            is_current = curvature.remaining_uses == SETTINGS.information_uses
            model = self.build_quadratic_model(statistics, parameters, curvature)
            result = find_step(model, try_step, curvature.damping, retry=is_current)
            if result.point is not None or is_current:
                break
        point, increase = result.point or parameters, result.increase
        if result.point is None or result.damping >= SETTINGS.initial_damping:
            predicted = model.predict_increase(SETTINGS.low_damping)
            if predicted > SETTINGS.blockwise_ratio * increase + 1:
                point = self._update_blockwise(statistics, point, curvature)
                increase = self.compute_objective(statistics, point) - objective
        is_short = increase < SETTINGS.large_increase + len(parameters.unconstrained)
        uses = curvature.remaining_uses - 1 if result.is_model_accurate and is_short else 0
        curvature = curvature._replace(
            remaining_uses=uses, damping=result.damping, increase=increase
        )
        return replace(point, curvature=curvature)

    def _update_blockwise(
        self, statistics: CustomStatistics, point: ParameterPoint, curvature: CurvatureCache
    ) -> ParameterPoint:
        """Take one step in the constrained coordinates, and then one in each parameter.

        One parameter with an inaccurate information would otherwise raise the damping of all.
        That happens at the boundary of the model's domain, and far from the right noise scale.
        """
        indices = np.arange(len(point.unconstrained))
        blocks = [indices[each] for each in self.parameter_vector.slices.values()]
        for block in filter(len, [indices[self.parameter_vector.is_constrained], *blocks]):
            model = self.build_quadratic_model(statistics, point, curvature)
            objective = self.compute_objective(statistics, point)
            try_step = partial(self._try_step, statistics, point.vector, objective)
            result = find_step(model.select_coordinates(block), try_step, SETTINGS.low_damping)
            point = result.point or point
        return point

    def _try_step(
        self, statistics: CustomStatistics, vector: Array, objective: float, step: Array
    ) -> tuple[ParameterPoint | None, float]:
        try:
            point = self.evaluate_point(vector + step)
            for evaluation in point.evaluations:
                if not evaluation.has_states:  # A fit checks its initial and its final point.
                    evaluation.outputs.emission.requires_mixing_check = False
            increase = self.compute_objective(statistics, point) - objective
        except EVALUATION_ERRORS:  # outside the model's domain
            return None, np.nan
        return point, increase if increase < np.inf else np.nan

    def count_transitions(
        self, batch: Batch, chain: MarkovChain, path: Array, pseudocount: float
    ) -> TransitionStatistics:
        """Count the transitions of a (T,) `path` plus `pseudocount`, where `chain` allows."""
        arrays = chain.to_chain()
        counts, initial_counts = TransitionStatistics.from_path(
            path,
            build_start_mask(batch.offsets),
            self.n_modes,
            time_varying=len(arrays.log_transition) > 1,
        ).add_pseudocount(pseudocount / len(self.batches))
        return TransitionStatistics(
            counts * np.isfinite(arrays.log_transition),
            initial_counts * np.isfinite(arrays.log_initial),
        )

    def get_history_scalars(
        self, statistics: CustomStatistics, parameters: ParameterPoint
    ) -> dict[str, float]:
        fractions = statistics.occupancy / statistics.occupancy.sum()
        scalars = {f"share/{mode}": value for mode, value in enumerate(fractions.tolist())}
        if parameters.evaluations[0].priors:
            scalars["log_prior"] = parameters.log_prior.item()
        for name, value in parameters.values.items():
            if value.numel() <= _MAX_LOGGED_SIZE:
                for index, entry in np.ndenumerate(to_array(value).reshape(value.shape)):
                    scalars["/".join(("params", name, *map(str, index)))] = float(entry)
        return scalars

    def build_model(self, parameters: ParameterPoint) -> CustomModel:
        values = {key: each.detach().to(CPU, copy=True) for key, each in parameters.values.items()}
        program = self.context.program.to_device(CPU)
        return CustomModel.from_program(program, values, self.n_modes, self.dataset)


def compute_weighted_gram(jacobian: Tensor, weights: Array) -> Array:
    """Return ``J @ diag(weights) @ J.T``, for a (d, N) `jacobian` and N `weights`."""
    return to_array(jacobian * torch.from_numpy(weights.ravel()).to(jacobian) @ jacobian.T)


def _flatten_log_probs(chain: MarkovChain) -> Tensor:
    return torch.cat([chain.log_transition.flatten(), chain.log_initial])


def _flatten_counts(counts: Array, initial_counts: Array) -> Array:
    """Align with `_flatten_log_probs`, where no matrix belongs to the first sample."""
    return np.concatenate(((counts[1:] if len(counts) > 1 else counts).ravel(), initial_counts))
