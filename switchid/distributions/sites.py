"""Classification of the sample sites of a Pyro model into the chain, the outputs and the rest."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import Any

from pyro import poutine
from pyro.poutine.util import site_is_subsample

from switchid.core.errors import InputError
from switchid.core.global_state import pyro_lock
from switchid.distributions.markov_chain import MarkovChain
from switchid.distributions.switching_linear import SwitchingLinear
from switchid.distributions.switching_regression import MarginalDistribution

# A Pyro message. The types of its "fn" and "value" entries depend on the site.
type Site = Any

MODEL_TEMPLATES = """Write the whole sequence at once, with no loop over time. With hidden states:

    modes = pyro.sample("modes", si.MarkovChain(P, duration=len(u)))
    return pyro.sample("y", si.SwitchingLinear(modes, u, A=A, B=B, C=C, Q=Q, R=R), obs=y)

With outputs that depend on past samples:

    chain = si.MarkovChain(P, duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)"""


@dataclass(frozen=True)
class ModelSites:
    """The sample sites of one execution of a model.

    Attributes
    ----------
    chain : Site or None
        The latent `MarkovChain` of a `SwitchingLinear`. None for a regression.
    observed : Site
        The outputs.
    others : dict
        The remaining sample sites, by name.
    """

    chain: Site
    observed: Site
    others: dict[str, Site]


def trace_sites(model: Callable[..., Any], *args: Any, **kwargs: Any) -> ModelSites:
    """Run `model` once, hidden from outer handlers, and classify its sample sites."""
    with pyro_lock, poutine.block(hide_types=["sample", "observe"]):
        nodes = poutine.trace(model).get_trace(*args, **kwargs).nodes
    return classify_sites({name: site for name, site in nodes.items() if site["type"] == "sample"})


def is_auxiliary_site(site: Site) -> bool:
    """Return whether `site` holds only a plate's indices or a `pyro.deterministic` value."""
    return site_is_subsample(site) or bool(site["infer"].get("_deterministic"))


def check_not_discrete(site: Site) -> None:
    """Raise for a discrete latent site other than the mode sequence."""
    distribution = site["fn"]
    if site["is_observed"] or isinstance(distribution, MarkovChain):
        return
    if distribution.support.is_discrete:
        raise InputError(
            f"The site {site['name']!r} is a latent {type(distribution).__name__}, but the only "
            f"supported discrete latent variable is one MarkovChain. {MODEL_TEMPLATES}"
        )


def classify_sites(messages: Mapping[str, Site]) -> ModelSites:
    """Classify sample sites. Raise unless they describe one chain and one observed record."""
    sites = {name: site for name, site in messages.items() if not is_auxiliary_site(site)}
    observed = _pop_unique_site(
        sites, SwitchingLinear | MarginalDistribution, "a switching distribution"
    )
    if not observed["is_observed"]:
        raise InputError(
            f"The site {observed['name']!r} must be observed. Call the model with y, and pass it "
            "to pyro.sample as obs=y."
        )
    chain = None
    if isinstance(observed["fn"], SwitchingLinear):
        chain = _pop_unique_site(sites, MarkovChain, "a MarkovChain")
        if chain["is_observed"]:
            raise InputError(
                f"The site {chain['name']!r} must be latent. Pass known modes to si.fit as labels=."
            )
        if observed["fn"].modes is not chain["value"]:
            raise InputError(
                f"SwitchingLinear must receive the value of the site {chain['name']!r} "
                f"unmodified. {MODEL_TEMPLATES}"
            )
        _check_single_record(chain)
    _check_single_record(observed)
    for name, site in sites.items():
        if isinstance(site["fn"], MarkovChain):
            raise InputError(
                f"The MarkovChain of the site {name!r} governs no outputs. {MODEL_TEMPLATES}"
            )
        check_not_discrete(site)
    return ModelSites(chain, observed, sites)


def _pop_unique_site(
    sites: dict[str, Site], distribution_type: type | UnionType, description: str
) -> Site:
    names = [name for name, site in sites.items() if isinstance(site["fn"], distribution_type)]
    if len(names) != 1:
        raise InputError(
            f"The model has {len(names)} sites with {description}; expected 1. {MODEL_TEMPLATES}"
        )
    return sites.pop(names[0])


def _check_single_record(site: Site) -> None:
    if site["fn"].batch_shape:
        raise InputError(
            f"The site {site['name']!r} has batch shape {tuple(site['fn'].batch_shape)}, but must "
            "describe one record. Keep it out of any plate. A parameter has the mode axis first "
            "and no time axis, and an emission reads past_y and past_u in place of y and u."
        )
    if site["mask"] is not None or site["scale"] != 1:
        raise InputError(
            f"The site {site['name']!r} is masked or scaled. Mark missing values of y with NaN."
        )
