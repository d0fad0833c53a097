"""Model files of format version 1, written by release 0.1.0, load with the same likelihood."""

import json
from pathlib import Path

import pandas as pd
import pytest

import switchid as si
from tests.support.saved_models import FUNCTIONS

DIRECTORY = Path(__file__).parents[1] / "data" / "model_format_1"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


def read_record(name):
    case = EXPECTED[name]
    table = pd.read_csv(DIRECTORY / "record.csv", dtype=str).astype(float)
    y, u = (table[case[role]] for role in ("outputs", "inputs"))
    if not case["named"]:
        y, u = y.to_numpy(), u.to_numpy()
    return y, u if case["inputs"] else None


@pytest.mark.parametrize("name", EXPECTED)
def test_released_file_has_its_recorded_log_likelihood(name):
    model = si.load(DIRECTORY / f"{name}.json", model=FUNCTIONS.get(name))
    y, u = read_record(name)
    # 64 particles enumerate the mode sequences of 6 samples, so this value is exact.
    prefix = model.log_likelihood(y[:6], u=None if u is None else u[:6], n_particles=64)
    assert prefix == pytest.approx(EXPECTED[name]["prefix_log_likelihood"], rel=1e-9)
    assert model.log_likelihood(y, u=u) == pytest.approx(EXPECTED[name]["log_likelihood"], rel=1e-9)


@pytest.mark.parametrize("name", EXPECTED)
def test_saving_a_released_file_again_preserves_every_field(name, tmp_path):
    path = DIRECTORY / f"{name}.json"
    si.load(path, model=FUNCTIONS.get(name)).save(tmp_path / "copy.json")
    released, copy = (json.loads(each.read_text()) for each in (path, tmp_path / "copy.json"))
    assert copy["family"] == released["family"]
    assert {key: copy["fields"][key] for key in released["fields"]} == released["fields"]


def test_version_1_file_is_saved_as_version_2_without_components(tmp_path):
    si.load(DIRECTORY / "narx.json").save(tmp_path / "copy.json")
    copy = json.loads((tmp_path / "copy.json").read_text())
    assert (copy["version"], copy["components"]) == (2, {})
