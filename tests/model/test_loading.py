"""Format version 2: explicit field lists and family-independent components."""

import json
from dataclasses import dataclass

import pytest

import switchid as si
from switchid import loading
from switchid.model.components import ModelComponent
from tests.support.families import MODELS, each_model


@dataclass(frozen=True)
class Threshold(ModelComponent):
    value: float
    name = "threshold"

    def to_fields(self):
        return {"value": self.value}

    @classmethod
    def from_fields(cls, fields, model):
        return cls(fields["value"])


@each_model
def test_attaching_a_component_leaves_the_original_unchanged(model):
    copy = model.attach_component(Threshold(1.0)).attach_component(Threshold(2.0))
    assert copy.components == (Threshold(2.0),) and model.get_component(Threshold) is None


@each_model
def test_component_survives_save_and_load(model, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "COMPONENT_TYPES", (Threshold,))
    model.attach_component(Threshold(2.0)).save(tmp_path / "model.json")
    function = model.program.function if model.family == "custom" else None
    loaded = si.load(tmp_path / "model.json", model=function)
    assert loaded.get_component(Threshold) == Threshold(2.0)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda document: document.update(version=3), "version 3.*Upgrade"),
        (lambda document: document.update(family="other"), "unknown family 'other'"),
        (lambda document: document.update(components={"other": {}}), "unknown component 'other'"),
        (lambda document: document.update(components=[]), "'components' must"),
        (lambda document: document["fields"].pop("transition"), r"\['transition'\] are missing"),
        (lambda document: document["fields"].update(extra=1), r"\['extra'\] are not part"),
    ],
)
def test_invalid_document_is_rejected_with_its_path(corrupt, message, tmp_path):
    path = tmp_path / "model.json"
    MODELS["narx"].save(path)
    document = json.loads(path.read_text())
    corrupt(document)
    path.write_text(json.dumps(document))
    with pytest.raises(si.InputError, match=f"model.json.*{message}"):
        si.load(path)
