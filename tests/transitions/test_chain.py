"""Chains, their statistics and their relabeling, against enumeration and linear algebra."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from switchid.transitions.chain import Chain
from switchid.transitions.constraints import TransitionConstraints
from switchid.transitions.relabeling import count_overlap, find_best_order, is_mode_order_fixed
from switchid.transitions.stationary import compute_default_initial_probs
from switchid.transitions.statistics import TransitionStatistics, build_start_mask


def test_a_chain_with_more_states_than_modes_equals_enumeration(rng):
    initial, transition = rng.dirichlet(np.ones(3)), rng.dirichlet(np.ones(3), 3)
    state_modes, table = np.array([0, 0, 1]), rng.standard_normal((2, 5))
    chain = Chain(np.log(initial), np.log(transition)[None], state_modes)
    paths = np.array(list(product(range(3), repeat=5)))
    modes = state_modes[paths]
    prior = initial[paths[:, 0]] * transition[paths[:, :-1], paths[:, 1:]].prod(1)
    joint = prior * np.exp(table[modes, range(5)].sum(1))
    state_probs, _, log_likelihood = chain.run_forward_backward(table.copy())
    assert log_likelihood == pytest.approx(np.log(joint.sum()))
    assert_allclose(chain.sum_by_mode(state_probs)[1], joint @ modes / joint.sum())
    assert_allclose(chain.compute_marginals(5)[:, 1], prior @ modes)
    assert_array_equal(chain.decode_viterbi(table.copy()), modes[joint.argmax()])


def test_excluding_a_mode_gives_the_censored_chain(rng):
    transition = rng.dirichlet(np.ones(3), 3)
    chain = Chain.from_matrix(transition).exclude_mode(1)
    kept = np.ix_([0, 2], [0, 2])
    detour = np.outer(transition[[0, 2], 1], transition[1, [0, 2]]) / (1 - transition[1, 1])
    assert_allclose(np.exp(chain.log_transition[0])[kept], transition[kept] + detour)
    assert not chain.compute_marginals(4)[:, 1].any()


@pytest.mark.parametrize("mode", [0, 1])
def test_excluding_a_mode_of_an_absorbing_chain_leaves_the_other(mode):
    chain = Chain.from_matrix(np.array([[0.9, 0.1], [0.0, 1.0]]), np.array([1.0, 0.0]))
    assert_allclose(chain.exclude_mode(mode).compute_marginals(3)[:, 1 - mode], 1.0)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_each_matrix_of_a_batch_gets_its_own_default_first_mode(convert):
    batch = np.array([[[1 - 1e-15, 1e-15], [3e-15, 1 - 3e-15]], [[0.9, 0.1], [0.0, 1.0]]])
    assert_allclose(compute_default_initial_probs(convert(batch)), [[0.75, 0.25], [0.5, 0.5]])


@pytest.mark.parametrize("time_varying", [False, True])
def test_path_statistics_do_not_cross_records(rng, time_varying):
    path, offsets, expected = rng.integers(3, size=30), np.array([0, 1, 12, 30]), np.zeros((3, 3))
    for start, stop in pairwise(offsets):
        for pair in pairwise(path[start:stop]):
            expected[pair] += 1
    statistics = TransitionStatistics.from_path(
        path, build_start_mask(offsets), 3, time_varying=time_varying
    )
    assert_array_equal(statistics.counts.sum(0), expected)
    assert_array_equal(statistics.occupancy, np.bincount(path))


def test_the_best_order_undoes_a_permutation(rng):
    reference = rng.integers(4, size=200)
    modes = np.array([2, 3, 1, 0])[reference]
    order = find_best_order(count_overlap(reference, modes, 4))
    assert_array_equal(np.argsort(order)[modes], reference)


def test_labels_that_are_all_unknown_do_not_fix_the_mode_order():
    constraints = TransitionConstraints.from_arguments(2)
    assert not is_mode_order_fixed(constraints, np.array([-1, -1]), has_init=False)
    assert is_mode_order_fixed(constraints, np.array([-1, 0]), has_init=False)
