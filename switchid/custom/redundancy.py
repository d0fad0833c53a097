"""The support for each mode of a user's model, whose parameters any modes may share."""

from collections.abc import Callable
from functools import partial

import numpy as np

from switchid.core.types import Array
from switchid.custom.em import RegressionProblem
from switchid.custom.problem import CustomProblem, CustomStatistics, ParameterPoint
from switchid.fitting.em import run_em
from switchid.fitting.redundancy import ModeEvidence, evaluate_modes
from switchid.transitions.chain import Chain

# A refit only has to bring the loss below the penalty, so it need not converge.
_REFIT_M_STEPS = 5
_REFIT_EM_ITERATIONS = 10


def evaluate_custom_modes(
    problem: CustomProblem, point: ParameterPoint, mode_probs: Array, valid_mask: Array
) -> ModeEvidence:
    """Measure the loss and the penalty of each mode at `point`, given (T, K) `mode_probs`."""

    def compute_log_likelihood(
        parameters: ParameterPoint, modify_chain: Callable[[Chain], Chain]
    ) -> float:
        chains = (modify_chain(each.chain.to_chain()) for each in parameters.evaluations)
        return sum(
            problem.compute_batch_log_likelihood(chain, index, parameters)
            for index, chain in enumerate(chains)
        )

    def compute_refit_loss(mode: int) -> float:
        """The number of modes is fixed, so give the samples of `mode` to the others and refit."""
        path = np.where(np.arange(problem.n_modes) == mode, -1.0, mode_probs).argmax(1)
        refitted = problem.evaluate_point(point.vector)
        statistics = problem.compute_path_statistics(path, refitted)
        for _ in range(_REFIT_M_STEPS):
            refitted = problem.run_m_step(statistics, refitted)
        refitted = run_em(problem, refitted, _REFIT_EM_ITERATIONS).parameters
        reduced = compute_log_likelihood(refitted, partial(Chain.exclude_mode, mode=mode))
        return compute_log_likelihood(point, lambda chain: chain) - reduced

    # A parameter is a mode's own if the emissions of no other mode have a gradient in it.
    n_modes, output_count = problem.n_modes, len(problem.dataset.outputs)
    is_used = np.array([_find_used_parameters(problem, point, mode) for mode in range(n_modes)])
    own_counts = (is_used & (is_used.sum(0) == 1)).sum(1)
    # The other parameters are the chain's. A mode accounts for 2 / K of a full matrix.
    chain_count = min(int((~is_used.any(0)).sum()), n_modes * (n_modes - 1))
    return evaluate_modes(
        partial(compute_log_likelihood, point),
        valid_mask @ mode_probs,
        own_counts,
        output_count,
        compute_refit_loss,
        transition_count=2 * chain_count / n_modes,
    )


def _find_used_parameters(problem: CustomProblem, point: ParameterPoint, mode: int) -> Array:
    """Return the (d,) mask of the parameters on which the emissions of `mode` depend."""
    paths = problem.split_samples(np.full(len(problem.dataset.y), mode))
    if isinstance(problem, RegressionProblem):
        paths = [np.eye(problem.n_modes)[:, path] for path in paths]
    return np.asarray(problem.compute_emission_gradient(CustomStatistics(paths, []), point) != 0)
