"""Held-out one-step errors of state-space fits to public data, with one mode as the baseline.

    python experiments/state_space_real_data.py --data DIR

DIR holds cascaded-tanks/{train,test}.csv (Schoukens, Mattsson, Wigren and Noel, 2016) and
honeybee/sequence{1..6}.csv (Oh, Rehg, Balch and Dellaert, 2008).
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import switchid as si

# The first samples of a held-out record initialize the filter, and are not scored.
WARMUP_LENGTH = 50


def compute_scores(model, y, u=None, start=WARMUP_LENGTH):
    filtered = model.filter(y, u=u, n_particles=128)
    return {
        "rmse": np.sqrt(np.mean(np.square(np.asarray(filtered.residuals)[start:]))),
        "nats_per_sample": np.asarray(filtered.log_likelihoods)[start:].mean(),
    }


def evaluate_tanks(data_directory):
    train, test = (pd.read_csv(data_directory / f"{name}.csv") for name in ("train", "test"))
    rows = {}
    for n_modes in (1, 2, 3):
        fit = si.fit_state_space(train["y"], u=train["u"], n_modes=n_modes, progress=False)
        rows[n_modes] = compute_scores(fit.model, test["y"], test["u"]) | {"bic": fit.bic}
    return pd.DataFrame(rows).T.rename_axis("modes")


def evaluate_honeybee(data_directory):
    """Each dance is fitted on its first 70%, without labels, and scored on the rest."""
    rows = {}
    for number in range(1, 7):
        dance = pd.read_csv(data_directory / f"sequence{number}.csv")
        position = dance[["x", "y"]]
        position = (position - position.mean()) / position.std()
        y = position.assign(cos=np.cos(dance["theta"]), sin=np.sin(dance["theta"]))
        train_length = int(0.7 * len(y))
        for n_modes in (1, 3):
            fit = si.fit_state_space(y[:train_length], n_modes=n_modes, n_states=4, progress=False)
            accuracy = si.metrics.mode_accuracy(dance["mode"][:train_length], fit.modes)
            rows[n_modes, number] = compute_scores(fit.model, y, start=train_length) | {
                "mode_accuracy": accuracy
            }
    return pd.DataFrame(rows).T.rename_axis(["modes", "dance"]).sort_index()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data
    warnings.simplefilter("ignore", si.FitWarning)
    print("Cascaded tanks, 2 states", evaluate_tanks(data / "cascaded-tanks").round(4), sep="\n")
    dances = evaluate_honeybee(data / "honeybee")
    print(
        "\nHoneybee, 4 states", dances.round(4), dances.groupby("modes").mean().round(4), sep="\n"
    )


if __name__ == "__main__":
    main()
