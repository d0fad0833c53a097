"""The tempered score-function update."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

from switchid.fitting.score_function import compute_tempered_weights, update_logits

OPTIONS = {"effective_size": 3.0, "step_size": 0.5, "min_probability": 1e-6}


@pytest.mark.parametrize("scale", [1e2, 1e6])
def test_each_column_is_tempered_to_the_effective_size(rng, scale):
    weights = compute_tempered_weights(torch.from_numpy(scale * rng.random((20, 4))), 5.0)
    sizes = 1 / weights.square().sum(0)
    assert ((sizes >= 5) & (sizes < 6.5)).all()


def test_nonfinite_costs_get_no_weight():
    weights = compute_tempered_weights(torch.tensor([0.0, np.inf, np.nan, 50.0]).double(), 3.0)
    assert_allclose(weights, [0.5, 0, 0, 0.5], atol=1e-6)


def test_bernoulli_rows_move_toward_their_own_weighted_frequencies(rng):
    draws, costs = rng.random((8, 2, 5)) < 0.5, torch.from_numpy(100 * rng.random((8, 2)))
    prior = dist.Bernoulli(torch.full((2, 5), 0.2, dtype=torch.float64))
    logits = update_logits(prior, torch.from_numpy(draws), costs, **OPTIONS)
    frequencies = np.einsum("pk,pkj->kj", compute_tempered_weights(costs, 3.0), draws)
    assert_allclose(logits.sigmoid(), 0.1 + 0.5 * frequencies)


def test_categorical_moves_toward_the_weighted_frequencies(rng):
    draws, costs = rng.integers(4, size=(8, 5)), torch.from_numpy(100 * rng.random(8))
    prior = dist.Categorical(logits=torch.zeros((5, 4), dtype=torch.float64))
    logits = update_logits(prior, torch.from_numpy(draws), costs, **OPTIONS)
    frequencies = np.tensordot(compute_tempered_weights(costs, 3.0), np.eye(4)[draws], 1)
    assert_allclose(logits.exp(), 0.125 + 0.5 * frequencies)
