"""Speed of the state-space family, as ratios to peers that run in the same process.

    OMP_NUM_THREADS=1 python experiments/benchmarks/state_space.py

Times are processor time, warm, on one thread. The dynamax row needs dynamax installed.
"""

import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from filterpy.kalman import IMMEstimator, KalmanFilter
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

import switchid as si

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.problems import simulate_random_state_space
from support.timing import FIRST_SEED, measure_median_seconds


def get_matrices(model, mode=0):
    return (getattr(model, name)[mode].numpy() for name in "ABCDQR")


def build_statsmodels_smoother(problem):
    """A pass of statsmodels' smoother over the problem's record, with its first mode."""
    A, B, C, D, Q, R = get_matrices(problem.model)
    peer = KalmanSmoother(len(R), len(A))
    peer.bind(problem.y.reshape(len(problem.u), -1).copy())
    peer["design"], peer["obs_cov"], peer["selection"] = C, R, np.eye(len(A))
    peer["transition"], peer["state_cov"] = A, Q
    peer["state_intercept"], peer["obs_intercept"] = B @ problem.u.T, D @ problem.u.T
    peer.initialize_known(np.zeros(len(A)), np.eye(len(A)))
    return peer.smooth


def time_one_mode_smoother(n_states, covs):
    problem = simulate_random_state_space(FIRST_SEED, 100_000, 1, n_states)

    def smooth():
        smoothed = problem.model.smooth(problem.y, u=problem.u)
        return smoothed.state_covs if covs else smoothed.states

    return measure_median_seconds(smooth, build_statsmodels_smoother(problem))


def time_particle_filter():
    import jax
    from dynamax.slds import inference

    jax.config.update("jax_enable_x64", True)
    problem = simulate_random_state_space(FIRST_SEED, 10_000)
    model, n_modes = problem.model, problem.model.n_modes
    A, B, C, D, Q, R, P = (
        jax.numpy.asarray(getattr(model, n).numpy()) for n in [*"ABCDQR", "transition"]
    )
    zero, start = jax.numpy.zeros((n_modes, 2)), jax.numpy.stack(n_modes * [np.eye(2)])
    parameters = inference.ParamsSLDS(
        inference.DiscreteParamsSLDS(P.mean(0), P, P),
        inference.LGParamsSLDS(zero, start, A, Q, zero, B, C, R, zero[:, :1], D),
    )
    y, u, key = (
        jax.numpy.asarray(problem.y[:, None]),
        jax.numpy.asarray(problem.u),
        jax.random.PRNGKey(0),
    )
    peer = jax.jit(lambda y, u: inference.rbpfilter_optimal(10, parameters, y, key, u))
    return measure_median_seconds(
        lambda: model.filter(problem.y, u=problem.u, n_particles=10),
        lambda: jax.block_until_ready(peer(y, u)),
    )


def time_fits(n_systems=10):
    """The mean times of a SAEM iteration, a default fit, a fit of fixed form, and a pass."""
    rows = []
    for seed in range(FIRST_SEED - 1, FIRST_SEED + n_systems):
        problem = simulate_random_state_space(seed)
        settings = {"u": problem.u, "progress": False, **problem.settings}
        start = time.process_time()
        si.fit_state_space(problem.y, **settings)
        whole = time.process_time() - start
        settings |= {"shared": [], "diagonal": [], "switch_on": []}
        start = time.process_time()
        si.fit_state_space(problem.y, **settings)
        fixed, stamps = time.process_time() - start, []
        fit = si.fit_state_space(
            problem.y, **settings, callback=lambda *_, log=stamps: log.append(time.process_time())
        )
        n_steps = fit.history["step_size"].count()
        iteration = (stamps[-1] - stamps[-n_steps - 1]) / n_steps
        rows.append(
            (iteration, whole, fixed, *measure_median_seconds(build_statsmodels_smoother(problem)))
        )
    return np.mean(rows[1:], axis=0)


def time_stream_update(n_samples=2000):
    problem = simulate_random_state_space(FIRST_SEED, n_samples)
    model, filters = problem.model, []
    for mode in range(model.n_modes):
        each = KalmanFilter(2, 1, 1)
        each.F, each.B, each.H, _, each.Q, each.R = get_matrices(model, mode)
        filters.append(each)
    peer = IMMEstimator(filters, np.ones(model.n_modes), model.transition.numpy())
    stream, rows = model.stream(), list(zip(problem.y.tolist(), problem.u[:, 0].tolist()))

    def run_ours():
        for y, u in rows:
            stream.update(y, u=u)

    def run_peer():
        for y, u in rows:
            peer.predict(np.array([[u]]))
            peer.update(y)

    return measure_median_seconds(run_ours, run_peer, repeats=3) / n_samples


def main():
    torch.set_num_threads(1)
    iteration, whole, fixed, one_pass = time_fits()
    rows = {
        "SAEM iteration / statsmodels pass": (iteration, one_pass),
        "default fit / 400 passes": (whole, 400 * one_pass),
        "fit of fixed form / 400 passes": (fixed, 400 * one_pass),
        "stream update / filterpy IMM": time_stream_update(),
    }
    for n_states in (2, 8):
        for covs in (False, True):
            name = f"smooth, {n_states} states{', with state_covs' * covs} / statsmodels"
            rows[name] = time_one_mode_smoother(n_states, covs)
    if find_spec("dynamax"):
        rows["filter, 10 particles / dynamax"] = time_particle_filter()
    table = 1e3 * pd.DataFrame(rows, index=["ours, ms", "peer, ms"]).T
    table["times faster"] = table["peer, ms"] / table["ours, ms"]
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
