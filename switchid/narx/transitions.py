"""Conversion between the transition models of a `NarxModel` and those that EM updates.

This module chooses the type of transition model for a fit. EM uses only `TransitionModel`.
"""

from dataclasses import replace

import numpy as np

from switchid.core.dataset import Dataset
from switchid.core.types import Array
from switchid.inference.regression import Window
from switchid.narx.model import NarxModel
from switchid.transitions.base import TransitionModel
from switchid.transitions.constant import ConstantTransitions
from switchid.transitions.constraints import MIN_PROBABILITY, TransitionConstraints
from switchid.transitions.feature_dependent import FeatureDependentTransitions
from switchid.transitions.features import TransitionFeatures
from switchid.transitions.guards import GuardedTransitions
from switchid.transitions.logistic import LogisticTransitions


def initialize_transitions(
    model: NarxModel,
    dataset: Dataset,
    constraints: TransitionConstraints,
    feature_names: tuple[str, ...],
    features: TransitionFeatures | None,
    is_prior_mean: bool,
) -> TransitionModel:
    """Project the transitions of `model` onto `constraints` and `features`.

    With `is_prior_mean`, any prior on the transitions is centered on the result. EM then cannot
    trade likelihood for prior probability, and so cannot end below its initial likelihood.
    """
    source = model.polynomial.transitions
    average = source.transition
    if isinstance(source, FeatureDependentTransitions):
        if source.marginal_transition is None:
            source = source.marginalize_features(_count_expected_transitions(model, dataset))
        assert source.marginal_transition is not None
        average = source.marginal_transition
    initial_counts = np.exp(source.compute_log_initial())
    constant = ConstantTransitions.from_counts(constraints, average, initial_counts)
    if features is None:
        return constant
    if isinstance(source, GuardedTransitions) and set(source.feature_names) == set(feature_names):
        return _project_guards(source, constant, feature_names, has_prior=not is_prior_mean)
    if not isinstance(source, LogisticTransitions):
        source = constant
    logistic = replace(
        LogisticTransitions.from_model(source, feature_names, features.centers),
        initial_probs=constant.initial_probs,
        constraints=constraints,
        marginal_transition=constant.transition,
    )
    logits = logistic.compute_logits(features)
    intercepts = np.nan_to_num(logits[..., 0], neginf=np.log(MIN_PROBABILITY))
    logits[..., 0] = np.where(constraints.allowed, intercepts, -np.inf)
    logistic = logistic.replace_logits(logits, features)
    if is_prior_mean:
        return replace(logistic, prior_mean=logistic.compute_logits(features))
    return logistic


def _project_guards(
    source: GuardedTransitions,
    constant: ConstantTransitions,
    feature_names: tuple[str, ...],
    has_prior: bool,
) -> GuardedTransitions:
    """Restrict `source` to the transitions that `constant` allows."""
    allowed, rules = constant.constraints.allowed, []
    for guard in source.rules:
        sources = np.flatnonzero(allowed[:, guard.target]).tolist()
        if guard.source is None and len(sources) < len(allowed):
            rules += [replace(guard, source=each) for each in sources]
        elif guard.source is None or guard.source in sources:
            rules.append(guard)
    base = source.transition * allowed
    base = np.where(base.any(1, keepdims=True), base, constant.transition)
    projected = GuardedTransitions(
        base / base.sum(1, keepdims=True),
        constant.initial_probs,
        constant.constraints,
        feature_names,
        tuple(rules),
        has_prior,
    )
    marginal = replace(constant.constraints, allowed=projected.support)
    return replace(projected, marginal_transition=marginal.normalize_counts(constant.transition))


def export_transitions(transitions: TransitionModel) -> TransitionModel:
    """Remove the state of the fit, so that the result equals its saved and loaded copy."""
    constraints = TransitionConstraints(transitions.support, transitions.initial_probs)
    if isinstance(transitions, LogisticTransitions):
        transitions = replace(transitions.remove_centers(), prior_mean=None)
    return replace(transitions, constraints=constraints)


def _count_expected_transitions(model: NarxModel, dataset: Dataset) -> Array:
    """Return the (K, K) expected transition counts of `dataset` under `model`."""
    engine = model.polynomial
    counts = np.zeros((engine.n_modes, engine.n_modes))
    for record in dataset.iter_slices():
        window = Window(dataset.y[record], dataset.u[record])
        chain = engine.transitions.build_chain(engine.evaluate_switch_terms(window))
        _, record_counts, _ = chain.run_forward_backward(
            engine.compute_mode_log_likelihoods(window)
        )
        counts += record_counts.sum(0)
    return counts
