"""`fit_state_space`: multistart initialization, Monte Carlo EM, then particle SAEM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike

from switchid.core.dataset import Dataset, read_dataset
from switchid.core.errors import FitWarning, InputError, WarningCode
from switchid.core.events import EventHandler, IterationEvent
from switchid.core.limits import MAX_MODES, MAX_STATES, check_memory
from switchid.core.random import create_generator
from switchid.core.serialization import PathLike
from switchid.core.threads import limit_library_threads
from switchid.core.types import Array, Data
from switchid.core.validation import format_value, parse_count, parse_flag
from switchid.fitting.driver import run_fit
from switchid.fitting.em import MAX_ITERATIONS, EMResult, run_em
from switchid.fitting.estimate import Estimate
from switchid.fitting.options import (
    ModelSize,
    check_labels,
    get_logged_sizes,
    parse_device,
    parse_sizes,
)
from switchid.fitting.redundancy import ModeEvidence, evaluate_modes
from switchid.fitting.result import Fit
from switchid.fitting.saem import PARTICLE_SAEM
from switchid.inference.missing_inputs import check_no_missing_inputs
from switchid.inference.mode_sampling import decode_greedy
from switchid.model.base import SamplingOptions
from switchid.reporting.monitor import Callback, Monitor
from switchid.state_space.guard_fit import GuardStages, list_guard_terms, parse_switch_on
from switchid.state_space.initialization import initialize_parameters
from switchid.state_space.model import StateSpaceModel
from switchid.state_space.refinement import (
    Candidate,
    is_initial_state_improvable,
    prepare_estimate,
    refine_estimate,
)
from switchid.state_space.saem import (
    FitContext,
    StateSpaceParameters,
    StateSpaceProblem,
    SufficientStatistics,
    trace_problem,
)
from switchid.state_space.scaling import Scaling
from switchid.state_space.tie_selection import refine_init
from switchid.state_space.ties import SHAREABLE_NAMES, TieRange, Ties
from switchid.transitions.chain import Chain
from switchid.transitions.constant import ConstantTransitions
from switchid.transitions.constraints import TransitionConstraints
from switchid.transitions.labels import has_labels
from switchid.transitions.relabeling import is_mode_order_fixed, sort_modes_by_occupancy

# For the progress estimate: the number of initialization stages, which take most of the time.
_TYPICAL_STAGE_COUNT = 20


@dataclass(frozen=True)
class FitSettings:
    """The constants of the last stages of a fit.

    Attributes
    ----------
    exact_tolerance : float
        In nats, for EM with a known mode sequence. L-BFGS has found the maximum by then, and a
        smaller increase only adapts the basis to the initial state, which does not generalize.
    refit_rounds : int
        The rounds of Monte Carlo EM in which the other modes adapt to the removal of one.
    """

    exact_tolerance: float = 5.0
    refit_rounds: int = 2


FIT = FitSettings()


@dataclass(frozen=True)
class _Options:
    """The arguments of `fit_state_space` that apply to every model size."""

    allowed_transitions: ArrayLike | None
    initial_probs: ArrayLike | None
    offsets: bool
    shared: str | Sequence[str] | None
    diagonal: str | Sequence[str] | None
    n_particles: int
    init: StateSpaceModel | None
    seed: int
    max_iterations: int
    switch_on: tuple[str, ...] | None = None  # None selects the default candidates

    def build_constraints(self, n_modes: int) -> TransitionConstraints:
        """Combine the arguments with the form of `init`, which holds where they are None."""
        allowed, initial_probs = self.allowed_transitions, self.initial_probs
        if self.init is not None and allowed is None:
            allowed = self.init.transitions.support
        if self.init is not None and initial_probs is None:
            initial_probs = self.init.transitions.initial_probs
        return TransitionConstraints.from_arguments(n_modes, allowed, initial_probs)

    def build_tie_range(self) -> TieRange:
        """Parse `shared` and `diagonal`. Where they are None, `init` limits the choice."""
        tie_range = TieRange.from_arguments(self.shared, self.diagonal)
        if self.init is None:
            return tie_range
        return tie_range.restrict_to(Ties.from_system(self.init.system))

    def list_choices(self, model: StateSpaceModel, ties: Ties) -> dict[str, list[str]]:
        """Return the values in `ties` of the unset arguments that can affect `model`."""
        choices = {}
        if self.shared is None and model.n_modes > 1:
            choices["shared"] = [name for name in SHAREABLE_NAMES if name in ties.shared]
        if self.diagonal is None and len(model.outputs) > 1:
            choices["diagonal"] = ["R"] if ties.is_diagonal else []
        if self.switch_on is None and model.n_modes > 1:
            choices["switch_on"] = list_guard_terms(model)
        return choices


def fit_state_space(
    y: Data,
    *,
    u: Data | None = None,
    n_modes: int | Sequence[int] | None = None,
    n_states: int | Sequence[int] | None = None,
    offsets: bool = True,
    shared: str | Sequence[str] | None = None,
    diagonal: str | Sequence[str] | None = None,
    n_particles: int = PARTICLE_SAEM.n_particles,
    switch_on: str | Sequence[str] | None = "auto",
    labels: Data | None = None,
    allowed_transitions: ArrayLike | None = None,
    initial_probs: ArrayLike | Literal["learn"] | None = None,
    init: StateSpaceModel | None = None,
    outliers: bool = True,
    seed: int = 0,
    max_iterations: int | None = None,
    progress: bool | None = None,
    log_dir: PathLike | None = None,
    callback: Callback | None = None,
    device: str | torch.device | None = None,
) -> Fit[StateSpaceModel]:
    """Estimate a jump Markov linear model, and the mode of every sample.

    Parameters
    ----------
    y : (T,) or (T, outputs) array, tensor or pandas object, or a list of them
        The outputs of one or several records, with NaN where missing.
    u : (T,) or (T, inputs), in the form of `y`, optional
        The inputs. They may be missing only at samples whose outputs are all missing.
    n_modes, n_states : int or sequence of int, default 2
        With several values, every pair is fitted, and `fit.comparison` lists them.
    offsets : bool, default True
        False fixes `state_offset` and `output_offset` at zero.
    shared : sequence of str, optional
        The parameters that are equal in all modes, from "A", "B", "C", "D", "Q" and "R", and also
        "state_offset" with A and B, or "output_offset" with C and D. By default the BIC chooses.
    diagonal : sequence of str, optional
        ``["R"]`` for uncorrelated output noise, or ``[]``. By default the BIC chooses.
    n_particles : int, default 8
        Of the conditional particle filter; at least 2.
    switch_on : "auto", list of str, or None, default "auto"
        What guards may depend on: terms in the inputs, and "states" for the previous hidden state.
        "auto" offers the states, and each input at lags 0 and 1. Guards are kept if they pay their
        penalty. None or an empty list gives constant transitions.
    labels : (T,) integers, in the form of `y`, optional
        Known modes, with -1 where unknown.
    allowed_transitions : (K, K) booleans, optional
        Entry (i, j) says whether mode j may follow mode i.
    initial_probs : (K,) probabilities or "learn", optional
        The distribution of a record's first mode. By default it is the stationary one.
    init : StateSpaceModel, optional
        The initial estimate, in place of the multistart search. Its mode order, guards, zero
        transitions and its `initial_probs` are kept, unless the arguments above replace them.
        Only ties that it satisfies are chosen.
        The result's likelihood is at least that of `init` under the same constraints.
    outliers : bool, default True
        False uses every sample as given.
    seed : int, default 0
    max_iterations : int, default 1000
        The limit on initialization stages plus SAEM iterations. The former may use half of it.
    progress : bool, optional
        Whether to show a progress line.
    log_dir : path, optional
        The directory for TensorBoard events.
    callback : callable, optional
        Called as ``callback(iteration, model)``. It may return further scalars to log.
    device : str or torch.device, optional
        Must be the CPU, where the compiled recursions over time run.

    Returns
    -------
    Fit
        Its `model` is a `StateSpaceModel`, and its `choices` holds the arguments that were chosen.
    """
    if init is not None and not isinstance(init, StateSpaceModel):
        raise InputError(
            f"init must be a StateSpaceModel, such as fit.model; got {format_value(init)}."
        )
    if parse_device(device).type != "cpu":
        raise InputError(
            f"device must be 'cpu' or None, since fit_state_space has no work for another device; "
            f"got {format_value(device)}."
        )
    options = _Options(
        allowed_transitions,
        initial_probs,
        parse_flag(offsets, "offsets"),
        shared,
        diagonal,
        parse_count(n_particles, "n_particles", 2),
        init,
        parse_count(seed, "seed", 0),
        MAX_ITERATIONS if max_iterations is None else parse_count(max_iterations, "max_iterations"),
    )
    dataset = read_dataset(
        y,
        u,
        labels,
        outputs=init.output_signals if init else None,
        inputs=init.input_signals if init else None,
    )
    check_no_missing_inputs(dataset.u, dataset.format_location, dataset.y)
    options = replace(options, switch_on=parse_switch_on(switch_on, dataset, init))
    mode_counts = _parse_size_argument(n_modes, "n_modes", MAX_MODES, init)
    state_counts = _parse_size_argument(n_states, "n_states", MAX_STATES, init)
    sizes = [{"n_modes": k, "n_states": n} for k in mode_counts for n in state_counts]
    for size in sizes:
        _check_size(dataset, size, options)
    logged = get_logged_sizes(n_modes=mode_counts, n_states=state_counts) | vars(options)
    monitor = Monitor(
        progress, log_dir, callback, logged | {"init": bool(init)}, _TYPICAL_STAGE_COUNT
    )
    fitter = partial(_estimate_model, options)
    return run_fit(dataset, sizes, fitter, monitor, seed=options.seed, outliers=outliers)


def _parse_size_argument(
    value: int | Sequence[int] | None, name: str, limit: int, init: StateSpaceModel | None
) -> list[int]:
    default, noun = getattr(init, name, 2), name.removeprefix("n_")
    sizes = parse_sizes(default if value is None else value, name, limit, noun)
    if init is not None and sizes != [default]:
        raise InputError(f"init has {default} {noun}, but {name} is {format_value(value)}.")
    return sizes


def _check_size(dataset: Dataset, size: ModelSize, options: _Options) -> None:
    n_modes, n, m = size["n_modes"], size["n_states"], dataset.u.shape[1]
    sample_count, p = dataset.y.shape
    check_labels(dataset, n_modes)
    options.build_constraints(n_modes)
    options.build_tie_range()
    observed_count, required_count = _compute_valid_mask(dataset).sum(), n_modes * (n + m + 3)
    if observed_count < required_count:
        advice = "Reduce n_modes or n_states."
        if p > np.diff(dataset.offsets).max():
            advice = "Time is axis 0: is y transposed?"
        raise InputError(
            f"y has shape {dataset.y.shape}, with {observed_count} observed sample(s), but "
            f"n_modes={n_modes} and n_states={n} need at least {required_count}. {advice}"
        )
    values_per_sample = 6 * (n + p + m + n_modes) + options.n_particles
    check_memory(
        sample_count * values_per_sample + 40 * n_modes * p * p,
        "This fit",
        "Reduce n_states, n_modes or n_particles.",
    )


def _compute_valid_mask(dataset: Dataset) -> Array:
    return np.asarray(~np.isnan(dataset.y).all(1))


@limit_library_threads()
def _estimate_model(
    options: _Options, dataset: Dataset, size: ModelSize, report: EventHandler
) -> Estimate[StateSpaceModel]:
    """Fit one model size to `dataset`, which is in the user's units."""
    n_modes, n_states, init = size["n_modes"], size["n_states"], options.init
    scaling = Scaling.from_dataset(dataset, center=options.offsets, drop_collinear=init is None)
    tie_range = options.build_tie_range()
    context = FitContext(
        options.build_constraints(n_modes),
        options.offsets,
        options.n_particles,
        scaling,
        create_generator(options.seed, "fit_state_space", n_modes, n_states),
        ties=tie_range.required,
    )
    problem = StateSpaceProblem(scaling.scale_dataset(dataset), context)
    if init is not None and init.guards:
        problem = problem.replace_ties(tie_range.permitted)
        guard_stages = GuardStages(problem, dataset, n_states, options.switch_on)
        guarded = guard_stages.scale_init(init)
        result = guard_stages.refine_init(guarded, options.max_iterations, report)
        if _is_more_likely(problem, dataset, guarded, result.parameters):
            result = replace(result, parameters=guarded)
        return _build_estimate(options, dataset, problem, result)
    if init is None:
        baseline, stages = None, initialize_parameters(problem, n_states, tie_range)
    else:
        baseline = _constrain_init(init, context)
        prepared = prepare_estimate(problem, baseline)
        is_improvable = is_initial_state_improvable(problem, prepared)
        context = replace(context, estimates_initial_state=is_improvable)
        problem = StateSpaceProblem(problem.dataset, context, problem.observations)
        stages = refine_init(problem, tie_range, prepared)
    problem, result = _run_stages(problem, stages, options.max_iterations, report)
    if baseline is not None and _is_more_likely(problem, dataset, baseline, result.parameters):
        result = replace(result, parameters=baseline)
    remaining_count = options.max_iterations - result.n_iterations
    if n_modes > 1 and options.switch_on != () and remaining_count > 1:
        guard_stages = GuardStages(problem, dataset, n_states, options.switch_on)
        problem, result = guard_stages.add_guards(result, tie_range, remaining_count, report)
    return _build_estimate(options, dataset, problem, result)


def _constrain_init(init: StateSpaceModel, context: FitContext) -> StateSpaceParameters:
    """Convert `init` to scaled units, and impose the fit's constraints on it."""
    system = context.scaling.scale_system(context.ties.project_system(init.system))
    if not context.offsets:
        system.dynamics_matrix[:-1, :, -1] = system.output_matrix[..., -1] = 0.0
    transitions = ConstantTransitions.from_counts(
        context.constraints, init.transitions.transition, np.exp(init.chain.log_initial)
    )
    return StateSpaceParameters(system, transitions)


def _run_stages(
    problem: StateSpaceProblem,
    stages: Iterator[Candidate],
    max_iterations: int,
    report: EventHandler,
) -> tuple[StateSpaceProblem, EMResult[StateSpaceParameters, SufficientStatistics]]:
    """Run `stages` for at most half of `max_iterations`, and SAEM with the last one's ties."""
    stage_count, max_stages = 0, (max_iterations + 1) // 2
    for candidate in islice(stages, max_stages):
        stage_count += 1
        parameters, scalars = candidate.parameters, {"log_likelihood": candidate.log_likelihood}
        report(IterationEvent("start", scalars, partial(problem.build_model, parameters)))
    problem = problem.replace_ties(candidate.ties)
    path = problem.get_reference_path(parameters)
    problem, parameters = trace_problem(problem.dataset, problem.context, parameters, path)
    result = run_em(problem, parameters, max_iterations - stage_count, report, FIT.exact_tolerance)
    converged = result.converged and stage_count < max_stages
    n_iterations = stage_count + result.n_iterations
    return problem, replace(result, converged=converged, n_iterations=n_iterations)


def _is_more_likely(
    problem: StateSpaceProblem,
    dataset: Dataset,
    parameters: StateSpaceParameters,
    other: StateSpaceParameters,
) -> bool:
    """Compare by the likelihood that a fit reports, or with labels by that of y and the labels.

    The objective has priors and Monte Carlo error, so its maximum can be slightly less likely than
    an `init` that is near the maximum of the likelihood.
    """

    def compute_log_likelihood(each: StateSpaceParameters) -> float:
        if has_labels(dataset.labels):
            return problem.estimate_log_likelihood(each)[0]
        return problem.build_model(each).compute_dataset_log_likelihood(dataset, SamplingOptions())

    return compute_log_likelihood(parameters) > compute_log_likelihood(other)


def _build_estimate(
    options: _Options,
    dataset: Dataset,
    problem: StateSpaceProblem,
    result: EMResult[StateSpaceParameters, SufficientStatistics],
) -> Estimate[StateSpaceModel]:
    constraints, parameters = problem.constraints, result.parameters
    probs, valid_mask = problem.compute_mode_probs(parameters), _compute_valid_mask(dataset)
    if constraints.allowed.all():
        modes = probs.argmax(1)
    else:
        modes = decode_greedy(parameters.system, parameters.chain, problem.observations)
    order = np.arange(problem.n_modes)
    if not is_mode_order_fixed(constraints, dataset.labels, has_init=options.init is not None):
        order = sort_modes_by_occupancy(np.bincount(modes, minlength=problem.n_modes))
    model = problem.build_model(parameters.permute_modes(order))
    evidence = _evaluate_modes(problem, parameters, valid_mask @ probs)
    return Estimate(
        model=model,
        modes=np.argsort(order)[modes],
        mode_probs=probs[:, order],
        log_likelihood=model.compute_dataset_log_likelihood(dataset, SamplingOptions()),
        n_scored=int(valid_mask.sum()),
        n_parameters=model.count_parameters(),
        stop_reason=result.stop_reason,
        max_iterations=options.max_iterations,
        warnings=_collect_input_warnings(problem),
        likelihood_error=result.standard_error,
        valid_mask=valid_mask,
        mode_evidence=evidence.permute_modes(order),
        choices=options.list_choices(model, problem.ties),
    )


def _evaluate_modes(
    problem: StateSpaceProblem, parameters: StateSpaceParameters, occupancy: Array
) -> ModeEvidence:
    """Measure the decrease in the likelihood without labels when each mode is removed."""
    dataset, n_modes = replace(problem.dataset, labels=None), problem.n_modes
    (sweep,) = StateSpaceProblem(dataset, problem.context).get_sweeps(parameters)

    def compute_log_likelihood(modify_chain: Callable[[Chain], Chain]) -> float:
        modified = replace(sweep, chain=modify_chain(sweep.chain))
        return modified.estimate_log_likelihood(problem.generator)[0] + problem.log_jacobian

    def compute_refit_loss(mode: int) -> float:
        kept = np.delete(np.arange(n_modes), mode)
        constraints = TransitionConstraints.from_arguments(n_modes - 1)
        reduced = StateSpaceProblem(dataset, replace(problem.context, constraints=constraints))
        transition = parameters.transitions.transition
        if parameters.transitions.guards:
            transition = problem.estimate_transitions(
                [problem.get_reference_path(parameters)]
            ).transition
        initial = StateSpaceParameters(
            parameters.system.select_modes(kept),
            ConstantTransitions.from_counts(constraints, transition[np.ix_(kept, kept)]),
        )
        rounds = islice(
            refine_estimate(reduced, prepare_estimate(reduced, initial)), FIT.refit_rounds
        )
        refitted = max(candidate.log_likelihood for candidate in rounds)
        return compute_log_likelihood(lambda chain: chain) - refitted

    parameter_count = problem.build_model(parameters).count_mode_parameters()
    return evaluate_modes(
        compute_log_likelihood, occupancy, parameter_count, len(dataset.outputs), compute_refit_loss
    )


def _collect_input_warnings(problem: StateSpaceProblem) -> list[FitWarning]:
    inputs = zip(problem.dataset.inputs.names, problem.context.scaling.dropped_mask)
    names = ", ".join(repr(name) for name, is_dropped in inputs if is_dropped)
    if not names:
        return []
    message = (
        f"Inputs that are constant or collinear with earlier inputs were dropped: {names}. "
        "Their columns of B and D are zero."
    )
    return [FitWarning(message, WarningCode.COLLINEAR)]
