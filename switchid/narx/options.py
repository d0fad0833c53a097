"""Validation of the arguments of `fit_narx`, against each other and against the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from switchid.core.dataset import Dataset
from switchid.core.errors import InputError
from switchid.core.limits import MAX_CANDIDATES, check_limit
from switchid.core.types import Array
from switchid.core.validation import format_value, parse_count, parse_flag
from switchid.fitting.options import check_labels, parse_device
from switchid.model.terms import CONSTANT, Notation, Term, list_required_lags
from switchid.narx.basis import InputLags, Lags, list_function_terms, list_polynomial_terms
from switchid.narx.design_matrix import compute_valid_mask
from switchid.narx.em import NarxConstraints
from switchid.narx.model import NarxModel
from switchid.narx.search.settings import Search
from switchid.narx.term_selection import depends_on_inputs
from switchid.transitions.constraints import TransitionConstraints
from switchid.transitions.guards import GuardedTransitions

type TermTexts = str | Sequence[str]


@dataclass(frozen=True)
class NarxArguments:
    """The unvalidated arguments of `fit_narx` that determine the estimate."""

    lags: Lags | None = None
    input_lags: InputLags | None = None
    degree: int = 1
    functions: TermTexts | None = None
    terms: TermTexts | None = None
    keep: TermTexts | None = None
    shared: TermTexts | None = None
    select: bool = True
    shared_noise: bool = False
    noise: Literal["gaussian", "student"] | None = None
    switch_on: TermTexts | None = None
    switch_form: Literal["guards", "logistic"] | None = None
    allowed_transitions: ArrayLike | None = None
    initial_probs: ArrayLike | None = None
    search: Search | None = None
    init: NarxModel | None = None
    seed: int = 0
    max_iterations: int | None = None
    device: str | torch.device | None = None


class CurrentInputs(NamedTuple):
    """The input signals whose value at t a guard may use, unless the outputs determine it."""

    signals: Sequence[int]
    is_fed_back: Callable[[int], bool]


@dataclass(frozen=True)
class NarxOptions:
    """The validated specification of a fit with a given number of modes.

    Attributes
    ----------
    required_terms : set of Term
        The candidates that every equation has.
    required_lags : (pairs, 2)
        The (signal index, lag) pairs that are observed at every valid sample.
    chooses_guards : bool
        Whether the fit selects guards. It then replaces `constraints.switch_on` by their terms.
    guard_terms : list of Term
        The terms that the user offers to guards. If it is empty, the fit lists them.
    current_inputs : CurrentInputs or None
        Further terms for that list, beyond `required_lags`.
    """

    dataset: Dataset
    candidates: list[Term]
    required_terms: set[Term]
    required_lags: Array
    constraints: NarxConstraints
    search: Search
    init: NarxModel | None
    seed: int
    max_iterations: int | None
    chooses_guards: bool = False
    guard_terms: Sequence[Term] = ()
    current_inputs: CurrentInputs | None = None

    @property
    def n_modes(self) -> int:
        return self.constraints.transitions.n_modes


def parse_options(dataset: Dataset, n_modes: int, arguments: NarxArguments) -> NarxOptions:
    """Validate `arguments` for a fit of `n_modes` modes to `dataset`."""
    notation, output_count = Notation(dataset.outputs, dataset.inputs), len(dataset.outputs)
    check_labels(dataset, n_modes)
    init, search = _parse_init(arguments.init, n_modes), _parse_search(arguments.search)
    if init is not None and not search.is_published:
        arguments = _inherit_model_form(arguments, init)
    keep = _parse_optional_terms(notation, arguments.keep, "keep")
    shared = _parse_optional_terms(notation, arguments.shared, "shared")
    is_automatic = _is_automatic(arguments.switch_on)
    switch_texts = None if is_automatic else arguments.switch_on
    switch_on = _parse_optional_terms(notation, switch_texts, "switch_on")
    switch_on = [term for term in switch_on if term != CONSTANT]  # `transition` is the intercept
    candidates = list(dict.fromkeys([*_list_candidates(notation, arguments), *keep, *shared]))
    candidates.sort(key=lambda term: term != CONSTANT)
    check_limit(len(candidates), MAX_CANDIDATES, "candidate terms", "List fewer in terms=.")

    required_terms = {*keep, *shared} if parse_flag(arguments.select, "select") else set(candidates)
    # Without an input, a zero constant is only a coincidence of the output's origin.
    has_arbitrary_origin = not (search.is_published or depends_on_inputs(candidates, output_count))
    if has_arbitrary_origin and CONSTANT in candidates:
        required_terms.add(CONSTANT)
    # The lags of `init` keep both likelihoods on the same samples.
    init_lags = [] if init is None else map(tuple, init.polynomial.required_lags.tolist())
    guard_terms = switch_on if _parse_switch_form(arguments) == "guards" else []
    constraints = _parse_constraints(arguments, n_modes, shared, [] if guard_terms else switch_on)
    constraints.transitions.check_labels(dataset)
    if search.is_published:
        _check_published_constraints(replace(constraints, switch_on=switch_on))
    max_iterations = arguments.max_iterations
    options = NarxOptions(
        dataset=dataset,
        candidates=candidates,
        required_terms=required_terms,
        required_lags=list_required_lags([*candidates, *switch_on], output_count, init_lags),
        constraints=constraints,
        search=search,
        init=init,
        seed=parse_count(arguments.seed, "seed", 0),
        max_iterations=(
            None if max_iterations is None else parse_count(max_iterations, "max_iterations")
        ),
        chooses_guards=bool(
            guard_terms or (is_automatic and arguments.select and not search.is_published)
        ),
        guard_terms=guard_terms,
    )
    _check_sample_count(options)
    return options


def _is_automatic(switch_on: TermTexts | None) -> bool:
    return isinstance(switch_on, str) and switch_on == "auto"


def _parse_switch_form(arguments: NarxArguments) -> str | None:
    """Return the form to search for. It is None with `init`, whose form is kept."""
    form, init = arguments.switch_form, arguments.init
    if form not in (None, "guards", "logistic"):
        raise InputError(f"switch_form must be 'guards' or 'logistic'; got {format_value(form)}.")
    if form == "logistic" and _is_automatic(arguments.switch_on):
        raise InputError("switch_form='logistic' needs a list of terms in switch_on; got 'auto'.")
    if form is None or init is None:
        return form
    if (form == "guards") != isinstance(init.polynomial.transitions, GuardedTransitions):
        raise InputError(f"init has transitions of another form than switch_form={form!r}.")
    return None


def _parse_init(init: NarxModel | None, n_modes: int) -> NarxModel | None:
    if init is not None and not isinstance(init, NarxModel):
        raise InputError(f"init must be a NarxModel, such as fit.model; got {format_value(init)}.")
    if init is not None and init.n_modes != n_modes:
        raise InputError(f"init has {init.n_modes} mode(s), but n_modes is {n_modes}.")
    return init


def _parse_search(search: Search | None) -> Search:
    if search is not None and not isinstance(search, Search):
        raise InputError(f"search must be a switchid.Search; got {format_value(search)}.")
    return Search() if search is None else search


def _parse_optional_terms(notation: Notation, texts: TermTexts | None, argument: str) -> list[Term]:
    return [] if texts is None else notation.parse_terms(texts, argument)


def _inherit_model_form(arguments: NarxArguments, init: NarxModel) -> NarxArguments:
    """Fill the unset arguments that determine the model's form from `init`."""
    transitions = init.polynomial.transitions
    if arguments.noise is None and init.degrees_of_freedom is not None:
        arguments = replace(arguments, noise="student")
    if _is_automatic(arguments.switch_on):
        terms = init.polynomial.switch_terms
        arguments = replace(arguments, switch_on=list(map(init.notation.format_term, terms)))
    if arguments.allowed_transitions is None:
        arguments = replace(arguments, allowed_transitions=transitions.support)
    if arguments.initial_probs is None:
        arguments = replace(arguments, initial_probs=transitions.initial_probs)
    return arguments


def _list_candidates(notation: Notation, arguments: NarxArguments) -> list[Term]:
    lags, input_lags, degree = arguments.lags, arguments.input_lags, arguments.degree
    has_basis_arguments = lags is not None or input_lags is not None or degree != 1
    init_terms = [] if arguments.init is None else list(arguments.init.polynomial.terms)
    if arguments.terms is None:
        if arguments.init is not None and not has_basis_arguments:
            return init_terms + list_function_terms(init_terms, arguments.functions)
        candidates = list_polynomial_terms(notation, lags, input_lags, degree)
    elif has_basis_arguments:
        raise InputError("terms replaces lags, input_lags and degree, so it cannot accompany them.")
    elif not (candidates := notation.parse_terms(arguments.terms, "terms")):
        raise InputError("terms is empty. List a candidate, such as '1' or 'y[t-1]'.")
    candidates += list_function_terms(candidates, arguments.functions)
    if unlisted := sorted(map(notation.format_term, set(init_terms) - set(candidates))):
        raise InputError(f"init has the terms {unlisted}, which are not candidates.")
    return candidates


def _parse_constraints(
    arguments: NarxArguments, n_modes: int, shared: list[Term], switch_on: list[Term]
) -> NarxConstraints:
    if arguments.noise not in (None, "gaussian", "student"):
        raise InputError(
            f"noise must be 'gaussian' or 'student'; got {format_value(arguments.noise)}."
        )
    constraints = NarxConstraints(
        transitions=TransitionConstraints.from_arguments(
            n_modes, arguments.allowed_transitions, arguments.initial_probs
        ),
        shared=frozenset(shared),
        shared_noise=parse_flag(arguments.shared_noise, "shared_noise"),
        is_student=arguments.noise == "student",
        switch_on=switch_on if n_modes > 1 else [],
        device=parse_device(arguments.device),
    )
    init = arguments.init
    if init is None or (freedom := init.polynomial.noise.degrees_of_freedom) is None:
        return constraints
    lower, upper = constraints.degrees_of_freedom_bounds
    return replace(
        constraints,
        shared_degrees_of_freedom=bool((freedom == freedom[0]).all()),
        degrees_of_freedom_bounds=(min(lower, freedom.min()), max(upper, freedom.max())),
    )


def _check_published_constraints(constraints: NarxConstraints) -> None:
    is_requested = {
        "shared": constraints.shared,
        "noise='student'": constraints.is_student,
        "switch_on": constraints.switch_on,
        "initial_probs='learn'": constraints.transitions.learn_initial,
    }
    if unsupported := [name for name, value in is_requested.items() if value]:
        raise InputError(
            f"Search.published does not support {' or '.join(unsupported)}. Use the default search."
        )


def _check_sample_count(options: NarxOptions) -> None:
    dataset = options.dataset
    valid_count = int(compute_valid_mask(dataset, options.required_lags).sum())
    min_count = options.n_modes * (len(options.required_terms) + 2)
    if valid_count < min_count:
        is_transposed = dataset.y.shape[1] > np.diff(dataset.offsets).max()
        hint = "Time is axis 0: is y transposed?" if is_transposed else "Use fewer modes or lags."
        raise InputError(
            f"y has shape {dataset.y.shape}, and {valid_count} of its samples have every lag. "
            f"n_modes={options.n_modes} needs at least {min_count}. {hint}"
        )
