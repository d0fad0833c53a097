"""Each model in models/ runs as a script, and recovers the parameters of its simulation."""

import runpy
from pathlib import Path

import pytest
import torch

SCRIPTS = sorted((Path(__file__).parents[2] / "models").glob("*.py"))


# The friction example hides the direction of motion, which its velocity input determines.
@pytest.mark.filterwarnings("error::UserWarning", "ignore:The switches depend on u0")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_script_recovers_the_true_parameters(script, pyro_sandbox):
    torch.set_default_dtype(torch.float32)
    namespace = runpy.run_path(str(script), run_name="__main__")
    fit = namespace["fit"]
    assert fit.converged
    for name, value in namespace["TRUTH"].items():
        truth, errors = torch.tensor(value), fit.standard_errors[name]
        assert ((fit.params[name] - truth).abs() < 4 * errors).all()
        assert (errors < 0.3 * truth.abs()).all()
