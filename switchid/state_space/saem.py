"""The statistics and the M-step with which `fit_state_space` runs `fitting.saem`.

The statistics of a sampled mode sequence are its transition counts and the smoothed second moments
of both equations. They are averaged over iterations, and maximized in closed form (`m_step`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from pyro import poutine

from switchid.core.dataset import Dataset
from switchid.core.torch_utils import to_array
from switchid.core.types import Array
from switchid.distributions.mode_sweep import ModeSweep
from switchid.distributions.sites import trace_sites
from switchid.fitting.saem import ParticleSAEMProblem
from switchid.inference.kalman import PathPosterior, smooth_path
from switchid.inference.mode_sampling import apply_labels
from switchid.inference.observations import LinearSystem, Observations
from switchid.state_space import m_step
from switchid.state_space.basis_alignment import whiten_states
from switchid.state_space.m_step import Moments
from switchid.state_space.model import StateSpaceModel
from switchid.state_space.scaling import Scaling
from switchid.state_space.ties import NO_TIES, Ties
from switchid.transitions.base import TransitionModel
from switchid.transitions.chain import Chain
from switchid.transitions.constant import ConstantTransitions
from switchid.transitions.constraints import TransitionConstraints
from switchid.transitions.statistics import TransitionStatistics


@dataclass(frozen=True)
class StateSpaceParameters:
    """A model of the scaled signals, with the last mode sequence that was sampled, if any."""

    system: LinearSystem
    transitions: TransitionModel
    reference_paths: list[Array] | None = None

    @cached_property
    def chain(self) -> Chain:
        return self.transitions.build_chain()

    def permute_modes(self, order: Array) -> StateSpaceParameters:
        """Return the same model with mode ``order[k]`` as mode k."""
        return StateSpaceParameters(
            self.system.select_modes(order), self.transitions.permute_modes(order)
        )


class SufficientStatistics(NamedTuple):
    """The moments of both equations, the transition counts, and the last sampled mode sequence."""

    state: Moments
    output: Moments
    transitions: TransitionStatistics
    paths: list[Array]


@dataclass(frozen=True)
class FitContext:
    """What every stage of one fit shares.

    Attributes
    ----------
    constraints : TransitionConstraints
    offsets : bool
        Whether `state_offset` and `output_offset` are estimated.
    n_particles : int
    scaling : Scaling
    generator : numpy.random.Generator
    estimates_initial_state : bool
        False keeps the initial state distribution, up to changes of basis.
    ties : Ties
    """

    constraints: TransitionConstraints
    offsets: bool
    n_particles: int
    scaling: Scaling
    generator: np.random.Generator
    estimates_initial_state: bool = True
    ties: Ties = NO_TIES


class StateSpaceProblem(ParticleSAEMProblem[StateSpaceParameters, SufficientStatistics]):
    """A jump Markov linear model with the ties of `context`, on a `dataset` in scaled units.

    Log-likelihoods and the results of `build_model` are in the user's units. `observations` is
    built from `dataset` unless it is given.
    """

    def __init__(
        self, dataset: Dataset, context: FitContext, observations: Observations | None = None
    ) -> None:
        constraints = context.constraints
        super().__init__(dataset, constraints.n_modes, context.generator)
        self.context, self.constraints, self.offsets = context, constraints, context.offsets
        self.ties = context.ties
        self.log_jacobian = context.scaling.compute_log_jacobian(dataset.y)
        if observations is None:
            observations = apply_labels(
                Observations.from_arrays(dataset.y, dataset.u, dataset.offsets),
                dataset.labels,
                ConstantTransitions.from_counts(constraints, constraints.allowed).build_chain(),
            )
        self.observations = observations

    def replace_ties(self, ties: Ties) -> StateSpaceProblem:
        """Return the problem of the same data under other `ties`."""
        return StateSpaceProblem(self.dataset, replace(self.context, ties=ties), self.observations)

    def get_sweeps(self, parameters: StateSpaceParameters) -> list[ModeSweep]:
        n_particles = self.context.n_particles
        return [ModeSweep(parameters.system, parameters.chain, self.observations, n_particles)]

    def get_reference_path(self, parameters: StateSpaceParameters) -> Array:
        """Return the (T,) mode sequence of `parameters`, or decode one if they have none."""
        if parameters.reference_paths is None:
            return self.get_sweeps(parameters)[0].initialize_path()
        return parameters.reference_paths[0]

    def compute_statistics(
        self, parameters: StateSpaceParameters, paths: list[Array], pseudocount: float
    ) -> tuple[SufficientStatistics, float]:
        posterior = smooth_path(parameters.system, self.observations, paths[0], sums=True)
        state, output = m_step.compute_moments(parameters.system, posterior)
        counts = self.count_transitions(paths).add_pseudocount(pseudocount)
        return SufficientStatistics(state, output, counts, paths), posterior.log_likelihood

    def compute_objective_offset(self, parameters: StateSpaceParameters) -> float:
        return self.log_jacobian

    def average_statistics(
        self, old: SufficientStatistics, new: SufficientStatistics, step: float
    ) -> SufficientStatistics:
        return SufficientStatistics(
            old.state.average_with(new.state, step),
            old.output.average_with(new.output, step),
            old.transitions.average_with(new.transitions, step),
            new.paths,
        )

    def run_m_step(
        self, statistics: SufficientStatistics, parameters: StateSpaceParameters
    ) -> StateSpaceParameters:
        state, output, counts, paths = statistics
        system = m_step.update_system(parameters.system, state, output, self.offsets, self.ties)
        if not self.is_exact:  # this is no EM step, and could decrease an exact likelihood
            system = self.update_initial_state(system, state)
        elif self.constraints.learn_initial:  # new records may start in any mode
            counts = counts._replace(initial_counts=counts.add_pseudocount().initial_counts)
        return StateSpaceParameters(system, parameters.transitions.maximize(counts), paths)

    def update_initial_state(self, system: LinearSystem, state: Moments) -> LinearSystem:
        """Apply `m_step.update_initial_state`, unless the fit keeps that distribution."""
        if not self.context.estimates_initial_state:
            return system
        return m_step.update_initial_state(system, state)

    def count_transitions(self, paths: Sequence[Array]) -> TransitionStatistics:
        """Return the mean transition counts of the (T,) `paths`."""
        start_mask = self.observations.start_mask
        counts = [TransitionStatistics.from_path(path, start_mask, self.n_modes) for path in paths]
        return TransitionStatistics(*(np.asarray(sum(each)) / len(paths) for each in zip(*counts)))

    def estimate_transitions(self, paths: Sequence[Array]) -> TransitionModel:
        """Normalize the transition counts of the (T,) `paths`, with the pseudocount."""
        counts, initial_counts = self.count_transitions(paths).add_pseudocount()
        return ConstantTransitions.from_counts(self.constraints, counts[0], initial_counts)

    def complete_parameters(
        self, system: LinearSystem, posterior: PathPosterior, paths: Sequence[Array]
    ) -> StateSpaceParameters:
        """Add the other parameters to a `system` that L-BFGS fitted to `paths`, and whiten it.

        L-BFGS holds the initial state distribution fixed, but can overfit it by shifting the basis.
        Estimating it again from the smoother's `posterior` undoes that.
        """
        system = self.update_initial_state(system, m_step.compute_moments(system, posterior)[0])
        system = whiten_states(system, posterior.output.moments.sum(0), self.offsets)
        return StateSpaceParameters(system, self.estimate_transitions(paths), [paths[-1]])

    def get_history_scalars(
        self, statistics: SufficientStatistics, parameters: StateSpaceParameters
    ) -> dict[str, float]:
        occupancy = statistics.output.xx[:, -1, -1]
        fractions = (occupancy / occupancy.sum()).tolist()
        return {f"share/{mode}": fraction for mode, fraction in enumerate(fractions)}

    def build_model(self, parameters: StateSpaceParameters) -> StateSpaceModel:
        system = self.ties.project_system(self.context.scaling.unscale_system(parameters.system))
        return StateSpaceModel.from_system(
            system, parameters.transitions, self.dataset.outputs, self.dataset.inputs
        )


def trace_problem(
    dataset: Dataset, context: FitContext, parameters: StateSpaceParameters, path: Array
) -> tuple[StateSpaceProblem, StateSpaceParameters]:
    """Run the Pyro model of `parameters` once, and set SAEM up from its sample sites.

    Parameters
    ----------
    dataset : Dataset
        T scaled samples, on which the model is called.
    context : FitContext
    parameters : StateSpaceParameters
        The initial estimate.
    path : (T,) int64 array
        Replayed at the site "modes", so that the trace draws no random numbers.

    Returns
    -------
    problem : StateSpaceProblem
        On the data of the site "y".
    parameters : StateSpaceParameters
        The system of the site "y", and the transition matrix and value of the site "modes".
    """
    model = StateSpaceModel.from_system(
        parameters.system, parameters.transitions, dataset.outputs, dataset.inputs
    )
    guide_trace = poutine.Trace()
    guide_trace.add_node(
        "modes", type="sample", is_observed=False, value=torch.from_numpy(path), infer={}
    )
    u, y = torch.from_numpy(dataset.u), torch.from_numpy(dataset.y)
    sites = trace_sites(poutine.replay(model, trace=guide_trace), u, y)
    sweep = ModeSweep.from_sites(sites, context.n_particles, dataset.offsets, dataset.labels)
    transitions = replace(parameters.transitions, transition=np.exp(sweep.chain.log_transition[0]))
    reference_path = to_array(sites.chain["value"]).astype(np.int64)
    return (
        StateSpaceProblem(dataset, context, sweep.observations),
        StateSpaceParameters(sweep.system, transitions, [reference_path]),
    )
