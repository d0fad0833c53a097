"""How often a range of modes finds the true number when the plant is not a default model.

    python experiments/plant_mode_count.py --seeds 100 --out runs/mode-count [--plants NAME ...]

Each fit has ``n_modes=range(1, 5)`` and no other argument. A plant with sensor noise is fitted by
`fit_state_space`, which is also told the number of states. Every failure is listed.
"""

import time
import warnings

from support.misspecified import RECORDINGS
from support.plant_study import run_plant_study

import switchid as si


def run_trial(plant, seed):
    recording = RECORDINGS[plant](seed)
    arguments = {"u": recording.u, "n_modes": range(1, 5), "seed": seed, "progress": False}
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=si.FitWarning):
        if recording.n_states is None:
            model = si.fit_narx(recording.y, **arguments).model
        else:
            model = si.fit_state_space(recording.y, n_states=recording.n_states, **arguments).model
    return {
        "success": 100.0 * (model.n_modes == recording.n_modes and recording.check_model(model)),
        "modes": model.n_modes,
        "seconds": time.process_time() - start,
    }


if __name__ == "__main__":
    run_plant_study(__doc__, RECORDINGS, run_trial)
