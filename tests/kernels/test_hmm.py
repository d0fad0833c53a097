"""The hidden Markov kernels and `MarkovChain`, against enumeration of all mode sequences."""

import itertools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import switchid as si
from switchid.core.types import MODE_DTYPE
from switchid.kernels import hmm
from switchid.transitions.chain import Chain, compute_log
from switchid.transitions.stationary import compute_stationary_distribution

KINDS = ["positive", "zeros", "varying"]


def sample_chain(rng, n_modes, sample_count, kind):
    shape = (sample_count if kind == "varying" else 1, n_modes)
    transition = rng.dirichlet(np.ones(n_modes), shape)
    if kind == "zeros":
        transition = np.triu(transition)
        transition /= transition.sum(-1, keepdims=True)
    return Chain(compute_log(rng.dirichlet(np.ones(n_modes))), compute_log(transition))


def enumerate_paths(chain, log_likelihoods):
    """Return every mode sequence and its log p(y, s)."""
    n_modes, sample_count = log_likelihoods.shape
    paths = np.array(list(itertools.product(range(n_modes), repeat=sample_count)))
    log_transition = np.broadcast_to(chain.log_transition, (sample_count, n_modes, n_modes))
    times = np.arange(sample_count)
    log_joint = chain.log_initial[paths[:, 0]] + log_likelihoods[paths, times].sum(1)
    return paths, log_joint + log_transition[times[1:], paths[:, :-1], paths[:, 1:]].sum(1)


# 140 states exceed both the capacity of a stack array and the range of int8.
@pytest.fixture(
    params=itertools.product(KINDS, [(1, 5), (2, 5), (3, 5), (5, 5), (140, 2)], [1.0, 400.0]),
    ids=str,
)
def problem(request, rng):
    kind, shape, scale = request.param
    log_likelihoods = scale * rng.standard_normal(shape)
    log_likelihoods[-1, -1] += 10 * scale * (shape[0] == 140)
    return sample_chain(rng, *shape, kind), log_likelihoods


def test_forward_backward_matches_enumeration(problem):
    chain, log_likelihoods = problem
    paths, log_joint = enumerate_paths(chain, log_likelihoods)
    weights, n_modes = np.exp(log_joint - logsumexp(log_joint)), len(log_likelihoods)
    pairs = np.zeros((paths.shape[1] - 1, n_modes, n_modes))
    np.add.at(pairs, (np.arange(len(pairs)), paths[:, :-1], paths[:, 1:]), weights[:, None])

    probs, counts, log_likelihood = chain.run_forward_backward(log_likelihoods.copy())
    assert log_likelihood == pytest.approx(logsumexp(log_joint))
    assert chain.compute_log_likelihood(log_likelihoods.copy()) == pytest.approx(log_likelihood)
    assert_allclose(probs.T, [np.bincount(modes, weights) for modes in paths.T], atol=1e-10)
    expected = pairs if len(chain.log_transition) > 1 else pairs.sum(0, keepdims=True)
    assert_allclose(counts[-len(expected) :], expected, atol=1e-10)


def test_viterbi_matches_enumeration(problem):
    chain, log_likelihoods = problem
    paths, log_joint = enumerate_paths(chain, log_likelihoods)
    decoded, scores = hmm.decode_viterbi(*chain.get_kernel_arguments(log_likelihoods.copy()))
    assert decoded.dtype == MODE_DTYPE
    assert_array_equal(decoded[0], paths[log_joint.argmax()])
    assert scores[0] == pytest.approx(log_joint.max())


@pytest.mark.parametrize("kind", ["positive", "zeros"])
def test_chains_and_records_are_independent(rng, kind):
    chains = [sample_chain(rng, 3, 9, kind) for _ in range(4)]
    log_likelihoods, offsets = rng.standard_normal((4, 3, 9)), np.array([0, 4, 5, 9])
    log_initial = np.stack([chain.log_initial for chain in chains])
    log_transition = np.stack([chain.log_transition for chain in chains])
    batch = hmm.run_forward_backward(log_likelihoods.copy(), log_initial, log_transition, offsets)
    paths, _ = hmm.decode_viterbi(log_likelihoods.copy(), log_initial, log_transition, offsets)
    for index, chain in enumerate(chains):
        records = np.split(log_likelihoods[index], offsets[1:-1], axis=1)
        probs, counts, totals = zip(*(chain.run_forward_backward(part.copy()) for part in records))
        assert_allclose(batch.probs[index], np.hstack(probs))
        assert_allclose(batch.counts[index], sum(counts))
        assert batch.log_likelihood[index] == pytest.approx(sum(totals))
        expected = np.concatenate([chain.decode_viterbi(part.copy()) for part in records])
        assert_array_equal(paths[index], expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("distribution", ["prior", "posterior"])
def test_sampled_paths_have_the_enumerated_frequencies(rng, kind, distribution):
    chain, draw_count = sample_chain(rng, 2, 4, kind), 4000
    if distribution == "prior":
        log_likelihoods, paths = np.zeros((2, 4)), chain.sample_prior(draw_count, 4, rng)
    else:
        log_likelihoods = rng.standard_normal((2, 4))
        paths = np.array(
            [chain.sample_posterior(log_likelihoods.copy(), rng) for _ in range(draw_count)]
        )
    _, log_joint = enumerate_paths(chain, log_likelihoods)
    probs = np.exp(log_joint - logsumexp(log_joint))
    frequencies = np.bincount(paths @ [8, 4, 2, 1], minlength=16) / draw_count
    assert (np.abs(frequencies - probs) <= 4 * np.sqrt(probs * (1 - probs) / draw_count)).all()


def test_a_mode_whose_probability_underflows_can_recover():
    chain = Chain.from_matrix(np.array([[0.99, 0.01], [0.0, 1.0]]))
    log_likelihoods = np.zeros((2, 1000))
    log_likelihoods[0, 10], log_likelihoods[1, 11:] = -2000.0, -5.0
    probs, _, _ = chain.run_forward_backward(log_likelihoods)
    assert probs[0].min() > 0.99


def test_stationary_distribution_is_accurate_for_very_rare_switches():
    transition = np.array([[1 - 1e-14, 1e-14], [3e-14, 1 - 3e-14]])
    assert_allclose(compute_stationary_distribution(transition), [0.75, 0.25])


@pytest.mark.parametrize("kind", KINDS)
def test_markov_chain_log_prob_matches_enumeration(rng, kind):
    chain = sample_chain(rng, 3, 4, kind)
    logits = torch.tensor(chain.log_transition[1:] if kind == "varying" else chain.log_transition)
    distribution = si.MarkovChain(
        logits=logits, duration=4, initial_probs=np.exp(chain.log_initial)
    )
    paths, log_joint = enumerate_paths(chain, np.zeros((3, 4)))
    assert_allclose(distribution.log_prob(torch.tensor(paths)), log_joint)


def test_markov_chain_starts_stationary_if_irreducible_and_otherwise_uniform():
    chain = si.MarkovChain(
        torch.tensor([[[0.9, 0.1], [0.3, 0.7]], [[0.9, 0.1], [0.0, 1.0]]]), duration=6
    )
    assert_allclose(chain.log_initial.exp(), [[0.75, 0.25], [0.5, 0.5]], 1e-6)


def test_markov_chain_with_a_zero_transition_has_valid_draws_and_finite_gradients():
    matrices = torch.tensor(
        [[[0.9, 0.1], [0.3, 0.7]], [[0.9, 0.1], [0.0, 1.0]]], requires_grad=True
    )
    chain = si.MarkovChain(matrices, duration=6)
    paths = chain.expand([5, 2]).sample([7])
    assert paths.shape == (7, 5, 2, 6)
    assert (paths[:, :, 1].diff() >= 0).all()
    chain.log_prob(paths).sum().backward()
    assert matrices.grad.isfinite().all()


def test_a_transposed_matrix_is_rejected_with_that_hint():
    with pytest.raises(si.InputError, match="transposed"):
        si.MarkovChain(torch.tensor([[0.9, 0.3], [0.1, 0.7]]), duration=3)
