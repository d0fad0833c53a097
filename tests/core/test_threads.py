"""Parallel maps and chunked scans give the serial result."""

import multiprocessing
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import switchid as si
from switchid.core import parallel_scan
from switchid.core.threads import map_parallel, raise_if_cancelled
from switchid.inference import linear as linear_engine
from switchid.inference import observations
from tests.support.linear_oracles import sample_matrices

SAMPLE_COUNT = 3000
TRANSITION = [[0.95, 0.05], [0.05, 0.95]]


@contextmanager
def set_thread_count(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def test_results_keep_their_order_when_calls_nest():
    with set_thread_count(3):
        results = map_parallel(lambda i: map_parallel(lambda j: (i, j), range(5)), range(7))
        assert torch.get_num_threads() == 3
    assert results == [[(i, j) for j in range(5)] for i in range(7)]


@pytest.mark.parametrize("error", [KeyboardInterrupt, si.InputError])
def test_worker_is_cancelled_when_the_caller_raises(error):
    started, ended = threading.Event(), threading.Event()

    def run_task(_):
        if threading.current_thread() is threading.main_thread():
            started.wait(10)
            raise error
        started.set()
        try:
            for _ in range(10_000):
                raise_if_cancelled()
                time.sleep(0.01)
        finally:
            ended.set()

    with set_thread_count(2), pytest.raises(error):
        map_parallel(run_task, range(2))
    assert ended.wait(10)


def wait_at_barrier():
    """Return only if two threads run concurrently."""
    barrier = threading.Barrier(2, timeout=10)
    with set_thread_count(2):
        map_parallel(lambda _: barrier.wait(), range(2))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_process_creates_its_own_pool():
    wait_at_barrier()
    child = multiprocessing.get_context("fork").Process(target=wait_at_barrier)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def create_stable_model(rng):
    return si.StateSpaceModel(**sample_matrices(rng), transition=TRANSITION)


def create_noiseless_rotation(rng):
    """Its filter never forgets the first state."""
    rotation = np.array([[0.8, 0.6], [-0.6, 0.8]])
    matrices = sample_matrices(rng) | {"A": [rotation, rotation.T], "Q": np.zeros((2, 2, 2))}
    return si.StateSpaceModel(**matrices, transition=TRANSITION)


def create_absorbing_model(rng):
    """Its chain never forgets the first mode."""
    transition = [[0.999, 0.001], [0.0, 1.0]]
    return si.StateSpaceModel(**sample_matrices(rng), transition=transition, initial_probs=[1, 0])


@pytest.mark.parametrize("labeled", [False, True])
@pytest.mark.parametrize(
    "create_model", [create_stable_model, create_noiseless_rotation, create_absorbing_model]
)
def test_chunked_scan_equals_the_serial_scan(rng, monkeypatch, create_model, labeled):
    model, u = create_model(rng), rng.standard_normal(SAMPLE_COUNT)
    simulation = model.simulate(u=u)
    y = np.where(np.arange(SAMPLE_COUNT) % 750 < 20, np.nan, simulation.y)
    labels = np.where(rng.random(SAMPLE_COUNT) < 0.02, simulation.modes, -1) if labeled else None

    engine = linear_engine.LinearEngine(model.system, model.chain, 3)
    signals = y[:, None], u[:, None]

    def run_inference():
        filtered, smoothed = model.filter(y, u=u), engine.smooth_samples(*signals, labels)
        return (
            *(filtered.mode_probs, filtered.log_likelihoods, filtered.prediction, filtered.states),
            *(smoothed.mode_probs, smoothed.states, smoothed.state_covs),
            engine.decode_modes(*signals, labels),
        )

    monkeypatch.setattr(parallel_scan, "_MIN_CHUNK_OPERATIONS", np.inf)
    serial = run_inference()
    monkeypatch.setattr(parallel_scan, "_MIN_CHUNK_OPERATIONS", 1)
    monkeypatch.setattr(parallel_scan, "_MIN_CHUNK_WARMUPS", 1)
    monkeypatch.setattr(linear_engine, "_FILTER_WARMUP_LENGTH", observations._WARMUP_LENGTH)
    assert len(model.system.plan_scan(SAMPLE_COUNT).chunks) == 4
    chunked = run_inference()
    with set_thread_count(2):
        threaded = run_inference()
    for expected, single_thread, two_threads in zip(serial, chunked, threaded):
        assert_allclose(single_thread, expected, atol=1e-7)
        assert_array_equal(single_thread, two_threads)


@pytest.mark.filterwarnings("ignore::switchid.FitWarning")
def test_threads_do_not_change_a_state_space_fit(rng, monkeypatch):
    monkeypatch.setattr(parallel_scan, "_MIN_CHUNK_OPERATIONS", 1)
    u = rng.standard_normal(SAMPLE_COUNT)
    y = create_stable_model(rng).simulate(u=u).y
    single_thread = si.fit_state_space(y, u=u, n_modes=2, n_states=2, max_iterations=20)
    with set_thread_count(2):
        two_threads = si.fit_state_space(y, u=u, n_modes=2, n_states=2, max_iterations=20)
    assert single_thread.log_likelihood == two_threads.log_likelihood
    assert_array_equal(single_thread.mode_probs, two_threads.mode_probs)
