"""The distribution of an input that was not recorded, estimated from the record's earlier inputs.

A linear model integrates a missing u[t] out as an independent N(mean, S), which adds B S B' to the
process noise of one time step. Interpolation would instead attribute that variance to Q.

Each input is treated as a stationary AR(1) process. The earlier complete samples give its mean mu,
the covariance Sigma of all inputs, and its lag-one autocorrelation rho. For an input that was last
observed k samples ago, with the value v::

    mean = mu + rho^k (v - mu)        S[i, j] = Sigma[i, j] g[i] g[j]
    g = sqrt(1 - rho^2) (1 - rho^k) / (1 - rho)

For a white input this is N(mu, Sigma), and for k = 1 it is the AR(1) prediction. Within a longer
gap the prediction errors are correlated, and g gives their sum the correct variance.

Before Sigma can be estimated, nothing bounds the effect of the input, and the next state has the
model's initial distribution. The estimate is causal, independent of the model's parameters, and
equivariant under a change of the input's units and origin.

The arithmetic is in torch and analytic, so autograd and the complex step both differentiate it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from switchid.core.errors import InputError
from switchid.core.limits import check_memory
from switchid.core.types import Array

# A stream buffers this much input before it updates the statistics, which amortizes their cost.
_MAX_BUFFER_BYTES = 2**14
# The lower bound of rho. A power of exactly zero has no complex-step derivative.
_MIN_CORRELATION = 1e-15


@dataclass(frozen=True)
class InputModelSettings:
    """The constants of the estimate.

    Attributes
    ----------
    min_sample_count : the number of complete samples that Sigma needs. With fewer than 4, its
        inverse has no finite expectation.
    correlation_pseudocount : rho is shrunk as if this many more pairs had been uncorrelated. That
        allows for its estimation error, and keeps it below 1.
    """

    min_sample_count: int = 4
    correlation_pseudocount: float = 4.0


SETTINGS = InputModelSettings()


class MissingInputs(NamedTuple):
    """The G samples, of T, at which an input is missing.

    Attributes
    ----------
    mask : (T, m), the missing entries
    gap_index, past_gap_index : (T,), the entries of `covs` for u[t] and u[t-1]; -1 if complete
    covs : (G, m, m), S. An observed input has a zero row and column.
    is_estimated : (G,), whether enough earlier samples exist to estimate S
    """

    mask: Array
    gap_index: Array
    past_gap_index: Array
    covs: Array
    is_estimated: Array

    def select_samples(self, samples: slice | Array) -> MissingInputs:
        """Return the same distributions for a subset of the samples."""
        return self._replace(
            mask=self.mask[samples],
            gap_index=self.gap_index[samples],
            past_gap_index=self.past_gap_index[samples],
        )


class _InputStatistics(NamedTuple):
    """The sufficient statistics of a record's inputs so far."""

    origin: Tensor  # (m,), the first complete sample, subtracted to avoid cancellation
    moments: Tensor  # (m + 1, m + 1), of (u - origin, 1) over the complete samples
    step_sums: Tensor  # (m + 1,), of ((u[t] - u[t-1])^2, 1) over the complete pairs
    last_values: Tensor  # (m,), the last observed value of each input
    ages: Tensor  # (m,), the number of samples since then


class _Prediction(NamedTuple):
    means: Tensor  # (T, m), equal to u where that is observed
    covs: Tensor  # (G, m, m)
    is_estimated: Tensor  # (G,)


class InputHistory(NamedTuple):
    """The inputs that a filter has received.

    Attributes
    ----------
    input_count : m
    statistics : of the older samples
    recent : the later samples as float64 bytes, which are immutable and cheap to extend
    """

    input_count: int
    statistics: _InputStatistics | None = None
    recent: bytes = b""

    def append_inputs(self, u: Array) -> InputHistory:
        """Return the history with `u`, (T, m), appended. The sample before `u` stays recent."""
        input_count, statistics, recent = self
        if len(recent) > max(_MAX_BUFFER_BYTES, 8 * input_count):
            inputs = self._get_recent_inputs()
            _, statistics = _predict_record(torch.tensor(inputs[:-1]), statistics)
            recent = inputs[-1].tobytes()
        return InputHistory(input_count, statistics, recent + np.asarray(u, np.float64).tobytes())

    def predict_recent_inputs(self) -> tuple[Array, MissingInputs]:
        """Apply `predict_missing_inputs` to the recent samples."""
        u = self._get_recent_inputs()
        return _convert_prediction(u, _predict_record(torch.tensor(u), self.statistics)[0])

    def _get_recent_inputs(self) -> Array:
        return np.frombuffer(self.recent).reshape(-1, self.input_count)


def check_no_missing_inputs(
    u: Array, format_location: Callable[[int], str], y: Array | None = None
) -> None:
    """Reject a missing input at a sample whose output is needed.

    Parameters
    ----------
    u : (T, m)
    format_location : describes a sample index in the user's terms
    y : (T, p). A sample whose outputs are all NaN may have missing inputs. None means that every
        output is needed, as in a simulation.
    """
    if not math.isnan(u.sum()):
        return
    is_rejected = np.isnan(u)
    if y is not None:
        is_rejected &= ~np.isnan(y).all(1, keepdims=True)
    if is_rejected.any():
        sample, column = np.argwhere(is_rejected)[0]
        alternative = "" if y is None else ", or set y to NaN there too to skip the sample"
        raise InputError(
            f"u has a missing value at {format_location(int(sample))}, column {column}. A "
            f"state-space model needs the input of every output: fill it in{alternative}."
        )


def predict_missing_inputs(u: Array, start_mask: Array) -> tuple[Array, MissingInputs]:
    """Estimate the distribution of each missing input.

    Parameters
    ----------
    u : (T, m), real or complex, with NaN where missing
    start_mask : (T,), whether a sample starts a record. No statistic crosses records.

    Returns
    -------
    means : (T, m), `u` with the predicted means filled in
    missing_inputs : their locations and covariances
    """
    return _convert_prediction(u, _predict_records(torch.tensor(u), start_mask))


def backpropagate_prediction(
    u: Array, start_mask: Array, mean_gradient: Array, cov_gradient: Array
) -> Array:
    """Apply the chain rule through `predict_missing_inputs`.

    Parameters
    ----------
    mean_gradient, cov_gradient : (T, m) and (G, m, m), gradients in its means and covariances

    Returns
    -------
    The gradient in `u`, (T, m), which is zero at a missing entry.
    """
    with torch.enable_grad():
        inputs = torch.tensor(u, requires_grad=True)
        means, covs, _ = _predict_records(inputs, start_mask)
        gradients = torch.from_numpy(mean_gradient), torch.from_numpy(cov_gradient)
        return torch.autograd.grad((means, covs), inputs, gradients)[0].numpy()


def _convert_prediction(u: Array, prediction: _Prediction) -> tuple[Array, MissingInputs]:
    means, covs, is_estimated = (np.ascontiguousarray(part.numpy()) for part in prediction)
    mask, index = np.isnan(u), np.full(len(u), -1)
    index[mask.any(1)] = np.arange(len(covs))
    return means, MissingInputs(mask, index, np.append(-1, index[:-1]), covs, is_estimated)


def _predict_records(u: Tensor, start_mask: Array) -> _Prediction:
    offsets = [*np.flatnonzero(start_mask), len(u)]
    records = [_predict_record(u[start:stop], None)[0] for start, stop in pairwise(offsets)]
    return _Prediction(*map(torch.cat, zip(*records)))


def _predict_record(
    u: Tensor, previous: _InputStatistics | None
) -> tuple[_Prediction, _InputStatistics]:
    """Predict the missing entries of `u`, (T, m), which continues the record of `previous`."""
    sample_count, m = u.shape
    check_memory(
        2 * sample_count * (m + 1) ** 2,
        f"Predicting missing values among {m} inputs of {sample_count:,} samples",
        "Split the record, or fill them in.",
    )
    if previous is None:
        zeros, ages = u.new_zeros(m), u.new_ones(m, dtype=torch.int64)
        previous = _InputStatistics(
            zeros, u.new_zeros(m + 1, m + 1), u.new_zeros(m + 1), zeros, ages
        )
    is_missing = u.isnan()
    is_complete = ~is_missing.any(1, keepdim=True)
    origin = previous.origin
    if previous.moments[-1, -1] == 0 and is_complete.any():
        origin = u[is_complete[:, 0]][0].detach()

    # An incomplete sample contributes nothing, so there the cumulative sums are of earlier ones.
    values = torch.cat([previous.last_values[None], torch.where(is_missing, 0.0, u)])
    regressors = torch.cat([(values[1:] - origin) * is_complete, is_complete], 1)
    moments = previous.moments + (regressors[:, :, None] * regressors[:, None, :]).cumsum(0)
    is_pair = is_complete & torch.cat([(previous.ages == 0).all().reshape(1, 1), is_complete[:-1]])
    steps = torch.cat([values.diff(dim=0) * is_pair, is_pair], 1)
    step_sums = previous.step_sums + (steps * steps).cumsum(0)
    times = torch.arange(sample_count, device=u.device)[:, None]
    last_times = torch.where(is_missing, -1 - previous.ages, times).cummax(0).values
    running = _InputStatistics(
        origin.expand(sample_count, m),
        moments,
        step_sums,
        values.gather(0, (last_times + 1).clamp(min=0)),
        times - last_times,
    )

    gaps = torch.nonzero(~is_complete[:, 0])[:, 0]
    gap_means, covs, is_estimated = _predict_gaps(
        _InputStatistics(*(part[gaps] for part in running))
    )
    means = torch.where(is_missing, values[1:].index_copy(0, gaps, gap_means), values[1:])
    final = _InputStatistics(*(part[-1].clone() for part in running))
    return _Prediction(means, covs, is_estimated), final


def _predict_gaps(statistics: _InputStatistics) -> _Prediction:
    """Evaluate the module's equations. Each statistic has a leading axis of G."""
    origin, moments, step_sums, last_values, ages = statistics
    count, pair_count = moments[:, -1, -1:].real, step_sums[:, -1:].real
    totals = moments[:, -1, :-1]
    offset = totals / count.clamp(min=1)
    scatter = moments[:, :-1, :-1] - offset[:, :, None] * totals[:, None, :]
    variance = scatter.diagonal(dim1=1, dim2=2) / (count - 1).clamp(min=1)
    mean_squared_step = step_sums[:, :-1] / pair_count.clamp(min=1)
    rho = 1 - mean_squared_step / (2 * torch.where(variance.real > 0, variance, 1.0))
    rho = rho * pair_count / (pair_count + SETTINGS.correlation_pseudocount)
    rho = torch.where(rho.real > _MIN_CORRELATION, rho, _MIN_CORRELATION)

    mu, decay = torch.where(count > 0, origin + offset, 0.0), rho**ages
    gain = torch.sqrt(1 - rho * rho) * (1 - decay) / (1 - rho)
    # The covariance of the Student t predictive distribution, which allows for estimation error.
    sigma = scatter * ((count + 1) / (count * (count - 3)).clamp(min=1))[:, :, None]
    covs = sigma * gain[:, :, None] * gain[:, None, :]
    return _Prediction(
        mu + decay * (last_values - mu), covs, count[:, 0] >= SETTINGS.min_sample_count
    )
