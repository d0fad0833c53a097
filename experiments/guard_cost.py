"""What the search for guards costs: false guards on Markov data, and time.

    python experiments/guard_cost.py --seeds 100 --out runs/guard-cost [--plants NAME ...]

Each record is fitted by default and with constant transitions. A fit of a Markov plant succeeds if
it has no guard. A fit of a piecewise-affine plant (2,000 samples, 3 modes) succeeds if it has
guards and takes at most three times the CPU time of the constant fit. Every failure is listed.
"""

import time
import warnings
from functools import partial

from support import guarded_plants, plants, problems
from support.plant_study import run_plant_study

import switchid as si

MAX_TIME_RATIO = 3.0
PLANTS = {
    "example_1": problems.simulate_example_1,
    "example_2": problems.simulate_example_2,
    "setpoints": plants.simulate_setpoints,
    "levels": plants.simulate_levels,
    "unstable_mode": plants.simulate_unstable_mode,
    "bemporad": partial(guarded_plants.simulate_bemporad, sample_count=2000),
    "saturation": partial(guarded_plants.simulate_saturation, sample_count=2000),
}


def run_trial(plant, seed):
    problem, seconds = PLANTS[plant](seed), []
    for switch_on in (None, "auto"):
        start = time.process_time()
        with warnings.catch_warnings(action="ignore", category=si.FitWarning):
            fit = si.fit_narx(
                problem.y, u=problem.u, **problem.settings, switch_on=switch_on, progress=False
            )
        seconds.append(time.process_time() - start)
    has_guards, ratio = bool(fit.model.guards), seconds[1] / seconds[0]
    success = has_guards and ratio <= MAX_TIME_RATIO if problem.model.guards else not has_guards
    return {
        "success": 100.0 * success,
        "has_guards": 100.0 * has_guards,
        "constant_seconds": seconds[0],
        "default_seconds": seconds[1],
        "time_ratio": ratio,
    }


def main(arguments=None):
    run_plant_study(__doc__, PLANTS, run_trial, arguments)


if __name__ == "__main__":
    main()
