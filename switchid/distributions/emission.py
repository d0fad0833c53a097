"""The conditional distribution p(y[t] | past_y, past_u, mode), given as a user's torch function."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints

from switchid.core.errors import InputError
from switchid.core.global_state import pyro_lock
from switchid.core.limits import MAX_LAG, check_limit
from switchid.core.torch_utils import to_array
from switchid.core.types import Array
from switchid.core.validation import format_value, parse_count
from switchid.distributions.densities import NORMAL_TYPES, compute_fused_log_prob
from switchid.distributions.emission_checks import (
    ARGUMENT_ERRORS,
    DrawAlignment,
    EmissionFunction,
    SampleMixingError,
    are_fingerprints_close,
    compute_fingerprint,
    disable_validation,
)
from switchid.distributions.lagged_samples import LaggedSamples, stack_lags
from switchid.distributions.messenger import ThreadSafeMessenger
from switchid.distributions.vectorization import get_draw_plate, pad_draw_axis

EMISSION_TEMPLATE = """
    def emission(past_y, past_u):  # (..., lags, outputs) and (..., lags + 1, inputs)
        return dist.Normal(a * past_y[..., 0, :] + b * past_u[..., 1, :], sigma)  # a, b: (K,)

It must return batch shape (..., K), with event shape (outputs,), or () for one output."""
# The largest width of past_y that is tried when n_outputs is not given.
MAX_INFERRED_OUTPUTS = 128
# A synthetic batch whose mean, median, extrema and neighbors differ from its first and last value.
MIXING_TEST_VALUES = (1.0, 0.0, 0.5, 0.25, 60.0, 0.75, 1.0)


class SiteCache(ThreadSafeMessenger):
    """Passes each site inside an emission to Pyro once, and reuses its value in later calls.

    Pyro evaluates `log_prob` after the model has returned, when no handler supplies the value.
    """

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Any] = {}

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.values:
            msg.update(value=self.values[msg["name"]], stop=True, done=True)

    def _pyro_post_sample(self, msg: Any) -> None:
        self.values[msg["name"]] = msg["value"]

    _pyro_param, _pyro_post_param = _pyro_sample, _pyro_post_sample


class Emission:
    """The distribution of a sample in each mode, given the preceding samples.

    Parameters
    ----------
    function : callable
        ``function(past_y, past_u)``, as documented in `SwitchingRegression`.
    n_modes : int
    u : Tensor, shape (..., T, inputs)
        Gives the number of inputs, the dtype and the device. Its values are not read.
    lags : int
    n_outputs : int or None
        None selects the smallest width of `past_y` that `function` accepts.
    validate_args : bool, optional
        False disables the validation of `function` and of the distributions that it returns.

    Attributes
    ----------
    batch_shape : torch.Size
        The batch shape of the parameters that `function` has captured.
    requires_mixing_check : bool
        False makes `check_no_mixing` return at once.
    scope : callable
        Creates the context in which `function` and its distribution are evaluated.
    """

    def __init__(
        self,
        function: EmissionFunction,
        n_modes: int,
        u: Tensor,
        lags: int,
        n_outputs: int | None,
        validate_args: bool | None = None,
    ) -> None:
        if not callable(function) or isinstance(function, Distribution):
            raise InputError(
                f"emission must be a function; got {format_value(function)}.\n{EMISSION_TEMPLATE}"
            )
        self.function, self.n_modes, self.lags = function, n_modes, parse_count(lags, "lags", 0)
        check_limit(self.lags, MAX_LAG, "lags", "Reduce lags.")
        if n_outputs is not None:
            n_outputs = parse_count(n_outputs, "n_outputs")
        self.scope: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._site_cache = SiteCache()
        self._validation_scope = disable_validation if validate_args is False else nullcontext
        self.requires_mixing_check = validate_args is not False
        self._unit_past_u = u.new_ones(1, self.lags + 1, u.shape[-1])
        plate = get_draw_plate()
        with self._site_cache, disable_validation():
            if plate is not None and DrawAlignment.is_required(plate):
                alignment = DrawAlignment(function, plate, n_modes)
                n_outputs = self._probe_function(
                    alignment.select_draw(0), n_outputs
                ).event_shape.numel()
                unit_past_y = u.new_ones(1, self.lags, n_outputs)
                self.function = alignment.vectorize_emission(unit_past_y, self._unit_past_u)
            example = self._probe_function(self.function, n_outputs)
        shape = example.batch_shape
        if shape[-1:] != (n_modes,) and (n_modes > 1 or shape.numel() > 1):
            raise InputError(
                f"For one sample, emission returned batch shape {tuple(shape)}, but the chain has "
                f"{n_modes} mode(s). Several outputs require .to_event(1).\n{EMISSION_TEMPLATE}"
            )
        self._example, self._is_scalar = example, not example.event_shape
        self.n_outputs = example.event_shape.numel()
        self.batch_shape = torch.Size() if shape[:-1] == (1,) else shape[:-1]

    @property
    def support(self) -> constraints.Constraint:
        """The support of one sample, evaluated with all past values equal to 1."""
        return cast(constraints.Constraint, self._example.support)

    @property
    def is_normal(self) -> bool:
        """Whether the outputs are independent and Gaussian."""
        example = self._example
        base = example.base_dist if isinstance(example, Independent) else example
        return type(base) in NORMAL_TYPES

    def _probe_function(self, function: EmissionFunction, n_outputs: int | None) -> Distribution:
        """Return the distribution of one sample whose past values are all 1."""
        past_u, first_error = self._unit_past_u, None
        for width in [n_outputs] if n_outputs else range(1, MAX_INFERRED_OUTPUTS + 1):
            try:
                distribution = function(past_u.new_ones(1, self.lags, width), past_u)
            except ARGUMENT_ERRORS as error:
                first_error = first_error or error
                continue
            if not isinstance(distribution, Distribution) or len(distribution.event_shape) > 1:
                raise InputError(
                    f"emission returned {format_value(distribution)}. Expected a distribution "
                    f"with at most one event axis:\n{EMISSION_TEMPLATE}"
                )
            event_shape = distribution.event_shape
            if event_shape.numel() == width or (width == 1 and n_outputs is None):
                return distribution
            first_error = first_error or ValueError(f"its event shape is {tuple(event_shape)}")
        raise InputError(
            f"emission fails with lags={self.lags} and {past_u.shape[-1]} input(s): "
            f"{first_error}\n{EMISSION_TEMPLATE}"
        ) from first_error

    @torch.no_grad()
    def check_no_mixing(self) -> None:
        """Raise if the distribution of a sample depends on the other samples of the same call.

        Such an emission is noncausal, and its value depends on how a record is split into calls.
        The check runs once per instance.
        """
        if not self.requires_mixing_check:
            return
        values = self._unit_past_u.new_tensor(MIXING_TEST_VALUES)
        with self.scope(), disable_validation():
            try:
                batched = self._compute_test_fingerprints(values)
            except InputError:  # the emission may index a table with binary outputs
                batched = self._compute_test_fingerprints(values.clamp(max=1.0))
            batched = batched[:: len(values) - 1]
            # Parameters may have changed in place since the example was evaluated.
            if not are_fingerprints_close(
                batched, compute_fingerprint(self._example, values)
            ) and not are_fingerprints_close(batched, self._compute_test_fingerprints(values[:1])):
                raise SampleMixingError(
                    "emission mixes samples: the distribution of one sample changes with the "
                    "other samples in the leading axes of past_y and past_u, as in x - x.mean(). "
                    "Reduce only over the last two axes, and compute statistics of the data "
                    "outside the model."
                )
        self.requires_mixing_check = False

    def _compute_test_fingerprints(self, values: Tensor) -> Tensor:
        """Evaluate one sample per entry of `values`, with all its past values equal to that."""
        values = pad_draw_axis(values, len(self.batch_shape) + 3)
        past_y = values * values.new_ones(self.lags, self.n_outputs)
        distribution = self._build_distribution(past_y, values * self._unit_past_u[0])
        return compute_fingerprint(distribution, values).expand(*self._get_shape(past_y), -1)

    def _build_distribution(self, past_y: Tensor, past_u: Tensor) -> Distribution:
        """Call the function. The result's batch shape broadcasts to (samples, ..., K)."""
        try:
            with pyro_lock, self._site_cache, self._validation_scope():
                random_state = torch.get_rng_state()
                distribution = self.function(past_y, past_u)
                # Another thread may have advanced the generator, so confirm by a second call.
                is_random = not torch.equal(
                    random_state, torch.get_rng_state()
                ) and not self._is_repeatable(past_y, past_u)
            expected = tuple(self._get_shape(past_y))
        except ARGUMENT_ERRORS as error:
            raise InputError(
                f"emission fails on past_y of shape {tuple(past_y.shape)} and past_u of shape "
                f"{tuple(past_u.shape)}: {error}\n{EMISSION_TEMPLATE}"
            ) from error
        if is_random:
            raise InputError(
                "emission draws random numbers, so its density is not deterministic. Disable "
                "dropout with .eval(), and read PyroSample attributes outside of emission."
            )
        actual = tuple(distribution.batch_shape)
        if len(actual) > len(expected) or any(
            size not in (1, expected_size)
            for size, expected_size in zip(actual[::-1], expected[::-1])
        ):
            raise InputError(
                f"emission returned batch shape {actual}; expected {expected}.\n{EMISSION_TEMPLATE}"
            )
        return distribution

    def _is_repeatable(self, past_y: Tensor, past_u: Tensor) -> bool:
        with disable_validation():
            first, second = (
                compute_fingerprint(self.function(past_y, past_u), past_y) for _ in range(2)
            )
        return torch.allclose(first, second, 0.0, 0.0, equal_nan=True)

    def _get_shape(self, past_y: Tensor) -> torch.Size:
        return torch.Size((*np.broadcast_shapes(past_y.shape[:-2], self.batch_shape), self.n_modes))

    def _expand_per_mode(self, values: Tensor, past_y: Tensor) -> Tensor:
        values = values[..., None] if self._is_scalar else values
        return values.expand(*self._get_shape(past_y), self.n_outputs)

    def compute_log_densities(
        self, samples: LaggedSamples, outputs: Tensor | None = None, fused: bool = False
    ) -> Tensor:
        """Return log p(y[t] | past, mode), (T, ..., K). Invalid samples have arbitrary values.

        Parameters
        ----------
        samples : LaggedSamples
        outputs : (T, ..., K, outputs), optional
            One output per mode, to evaluate in place of ``samples.y``.
        fused : bool
            Allows a faster implementation that has no second derivatives.
        """
        y = samples.y[..., None, :] if outputs is None else outputs
        shape = self._get_shape(y)
        with self.scope():
            distribution = self._build_distribution(samples.past_y, samples.past_u)
            try:
                with self._validation_scope():
                    if not self._is_scalar:
                        return distribution.log_prob(y).expand(shape)
                    # Torch's loops are several times faster with time innermost in memory.
                    y = y[..., 0].expand(shape).movedim(0, -1).contiguous().movedim(-1, 0)
                    if fused:
                        return compute_fused_log_prob(distribution, y)
                    return distribution.log_prob(y)
            except ValueError as error:
                raise InputError(f"y is outside the support of emission: {error}") from error

    @torch.no_grad()
    def check_support(self, samples: LaggedSamples) -> Tensor:
        """Return whether each output is in the support of at least one mode, (T, ...)."""
        y = samples.y if self._is_scalar else samples.y[..., None, :]
        with self.scope(), disable_validation():
            support = self._build_distribution(samples.past_y, samples.past_u).support
            return cast(constraints.Constraint, support).check(y).any(-1)

    def compute_normal_parameters(self, samples: LaggedSamples) -> tuple[Tensor, Tensor]:
        """Return the means and standard deviations, (T, K, outputs) each, if `is_normal`."""
        with self.scope():
            distribution = self._build_distribution(samples.past_y, samples.past_u)
            return (
                self._expand_per_mode(distribution.mean, samples.past_y),
                self._expand_per_mode(distribution.stddev, samples.past_y),
            )

    def compute_means(self, past_y: Tensor, past_u: Tensor) -> Tensor:
        """Return the differentiable conditional means, (samples, ..., K, outputs)."""
        with self.scope():
            return self._expand_per_mode(self._build_distribution(past_y, past_u).mean, past_y)

    @torch.no_grad()
    def compute_moments(self, past_y: Tensor, past_u: Tensor) -> tuple[Array, Array]:
        """Return the conditional moments, with NaN where the distribution does not define them.

        Returns
        -------
        means : (samples, K, outputs)
        covariances : (samples, K, outputs, outputs)
        """
        with self.scope():
            distribution = self._build_distribution(past_y, past_u)
            mean, variance = (
                to_array(self._expand_per_mode(_get_moment(distribution, name), past_y))
                for name in ("mean", "variance")
            )
            if hasattr(distribution, "covariance_matrix"):
                # For a multivariate Student distribution, this attribute is the scale matrix.
                scale = to_array(distribution.covariance_matrix)
                return mean, scale * (variance / scale.diagonal(0, -2, -1))[..., None]
        off_diagonal = 0.0 if isinstance(distribution, Independent) else np.nan
        return mean, np.where(np.eye(self.n_outputs, dtype=bool), variance[..., None], off_diagonal)

    @torch.no_grad()
    def sample_outputs(self, past_y: Tensor, past_u: Tensor) -> Tensor:
        """Draw one output per sample and mode, (samples, ..., K, outputs)."""
        with self.scope():
            distribution, shape = self._build_distribution(past_y, past_u), self._get_shape(past_y)
            if distribution.batch_shape != shape:
                distribution = distribution.expand(shape)
            return self._expand_per_mode(distribution.sample(), past_y)

    @torch.no_grad()
    def simulate_outputs(self, modes: Tensor, y: Tensor, u: Tensor, noise: bool = True) -> Tensor:
        """Simulate the outputs for given mode sequences.

        Parameters
        ----------
        modes : (T, draws, ...)
        y : (lags, 1, ..., outputs)
            The outputs before the first simulated sample.
        u : (lags + T, 1, ..., inputs)
        noise : bool
            False propagates the conditional means.

        Returns
        -------
        (T, draws, ..., outputs). A draw is NaN from the sample at which it diverges.
        """
        self.check_no_mixing()
        lags, shape = self.lags, modes.shape[1:]
        past_u = stack_lags(u, lags)[lags:].expand(-1, *shape, -1, -1)
        past_y = y.flip(0).movedim(0, -2).expand(*shape, -1, -1)
        mode_indices = modes[..., None, None].expand(*modes.shape, 1, self.n_outputs)
        generate_outputs = self.sample_outputs if noise else self.compute_means
        with disable_validation():
            if not lags:
                per_mode = generate_outputs(past_y.expand(len(modes), *past_y.shape), past_u)
                return per_mode.gather(-2, mode_indices)[..., 0, :].to(u.dtype)
            steps = []
            for indices, inputs in zip(mode_indices, past_u):
                steps.append(generate_outputs(past_y, inputs).gather(-2, indices).to(u.dtype))
                past_y = torch.cat([steps[-1].nan_to_num(1.0, 1.0, 1.0), past_y[..., :-1, :]], -2)
        outputs = torch.stack(steps)[..., 0, :]
        return outputs.masked_fill((~outputs.isfinite()).any(-1, True).cumsum(0) > 0, torch.nan)


def _get_moment(distribution: Distribution, name: str) -> Tensor:
    try:
        return getattr(distribution, name)
    except NotImplementedError:
        return torch.full(distribution.event_shape, torch.nan)
