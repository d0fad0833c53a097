"""The switched ARX segmentation that initializes the other model families."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import switchid as si
from switchid.core.dataset import read_dataset
from switchid.narx import segmentation
from switchid.transitions.constraints import TransitionConstraints

MODEL = si.NarxModel(
    [{"y[t-1]": 0.9, "u[t-1]": 0.5}, {"y[t-1]": 0.3, "u[t-1]": -1.0}], 0.01, [[0.98, 0.02]] * 2
)
MODES = np.arange(600) // 300


@pytest.fixture
def record(rng):
    u = rng.standard_normal(600)
    return MODEL.simulate(u=u, modes=MODES).y, u


def segment_record(y, u, *constraint_arguments):
    constraints = TransitionConstraints.from_arguments(2, *constraint_arguments)
    rng = np.random.default_rng(0)
    return segmentation.segment_with_arx(read_dataset(y, u), constraints, rng, n_states=1)


def test_modes_are_recovered_in_any_units(record):
    y, u = record
    assert si.metrics.mode_accuracy(MODES, segment_record(1e-6 * y + 1, 1e6 * u)) > 0.99


def test_transition_constraints_are_respected(record):
    modes = segment_record(*record, [[True, False], [True, True]], [0, 1])
    assert (np.diff(modes) <= 0).all()
    assert np.mean(modes == 1 - MODES) > 0.99


def test_interpolation_does_not_cross_records(record, monkeypatch):
    class FitCalled(Exception):
        pass

    def raise_with_dataset(dataset, *_):
        raise FitCalled(dataset)

    y = record[0].copy()
    y[1::2] = np.nan  # no sample has a lag, so the outputs are interpolated
    monkeypatch.setattr(segmentation, "estimate_narx", raise_with_dataset)
    with pytest.raises(FitCalled) as raised:
        segment_record([y[:300], y[300:] + 100], None)
    interpolated = raised.value.args[0].y
    assert_array_equal(interpolated[299], interpolated[298])
