"""Parallel evaluation of a recursion ``state[t] = f(state[t-1], data[t])`` over a long record.

A stable filter forgets its initial state. The record is therefore split into chunks, which are
filtered in parallel from an arbitrary initial state. The first blocks of each chunk are then
recomputed from the final state of the preceding chunk, until both passes agree to rounding. A
recursion that does not forget is recomputed in full, so the result is always the serial one.

The chunks depend only on the workload, so results are bitwise identical for any thread count.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from switchid.core.threads import map_parallel, raise_if_cancelled, split_range
from switchid.core.types import Array

# Multiplications per kernel call: about 0.1 s, during which Ctrl-C is not handled.
_BLOCK_OPERATIONS = 2e8
# The minimum size of a chunk, in multiplications and in multiples of the warm-up length.
_MIN_CHUNK_OPERATIONS, _MIN_CHUNK_WARMUPS = 2e6, 8
# Block lengths grow by this factor from a chunk's ends, which bounds the recomputed fraction.
_BLOCK_GROWTH = 4
# Two passes agree if they differ by less than this fraction of a column's largest magnitude.
_RELATIVE_TOLERANCE = 1e-11


@dataclass(frozen=True)
class ChunkedScan:
    """A partition of the samples into chunks, and of each chunk into blocks."""

    chunks: list[list[slice]]

    @classmethod
    def from_workload(
        cls, sample_count: int, operations_per_sample: float, warmup_length: int
    ) -> ChunkedScan:
        """Partition a record.

        Parameters
        ----------
        sample_count : int
        operations_per_sample : float
            Multiplications in one step of the recursion.
        warmup_length : int
            The number of samples after which the initial state is typically forgotten.
        """
        max_block_length = max(1, int(_BLOCK_OPERATIONS / operations_per_sample))
        max_chunk_count = sample_count / max(
            _MIN_CHUNK_WARMUPS * warmup_length, _MIN_CHUNK_OPERATIONS / operations_per_sample
        )
        if max_chunk_count < 2:
            return cls([split_range(sample_count, max_block_length)])
        # Chunk count and length both grow as sqrt(T), so the recomputed fraction tends to 0.
        count = 2 ** int(math.log(2 * max_chunk_count, 4))
        chunks = []
        for start, stop in pairwise(sample_count * index // count for index in range(count + 1)):
            boundaries, margin = {start, stop}, warmup_length
            while margin < min((stop - start) / _BLOCK_GROWTH, max_block_length):
                if start > 0:
                    boundaries.add(start + margin)
                if stop < sample_count:
                    boundaries.add(stop - margin)
                margin *= _BLOCK_GROWTH
            chunks.append(_split_blocks(sorted(boundaries), max_block_length))
        return cls(chunks)

    @property
    def blocks(self) -> list[slice]:
        return [block for chunk in self.chunks for block in chunk]

    def reverse_order(self) -> ChunkedScan:
        """Return the same partition in the order of a backward recursion."""
        return ChunkedScan([chunk[::-1] for chunk in self.chunks[::-1]])

    def scan[State, Result](
        self,
        step: Callable[[State | None, slice], tuple[State, Result]],
        initial_state: State,
        get_state_arrays: Callable[[State], Iterable[Array]],
    ) -> tuple[State, list[Result]]:
        """Run the recursion over all blocks.

        Parameters
        ----------
        step : callable
            Maps a state and a block to the next state and a result. A state of None requests an
            arbitrary initial state. It must not modify its state, and must overwrite any output
            that it wrote for the same block before.
        initial_state
            The state before the first block.
        get_state_arrays : callable
            Returns the arrays of a state that determine all later results.

        Returns
        -------
        The final state, and the result of `step` for each block.
        """

        def scan_chunk(chunk: list[slice]) -> list[tuple[State, Result]]:
            outputs = []
            state = initial_state if chunk is self.chunks[0] else None
            for block in chunk:
                raise_if_cancelled()
                state, result = step(state, block)
                outputs.append((state, result))
            return outputs

        passes = map_parallel(scan_chunk, self.chunks)
        for chunk, (preceding, outputs) in zip(self.chunks[1:], pairwise(passes)):
            state, _ = preceding[-1]
            for index, block in enumerate(chunk):
                provisional, _ = outputs[index]
                state, result = step(state, block)
                outputs[index] = state, result
                if all(map(_is_close, get_state_arrays(state), get_state_arrays(provisional))):
                    break
        final_state, _ = passes[-1][-1]
        return final_state, [result for outputs in passes for _, result in outputs]


def _split_blocks(boundaries: list[int], max_length: int) -> list[slice]:
    return [
        block
        for start, stop in pairwise(boundaries)
        for block in split_range(stop, max_length, start)
    ]


def _is_close(first: Array, second: Array) -> bool:
    if first.shape != second.shape or not np.isfinite(first).all():
        return False
    return bool((np.abs(first - second) <= _RELATIVE_TOLERANCE * np.abs(first).max(0)).all())
