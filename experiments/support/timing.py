"""Timing functions for the benchmarks."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

FIRST_SEED = 500


def time_call(work):
    """A call's result, and its processor time."""
    start = time.process_time()
    result = work()
    return result, time.process_time() - start


def measure_median_seconds(*works, repeats=7):
    """Each call's median time, after one to warm up.

    The calls alternate, since a shared machine changes its speed from one second to the next.
    """
    times = [[time_call(work)[1] for work in works] for _ in range(repeats + 1)]
    return np.median(times[1:], axis=0)


def measure_thread_speedup():
    """The gain from two threads on work that shares nothing."""

    def time_threads(n_threads):
        with ThreadPoolExecutor(n_threads) as pool:
            start = time.perf_counter()
            list(pool.map(lambda x: [np.sin(x, out=x) for _ in range(100)], np.ones((2, 100_000))))
            return time.perf_counter() - start

    one, two = np.median([[time_threads(1), time_threads(2)] for _ in range(5)], axis=0)
    return one / two
