"""Models and problems that the state-space tests share."""

import numpy as np
from support.problems import make_sticky_transition

import switchid as si
from switchid.core.dataset import read_dataset
from switchid.state_space.saem import FitContext, StateSpaceParameters, StateSpaceProblem
from switchid.state_space.scaling import Scaling
from switchid.transitions.constraints import TransitionConstraints


def replace_fields(model, **changes):
    return si.StateSpaceModel(**model.to_fields() | changes)


def build_rotation(angle):
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def build_resonators():
    return si.StateSpaceModel(
        A=[0.99 * build_rotation(0.05), 0.99 * build_rotation(0.12)],
        B=[[0.05], [0.0]],
        C=[[0.0, 1.0]],
        Q=1e-4 * np.eye(2),
        R=[[0.01]],
        transition=make_sticky_transition(2, 0.99),
    )


def build_maneuvering_target():
    return si.StateSpaceModel(
        A=[[1.0, 1.0], [0.0, 1.0]],
        C=[[1.0, 0.0]],
        Q=[np.diag([0.0, 1e-4]), np.diag([0.0, 0.1])],
        R=[[1.0]],
        transition=make_sticky_transition(2, 0.99),
    )


def build_scaled_problem(model, y, u, scaling=None):
    """Return the `StateSpaceProblem` of the data, and `model` as its parameters."""
    dataset = read_dataset(y, u)
    scaling = scaling or Scaling.from_dataset(dataset, center=True, drop_collinear=False)
    constraints = TransitionConstraints.from_arguments(model.n_modes)
    context = FitContext(constraints, True, 8, scaling, np.random.default_rng(0))
    parameters = StateSpaceParameters(scaling.scale_system(model.system), model.transitions)
    return StateSpaceProblem(scaling.scale_dataset(dataset), context), parameters
