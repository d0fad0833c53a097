"""Free-run error on the cascaded tanks (Schoukens, Mattsson, Wigren and Noel, 2016).

    python experiments/cascaded_tanks.py --data DIR [--figure FILE] [--training-only]

DIR holds train.csv and test.csv, with the pump's voltage `u` and the lower tank's level `y`.

Every setting is chosen on the training record: each of four segments is held out in turn and
simulated by a fit to the rest. The test record is read only after that. Its first 50 samples start
the free run, and the others are scored. Two simpler families, chosen in the same way, show what
the overflow mode and the upper tank each add.
"""

import argparse
import warnings
from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import switchid as si

HISTORY_LENGTH = 50
SENSOR_LIMIT = 9.99
FOLD_COUNT = 4
N_FIRST_FLOWS = 17
PUBLISHED = {"ARX": 0.682, "polynomial NARX": 0.417}  # Champneys et al. (2024)


class Candidate(NamedTuple):
    """`tank` is the upper tank's (area, brim), or None to leave it out."""

    n_modes: int
    tank: tuple | None
    terms: list
    switch_on: list | None = None

    def compute_inputs(self, record, first_flow):
        return (
            simulate_upper_tank(record["u"], *self.tank, first_flow) if self.tank else record[["u"]]
        )

    def fit(self, level, record):
        is_full = np.where(level.isna(), -1, level >= SENSOR_LIMIT)
        return si.fit_narx(
            level,
            u=self.compute_inputs(record, record["u"].mean()),
            n_modes=self.n_modes,
            terms=["1", *self.terms],
            labels=is_full if self.n_modes == 2 else None,
            switch_on=self.switch_on,
            progress=False,
        )

    def predict_free_run(self, model, record, n_samples=1000):
        """From the first samples, which also tell how full the upper tank is at first."""
        head = record[:HISTORY_LENGTH]
        first_flow = self.tank and max(
            np.linspace(0, self.tank[1], N_FIRST_FLOWS),
            key=lambda flow: model.log_likelihood(head["y"], u=self.compute_inputs(head, flow)),
        )
        inputs = self.compute_inputs(record, first_flow)
        return model.forecast(
            head["y"],
            u=inputs[:HISTORY_LENGTH],
            future_u=inputs[HISTORY_LENGTH:],
            n_samples=n_samples,
        )


def simulate_upper_tank(pump, area, brim, first_flow):
    """What drains and what spills from the unmeasured upper tank, in units of the pump's flow.

    The drain follows Torricelli's law. `brim` is the steady flow that just fills the tank.
    """
    depth, flows = first_flow**2, []
    for inflow in pump:
        depth = max(depth + (inflow - depth**0.5) / area, 0.0)
        spill, depth = area * max(depth - brim**2, 0.0), min(depth, brim**2)
        flows.append((depth**0.5, spill))
    return pd.DataFrame(flows, index=pump.index, columns=["drain", "spill"])


def list_candidates():
    levels = ["y[t-1]"], ["y[t-1]", "y[t-1]^2"], ["y[t-1]", "y[t-2]", "y[t-1]^2"]
    tanks = product((3, 4, 6, 8, 10), (3.1, 3.2, 3.3, 3.5, 3.7))
    with_tank = [
        (tank, [*own, f"drain[t-{delay}]", f"spill[t-{delay}]"])
        for tank, own, delay in product(tanks, levels, (1, 2))
    ]
    pump_lags = [
        [f"u[t-{lag}]" for lag in range(1, last, step)]
        for last, step in product((4, 8, 16, 32, 48), (1, 3))
    ]
    return {
        "two modes, upper tank": [
            Candidate(2, *each, ["y[t-1]", "drain[t-1]"]) for each in with_tank
        ],
        "one mode, upper tank": [Candidate(1, *each) for each in with_tank],
        "two modes, pump alone": [
            Candidate(2, None, [*own, *lags], ["y[t-1]", lags[-1]])
            for own, lags in product(levels, pump_lags)
        ],
    }


def compute_rmse(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def compute_held_out_rmse(candidate, record):
    """The free-run error over segments that the fit did not see; infinite if one diverges."""
    errors = []
    for start, stop in pairwise(
        np.linspace(HISTORY_LENGTH, len(record), FOLD_COUNT + 1).astype(int)
    ):
        level = record["y"].copy()
        level[start:stop] = np.nan
        model = candidate.fit(level, record).model.to_point_estimate()
        try:
            run = candidate.predict_free_run(
                model, record[start - HISTORY_LENGTH : stop], n_samples=100
            )
        except si.InputError:
            return np.inf
        errors.extend(run.mean - record["y"][start:stop])
    return compute_rmse(errors)


def plot_free_run(record, run, path):
    figure, axes = plt.subplots(figsize=(8, 2.8), layout="constrained")
    axes.fill_between(run.mean.index, *run.interval(0.9), alpha=0.25, lw=0, label="90% interval")
    axes.plot(run.mean, label="free run")
    axes.plot(record["y"], color="black", lw=1, label="measured")
    axes.set(xlabel="sample of the test record (4 s each)", ylabel="level (V)", xmargin=0)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--figure", type=Path, help="where to draw the chosen model's free run")
    parser.add_argument("--training-only", action="store_true", help="leave the test record unread")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", si.FitWarning)

    train, chosen = pd.read_csv(arguments.data / "train.csv"), []
    for family, candidates in list_candidates().items():
        errors = [compute_held_out_rmse(candidate, train) for candidate in candidates]
        candidate = candidates[np.argmin(errors)]
        chosen.append((min(errors), family, candidate, candidate.fit(train["y"], train)))
        print(f"{family}: held-out RMSE {min(errors):.3f}, best of {len(candidates)}, {candidate}")
    chosen.sort(key=lambda each: each[0])
    print(f"\nChosen: {chosen[0][1]}\n{chosen[0][3]}\n")
    if arguments.training_only:
        return

    test = pd.read_csv(arguments.data / "test.csv")
    measured = test["y"][HISTORY_LENGTH:]
    for index, (_, family, candidate, fit) in enumerate(chosen):
        point_run = candidate.predict_free_run(fit.model.to_point_estimate(), test)
        run = candidate.predict_free_run(fit.model, test)
        inside = measured.between(*run.interval(0.9)).mean()
        print(
            f"{family}: test RMSE {compute_rmse(point_run.mean - measured):.3f}, "
            f"{compute_rmse(run.mean - measured):.3f} with parameter uncertainty, "
            f"{inside:.0%} in the 90% interval"
        )
        if arguments.figure and index == 0:
            plot_free_run(test, run, arguments.figure)
    print("Published:", ", ".join(f"{name} {value}" for name, value in PUBLISHED.items()))


if __name__ == "__main__":
    main()
