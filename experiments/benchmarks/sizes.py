"""Time every public call of the two built-in families as one size at a time grows.

    OMP_NUM_THREADS=1 python experiments/benchmarks/sizes.py [--only TEXT] [--family narx]

Each row is one fit and one call of each method on its model, warm, on one thread, in seconds of
processor time. `right` is the fraction of modes that the fit gets right, less the true model's.
`pyro` scores the model as a Pyro model. The commands run in this process, from CSV files to a
finished run, so they leave out the start-up that `processes.py` measures.
"""

import argparse
import io
import sys
import tempfile
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pyro import poutine

import switchid as si
from switchid.cli.main import main as switchid

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.problems import (
    Problem,
    make_sticky_transition,
    simulate_example_2,
    simulate_random_state_space,
)
from support.timing import FIRST_SEED, time_call


def simulate_random_arx(n_samples=2000, n_modes=2, n_outputs=1, **settings):
    """Each output follows its own past and the input, with other gains in each mode."""
    rng = np.random.default_rng(FIRST_SEED)
    names = ["y"] if n_outputs == 1 else [f"y{i}" for i in range(n_outputs)]
    poles, gains = np.linspace(-0.8, 0.8, n_modes), rng.uniform(-2, 2, (n_outputs, n_modes))
    modes = [
        {name: {f"{name}[t-1]": pole, "u[t-1]": gain[k]} for name, gain in zip(names, gains)}
        for k, pole in enumerate(poles)
    ]
    model = si.NarxModel(modes, 0.05 * np.eye(n_outputs), make_sticky_transition(n_modes, 0.98))
    u = rng.standard_normal(n_samples)
    simulation = model.simulate(u=u, seed=FIRST_SEED)
    return Problem(
        model, simulation.y, u, simulation.modes, {"n_modes": n_modes, "lags": 2} | settings
    )


def add_gaps(problem):
    problem.y[np.random.default_rng(FIRST_SEED).random(problem.y.shape) < 0.05] = np.nan
    return problem


def split_into_records(problem, n_records=1000):
    parts = (np.split(each, n_records) for each in (problem.y, problem.u, problem.modes))
    return Problem(problem.model, *parts, problem.settings)


def add_options(problem, **options):
    problem.settings |= options
    return problem


def list_narx_cases():
    for n in (200, 2000, 20_000, 200_000, 10**6):
        yield f"{n:,} samples, 28 candidates", lambda n=n: simulate_random_arx(n, lags=3, degree=2)
    for n in (3, 6, 10):
        yield f"{n} modes", lambda n=n: simulate_random_arx(10_000, n)
    for n in (3, 10, 30):
        yield f"{n} outputs", lambda n=n: simulate_random_arx(n_outputs=n)
    for count, lags, degree in ((10, 0, 1), (165, 4, 3), (1771, 10, 3)):
        settings = {"lags": lags or 1, "input_lags": lags or 8, "degree": degree}
        yield f"{count:,} candidates", lambda s=settings: simulate_random_arx(5000, **s)
    yield "1,000 records of 50 samples", lambda: split_into_records(simulate_random_arx(50_000))
    yield "5% gaps", lambda: add_gaps(simulate_random_arx())
    cyclic = np.eye(4) + np.roll(np.eye(4), 1, 1)
    for name, value in {
        "select": False,
        "shared": ["y[t-2]"],
        "shared_noise": True,
        "noise": "student",
        "switch_on": ["u[t-1]"],
        "labels": np.where(np.arange(2000) % 50, -1, np.arange(2000) // 100 % 4),
        "allowed_transitions": cyclic,
        "initial_probs": "learn",
        "n_modes": range(1, 7),
    }.items():
        yield (
            f"example 2, {name}",
            lambda o={name: value}: add_options(simulate_example_2(FIRST_SEED), **o),
        )


def list_state_space_cases():
    def bind_sizes(**sizes):
        return lambda: simulate_random_state_space(FIRST_SEED, **sizes)

    for n in (200, 2000, 20_000, 200_000, 10**6):
        yield f"{n:,} samples", bind_sizes(n_samples=n, n_modes=2)
    for n in (3, 6, 10):
        yield f"{n} modes", bind_sizes(n_samples=10_000, n_modes=n)
    for n in (1, 4, 10, 20):
        yield f"{n} states", bind_sizes(n_modes=2, n_states=n)
    for n in (3, 10, 30):
        yield f"{n} outputs", bind_sizes(n_modes=2, n_outputs=n)
    yield (
        "1,000 records of 50 samples",
        lambda: split_into_records(bind_sizes(n_samples=50_000, n_modes=2)()),
    )
    yield "5% gaps", lambda: add_gaps(bind_sizes(n_modes=2)())


def format_flags(settings):
    """The command line's form of a fit's keywords."""
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif name == "labels":
            yield "--labels=labels"
        elif name == "allowed_transitions":
            yield f"--{flag}=" + "/".join("".join(map(str, row)) for row in value.astype(int))
        else:
            listed = value if isinstance(value, list | range) else [value]
            yield f"--{flag}=" + ",".join(map(str, listed))


def time_commands(problem):
    """The times of `switchid fit` and `switchid apply`."""
    records = zip(problem.y, problem.u) if isinstance(problem.y, list) else [(problem.y, problem.u)]
    with tempfile.TemporaryDirectory() as directory:
        files = []
        for y, u in records:
            table = pd.DataFrame(y, columns=problem.model.outputs).assign(u=u.ravel())
            files.append(f"{directory}/{len(files)}.csv")
            table.assign(labels=problem.settings.get("labels", -1)).to_csv(files[-1], index=False)
        outputs = [f"--output={name}" for name in problem.model.outputs]
        fit = (
            "fit",
            *files,
            *outputs,
            "--input=u",
            *format_flags(problem.settings),
            f"--out={directory}/run",
        )
        apply = "apply", f"{directory}/run/model.json", *files, f"--out={directory}/modes.csv"
        row = {}
        for command in (fit, apply):
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
                status, row[f"switchid {command[0]}"] = time_call(lambda c=command: switchid(c))
            assert status == 0, errors.getvalue()
    return row


def time_case(call, problem):
    y, u = problem.y, problem.u
    fit, elapsed = time_call(lambda: call(y, u=u, **problem.settings, progress=False))
    model, row = fit.model, {"fit": elapsed}
    for name in ("log_likelihood", "filter", "smooth", "decode"):
        row[name] = time_call(lambda name=name: getattr(model, name)(y, u=u))[1]
    inputs = np.concatenate(u) if isinstance(u, list) else u
    simulation, row["simulate"] = time_call(lambda: model.simulate(u=inputs))
    row["forecast"] = time_call(
        lambda: model.forecast(simulation.y, u=inputs, future_u=inputs[:100])
    )[1]
    row["errors"] = time_call(lambda: fit.standard_errors)[1]
    trace, tensors = poutine.trace(model).get_trace, map(torch.from_numpy, (inputs, simulation.y))
    row["pyro"] = time_call(lambda: trace(*tensors).log_prob_sum())[1]
    row |= time_commands(problem)
    smoothed = problem.model.smooth(y, u=u)
    best = [each.modes for each in smoothed] if isinstance(y, list) else smoothed.modes
    ours, truth = (si.metrics.mode_accuracy(problem.modes, each) for each in (fit.modes, best))
    return row | {"right": ours - truth}


def main(arguments=None):
    families = {
        "narx": (si.fit_narx, list_narx_cases),
        "state-space": (si.fit_state_space, list_state_space_cases),
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument("--family", choices=families)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    for family in [options.family] if options.family else families:
        call, cases = families[family]
        chosen = [(name, make) for name, make in cases() if options.only in name]
        for number, (name, make) in enumerate(chosen):
            with warnings.catch_warnings(action="ignore"):
                row = time_case(call, make())
                if row["fit"] < 15:  # again, since the first may have compiled
                    row = time_case(call, make())
            if number == 0:
                print(f"{family:32}", *(f"{column:>8}" for column in row))
            cells = (f"{value:{max(len(column), 8)}.3f}" for column, value in row.items())
            print(f"{name:32}", *cells, flush=True)


if __name__ == "__main__":
    main()
