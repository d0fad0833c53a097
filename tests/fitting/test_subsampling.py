"""The choice of segments from a long dataset."""

import numpy as np

from switchid.core.dataset import read_dataset
from switchid.fitting.subsampling import choose_segments, compute_mode_priorities

LENGTH = 100_000


def list_indices(segments):
    return np.concatenate([np.arange(each.start, each.stop) for each in segments])


def test_segments_cover_the_valid_samples_within_the_budget():
    valid_mask = np.arange(LENGTH) >= 30_000
    indices = list_indices(choose_segments(read_dataset(np.zeros(LENGTH)), valid_mask, 5000))
    assert len(indices) == 5000 and valid_mask[indices].all()
    assert np.diff(indices, prepend=30_000, append=LENGTH).max() < 1500


def test_a_rare_mode_is_included():
    modes = np.arange(LENGTH) // 70 % 2
    modes[61_234:61_260] = 2
    dataset, priorities = read_dataset(np.zeros(LENGTH)), compute_mode_priorities(modes, 3)
    indices = list_indices(choose_segments(dataset, np.ones(LENGTH, bool), 5000, priorities))
    assert len(indices) == 5000 and np.count_nonzero(modes[indices] == 2) == 26


def test_whole_records_are_not_cut():
    dataset = read_dataset([np.zeros(70 + index % 9) for index in range(300)])
    segments = choose_segments(dataset, np.ones(len(dataset.y), bool), 3000, whole_records=True)
    assert np.isin([(each.start, each.stop) for each in segments], dataset.offsets).all()
    assert abs(len(list_indices(segments)) - 3000) < 200
