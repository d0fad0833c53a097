"""Loading of saved models.

The field lists here define the file format. They are independent of the constructors' signatures,
so renaming a parameter in the code does not invalidate a saved file.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, overload

from switchid.core.containers import SignalNames
from switchid.core.errors import InputError
from switchid.core.serialization import ModelDocument, PathLike, read_model
from switchid.core.validation import parse_names
from switchid.custom.model import CustomModel
from switchid.model.base import Model
from switchid.model.components import ModelComponent
from switchid.model.outlier_rule import OutlierRule
from switchid.model.uncertainty import ForecastUncertainty
from switchid.narx.model import NarxModel
from switchid.state_space.model import StateSpaceModel


class FieldList(NamedTuple):
    """The keys under "fields" for one family and format version, besides the signal names."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


_NARX_FIELDS = FieldList(
    ("coefficients", "noise_variance", "transition"),
    ("initial_probs", "degrees_of_freedom", "switch_weights", "switch_centres", "lags"),
)
_STATE_SPACE_FIELDS = FieldList(
    ("A", "C", "Q", "R", "transition"),
    ("B", "D", "state_offset", "output_offset", "initial_mean", "initial_cov", "initial_probs"),
)
_FIELD_LISTS = {
    ("narx", 1): _NARX_FIELDS,
    ("narx", 2): FieldList(
        _NARX_FIELDS.required, (*_NARX_FIELDS.optional, "marginal_transition", "guards")
    ),
    ("state_space", 1): _STATE_SPACE_FIELDS,
    ("state_space", 2): FieldList(
        _STATE_SPACE_FIELDS.required,
        (*_STATE_SPACE_FIELDS.optional, "marginal_transition", "guards"),
    ),
    ("custom", 1): FieldList(("n_modes", "params")),
    ("custom", 2): FieldList(("n_modes", "params"), ("initial_variances",)),
}
COMPONENT_TYPES: tuple[type[ModelComponent], ...] = (OutlierRule, ForecastUncertainty)


@overload
def load(path: PathLike, *, model: None = None) -> NarxModel | StateSpaceModel: ...
@overload
def load(path: PathLike, *, model: Callable[..., Any]) -> CustomModel: ...
def load(path: PathLike, *, model: Callable[..., Any] | None = None) -> Model:
    """Read a model that `Model.save` wrote. Nothing in the file is executed.

    Parameters
    ----------
    path : str or path
    model : callable, optional
        The Pyro function of a custom model, whose file holds only parameter values.

    Returns
    -------
    NarxModel, StateSpaceModel or CustomModel
    """
    document = read_model(path)
    try:
        _check_fields(document)
        loaded = _build_model(document.family, document.fields, model)
        component_types = {each.name: each for each in COMPONENT_TYPES}
        for name, fields in document.components.items():
            if name not in component_types:
                raise InputError(f"it has the unknown component {name!r}. Upgrade switchid.")
            loaded = loaded.attach_component(component_types[name].from_fields(fields, loaded))
    except InputError as error:
        raise InputError(f"Cannot load {path}: {error}") from None
    return loaded


def _check_fields(document: ModelDocument) -> None:
    field_list = _FIELD_LISTS.get((document.family, document.version))
    if field_list is None:
        raise InputError(f"it holds a model of the unknown family {document.family!r}.")
    required = {"outputs", "inputs", *field_list.required}
    if missing := required - document.fields.keys():
        raise InputError(f"the fields {sorted(missing)} are missing.")
    if unknown := document.fields.keys() - required - set(field_list.optional):
        raise InputError(
            f"the fields {sorted(unknown)} are not part of a {document.family} model in format "
            f"version {document.version}."
        )


def _build_model(family: str, fields: dict[str, Any], function: Callable[..., Any] | None) -> Model:
    """Construct the model. A field that an older version lacks takes the value None."""
    outputs, inputs = (_parse_signals(fields[key], key) for key in ("outputs", "inputs"))
    if family == "custom":
        if function is None:
            raise InputError("it holds a custom model. Pass its Pyro function as model=.")
        return CustomModel(
            function,
            fields["params"],
            fields["n_modes"],
            outputs,
            inputs,
            fields.get("initial_variances"),
        )
    if function is not None:
        raise InputError(f"it holds a {family} model, and model= is only for custom models.")
    if family == "narx":
        return NarxModel(
            fields["coefficients"],
            fields["noise_variance"],
            fields["transition"],
            initial_probs=fields.get("initial_probs"),
            degrees_of_freedom=fields.get("degrees_of_freedom"),
            guards=fields.get("guards"),
            switch_weights=fields.get("switch_weights"),
            switch_centres=fields.get("switch_centres"),
            marginal_transition=fields.get("marginal_transition"),
            lags=fields.get("lags"),
            outputs=outputs,
            inputs=inputs,
        )
    return StateSpaceModel(
        A=fields["A"],
        B=fields.get("B"),
        C=fields["C"],
        D=fields.get("D"),
        Q=fields["Q"],
        R=fields["R"],
        transition=fields["transition"],
        guards=fields.get("guards"),
        marginal_transition=fields.get("marginal_transition"),
        state_offset=fields.get("state_offset"),
        output_offset=fields.get("output_offset"),
        initial_mean=fields.get("initial_mean"),
        initial_cov=fields.get("initial_cov"),
        initial_probs=fields.get("initial_probs"),
        outputs=outputs,
        inputs=inputs,
    )


def _parse_signals(saved: object, key: str) -> SignalNames:
    if not isinstance(saved, dict) or not isinstance(saved.get("named"), bool):
        raise InputError(f"the field {key!r} must be an object with 'names' and 'named'.")
    return SignalNames(parse_names(saved.get("names"), key), saved["named"])
