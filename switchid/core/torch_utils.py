"""Conversions between torch and NumPy, for arrays and for random state."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from switchid.core.global_state import pyro_lock
from switchid.core.types import Array

CPU = torch.device("cpu")


def to_array(tensor: Tensor) -> Array:
    """Convert `tensor` to a C-contiguous float64 array, which may share its memory."""
    return tensor.detach().to("cpu", torch.float64).contiguous().numpy()


def spawn_global_generator() -> np.random.Generator:
    """Seed a NumPy generator from torch's global one, so that `pyro.set_rng_seed` controls it."""
    with pyro_lock:
        return np.random.default_rng(int(torch.randint(2**62, ())))


@contextmanager
def seed_torch(generator: np.random.Generator) -> Iterator[None]:
    """Seed torch's CPU generator from `generator`, and restore its state on exit."""
    with pyro_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(generator.integers(2**63)))
        yield
