"""The command line of the scripts that fit named plants on many seeds and list every failure."""

from support import sweep

# No default was tuned on the seeds from here on.
FIRST_SEED = 9000


def run_plant_study(description, plant_names, run_trial, arguments=None):
    """Tabulate ``run_trial(plant, seed)``, whose result has "success" as 0 or 100."""
    parser = sweep.build_parser(description, seeds=100)
    parser.add_argument("--plants", nargs="+", choices=plant_names, default=list(plant_names))
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    options = parser.parse_args(arguments)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    cases = sweep.build_grid(plant=options.plants, seed=seeds)
    results = sweep.run_sweep(run_trial, cases, options)
    failures = results.query("success == 0").drop(columns="success")
    sweep.save_table(failures.set_index(["plant", "seed"]), options.out / "failures")
    means = results.drop(columns="seed").groupby("plant", sort=False).mean(numeric_only=True)
    sweep.save_table(means, options.out / "accuracy")
