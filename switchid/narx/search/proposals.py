"""The default search's initializations of a candidate, each of which escapes one local optimum.

- Windows: each mode starts on a short random window, which probably lies within one true mode.
- Segments: the modes divide the dataset in time. Each starts near the one-mode fit, or on its own
  regime if the modes occur once each.
- Alternation: two modes start on the even and the odd samples of one window.
- Restart: a dispensable mode of the incumbent starts again on a window that fits poorly.
- Saturation: a restart on the samples at which an output is constant at its minimum or maximum.
  They fit well already, so no other restart finds them.
- Split: a dispensable mode takes part of a mode that merges two true ones.
- Crossover: two modes exchange their samples on one side of a regressor's value. Under fast
  switching, two intersecting regression surfaces are often fitted as their upper and lower
  envelopes.

A proposal edits index ranges of one candidate, through NumPy views of its tensors.
"""

from functools import cached_property

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d

from switchid.core.threads import map_parallel
from switchid.core.types import Array
from switchid.narx.search.dynamic_programming import DecodedModes, decode_modes
from switchid.narx.search.least_squares import compute_residuals
from switchid.narx.search.likelihood import PenalizedLikelihood
from switchid.narx.search.population import UNASSIGNED, Population, PopulationArrays
from switchid.narx.search.problem import SearchProblem
from switchid.narx.search.settings import DefaultSettings
from switchid.narx.search.splitting import Split, find_best_split

# In nats per sample. It is finite so that a labeled sample keeps a feasible mode.
_EXCLUSION_PENALTY = 1e6
# In nats. The clip keeps one outlier from attracting every restart.
_MAX_SHORTFALL = 1e3
# Every sample can anchor a restart, even if none fits poorly.
_MIN_ANCHOR_WEIGHT = 1e-3


class Incumbent:
    """The best candidate so far, with the diagnostics that the proposals use.

    Attributes
    ----------
    candidate : Population
        A copy, of size one.
    cost, viterbi_cost : float
    mode_samples : list of K index arrays
        Each mode's valid samples.
    removal_losses : (K,)
        The decrease of the Viterbi log-likelihood without each mode.
    removal_modes : (K, T)
        The Viterbi sequence without each mode.
    anchor_cdf : (valid samples,)
        Cumulative weights that favor the neighborhoods of low log-likelihood.
    """

    def __init__(self, likelihood: PenalizedLikelihood, best: Population) -> None:
        self.problem, self.settings = problem, settings = likelihood.problem, likelihood.settings
        self.candidate = best = best.select_best()
        self.view, self.cost = best.get_view(0), best.cost.item()
        valid_indices, valid_modes = problem.valid_indices, self.view.modes[problem.valid_indices]
        self.mode_samples = [valid_indices[valid_modes == mode] for mode in range(problem.n_modes)]
        self.stay_probability = float(np.median(self.view.transition.diagonal()))

        self.residuals = compute_residuals(problem, best.coefficients)
        log_likelihoods = likelihood.evaluate_samples(best, self.residuals).log_likelihoods
        assigned = log_likelihoods.numpy()[0, valid_modes, valid_indices]
        shortfall = np.clip(np.median(assigned) - assigned, -_MAX_SHORTFALL, _MAX_SHORTFALL)
        shortfall = np.maximum(uniform_filter1d(shortfall, settings.window_lengths[0]), 0.0)
        self.anchor_cdf = np.cumsum(shortfall**2 + _MIN_ANCHOR_WEIGHT)

        chain = likelihood.build_chain(best)

        def decode_without(mode: int) -> DecodedModes:
            scores = log_likelihoods.numpy().copy()
            scores[0, mode : mode + 1] -= _EXCLUSION_PENALTY  # mode K excludes none
            return decode_modes(problem, torch.from_numpy(scores), chain)

        decoded = map_parallel(decode_without, range(problem.n_modes + 1), log_likelihoods.numel())
        modes, log_joint = (torch.cat(field).numpy() for field in zip(*decoded))
        self.removal_modes, self.removal_losses = modes[:-1], log_joint[-1] - log_joint[:-1]
        self.viterbi_cost = likelihood.compute_penalty(best).item() - float(log_joint[-1])

    @cached_property
    def untried_splits(self) -> list[Split]:
        """The splits worth trying, with the strongest last. `propose_split` removes them."""
        problem, settings, residuals = self.problem, self.settings, self.residuals.numpy()[0]
        splits = sorted(
            find_best_split(
                problem.design, settings, mode, samples, self.view.terms[mode], residuals[mode]
            )
            for mode, samples in enumerate(self.mode_samples)
        )
        redundancy_threshold = settings.redundant_term_count * problem.selection.term_penalty / 2
        has_redundant_mode = self.removal_losses.min() < redundancy_threshold
        min_strength = 0.0 if has_redundant_mode else settings.min_split_strength
        return [split for split in splits if split.strength > min_strength]

    def release_mode(self, modes: Array, mode: int) -> None:
        """Reassign the samples of `mode` in the (T,) `modes` to the other modes, in place."""
        is_released = (modes == mode) | (self.view.modes == mode)
        np.copyto(modes, self.removal_modes[mode], where=is_released)


class Proposer:
    """Applies the proposals to candidates drawn from the structure distribution, in place."""

    def __init__(
        self, problem: SearchProblem, settings: DefaultSettings, generator: np.random.Generator
    ) -> None:
        self.problem, self.settings, self.generator = problem, settings, generator
        self._required_term_count = int(problem.selection.required_mask.sum())

    def _sample_log_uniform(self, low: float, high: float) -> float:
        return float(low * (high / low) ** self.generator.random())

    def _sample_window(self, sample_indices: Array, center: int) -> Array:
        """Return consecutive entries of `sample_indices` around position `center`."""
        length = int(self._sample_log_uniform(*self.settings.window_lengths))
        length = max(min(length + 2 * self._required_term_count, len(sample_indices) // 2), 1)
        start = min(max(center - length // 2, 0), len(sample_indices) - length)
        return sample_indices[start : start + length]

    def _sample_random_window(self) -> Array:
        valid_indices = self.problem.valid_indices
        return self._sample_window(valid_indices, int(self.generator.integers(len(valid_indices))))

    def _sample_transition(self) -> Array:
        n_modes = self.problem.n_modes
        switch_rate = 1 / self._sample_log_uniform(*self.settings.dwell_times)
        return (1 - switch_rate) * np.eye(n_modes) + switch_rate / n_modes

    def propose_windows(self, candidate: PopulationArrays) -> None:
        """Start each mode on a random window, with a random mean dwell time."""
        for mode in range(self.problem.n_modes):
            candidate.modes[self._sample_random_window()] = mode
        candidate.transition[:] = self._sample_transition()

    def propose_segments(self, candidate: PopulationArrays) -> None:
        """Divide the dataset into one segment per mode, with a random mean dwell time."""
        segments = np.array_split(self.problem.valid_indices, self.problem.n_modes)
        for mode, segment in enumerate(segments):
            candidate.modes[segment] = mode
        candidate.transition[:] = self._sample_transition()

    def propose_alternation(self, candidate: PopulationArrays) -> None:
        """Restart modes 0 and 1 on the even and odd samples of one window, and alternate them."""
        window = self._sample_random_window()
        candidate.modes[candidate.modes <= 1] = UNASSIGNED
        candidate.modes[window] = window % 2
        candidate.transition[[0, 1]] = candidate.transition[[1, 0]]

    def apply_labels(self, candidate: PopulationArrays, is_exclusive: bool) -> None:
        """Assign the labeled samples. If `is_exclusive`, a labeled mode starts on those alone."""
        modes, labels = candidate.modes, self.problem.design.dataset.labels
        if labels is not None:
            if is_exclusive:
                modes[np.isin(modes, labels)] = UNASSIGNED
            np.copyto(modes, labels, where=labels >= 0, casting="unsafe")

    @cached_property
    def _saturated_samples(self) -> Array:
        """The largest set of samples at which one output has the same extreme value."""
        design, indices = self.problem.design, self.problem.valid_indices
        outputs = design.columns[design.n_terms :, indices]
        is_extreme = np.concatenate([each == each.max(1)[:, None] for each in (outputs, -outputs)])
        return indices[is_extreme[is_extreme.sum(1).argmax()]]

    def _has_unmodeled_saturation(self, incumbent: Incumbent) -> bool:
        """Whether the saturated samples fill a window, and do not form a mode of their own."""
        samples = self._saturated_samples
        if len(samples) < self.settings.window_lengths[0]:
            return False
        modes = incumbent.view.modes[samples]
        is_minority = 2 * len(samples) < len(incumbent.mode_samples[modes[0]])
        return bool(is_minority or (modes != modes[0]).any())

    def propose_restart(self, candidate: PopulationArrays, incumbent: Incumbent, index: int) -> int:
        """Restart one mode on a poorly fitted window or on saturated samples, and return it.

        The first restarts of a generation, by `index`, are on any saturated samples. Each replaces
        a different mode.
        """
        n_modes, cdf = self.problem.n_modes, incumbent.anchor_cdf
        saturation_count = min(self.settings.saturation_restart_count, n_modes)
        if index < saturation_count and self._has_unmodeled_saturation(incumbent):
            rank, window = index, self._saturated_samples
            no_terms = np.zeros_like(candidate.terms[0])
            terms = self.problem.selection.constrain_terms(no_terms)
        else:
            rank = min(self.generator.geometric(0.5), n_modes) - 1
            anchor = self.problem.valid_indices[cdf.searchsorted(self.generator.random() * cdf[-1])]
            # The window stays within the anchor's mode, since the other modes' samples fit well.
            anchor_mode = incumbent.view.modes[anchor]
            samples = incumbent.mode_samples[anchor_mode]
            window = self._sample_window(samples, int(samples.searchsorted(anchor)))
            terms = candidate.terms[anchor_mode]
        mode = int(incumbent.removal_losses.argsort()[rank])
        incumbent.release_mode(candidate.modes, mode)
        candidate.modes[window] = mode
        candidate.terms[mode] = terms
        switch_rate = max(1 - incumbent.stay_probability, 1 / self.settings.dwell_times[1])
        transition = candidate.transition
        transition[mode] = 0.0
        transition[mode, mode] = 1 - switch_rate
        transition += switch_rate / n_modes
        transition /= transition.sum(1, keepdims=True)
        return mode

    def propose_split(self, candidate: PopulationArrays, incumbent: Incumbent) -> None:
        """Apply the strongest untried split, with the most dispensable mode as the new one."""
        split = incumbent.untried_splits.pop()
        mode = next(int(k) for k in incumbent.removal_losses.argsort() if k != split.mode)
        candidate.modes[:] = incumbent.view.modes
        incumbent.release_mode(candidate.modes, mode)
        candidate.modes[split.sample_indices] = mode
        candidate.terms[[mode, split.mode]] = incumbent.view.terms[split.mode]

    def propose_crossover(self, candidate: PopulationArrays, incumbent: Incumbent) -> None:
        """Exchange two random modes where one of their regressors exceeds a random threshold."""
        generator, modes = self.generator, candidate.modes
        pair = generator.choice(self.problem.n_modes, 2, replace=False)
        used_terms = np.flatnonzero(incumbent.view.terms[pair].any((0, 1))[1:]) + 1
        column = self.problem.design.columns[generator.choice(used_terms) if len(used_terms) else 0]
        threshold = column[generator.choice(self.problem.valid_indices)]
        modes[:] = incumbent.view.modes
        is_exchanged = np.isin(modes, pair) & (column > threshold)
        modes[is_exchanged] = pair.sum() - modes[is_exchanged]
