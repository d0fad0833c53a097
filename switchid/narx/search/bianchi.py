"""The search as published by Bianchi et al. (2020), sections 4.1 to 4.4 and 5.1.

It minimizes their cost (3) over the terms, the coefficients b and the mode sequence s:

    sum_t |y[t] - b[s[t]]' x[t]|^2 + ridge * |b|^2 + sum_t costs[s[t - 1], s[t]].

Three choices are not specified in the paper: (19) uses the candidates after fitting and pruning,
the result is the best candidate of any generation, and the search also stops without improvement.
"""

import math

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from switchid.core.errors import InputError
from switchid.core.linalg import GRAM_RESOLUTION, floor_covariance
from switchid.core.types import MODE_DTYPE, Array
from switchid.kernels.residuals import compute_negative_squared_errors
from switchid.narx.search.dynamic_programming import ChainScores, DecodedModes, decode_modes
from switchid.narx.search.least_squares import (
    PackedTerms,
    compute_residuals,
    compute_ridge_variances,
    compute_scatter_matrices,
    estimate_ridge_coefficients,
)
from switchid.narx.search.loop import SearchStrategy, UpdateInfo
from switchid.narx.search.population import (
    Population,
    constrain_terms,
    count_occupancy,
    count_transitions,
)
from switchid.narx.search.problem import SearchProblem
from switchid.narx.search.settings import BianchiSettings, Search
from switchid.narx.search.structure_distribution import StructureDistribution, Structures
from switchid.transitions.chain import compute_log
from switchid.transitions.labels import mask_by_labels


def build_fixed_transition(switch_probability: float, n_modes: int) -> Array:
    """Return the (K, K) matrix whose logarithm, times -tau, is the transition cost (22)."""
    stay_probability = 1 - (n_modes - 1) * switch_probability
    if stay_probability <= 0:
        raise InputError(
            "switch_probability is the probability of a transition to each other mode, so with "
            f"{n_modes} modes it must be under {1 / (n_modes - 1):.3g}; got {switch_probability}."
        )
    return np.where(np.eye(n_modes, dtype=bool), stay_probability, switch_probability)


def estimate_transition_costs(counts: Array, costs: Array) -> tuple[Array, Array]:
    """Apply (14). It prescribes its own pseudocounts and scale, so it is not the EM M-step.

    Parameters
    ----------
    counts : (K, K)
        The transitions from i to j of one mode sequence. The paper transposes these indices.
    costs : (K, K)
        The current costs, infinite where forbidden. Their column sums are preserved, by (14d).

    Returns
    -------
    costs, transition : (K, K)
    """
    n_modes, sample_count = len(counts), counts.sum() + 1
    joint = (1 + counts) / (sample_count + n_modes**2)
    marginal = (1 + counts.sum(1, keepdims=True)) / (sample_count + n_modes)
    allowed = np.isfinite(costs)
    unscaled = np.where(allowed, -np.log(joint / marginal), 0.0)
    column_sums = np.where(allowed, costs, 0.0).sum(0)
    scaled = unscaled * column_sums / np.maximum(unscaled.sum(0), np.finfo(float).tiny)
    transition = joint * allowed
    return np.where(allowed, scaled, np.inf), transition / transition.sum(1, keepdims=True)


class BianchiStrategy(SearchStrategy):
    """The published algorithm, on a design that is neither centered nor scaled.

    Attributes
    ----------
    transition, costs : (K, K)
    sequence_hashes, term_sets : set, and K sets
        The distinct mode sequences and term sets drawn, as counted in the paper's Table 1.
    """

    settings = BianchiSettings()
    # Alignment would fix the samples' modes before the terms that separate similar modes are
    # found. On the paper's example 2, two modes then merge in most runs.
    aligns_modes = False

    def __init__(
        self, problem: SearchProblem, search: Search, generator: np.random.Generator
    ) -> None:
        super().__init__(problem, search, generator)
        assert search.tau and search.switch_probability and search.alpha and search.ridge
        self.alpha, self.ridge = search.alpha, float(search.ridge)
        self.min_improvement = self.settings.cost_tolerance
        transition = build_fixed_transition(search.switch_probability, problem.n_modes)
        transition *= problem.constraints.allowed
        self.transition = transition / transition.sum(1, keepdims=True)
        self.costs = -search.tau * compute_log(self.transition)
        self.sequence_hashes: set[int] = set()
        self.term_sets: list[set[bytes]] = [set() for _ in range(problem.n_modes)]
        self.cost_scale: float | None = None
        self._has_symmetric_costs = True
        self._log_likelihood_by_cost: dict[float, float] = {}

    def create_distribution(self) -> StructureDistribution:
        shape, sample_count = self.problem.term_shape, self.problem.sample_count
        return StructureDistribution(shape, sample_count, self.search.inclusion)

    def run_generation(
        self, distribution: StructureDistribution, best: Population | None
    ) -> Population:
        size = self.search.population or self.settings.population_size
        terms, modes = distribution.sample_structures(size, self.generator)
        candidates = Population.from_structures(
            constrain_terms(self.problem, terms), modes, self.transition
        )
        self.sequence_hashes.update(hash(sequence.tobytes()) for sequence in modes.numpy())
        for mode, term_sets in enumerate(self.term_sets):
            term_sets.update(mask.tobytes() for mask in candidates.arrays.terms[:, mode])
        candidates.map_batches(self.problem, lambda batch, _: self._fit_candidates(batch))
        return candidates

    @torch.inference_mode()
    def evaluate_candidate(self, candidate: Population) -> None:
        candidate.transition.copy_(torch.from_numpy(self.transition))
        losses = compute_residuals(self.problem, candidate.coefficients).square_().sum(2)
        candidate.modes.copy_(self.assign_modes(losses.neg_()).modes)
        self._fit_candidates(candidate)

    def update_transition_costs(self, best: Population) -> None:
        """Replace the transition costs by (14), and evaluate `best` under them."""
        counts = count_transitions(self.problem, best.modes)[0]
        self.costs, self.transition = estimate_transition_costs(counts, self.costs)
        self._has_symmetric_costs = False
        self.evaluate_candidate(best)

    def permute_modes(
        self, distribution: StructureDistribution, best: Population, order: Array
    ) -> None:
        super().permute_modes(distribution, best, order)
        index = np.ix_(order, order)
        self.costs, self.transition = self.costs[index], self.transition[index]
        self.term_sets = [self.term_sets[mode] for mode in order]

    def assign_modes(self, negative_losses: Tensor) -> DecodedModes:
        """Solve (12) for (P, K, T) negated losses. Each score is a negated cost."""
        problem, initial_probs = self.problem, self.problem.constraints.initial_probs
        initial = np.zeros(negative_losses.shape[:2])
        if initial_probs is not None:
            initial[:, initial_probs == 0] = -np.inf
        transition = -self.costs[None].repeat(len(initial), 0)
        mask_by_labels(negative_losses.numpy(), problem.design.dataset.labels)
        chain = ChainScores(torch.from_numpy(initial), torch.from_numpy(transition))
        return decode_modes(problem, negative_losses, chain)

    def _fit_candidates(self, candidates: Population) -> None:
        """Run coordinate descent (section 4.2), then prune and refit (4.3), in place."""
        problem = self.problem
        self._run_coordinate_descent(candidates)
        # Many candidates converge to the same structure, which is pruned only once.
        first_indices: dict[bytes, int] = {}
        structures = enumerate(zip(candidates.arrays.terms, candidates.arrays.modes))
        duplicates = [
            first_indices.setdefault(terms.tobytes() + modes.tobytes(), index)
            for index, (terms, modes) in structures
        ]
        unique_indices, inverse = np.unique(duplicates, return_inverse=True)
        unique = candidates[unique_indices]
        occupancy = torch.from_numpy(count_occupancy(problem, unique.modes))
        if problem.selection.has_optional_terms:
            required_mask = torch.from_numpy(problem.selection.required_mask)
            unique.terms.logical_and_(
                self.find_significant_terms(unique, occupancy) | required_mask
            )
        terms = PackedTerms.from_mask(unique.arrays.terms)
        coefficients = estimate_ridge_coefficients(problem, terms, unique.modes, self.ridge)
        unique.coefficients.copy_(terms.unpack_values(coefficients, problem.design.n_terms))
        self._update_cost_and_noise(unique, occupancy)
        candidates[:] = unique[inverse]

    def _run_coordinate_descent(self, candidates: Population) -> None:
        """Alternate (11) and (12), in place, until each candidate's modes or cost converge."""
        problem, terms = self.problem, PackedTerms.from_mask(candidates.arrays.terms)
        buffer = np.empty((len(candidates), problem.n_modes, problem.sample_count))
        indices, modes = np.arange(len(candidates)), candidates.arrays.modes
        previous_cost = np.full(len(candidates), np.inf)
        for _ in range(self.settings.max_iterations):
            coefficients = estimate_ridge_coefficients(
                problem, terms, torch.from_numpy(modes), self.ridge
            ).numpy()
            scores, columns = buffer[: len(indices)], problem.design.columns
            compute_negative_squared_errors(columns, terms.indices, coefficients, scores)
            decoded = self.assign_modes(torch.from_numpy(scores))
            new_modes = decoded.modes.numpy()
            cost = self.ridge * (coefficients**2).sum((1, 2, 3)) - decoded.score.numpy()
            is_running = (new_modes != modes).any(1)
            is_running &= previous_cost - cost > self.settings.cost_tolerance
            candidates.arrays.modes[indices] = new_modes
            if not is_running.any():
                break
            indices, modes = indices[is_running], new_modes[is_running]
            terms = PackedTerms(terms.indices[is_running], terms.active[is_running])
            previous_cost = cost[is_running]

    def find_significant_terms(self, candidates: Population, occupancy: Tensor) -> Tensor:
        """Mark the terms that pass the t-test on (5) and (6), (P, K, outputs, terms)."""
        problem, n_terms, modes = self.problem, self.problem.design.n_terms, candidates.modes
        terms = PackedTerms.from_mask(candidates.arrays.terms)
        coefficients = estimate_ridge_coefficients(problem, terms, modes, self.ridge)
        residuals = compute_residuals(problem, terms.unpack_values(coefficients, n_terms))
        rss = compute_scatter_matrices(residuals, modes).diagonal(0, -2, -1)
        dof = occupancy.unsqueeze(-1) - candidates.terms.sum(-1)
        critical_value = torch.from_numpy(stdtrit(dof.clamp(min=1).numpy(), 1 - self.alpha / 2))
        threshold = (critical_value**2 * rss / dof.clamp(min=1)).unsqueeze(-1)
        variances = compute_ridge_variances(problem, terms, modes, self.ridge)
        is_significant = (coefficients**2 > threshold * variances) & (dof > 0).unsqueeze(-1)
        return terms.unpack_values(is_significant, n_terms)

    def _update_cost_and_noise(self, candidates: Population, occupancy: Tensor) -> None:
        """Compute the cost (3), and the noise covariances that a probabilistic model needs."""
        problem, design, modes = self.problem, self.problem.design, candidates.modes
        residuals = compute_residuals(problem, candidates.coefficients)
        scatter = compute_scatter_matrices(residuals, modes)
        counts = torch.from_numpy(count_transitions(problem, modes))
        candidates.cost.copy_(
            scatter.diagonal(0, -2, -1).sum((1, 2))
            + self.ridge * candidates.coefficients.square().sum((1, 2, 3))
            + (counts * torch.from_numpy(self.costs).where(counts > 0, 0.0)).sum((1, 2))
        )
        covariance = scatter.sum(1, keepdim=True) / design.n_scored
        if not problem.shared_noise:
            # A mode with at most two samples per coefficient keeps the pooled covariance.
            sizes = occupancy[..., None, None]
            term_counts = candidates.terms.sum(-1).amax(-1)[..., None, None]
            is_determined = (sizes > 2 * term_counts) & (sizes > 1)
            covariance = torch.where(is_determined, scatter / sizes.clamp(min=1), covariance)
        mean_square = np.mean(design.columns[design.n_terms :] ** 2, axis=1)
        floor = GRAM_RESOLUTION * mean_square + np.finfo(float).tiny ** 0.5
        candidates.arrays.noise_covariance[:] = floor_covariance(covariance.numpy(), floor)

    @torch.inference_mode()
    def update_distribution(
        self, distribution: StructureDistribution, candidates: Population, best: Population
    ) -> UpdateInfo:
        if self.cost_scale is None:  # (17)
            self.cost_scale = 10.0 ** -(math.floor(math.log10(max(best.cost.item(), 1e-300))) + 1)
        scores = torch.exp(-self.cost_scale * candidates.cost)  # (16)
        step_size = 1 / (10 * (scores.max() - scores.mean()).item() + 0.1)  # (21)
        structures = Structures(candidates.terms, candidates.modes)
        change = distribution.apply_published_gradient(structures, scores, step_size)
        if self._has_symmetric_costs:  # `best` may predate the distribution's mode order
            likeliest_modes = distribution.mode_probs.numpy().argmax(1).astype(MODE_DTYPE)
            best.align_modes(self.problem, torch.from_numpy(likeliest_modes))
        return UpdateInfo(step_size, change)

    def has_converged(self, best: Population, stalled_count: int, max_change: float) -> bool:
        patience = self.search.patience or self.settings.patience
        return max_change < self.settings.probability_tolerance or stalled_count >= patience

    def compute_log_likelihood(self, best: Population) -> float:
        cost = best.cost.item()
        if cost not in self._log_likelihood_by_cost:  # most generations keep the same candidate
            dataset, engine = self.problem.design.dataset, best.build_model(self.problem).polynomial
            self._log_likelihood_by_cost[cost] = sum(
                engine.compute_log_likelihood(dataset.y[record], dataset.u[record])
                for record in dataset.iter_slices()
            )
        return self._log_likelihood_by_cost[cost]
