"""The methods that all families share agree with each other for every container."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pyro import poutine

import switchid as si
from switchid.model import base
from switchid.model.base import SamplingOptions
from tests.support.families import MODELS, each_model, simulate_hourly_record

NARX = MODELS["narx"]
SHUFFLED = [5, 0, 2, 1, 4, 3]
# Each maps a pandas record of 6 samples to (y, u).
CONTAINERS = {
    "arrays": lambda y, u: (y.to_numpy(), u.to_numpy()),
    "lists": lambda y, u: ([*y[:2], None, *y[3:]], u.to_numpy().tolist()),
    "float32 tensors": lambda y, u: (torch.tensor(x.to_numpy(np.float32)) for x in (y, u)),
    "masked array": lambda y, u: (np.ma.array(y, mask=np.arange(6) == 2), u.to_numpy()),
    "nullable": lambda y, u: (y.mask(np.arange(6) == 2).astype("Float64"), u),
    "reordered columns": lambda y, u: (y, u[["valve", "pump"]].assign(unused=1.0)),
    "shuffled times": lambda y, u: (y.iloc[SHUFFLED], u.iloc[SHUFFLED]),
    "absent time": lambda y, u: (y.drop(y.index[2]), u.drop(y.index[2])),
    "tensor with indexed inputs": lambda y, u: (torch.tensor(y.to_numpy()).flip(0), u[::-1]),
}


def compute_site_log_likelihood(model, u, y):
    """Sum the joint density of the Pyro sites over all mode sequences."""
    trace = poutine.trace(model).get_trace(u, y)
    if "modes" not in trace:
        return trace.log_prob_sum().item()
    paths = torch.cartesian_prod(*[torch.arange(2)] * len(trace.nodes["modes"]["value"]))
    trace = poutine.trace(poutine.condition(model, {"modes": paths})).get_trace(u, y)
    joint = sum(
        trace.nodes[name]["fn"].log_prob(trace.nodes[name]["value"]) for name in ("modes", "y")
    )
    return joint.logsumexp(0).item()


@each_model
@pytest.mark.parametrize("convert", CONTAINERS.values(), ids=CONTAINERS)
def test_pyro_model_has_the_density_of_log_likelihood(model, convert, pyro_sandbox):
    y, u = convert(*simulate_hourly_record(6))
    # 64 particles enumerate the mode sequences of 6 samples.
    expected = model.log_likelihood(y, u=u, n_particles=64)
    assert compute_site_log_likelihood(model, u, y) == pytest.approx(expected, rel=1e-9)


def test_site_arguments_keep_the_gradient_of_a_tensor():
    y, u = simulate_hourly_record(4)
    y = torch.ones(3, requires_grad=True)
    _, converted = NARX.convert_site_arguments(u.iloc[[3, 0, 1]], y)
    (converted[:, 0] * torch.arange(4)).nansum().backward()
    assert y.grad.tolist() == [3, 0, 1]


def test_pyro_model_rejects_several_records():
    y, u = simulate_hourly_record(4)
    with pytest.raises(si.InputError, match="takes one record; got 2"):
        NARX([u, u], [y, y])


@each_model
def test_blockwise_filter_equals_the_filter_of_each_record(model, monkeypatch):
    y, u = map(list, zip(*(simulate_hourly_record(count, count) for count in (30, 25, 9))))
    expected = model.filter(y, u=u)
    monkeypatch.setattr(base, "_BLOCK_VALUE_COUNT", 7)
    dataset = model.read_data(y, u)
    filtered = model.filter_dataset(dataset, SamplingOptions(), max_samples=40, diagonal=True)
    for name in ("prediction_cov", "log_likelihoods", "mode_probs"):
        values = pd.concat([getattr(record, name) for record in expected])
        assert_allclose(getattr(filtered, name).squeeze(), values[:40], atol=1e-12)


@each_model
def test_to_control_accepts_a_numpy_integer(model):
    assert [system.dt for system in model.to_control(dt=np.int64(2))] == [2, 2]


@pytest.mark.parametrize("dt", [0, -1.0, np.inf, np.nan, "1"])
def test_to_control_rejects_an_invalid_sampling_time(dt):
    with pytest.raises(si.InputError, match="dt must be"):
        NARX.to_control(dt=dt)


def test_to_control_keeps_labels_distinct():
    matrices = {name: [[0.5]] for name in "ACQR"}
    model = si.StateSpaceModel(**matrices, B=[[1.0, 2.0]], inputs=["a.b", "a_b"])
    (system,) = model.to_control()
    assert system.input_labels == ["a_b_", "a_b"]
    assert_array_equal(system.B, [[1.0, 2.0]])


def test_modes_with_different_state_counts_are_named():
    with pytest.raises(si.InputError, match=r"\(2, 2\) in mode 0, \(3, 3\) in mode 1"):
        si.StateSpaceModel(A=[np.eye(2), np.eye(3)], C=[[1, 0]], Q=np.eye(2), R=[[1]])


def test_ragged_parameter_names_its_entries():
    with pytest.raises(si.InputError, match=r"transition\[0\] has shape \(2,\).*\[1\] has shape"):
        si.NarxModel([{}, {}], 1.0, [[0.5, 0.5], [1.0]])
