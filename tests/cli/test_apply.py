import numpy as np
import pandas as pd
import pytest

import switchid as si

from .commands import read_modes


def test_apply_scores_one_step_and_in_free_run(run_command, frame, saved_model):
    frame.rename(columns={"level": "height"}).to_csv("new.csv", index=False)
    arguments = "apply model.json new.csv --output height --free-run 550 --out out/modes.csv"
    out = run_command(*arguments.split()).out
    y, u = frame["level"], frame["pump"]
    free_run_mean = saved_model.forecast(y[:550], u=u[:550], future_u=u[550:]).mean
    errors = saved_model.filter(y, u=u).residuals
    assert f"Log-likelihood: {saved_model.log_likelihood(y, u=u):.4f}" in out
    assert f"One-step RMSE of level: {np.sqrt(np.mean(errors**2)):.6g}" in out
    assert f"Free-run RMSE of level: {np.sqrt(np.mean((y - free_run_mean) ** 2)):.6g}" in out
    modes = read_modes("out/modes.csv")
    np.testing.assert_allclose(modes["free_run_level"], free_run_mean.reindex(y.index))
    np.testing.assert_array_equal(modes["mode"], saved_model.smooth(y, u=u).modes)


def test_apply_returns_no_transition_of_probability_zero(run_command):
    cycle = [[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]]
    si.NarxModel([{"1": 0.0}, {"1": 1.0}, {"1": 2.0}], 4.0, cycle).save("model.json")
    np.savetxt("y.txt", np.random.default_rng(0).normal(1, 2, 300), header="y")
    run_command("apply", "model.json", "y.txt", "--out", "modes.csv")
    assert set(np.diff(read_modes("modes.csv")["mode"]) % 3) == {0, 1}


@pytest.mark.parametrize("direction", [1, -1])
def test_free_run_follows_time_order_across_gaps(run_command, direction):
    # One mode has the closed form y[t] = 0.5 y[t-1] + u[t-1], and a ramp interpolates exactly.
    si.NarxModel([{"y[t-1]": 0.5, "u[t-1]": 1.0}], 0.01, [[1.0]]).save("model.json")
    u, y = np.arange(30) / 10, np.ones(30)
    for t in range(1, 30):
        y[t] = 0.5 * y[t - 1] + u[t - 1]
    rows = np.delete(np.arange(30), [1, 12, 13])[::direction]
    pd.DataFrame({"time": rows, "u": u[rows], "y": y[rows]}).to_csv("new.csv", index=False)
    run_command("apply", "model.json", "new.csv", "--free-run", 3, "--out", "modes.csv")
    expected = np.where(rows > 3, y[rows], np.nan)
    np.testing.assert_allclose(read_modes("modes.csv")["free_run_y"], expected)


def test_deterministic_free_run_equals_predict_free_run(run_command, frame, saved_model):
    frame.to_csv("new.csv")
    run_command(
        *[
            "apply",
            "model.json",
            "new.csv",
            "--free-run",
            "550",
            "--deterministic",
            "--out",
            "modes.csv",
        ]
    )
    y, u = frame["level"], frame["pump"]
    expected = saved_model.predict_free_run(u[550:], history=(y[:550], u[:550]))
    np.testing.assert_allclose(read_modes("modes.csv")["free_run_level"][550:], expected, atol=1e-5)


def test_free_run_reports_interpolated_inputs(run_command, frame, saved_model):
    frame.loc[[570, 571], "pump"] = np.nan
    frame.to_csv("new.csv", index=False)
    captured = run_command("apply", "model.json", "new.csv", "--free-run", 550)
    assert "interpolates the inputs of 2 samples" in captured.err
