"""Costs that only a new process shows: compilation, start-up, peak memory and threads.

    python experiments/benchmarks/processes.py

Times are wall time. Run it on an idle machine with at least two cores. `ceiling` is what two
threads gain on independent work just before and after a fit, which on a shared machine is under 2.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

DIRECTORY = Path(__file__).parent
IMPORTS = "import torch, pyro, pyro.distributions, pyro.infer"
FITS = {
    "fit_narx": "si.fit_narx(y, u=u, n_modes=2, lags=3, degree=2, progress=False)",
    "fit_state_space": "si.fit_state_space(y, u=u, n_modes=2, n_states=2, progress=False)",
}
FIRST_CALL = """
import json, time
{imports}
import numpy as np
u, noise = np.random.default_rng(0).standard_normal((2, 500))
y = np.where(np.arange(500) // 50 % 2, 1, -1) * np.roll(u, 1) + 0.1 * noise
start = time.perf_counter()
import switchid as si
{fit}
middle = time.perf_counter()
{fit}
print(json.dumps(2 * middle - start - time.perf_counter()))
"""
LARGE_FIT = """
import json, resource, time, torch
import switchid as si
from sizes import *
from support.timing import measure_thread_speedup
call, problem, row = si.{call}, {problem}, {{}}
small = problem.split_samples(3000)[0]
call(small.y, u=small.u, **small.settings, progress=False)
fits, before = [], measure_thread_speedup()
for n in (1, 2) * 3:  # the best of three, or of one where a fit is slow
    if len(fits) == 2 and row["1 thread(s), s"] > 15:
        break
    torch.set_num_threads(n)
    start, name = time.perf_counter(), f"{{n}} thread(s), s"
    fit = call(problem.y, u=problem.u, **problem.settings, progress=False)
    row[name] = min(time.perf_counter() - start, row.get(name, float("inf")))
    row.setdefault("peak GB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
    fits.append((fit.modes, fit.log_likelihood))
    del fit
row["ceiling"] = (before + measure_thread_speedup()) / 2
row["same"] = bool((fits[0][0] == fits[1][0]).all() and abs(fits[0][1] - fits[1][1]) < 1e-4)
print(json.dumps(row))
"""
LARGE = {
    "NARX, 1e6 samples, 28 candidates": (
        "fit_narx",
        "simulate_random_arx(10**6, 4, lags=3, degree=2)",
    ),
    "NARX, 5e4 samples, 10 modes, 165 candidates": (
        "fit_narx",
        "simulate_random_arx(50_000, 10, lags=4, degree=3)",
    ),
    "state space, 1e6 samples, 2 states": (
        "fit_state_space",
        "simulate_random_state_space(500, 10**6)",
    ),
    "state space, 1e4 samples, 6 states": (
        "fit_state_space",
        "simulate_random_state_space(500, 10**4, n_states=6)",
    ),
}


def run_code(code, **environment):
    command = [sys.executable, "-W", "ignore", "-c", code]
    settings = {"cwd": DIRECTORY, "env": os.environ | environment, "check": True}
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, **settings).stdout)


def time_help():
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "switchid", "--help"], capture_output=True, check=True)
    return time.perf_counter() - start


def main():
    print(f"switchid --help: {min(time_help() for _ in range(3)):.2f} s")
    for name, fit in FITS.items():
        code = FIRST_CALL.format(imports=IMPORTS, fit=fit)
        with tempfile.TemporaryDirectory() as cache:
            first, *later = (run_code(code, NUMBA_CACHE_DIR=cache) for _ in range(3))
        print(f"{name}, beyond the fit itself: {first:.1f} s at first, then {min(later):.2f} s")
    rows = {
        name: run_code(LARGE_FIT.format(call=call, problem=problem), OMP_NUM_THREADS="2")
        for name, (call, problem) in LARGE.items()
    }
    table = pd.DataFrame.from_dict(rows, orient="index")
    table["gain"] = table["1 thread(s), s"] / table["2 thread(s), s"]
    print(table.to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
