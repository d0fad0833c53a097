"""Particle Gibbs for switched models, as a Pyro MCMC kernel.

Each iteration draws the continuous sites theta by NUTS and then the modes s::

    theta ~ p(theta | s, y, u)        s ~ p(s | theta, y, u)
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from pyro import poutine
from pyro.infer import NUTS
from pyro.infer.autoguide import init_to_median, init_to_value
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor
from torch.distributions import Transform, biject_to

from switchid.core.containers import read_signals
from switchid.core.errors import InputError
from switchid.core.torch_utils import spawn_global_generator, to_array
from switchid.core.types import Array
from switchid.core.validation import parse_count
from switchid.distributions.messenger import ThreadSafeMessenger
from switchid.distributions.path_sampler import PathSampler
from switchid.distributions.sites import ModelSites, Site, trace_sites
from switchid.inference.linear import DEFAULT_CPFAS_PARTICLES

# A regression has no site for its modes, so its draws are returned under this name.
_REGRESSION_MODE_SITE = "modes"


class CPFAS(MCMCKernel):
    """Conditional particle filter with ancestor sampling (Svensson, Schön and Lindsten, 2014).

    The states are integrated out. The kernel leaves the posterior of the modes invariant for any
    ``n_particles >= 2``, and mixes faster with more particles::

        mcmc = MCMC(si.CPFAS(model), num_samples=500)
        mcmc.run(u, y)

    Continuous latent sites are updated by one NUTS step before each sweep. The modes of a
    regression are drawn exactly, and returned as "modes". Modes are returned as floats, which
    ``mcmc.summary()`` requires.

    Other sites may depend on the modes. If their log density has a time axis, and entry t depends
    only on mode t, the sweep includes them. Otherwise the modes are updated by Metropolis-Hastings
    steps, which run the model about T times per iteration.

    Parameters
    ----------
    model : callable
        A Pyro model with one observed `SwitchingLinear` or `SwitchingRegression` site.
    n_particles : int
    **nuts_options
        Keywords of `pyro.infer.NUTS`. The default `init_strategy` is `init_to_median`.

    Notes
    -----
    As for NUTS, ``MCMC(initial_params=)`` is in unconstrained space. To start from constrained
    values, pass ``init_strategy=init_to_value(values=fit.params)``.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        n_particles: int = DEFAULT_CPFAS_PARTICLES,
        **nuts_options: Any,
    ) -> None:
        super().__init__()
        inspect.signature(NUTS).bind(model, **nuts_options)  # TypeError for an unknown keyword
        self.model, self.n_particles = model, parse_count(n_particles, "n_particles", 2)
        self.nuts_options = {"init_strategy": init_to_median} | nuts_options
        self.transforms: dict[str, Transform] | None = None
        self._initial_params: dict[str, Tensor] | None = None
        self._sampler: _GibbsSampler | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The sampler holds the model's local functions. `setup` rebuilds both entries.
        return vars(self) | {"_sampler": None, "transforms": None}

    @property
    def initial_params(self) -> dict[str, Tensor] | None:
        return self._initial_params

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor] | None) -> None:
        self._initial_params = params

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        self._sampler = _GibbsSampler(partial(self.model, *args, **kwargs), self.n_particles)
        self._initial_params = self._sampler.initialize_params(
            self._initial_params or {}, warmup_steps, self.nuts_options
        )
        self.transforms = {} if self._sampler.nuts is None else dict(self._sampler.nuts.transforms)

    def _get_sampler(self) -> _GibbsSampler:
        if self._sampler is None:
            raise RuntimeError("CPFAS.setup() has not been called since the last cleanup().")
        return self._sampler

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._get_sampler().sample_params(params)

    def logging(self) -> dict[str, str]:
        sampler = self._get_sampler()
        nuts_entries = {} if sampler.nuts is None else sampler.nuts.logging()
        return {"update rate": f"{sampler.update_rate:.3f}"} | nuts_entries

    def diagnostics(self) -> dict[str, Any]:
        """Return the mean fraction of modes that a sweep changes, and the NUTS diagnostics."""
        sampler = self._get_sampler()
        nuts_entries = {"divergences": []} if sampler.nuts is None else sampler.nuts.diagnostics()
        return {"update rate": sampler.update_rate} | nuts_entries

    def cleanup(self) -> None:
        self._initial_params = self._sampler = None


class _CastSites(ThreadSafeMessenger):
    """Restores the dtypes of `prototypes`. A float64 density makes NUTS propose float64 values."""

    def __init__(self, prototypes: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.prototypes = prototypes

    def _pyro_post_sample(self, msg: Site) -> None:
        if msg["name"] in self.prototypes:
            msg["value"] = msg["value"].to(self.prototypes[msg["name"]])


class _SubstituteSites(ThreadSafeMessenger):
    """Sets the values of sites without marking them as observed."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] in self.values:
            msg.update(value=self.values[msg["name"]], done=True)


class _GibbsSampler:
    """The state of one MCMC run of `model`, whose arguments are already bound."""

    def __init__(self, model: Callable[[], Any], n_particles: int) -> None:
        self._model, self._n_particles, sites = model, n_particles, trace_sites(model)
        sites.observed["fn"].log_prob(sites.observed["value"])  # raises for a wrong shape
        self._chain_site = sites.chain
        self._mode_name = _REGRESSION_MODE_SITE if sites.chain is None else sites.chain["name"]
        if self._mode_name in sites.others:
            raise InputError(f"CPFAS returns the modes as {self._mode_name!r}. Rename that site.")
        self._latent_sites = {
            name: site for name, site in sites.others.items() if not site["is_observed"]
        }
        self._prototypes = {name: site["value"] for name, site in self._latent_sites.items()}
        # NUTS is conditioned on this dict, which is updated in place after each sweep.
        self._conditioning = {} if sites.chain is None else {self._mode_name: sites.chain["value"]}
        self.nuts: NUTS | None = None
        self._path_sampler: PathSampler | None = None
        self._changed_count = self._total_count = 0

    @property
    def update_rate(self) -> float:
        return self._changed_count / max(self._total_count, 1)

    def initialize_params(
        self, given: Mapping[str, Tensor], warmup_steps: int, nuts_options: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        """Set up NUTS, and complete the unconstrained values `given`."""
        unconstrained = {name: value for name, value in given.items() if name != self._mode_name}
        if unknown := sorted(set(unconstrained) - set(self._latent_sites)):
            raise InputError(
                f"initial_params contains {unknown}, but the latent sites are "
                f"{[*self._latent_sites, self._mode_name]}."
            )
        if self._latent_sites:
            options = dict(nuts_options)
            values = {
                name: self._constrain_given(name, unconstrained[name]) for name in unconstrained
            }
            strategy = init_to_value(values=values, fallback=options.pop("init_strategy"))
            model = poutine.condition(_CastSites(self._prototypes)(self._model), self._conditioning)
            self.nuts = NUTS(model, init_strategy=strategy, **options)
            self.nuts.setup(warmup_steps)
            unconstrained = self.nuts.initial_params | unconstrained
        self._prepare_path_sampler(unconstrained)
        if self._mode_name in given:
            return self._join_params(unconstrained, given[self._mode_name])
        path = self._sample_path(None, spawn_global_generator())
        return self._join_params(unconstrained, torch.from_numpy(path))

    def _constrain_given(self, name: str, value: Tensor) -> Tensor:
        transform, prototype = (
            biject_to(self._latent_sites[name]["fn"].support),
            self._prototypes[name],
        )
        expected = tuple(transform.inverse_shape(prototype.shape))
        if value.shape != expected:
            raise InputError(
                f"initial_params[{name!r}] is unconstrained and must have shape {expected}; got "
                f"{tuple(value.shape)}. For constrained values, pass "
                "init_strategy=init_to_value(values=...) to CPFAS."
            )
        return transform(value.to(prototype))

    def _join_params(self, unconstrained: Mapping[str, Tensor], path: Tensor) -> dict[str, Tensor]:
        """MCMC stores all sites in one tensor, so the modes take the others' dtype and device."""
        params = {
            name: value.detach().to(self._prototypes[name]) for name, value in unconstrained.items()
        }
        return params | {self._mode_name: path.to(next(iter(params.values()), torch.float64))}

    def _trace_model(self, values: Mapping[str, Tensor], path: Array | None = None) -> ModelSites:
        if path is not None:
            modes = torch.from_numpy(path).to(self._chain_site["value"])
            values = {**values, self._mode_name: modes}
        with torch.no_grad():
            return trace_sites(_SubstituteSites(values)(self._model))

    def _prepare_path_sampler(self, unconstrained: Mapping[str, Tensor]) -> None:
        """Build the kernel on the modes for these values of the continuous sites."""
        transforms = {} if self.nuts is None else self.nuts.transforms
        values = {
            name: transforms[name].inv(value.detach()).to(self._prototypes[name])
            for name, value in unconstrained.items()
        }
        self._sample_path: Callable[[Array | None, np.random.Generator], Array]
        if self._chain_site is None:
            observed = self._trace_model(values).observed
            y = read_signals(observed["value"], "y", "y")[0]
            self._sample_path = observed["fn"].build_path_kernel(y, self._n_particles)
            return
        self._path_sampler = PathSampler(
            partial(self._trace_model, values),
            self._conditioning[self._mode_name].cpu().numpy(),
            self._n_particles,
            None if self._path_sampler is None else self._path_sampler.is_factorized,
        )
        self._sample_path = self._path_sampler.sample_path

    def sample_params(self, params: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Run one Gibbs iteration from the unconstrained `params`."""
        reference, unconstrained = to_array(params[self._mode_name]).astype(np.int64), {}
        if self.nuts is not None:
            if self._chain_site is not None:
                modes = torch.from_numpy(reference).to(self._chain_site["value"])
                self._conditioning[self._mode_name] = modes
            self.nuts.clear_cache()  # the cached energy and gradient belong to the previous path
            unconstrained = self.nuts.sample({name: params[name] for name in self._latent_sites})
            self._prepare_path_sampler(unconstrained)
        path = self._sample_path(reference, spawn_global_generator())
        self._changed_count += int((path != reference).sum())
        self._total_count += len(path)
        return self._join_params(unconstrained, torch.from_numpy(path))
