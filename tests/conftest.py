import gc
import os
import signal

import numpy as np
import pyro
import pytest
import torch
from threadpoolctl import threadpool_limits

# The tests run in several processes, which would otherwise oversubscribe the cores.
torch.set_num_threads(1)
threadpool_limits(1)
os.environ["OMP_NUM_THREADS"] = "1"
# A shell starts background jobs with SIGINT ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Exclude the imported libraries' objects from garbage collection, which is then faster."""
    gc.freeze()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def pyro_sandbox():
    """Seeded float64 with an empty parameter store, for tests that run Pyro's own inference."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        torch.manual_seed(0)
        yield
    torch.set_default_dtype(before)
