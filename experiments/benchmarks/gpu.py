"""The fits that have most torch work, on a GPU and on the CPU of the same machine.

    python experiments/benchmarks/gpu.py [--only TEXT] [--threads N]

Times are warm wall times in seconds. Both devices get one thread, and then `--threads`. `same` says
whether all four fits have the same modes, and log-likelihoods within 1e-4.
"""

import argparse
import sys
import time
import warnings
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from sizes import simulate_example_2, simulate_random_arx

import switchid as si

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[2] / "models"))
import damper
import neural
from support.timing import FIRST_SEED


def build_narx_fit(problem, **options):
    return partial(si.fit_narx, problem.y, u=problem.u, **problem.settings | options)


def build_custom_fit(model, u, y, **options):
    return partial(si.fit, model, y, u=u, **options)


def build_network_fit(n_samples, width):
    u, y = (torch.cat([each] * (n_samples // 2000)) for each in neural.simulate(2000))
    return build_custom_fit(neural.Neural(width=width), u, y, init={}, max_iterations=5)


CASES = {
    "NARX, example 2": lambda: build_narx_fit(simulate_example_2(FIRST_SEED)),
    "NARX, 2,024 candidates": lambda: build_narx_fit(
        simulate_random_arx(10_000, 4, lags=10, input_lags=11, degree=3)
    ),
    "NARX, 1,000 members": lambda: build_narx_fit(
        simulate_example_2(FIRST_SEED), search=si.Search(population=1000)
    ),
    "published, 1,000 members": lambda: build_narx_fit(
        simulate_example_2(FIRST_SEED),
        search=si.Search.published(0.5, 0.01, population=1000),
        max_iterations=3,
    ),
    "NARX, 165 terms kept, 1e4 samples": lambda: build_narx_fit(
        simulate_random_arx(10_000, 4, lags=4, degree=3), select=False
    ),
    "damper": lambda: build_custom_fit(damper.damper, *damper.simulate()),
    "networks of 20 units, 1e4 samples": lambda: build_network_fit(10_000, 20),
}


def time_devices(fit, n_threads):
    """The four times, and whether the results agree."""
    fits, seconds = [], []
    for device in ("cpu", "cuda"):
        fit(device=device, progress=False, max_iterations=2)
    for count, device in product((1, n_threads), ("cpu", "cuda")):
        torch.set_num_threads(count)
        start = time.perf_counter()
        fits.append(fit(device=device, progress=False))
        seconds.append(time.perf_counter() - start)
    same = all(np.array_equal(each.modes, fits[0].modes) for each in fits)
    return seconds, same and np.ptp([each.log_likelihood for each in fits]) < 1e-4


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument("--threads", type=int, default=8)
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    many = options.threads
    columns = "cpu, 1", "cuda, 1", f"cpu, {many}", f"cuda, {many}", "gain", "same"
    print(f"{torch.cuda.get_device_name():32}", *(f"{column:>9}" for column in columns))
    for name, make in CASES.items():
        if options.only in name:
            torch.manual_seed(FIRST_SEED)
            with warnings.catch_warnings(action="ignore"):
                seconds, same = time_devices(make(), many)
            cells = (f"{value:9.2f}" for value in (*seconds, seconds[0] / seconds[1]))
            print(f"{name:32}", *cells, f"{same!s:>9}", flush=True)


if __name__ == "__main__":
    main()
