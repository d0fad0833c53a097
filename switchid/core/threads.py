"""A parallel map on a thread pool, whose results do not depend on the thread count."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, NamedTuple

import torch
from threadpoolctl import ThreadpoolController

# Workloads with fewer array elements run serially: waking a thread would cost more.
_MIN_PARALLEL_ELEMENTS = 2**17
# The default block of `map_blocks` fits in the CPU cache.
_BLOCK_SIZE = 2**14
_ELEMENTS_PER_SAMPLE = 4


class ThreadBudget(NamedTuple):
    """The thread count of one top-level call, and an event that is set when the call ends."""

    n_threads: int
    ended: threading.Event


_lock = threading.Lock()
_active_budgets: list[ThreadBudget] = []
_blas_limits: list[Any] = []
_current_budget: ContextVar[ThreadBudget | None] = ContextVar("budget", default=None)


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@cache
def _get_pool(worker_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return a cached pool. `process_id` is in the key because threads do not survive a fork."""
    return ThreadPoolExecutor(worker_count, "switchid")


@contextmanager
def limit_library_threads() -> Iterator[ThreadBudget]:
    """Limit torch and BLAS to one thread, and reserve torch's thread count for `map_parallel`.

    Their threads busy-wait at the barriers of small operations. On a loaded machine, or inside
    `map_parallel`, that makes a fit ten times slower.
    """
    if budget := _current_budget.get():
        yield budget
        return
    with _lock:
        # While another call holds the limit, torch reports 1 instead of the user's setting.
        counts = [torch.get_num_threads(), *(each.n_threads for each in _active_budgets)]
        _active_budgets.append(budget := ThreadBudget(max(counts), threading.Event()))
        if len(_active_budgets) == 1:
            _blas_limits.append(_get_blas_controller().limit(limits=1))
        torch.set_num_threads(1)
    token = _current_budget.set(budget)
    try:
        yield budget
    finally:
        budget.ended.set()
        _current_budget.reset(token)
        with _lock:
            _active_budgets.remove(budget)
            torch.set_num_threads(budget.n_threads)
            if not _active_budgets:
                _blas_limits.pop().restore_original_limits()


def raise_if_cancelled() -> None:
    """Raise `CancelledError` in a worker if Ctrl-C or an error has ended the top-level call."""
    if (budget := _current_budget.get()) and budget.ended.is_set():
        raise CancelledError


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], element_count: float = math.inf
) -> list[Result]:
    """Map `function` over `items`, in order, on `torch.get_num_threads()` threads.

    The calling thread processes items too, and waits only for workers that have started, so
    calls may nest. `function` must not run a Pyro model: Pyro's handler stack is global.

    Parameters
    ----------
    function : callable
    items : iterable
    element_count : float
        The array elements that all calls process together. Small workloads run serially.
    """
    pending = deque(enumerate(items))
    if len(pending) < 2 or element_count < _MIN_PARALLEL_ELEMENTS:
        return [function(item) for _, item in pending]
    results: dict[int, Result] = {}

    def process_queue() -> None:
        while True:
            raise_if_cancelled()
            try:
                index, item = pending.popleft()
            except IndexError:
                return
            results[index] = function(item)

    with limit_library_threads() as (n_threads, _):
        workers = [
            _get_pool(n_threads - 1, os.getpid()).submit(copy_context().run, process_queue)
            for _ in range(min(n_threads, len(pending)) - 1)
        ]
        process_queue()
        for worker in workers:
            if not worker.cancel():
                worker.result()
    return [results[index] for index in range(len(results))]


def split_range(stop: int, size: int, start: int = 0) -> list[slice]:
    """Split ``range(start, stop)`` into slices of at most `size` indices."""
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def map_blocks(
    function: Callable[[slice], object], sample_count: int, size: int = _BLOCK_SIZE
) -> None:
    """Call `function` in parallel on slices of at most `size` of the `sample_count` samples."""
    map_parallel(function, split_range(sample_count, size), sample_count * _ELEMENTS_PER_SAMPLE)
