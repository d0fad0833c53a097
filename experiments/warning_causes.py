"""The confusion table of the true cause of a misfit against the warning of the fit.

    python experiments/warning_causes.py --seeds 100 --out runs/warnings [--cases NAME ...]

A case of `support.faults` is a random plant with one known omission. The cases of
`support.misspecified` are fitted with ``n_modes=range(1, 5)``. The others are data from the fitted
model itself, on which any warning about a misfit is false.
"""

import warnings

import pandas as pd
from support import problems, sweep
from support.faults import FAULTS, MISFIT_CODES
from support.misspecified import RECORDINGS
from support.plants import PLANTS

import switchid as si

# No threshold was tuned on the seeds from here on.
FIRST_SEED = 9000
WELL_SPECIFIED = PLANTS | {
    "example_1": problems.simulate_example_1,
    "example_2": problems.simulate_example_2,
    "hard_narx": problems.simulate_hard_narx,
    "random_modes_state_space": problems.simulate_random_state_space,
}
CASES = [*FAULTS, *(f"range_{name}" for name in RECORDINGS), *WELL_SPECIFIED]


def simulate_case(case, seed):
    """Return the outputs, and the keyword arguments of the fit."""
    if case in FAULTS:
        return FAULTS[case](seed)
    if case in WELL_SPECIFIED:
        problem = WELL_SPECIFIED[case](seed)
        return problem.y, {"u": problem.u} | problem.settings
    recording = RECORDINGS[case.removeprefix("range_")](seed)
    return recording.y, {"u": recording.u, "n_modes": range(1, 5)}


def run_trial(case, seed):
    y, arguments = simulate_case(case, seed)
    fit_model = si.fit_state_space if "n_states" in arguments else si.fit_narx
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit_model(y, **arguments, seed=seed, progress=False)
    codes = [getattr(each.message, "code", None) for each in caught]
    return {"warning": next((str(code) for code in codes if code in MISFIT_CODES), "none")}


def main(arguments=None):
    parser = sweep.build_parser(__doc__, seeds=100)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    options = parser.parse_args(arguments)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    results = sweep.run_sweep(run_trial, sweep.build_grid(case=options.cases, seed=seeds), options)
    table = pd.crosstab(results["case"], results["warning"]).loc[options.cases]
    sweep.save_table(table, options.out / "confusion")


if __name__ == "__main__":
    main()
