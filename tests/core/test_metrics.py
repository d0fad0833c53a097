"""Metrics compare corresponding rows."""

import numpy as np
import pandas as pd
import pytest

import switchid as si

TRUE, ESTIMATED = np.array([0, 0, 1, 1, 2, -1]), np.array([2, 2, 0, 1, 1, 0])
DAYS = pd.date_range("2024", periods=6)


def test_mode_accuracy_uses_the_best_permutation():
    assert si.metrics.mode_accuracy(TRUE, ESTIMATED) == 0.8


def test_match_maps_estimated_modes_to_true_ones():
    assert si.metrics.match_modes([0, 0, 1, 2], [2, 2, 0, 1]).tolist() == [1, 2, 0]


def test_fit_rate_ignores_missing_predictions():
    assert si.metrics.fit_rate([9.0, 0, 2], [np.nan, 0.5, 1.5]) == pytest.approx(50)


def test_different_shapes_are_rejected():
    with pytest.raises(si.InputError, match=r"\(2, 1\).*\(3, 1\)"):
        si.metrics.mode_accuracy([0, 1], [0, 1, 1])


def test_rows_with_gaps_in_reverse_order_pair_with_a_plain_array():
    index = pd.date_range("2024", periods=8)[[7, 6, 4, 3, 1, 0]]
    assert si.metrics.mode_accuracy(TRUE, pd.Series(ESTIMATED, index)) == 0.8


def test_rows_pair_by_time_stamp():
    true = pd.Series(np.arange(6.0), DAYS)
    assert si.metrics.fit_rate(true, true[::-1]) == 100
