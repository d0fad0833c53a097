"""Identify switched systems from data: the mode sequence, and each mode's equations.

Public names are imported lazily, so that ``switchid --help`` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from switchid import metrics
    from switchid.core.errors import FitWarning, InputError
    from switchid.custom.fit import fit
    from switchid.distributions.cpfas import CPFAS
    from switchid.distributions.guarded_chain import GuardedChain
    from switchid.distributions.markov_chain import MarkovChain
    from switchid.distributions.switching_linear import SwitchingLinear
    from switchid.distributions.switching_regression import SwitchingRegression
    from switchid.fitting.result import Fit
    from switchid.loading import load
    from switchid.narx.fit import fit_narx
    from switchid.narx.model import NarxModel
    from switchid.narx.search.settings import Search
    from switchid.state_space.fit import fit_state_space
    from switchid.state_space.model import StateSpaceModel
    from switchid.transitions.guard import Guard

_MODULES = {
    "fit_narx": "narx.fit",
    "fit_state_space": "state_space.fit",
    "fit": "custom.fit",
    "load": "loading",
    "Fit": "fitting.result",
    "Search": "narx.search.settings",
    "CPFAS": "distributions.cpfas",
    "NarxModel": "narx.model",
    "StateSpaceModel": "state_space.model",
    "Guard": "transitions.guard",
    "GuardedChain": "distributions.guarded_chain",
    "MarkovChain": "distributions.markov_chain",
    "SwitchingRegression": "distributions.switching_regression",
    "SwitchingLinear": "distributions.switching_linear",
    "InputError": "core.errors",
    "FitWarning": "core.errors",
}

__all__ = [
    "CPFAS",
    "Fit",
    "FitWarning",
    "Guard",
    "GuardedChain",
    "InputError",
    "MarkovChain",
    "NarxModel",
    "Search",
    "StateSpaceModel",
    "SwitchingLinear",
    "SwitchingRegression",
    "fit",
    "fit_narx",
    "fit_state_space",
    "load",
    "metrics",
]


def __getattr__(name: str) -> object:
    if name == "metrics":
        return import_module("switchid.metrics")
    if name not in _MODULES:
        raise AttributeError(f"module 'switchid' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"switchid.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
