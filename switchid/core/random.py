"""Random streams that are independent of each other and of the user's own."""

import zlib

import numpy as np


def create_generator(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """Return the stream of `seed` for one purpose.

    Users draw their inputs from ``default_rng(seed)`` and pass the same `seed` to `simulate` or to
    a fit. Sharing that stream would make the noise or the modes a function of the inputs.

    Parameters
    ----------
    seed : int
        The user's seed.
    purpose : str
        Names the consumer, such as "simulate". Each name selects another stream.
    *indices : int
        Further stream selectors, such as a record index or a model size.
    """
    spawn_key = zlib.crc32(purpose.encode()), *indices
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=spawn_key))
