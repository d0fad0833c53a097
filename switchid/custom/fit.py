"""`fit`: maximum a posteriori estimation of a user's own Pyro model.

The objective is ``log p(y | u, theta) + log p(theta)``, with the modes summed out. The fit finds
the model's parameters, validates it, initializes by multistart, and runs EM or SAEM.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch import Tensor

from switchid.core.dataset import Dataset, read_dataset
from switchid.core.errors import FitWarning, InputError, WarningCode
from switchid.core.events import EventHandler, IterationEvent
from switchid.core.limits import check_memory
from switchid.core.random import create_generator
from switchid.core.serialization import PathLike
from switchid.core.validation import format_value, parse_count
from switchid.custom import initialization, validation
from switchid.custom.dependence import check_causality, find_forwarding
from switchid.custom.em import RegressionProblem
from switchid.custom.initial_state import MIN_INCREASE, rescale_initial_state
from switchid.custom.model import CustomModel, parse_parameter_values
from switchid.custom.noise_floor import MAX_DITHER_LOSS, RELATIVE_DITHER, dither_outputs
from switchid.custom.parameters import ParameterVector
from switchid.custom.problem import CustomProblem, CustomStatistics, ParameterPoint, ProblemContext
from switchid.custom.program import Program, check_model_function, wrap_model_errors
from switchid.custom.redundancy import evaluate_custom_modes
from switchid.custom.saem import CustomLinearProblem
from switchid.custom.standard_errors import compute_standard_errors
from switchid.fitting.driver import run_fit
from switchid.fitting.em import MAX_ITERATIONS, EMResult, StopReason, run_em
from switchid.fitting.estimate import Estimate
from switchid.fitting.options import ModelSize, check_labels, parse_device
from switchid.fitting.result import Fit
from switchid.fitting.saem import PARTICLE_SAEM
from switchid.model.base import SamplingOptions
from switchid.reporting.monitor import Callback, Monitor
from switchid.transitions.labels import has_labels

# For the estimate of the run time.
_TYPICAL_ITERATIONS, _LARGE_MODEL_ITERATIONS = 30, 200

type _Result = EMResult[ParameterPoint, CustomStatistics]


@dataclass(frozen=True)
class _FitOptions:
    """The validated arguments of `fit`. `init_model` is `init`, if that was a model."""

    program: Program
    init: dict[str, Tensor] | None
    init_model: CustomModel | None
    n_particles: int
    seed: int
    max_iterations: int


def fit(
    model: Callable[..., Any],
    y: Any,
    *,
    u: Any = None,
    labels: Any = None,
    init: CustomModel | Mapping[str, Any] | None = None,
    n_particles: int = PARTICLE_SAEM.n_particles,
    outliers: bool = True,
    seed: int = 0,
    max_iterations: int | None = None,
    progress: bool | None = None,
    log_dir: PathLike | None = None,
    callback: Callback | None = None,
    device: str | torch.device | None = None,
) -> Fit[CustomModel]:
    """Estimate the parameters of a Pyro model, and the mode at every sample.

    Parameters
    ----------
    model : callable
        ``model(u, y=None)``, with a `SwitchingRegression` or a `SwitchingLinear`. Its `pyro.param`
        sites, module parameters and continuous `pyro.sample` sites are estimated.
    y : (T,) or (T, outputs), or a list of records
        NaN marks a missing value.
    u : (T,) or (T, inputs), or a list of records, optional
    labels : (T,) int, or a list of records, optional
        Known modes, with -1 where unknown.
    init : CustomModel, or dict of values by name, optional
        The only initial estimate, with the model's own values for any that it lacks. The result
        has at least its log posterior. By default, a multistart includes the model's own values.
    n_particles : int
        Of the conditional particle filter of a `SwitchingLinear`; at least 2.
    outliers : bool
        Whether to detect outliers and treat them as missing. `Fit.outliers` lists them.
    seed : int
    max_iterations : int, optional
        Counts the runs of the multistart and the iterations of EM together.
    progress : bool, optional
        Whether to show the progress on stderr.
    log_dir : path, optional
        Receives TensorBoard events.
    callback : callable, optional
        ``callback(iteration, model)`` may return a dict of further scalars to log.
    device : str or torch.device, optional
        Where the model's torch code runs.

    Returns
    -------
    Fit
        `params` holds the estimates by name, and `model` is a `CustomModel`.

    Raises
    ------
    InputError
        If the data are invalid, or the model does not have a form that can be fitted.
    """
    function: object = model
    if isinstance(function, CustomModel):
        model, init = function.program.function, function if init is None else init
    check_model_function(model)
    init_model = None
    if isinstance(init, CustomModel):
        dataset = read_dataset(y, u, labels, outputs=init.output_signals, inputs=init.input_signals)
        init_model, init = init, init.params
    elif init is None or isinstance(init, Mapping):
        dataset = read_dataset(y, u, labels)
    else:
        raise InputError(f"init must be a fitted custom model or a dict; got {format_value(init)}.")
    options = _FitOptions(
        Program(model, len(dataset.outputs), len(dataset.inputs), parse_device(device)),
        None if init is None else parse_parameter_values(init, "init"),
        init_model,
        parse_count(n_particles, "n_particles", 2),
        parse_count(seed, "seed", 0),
        MAX_ITERATIONS if max_iterations is None else parse_count(max_iterations, "max_iterations"),
    )
    hyperparameters = {
        "model": getattr(model, "__name__", type(model).__name__),
        "init": init is not None,
        "n_particles": n_particles,
        "seed": seed,
        "max_iterations": max_iterations,
    }
    monitor = Monitor(progress, log_dir, callback, hyperparameters, _TYPICAL_ITERATIONS)
    return run_fit(
        dataset,
        [{}],
        partial(_estimate_model, options),
        monitor,
        seed=options.seed,
        outliers=outliers,
    )


@torch.inference_mode(False)
@torch.enable_grad()
def _estimate_model(
    options: _FitOptions, dataset: Dataset, _: ModelSize, monitor: Monitor
) -> Estimate[CustomModel]:
    problem, point = _build_problem(options, dataset)
    min_increase = -np.inf if options.init_model is None else MIN_INCREASE
    problem, point = rescale_initial_state(problem, point, min_increase=min_increase)
    _warn_if_slow(problem, point, options.max_iterations, monitor)
    remaining = options.max_iterations
    if options.init is None and remaining >= 4 * initialization.SETTINGS.max_run_count:
        problem, point, run_count = _initialize_parameters(problem, point, monitor)
        remaining -= run_count
    initial_problem, initial_point = problem, replace(point)

    while True:
        result = run_em(problem, point, remaining, partial(_report_log_likelihood, monitor))
        remaining -= result.n_iterations
        rescaled, point = rescale_initial_state(
            problem, result.parameters, result.statistics, min_increase=MIN_INCREASE
        )
        if rescaled is problem or not remaining:
            break
        problem = rescaled

    # Neither SAEM nor EM on dithered outputs is monotone in the posterior of the user's data.
    if options.init is not None and (
        _compute_log_posterior(initial_problem, initial_point, dataset)
        > _compute_log_posterior(problem, result.parameters, dataset)
    ):
        problem, statistics = initial_problem, initial_problem.run_e_step(initial_point)[0]
        result = replace(result, parameters=initial_point, statistics=statistics)
    return _build_estimate(options, dataset, problem, result)


def _build_problem(options: _FitOptions, dataset: Dataset) -> tuple[CustomProblem, ParameterPoint]:
    """Find the model's parameters, and reject the model if it cannot be fitted."""
    generator, lengths = create_generator(options.seed, "custom_fit"), np.diff(dataset.offsets)
    longest = list(dataset.iter_slices())[lengths.argmax()]
    u, y = dataset.u[longest], dataset.y[longest]
    program, values, constraints, evaluation = options.program.discover_parameters(
        options.init or {}, u, y, generator
    )
    parameter_vector = ParameterVector(values, constraints, program.device)
    n_modes, (sample_count, n_outputs) = evaluation.chain.n_modes, dataset.y.shape
    check_labels(dataset, n_modes)
    check_memory(
        sample_count * 8 * (n_modes + n_outputs), "This fit", "Use fewer samples or modes."
    )
    if evaluation.has_states and evaluation.outputs.has_default_initial_state:
        init_model = options.init_model
        variances = None if init_model is None else init_model.program.initial_variances
        if variances is None:
            variances = np.ones(evaluation.outputs.matrices.Q.shape[-1])
        program = replace(program, initial_variances=variances)

    # A coefficient of zero could hide a dependence.
    initial = parameter_vector.initial
    nonzero = np.where(initial == 0, generator.uniform(0.01, 0.02, len(initial)), initial)
    nonzero_values = parameter_vector.compute_values(program.to_tensor(nonzero))
    with wrap_model_errors("near its initial values"):
        check_causality(program, nonzero_values, u, y)
        forwarding = find_forwarding(program, nonzero_values, lengths.tolist())
    columns = None if forwarding is None else forwarding.columns
    context = ProblemContext(program, parameter_vector, n_modes, columns, options.n_particles)
    problem_type = CustomLinearProblem if evaluation.has_states else RegressionProblem
    problem = problem_type(context, dither_outputs(dataset, evaluation, generator), generator)
    with wrap_model_errors("on one of the records"):
        point = problem.evaluate_point(initial)
        validation.check_initial_point(problem, point)
    return problem, point


def _warn_if_slow(
    problem: CustomProblem, point: ParameterPoint, max_iterations: int, monitor: Monitor
) -> None:
    """Announce a long fit early, since the first short run of a large model takes many steps."""
    if initialization.is_large_model(point):
        statistics, start_time = problem.run_e_step(replace(point))[0], monotonic()
        problem.get_information_matrix(statistics, point)
        monitor.warn_if_slow(monotonic() - start_time, min(max_iterations, _LARGE_MODEL_ITERATIONS))


def _initialize_parameters(
    problem: CustomProblem, point: ParameterPoint, report: EventHandler
) -> tuple[CustomProblem, ParameterPoint, int]:
    """Run the multistart, and return its result with the number of short runs."""
    run_count, subproblem = 0, problem
    for subproblem, best in initialization.iter_best_runs(problem, point):
        run_count, point = run_count + 1, best.point
        scale = len(problem.dataset.y) / len(subproblem.dataset.y)
        scalars = {"log_likelihood": scale * (best.objective - point.log_prior.item())}
        report(IterationEvent("start", scalars, partial(problem.build_model, point)))
    if subproblem is not problem:
        point = problem.evaluate_point(point.vector)
    if run_count:
        problem, point = rescale_initial_state(problem, point)
    return problem, point, run_count


def _report_log_likelihood(report: EventHandler, event: IterationEvent) -> None:
    """EM reports the log posterior, and the history holds its two terms."""
    scalars = dict(event.scalars)
    scalars["log_likelihood"] -= scalars.get("log_prior", 0.0)
    report(replace(event, scalars=scalars))


def _compute_log_posterior(
    problem: CustomProblem, point: ParameterPoint, dataset: Dataset
) -> float:
    """Return the objective on `dataset`, with the log-likelihood that the fit would report."""
    if not has_labels(dataset.labels):
        model = problem.build_model(point)
        log_likelihood = model.compute_dataset_log_likelihood(dataset, SamplingOptions())
        return log_likelihood + point.log_prior.item()
    problem = problem.replace_dataset(dataset)
    point = problem.evaluate_point(point.vector)
    if isinstance(problem, CustomLinearProblem) and not problem.is_exact:
        return problem.estimate_log_likelihood(point)[0]
    return problem.run_e_step(point)[1]


def _build_estimate(
    options: _FitOptions, dataset: Dataset, dithered: CustomProblem, result: _Result
) -> Estimate[CustomModel]:
    """Evaluate the `result` of the `dithered` problem on the user's own `dataset`."""
    statistics, optimum = result.statistics, result.parameters
    optimum.curvature = dithered.get_information_matrix(statistics, optimum)
    model, problem = dithered.build_model(optimum), dithered.replace_dataset(dataset)
    point = problem.evaluate_point(optimum.vector)
    mode_probs, valid_mask = problem.compute_mode_probs(point), problem.get_valid_mask(point)

    warnings = []
    dither_loss = problem.compute_emission_objective(statistics, point)
    dither_loss -= dithered.compute_emission_objective(statistics, optimum)
    if dither_loss > MAX_DITHER_LOSS:
        message = (
            f"A noise level is at its floor, {RELATIVE_DITHER:g} of the standard deviation of the "
            "output's increments: a sensor is stuck, an output is a function of the others, or "
            "the data have no noise."
        )
        warnings.append(FitWarning(message, WarningCode.VARIANCE_FLOOR))
    if names := validation.find_unidentified_parameters(dithered, statistics, optimum):
        message = (
            f"The data do not identify {format_value(names)[1:-1]}: other values fit as well. "
            "Look for a constant or repeated input, or fix a parameter, or give it a prior."
        )
        warnings.append(FitWarning(message, WarningCode.UNIDENTIFIED_PARAMETERS))
    stop_reason = result.stop_reason
    if result.converged and validation.is_stalled(dithered, statistics, optimum):
        stop_reason = StopReason.STALLED
    error_arguments = type(dithered), dithered.context, dithered.dataset, optimum.vector
    return Estimate(
        model=model,
        modes=mode_probs.argmax(1),
        mode_probs=mode_probs,
        log_likelihood=float(model.compute_dataset_log_likelihood(dataset, SamplingOptions())),
        n_scored=int(valid_mask.sum()),
        n_parameters=len(optimum.unconstrained),
        stop_reason=stop_reason,
        max_iterations=options.max_iterations,
        warnings=warnings,
        likelihood_error=result.standard_error,
        params=model.params,
        compute_standard_errors=partial(compute_standard_errors, *error_arguments, options.seed),
        valid_mask=valid_mask,
        mode_evidence=evaluate_custom_modes(problem, point, mode_probs, valid_mask),
    )
