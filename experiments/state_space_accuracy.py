"""The accuracy of default state-space fits on random systems.

    python experiments/state_space_accuracy.py --seeds 100 --out runs/state-space
    python experiments/state_space_accuracy.py --states 4 --signals 2 --out runs/state-space-4
    python experiments/state_space_accuracy.py --modes 1 2 3 4 --out runs/state-space-range

Each fit uses 2,000 samples, and is scored on the 4,000 that follow.
"""

import time
import warnings
from functools import partial

from support import sweep
from support.problems import simulate_random_state_space

import switchid as si

FIRST_SEED = 100  # the defaults were chosen on seeds from 1000
TRAIN_LENGTH, TEST_LENGTH = 2000, 4000
MAX_LOSS = 0.03  # nats per sample
SCORING_PARTICLES = 128


def run_trial(true_modes, n_states, n_signals, choices, seed):
    warnings.simplefilter("ignore", si.FitWarning)
    sizes = true_modes, n_states, n_signals, n_signals
    train, test = simulate_random_state_space(
        seed, TRAIN_LENGTH + TEST_LENGTH, *sizes
    ).split_samples(TRAIN_LENGTH)
    settings = train.settings | {"n_modes": choices or true_modes}
    start = time.process_time()
    fit = si.fit_state_space(train.y, u=train.u, progress=False, **settings)
    seconds = time.process_time() - start
    true, fitted = (
        model.log_likelihood(test.y, u=test.u, n_particles=SCORING_PARTICLES)
        for model in (train.model, fit.model)
    )
    has_true_size = fit.model.n_modes == true_modes
    return {
        "seed": seed,
        "held_out_loss": (true - fitted) / TEST_LENGTH,
        "mode_accuracy": si.metrics.mode_accuracy(train.modes, fit.modes),
        "true_mode_accuracy": train.compute_true_accuracy(),
        "h2_error": si.metrics.h2_error(train.model, fit.model).mean() if has_true_size else None,
        "n_modes": fit.model.n_modes,
        "converged": fit.converged,
        "seconds": seconds,
    }


def main():
    parser = sweep.build_parser(__doc__, seeds=100)
    parser.add_argument("--states", type=sweep.parse_positive, default=2)
    parser.add_argument(
        "--signals", type=sweep.parse_positive, default=1, help="inputs, and outputs"
    )
    parser.add_argument("--true-modes", type=sweep.parse_positive, default=3)
    parser.add_argument("--modes", type=int, nargs="+", help="the numbers of modes to choose from")
    options = parser.parse_args()
    sizes = options.true_modes, options.states, options.signals, options.modes
    cases = sweep.build_grid(seed=range(FIRST_SEED, FIRST_SEED + options.seeds))
    trials = (
        sweep.run_sweep(partial(run_trial, *sizes), cases, options).set_index("seed").astype(float)
    )
    sweep.save_table(trials.quantile([0.05, 0.5, 0.95, 1]), options.out / "quantiles")
    counts = {
        f"within {MAX_LOSS} nats per sample of the true model": trials["held_out_loss"] < MAX_LOSS,
        "with the true number of modes": trials["n_modes"] == options.true_modes,
        "converged": trials["converged"],
    }
    for name, is_met in counts.items():
        print(f"{is_met.sum()} of {len(trials)} {name}")


if __name__ == "__main__":
    main()
