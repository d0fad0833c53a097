"""Run one function on many cases, on joblib or a Dask cluster, and keep what has finished.

    def trial(method, seed):
        return {"accuracy": 0.97, "curves": {"cost": [3.0, 2.1]}}

    options = sweep.build_parser(__doc__, seeds=100).parse_args()
    cases = sweep.build_grid(method=["a", "b"], seed=range(options.seeds))
    results = sweep.run_sweep(trial, cases, options)
    sweep.save_table(results.groupby("method").accuracy.mean(), options.out / "table")

A case is a dict of numbers and strings, and a trial takes all its randomness from it. The trial
returns a dict of numbers, strings and lists. In TensorBoard, the case becomes the HParams, the
numbers become the scores, and each list in "curves" becomes a curve.

Only the calling process writes, so workers need no shared disk.
"""

import argparse
import itertools
import json
import shutil
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote

import joblib
import pandas as pd
import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from threadpoolctl import threadpool_limits
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


def parse_positive(text):
    """An argument that is a whole number from 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def build_parser(description, seeds):
    """The options of every sweep. A script may add its own."""
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = options.add_argument
    add(
        "--seeds",
        type=parse_positive,
        default=seeds,
        help="runs of each case (default %(default)s)",
    )
    add("--out", type=Path, required=True, help="the output directory; a sweep in it resumes")
    add("--workers", type=parse_positive, default=1, help="local processes (default 1)")
    add("--scheduler", metavar="ADDRESS", help="a Dask cluster to run on instead")
    return options


def build_grid(**axes):
    """Every combination of the axes' values, with the last axis varying fastest."""
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())]


def run_sweep(trial, cases, options):
    """A DataFrame with a row for each case: its settings, and what ``trial(**case)`` returned.

    A case is run only if `options.out` lacks its result. That result counts for the same trial
    with the same `functools.partial` arguments. Changes to the code go unnoticed.
    """
    directory, stamp = options.out / "results", _hash_trial(trial)
    directory.mkdir(parents=True, exist_ok=True)
    files = {_format_case(case): case for case in cases}
    pending = [
        case for name, case in files.items() if _read_result(directory, name).get("stamp") != stamp
    ]
    if pending:
        with _open_backend(options):
            parallel = joblib.Parallel(return_as="generator_unordered", batch_size=1)
            finished = parallel(joblib.delayed(_run_on_one_thread)(trial, case) for case in pending)
            kept = len(files) - len(pending)
            for case, result in tqdm(finished, total=len(files), initial=kept, disable=None):
                _log_result(options.out / "logs" / _format_case(case), case, result)
                _write_result(directory, _format_case(case), {"stamp": stamp, "result": result})
    return pd.DataFrame(
        [case | _read_result(directory, _format_case(case))["result"] for case in cases]
    )


def save_table(table, path):
    """Print a table, and write it in full to `path` with the suffix .csv."""
    table.to_csv(path.with_suffix(".csv"))
    print(f"{path.name}\n{table.to_string(float_format='{:.4g}'.format)}\n")


def _format_case(case):
    return ",".join(f"{key}={quote(str(value), safe=' +')}" for key, value in case.items())


def _hash_trial(trial):
    bound = partial(trial)
    return joblib.hash((bound.func.__name__, bound.args, bound.keywords))


def _read_result(directory, name):
    path = directory / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _write_result(directory, name, content):
    """Write a result atomically."""
    temporary = directory / f"{name}.draft"
    temporary.write_text(json.dumps(content))
    temporary.replace(directory / f"{name}.json")


def _run_on_one_thread(trial, case):
    """The number of threads can change a sum's rounding, and it would inflate CPU times."""
    n_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            result = trial(**case)
    finally:
        torch.set_num_threads(n_threads)
    return case, json.loads(json.dumps(result, default=lambda array: array.tolist()))


def _log_result(directory, case, result):
    if directory.exists():
        shutil.rmtree(directory)
    with SummaryWriter(directory) as writer:
        settings = hparams_pb(case, trial_id="")  # an empty id names the row after its run
        writer.file_writer.add_summary(Summary.FromString(settings.SerializeToString()))
        for name, value in result.items():
            if isinstance(value, int | float):
                writer.add_scalar(name, value, 0)
        for name, values in result.get("curves", {}).items():
            for step, value in enumerate(values):
                writer.add_scalar(f"trace/{name}", value, step)  # HParams sorts these late


@contextmanager
def _open_backend(options):
    if options.scheduler is None:
        with joblib.parallel_config("loky", n_jobs=options.workers):
            yield
        return
    from distributed import Client

    with Client(options.scheduler) as client, tempfile.TemporaryDirectory() as temporary:
        client.wait_for_workers(1)
        if max(client.nthreads().values()) > 1:
            raise SystemExit(
                "Start the Dask workers with --nthreads 1: fits in one process would share "
                "Pyro's handlers and the CPU clock."
            )
        archive = Path(temporary) / "experiments"
        client.upload_file(shutil.make_archive(archive, "zip", Path(__file__).parents[1]))
        with joblib.parallel_config("dask", n_jobs=-1):
            yield
