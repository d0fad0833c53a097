from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import problems

import switchid as si
from switchid.cli.main import main

USER_CODE = """
import signal, time
import pyro, pyro.distributions as dist, torch
from torch.distributions import constraints
import switchid as si

def gains(u, y=None):
    gain = pyro.param("gain", torch.tensor([0.0, 1.0]))
    P = pyro.param("P", torch.tensor([[0.9, 0.1], [0.1, 0.9]]), constraint=constraints.simplex)

    def emission(past_y, past_u):
        return dist.Normal(gain * past_u[..., 1, :], 0.3)

    chain = si.MarkovChain(P, duration=len(u))
    return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)

class Network(pyro.nn.PyroModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 2)

    def forward(self, u, y=None):
        chain = si.MarkovChain(torch.tensor([[0.9, 0.1], [0.1, 0.9]]), duration=len(u))
        emission = lambda past_y, past_u: dist.Normal(self.layer(past_u[..., 1, :]), 0.3)
        return pyro.sample("y", si.SwitchingRegression(chain, emission, u, lags=1), obs=y)

def broken(u, y=None):
    return undefined

def interrupt(iteration, model):
    if model.n_modes == 2 and iteration == 1:
        signal.raise_signal(signal.SIGINT)

def pause(iteration, model):
    print("paused", flush=True)
    time.sleep(600)

def pause_in_report(iteration, model):
    import switchid.reporting.html

    switchid.reporting.html.write_report = lambda *_: pause(iteration, model)
"""


@pytest.fixture
def frame(tmp_path, monkeypatch):
    """Write example 1 as data.csv, and USER_CODE as user.py, in a new working directory."""
    monkeypatch.chdir(tmp_path)
    problem = problems.simulate_example_1(0, 600)
    columns = {"t": np.arange(600) / 10, "pump": problem.u, "level": problem.y}
    frame = pd.DataFrame(columns | {"truth": problem.modes})
    frame.to_csv("data.csv", index=False)
    Path("user.py").write_text(USER_CODE)
    return frame


@pytest.fixture
def run_command(capsys, frame):
    """Run a command in this process, check its exit status, and return its output."""

    def run_command(*arguments, status=0):
        exit_status = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        assert exit_status == status, captured.err
        return captured

    return run_command


@pytest.fixture
def empty_report(monkeypatch):
    """Skip the figures of the report, which take longer than these fits."""
    monkeypatch.setattr("switchid.reporting.html.write_report", lambda _, path, __: path.touch())


@pytest.fixture
def saved_model(frame):
    """Write the true model as model.json."""
    model = si.NarxModel(
        [{"level[t-1]": -0.905, "pump[t-1]": 0.9}, {"level[t-1]^2": -0.4, "pump[t-1]": 0.5}],
        0.012,
        problems.make_sticky_transition(2, 0.975),
        outputs=["level"],
        inputs=["pump"],
    )
    model.save("model.json")
    return model
