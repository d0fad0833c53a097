import re

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_demo_recovers_both_systems_and_prints_a_valid_command(run_command):
    out = run_command("demo").out
    true, found = (re.findall(f"{word} +(.*)", out) for word in ("   true", "   found"))
    assert len(true) == len(found) == 4
    number = r"\d\.\d+"
    for truth, estimate in zip(true, found):
        assert re.sub(number, "", estimate) == re.sub(number, "", truth)
        values = [list(map(float, re.findall(number, text))) for text in (truth, estimate)]
        np.testing.assert_allclose(*values, atol=0.06)
    for directory in ("runs/demo-narx", "runs/demo-linear"):
        assert "log_likelihood" in EventAccumulator(directory).Reload().Tags()["scalars"]
    assert "with 2 modes" in run_command(*out.rpartition("switchid ")[2].split()).out
