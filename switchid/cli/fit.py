"""``switchid fit``."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

import switchid as si
from switchid.cli.data import DataSource, LoadedData, load_data
from switchid.cli.readers.columns import find_name
from switchid.cli.run_directory import (
    MODEL_FILE,
    REPORT_FILE,
    RunStatus,
    open_run_directory,
    save_model,
    save_run,
)
from switchid.cli.user_code import load_model, open_user_function
from switchid.core.errors import FitWarning, InputError
from switchid.fitting.estimate import compute_bic
from switchid.fitting.result import Fit
from switchid.model.base import Model
from switchid.model.term_syntax import split_term
from switchid.reporting.monitor import Callback

_TERM_KEYWORDS = ("terms", "keep", "shared", "diagonal", "switch_on")
_SEARCH_KEYWORDS = ("population", "tau", "switch_probability")


def run_fit(source: DataSource, output_directory: Path | None, force: bool, **flags: Any) -> None:
    """Fit a model to `source`, write the run and print the summary."""
    flags = {name: value for name, value in flags.items() if value is not None and value != ()}
    fit_function = _select_fit_function(flags)
    output_directory = output_directory or Path("runs", source.files[0].stem)
    with (
        open_user_function(flags.get("model")) as model_function,
        open_user_function(flags.get("callback")) as user_callback,
        open_run_directory(output_directory, force, source.files) as directory,
    ):
        data = load_data(source)
        settings = {"data": asdict(source), "time_step": data.time_step, "options": flags}
        checkpoints = _CheckpointCallback(user_callback)
        keywords = {"log_dir": directory, **_convert_flags(flags, source, data, model_function)}
        keywords |= {"u": data.u, "labels": data.labels, "callback": checkpoints}
        if model_function is not None:
            fit_function = partial(fit_function, model_function)
        try:
            # The summary lists the fit's warnings.
            with warnings.catch_warnings(action="ignore", category=FitWarning):
                fit = fit_function(data.y, **keywords)
        except KeyboardInterrupt:
            if checkpoints.models:
                save_model(
                    directory, checkpoints.select_model(data), RunStatus.INTERRUPTED, settings
                )
                click.echo(f"\nThe best model so far is in {directory / MODEL_FILE}.", err=True)
            raise
        try:
            save_run(directory, fit, data.tables, settings)
        except OSError, KeyboardInterrupt:
            if (directory / MODEL_FILE).exists():
                click.echo(f"\nThe fitted model is in {directory / MODEL_FILE}.", err=True)
            raise
    click.echo(fit.summary())
    report_path = output_directory / REPORT_FILE
    click.echo(f"\nThe run is in {output_directory}. Open {report_path}.", err=True)


class _CheckpointCallback:
    """A fit callback that keeps the latest model of each order, and calls the user's callback."""

    def __init__(self, user_callback: Callback | None) -> None:
        self.models: dict[tuple[int, int], Model] = {}
        self._user_callback = user_callback

    def __call__(self, iteration: int, model: Model) -> Mapping[str, float] | None:
        self.models[model.n_modes, getattr(model, "n_states", 0)] = model
        return None if self._user_callback is None else self._user_callback(iteration, model)

    def select_model(self, data: LoadedData) -> Model:
        """Return the kept model with the lowest BIC."""
        models = list(self.models.values())
        if len(models) == 1:
            return models[0]
        sample_count = int((~np.isnan(models[0].read_data(data.y, data.u).y)).any(axis=1).sum())

        def score_model(model: Model) -> float:
            log_likelihood = model.log_likelihood(data.y, u=data.u)
            return compute_bic(log_likelihood, model.count_parameters(), sample_count)

        return min(models, key=score_model)


def _select_fit_function(flags: Mapping[str, Any]) -> Callable[..., Fit]:
    """Return the fit function that `flags` select. Reject a flag that it does not accept."""
    fit_function: Callable[..., Fit]
    if "model" in flags:
        fit_function, family = si.fit, "a custom model (--model)"
    elif "n_states" in flags:
        fit_function, family = si.fit_state_space, "a state-space model (--states)"
    else:
        fit_function, family = si.fit_narx, "a NARX model"
    accepted_keywords = inspect.signature(fit_function).parameters
    for parameter in click.get_current_context().command.params:
        keyword = "search" if parameter.name in _SEARCH_KEYWORDS else parameter.name
        if parameter.name in flags and keyword not in accepted_keywords:
            raise InputError(f"{parameter.opts[0]} does not apply to {family}.")
    return fit_function


def _convert_flags(
    flags: Mapping[str, Any],
    source: DataSource,
    data: LoadedData,
    model_function: Callable[..., Any] | None,
) -> dict[str, Any]:
    """Return `flags` as keyword arguments of the fit function."""
    keywords = {name: value for name, value in flags.items() if name != "model"}
    for name in keywords.keys() & _TERM_KEYWORDS:
        if "n_states" in flags and name in ("shared", "diagonal"):
            keywords[name] = ",".join(keywords[name]).replace(",", " ").split()
            continue
        keywords[name] = [
            term for text in keywords[name] if text for term in _split_term_list(text)
        ]
    if keywords.get("switch_on") in (["auto"], ["none"]):
        keywords["switch_on"] = "auto" if keywords["switch_on"] == ["auto"] else []
    if "functions" in keywords:
        keywords["functions"] = ",".join(keywords["functions"]).replace(",", " ").split()
    if "input_lags" in keywords:
        names = list(data.tables[0].signals.columns)[len(source.outputs) :][: len(source.inputs)]
        keywords["input_lags"] = _merge_input_lags(keywords["input_lags"], source.inputs, names)
    if "init" in keywords:
        keywords["init"] = load_model(keywords["init"], model_function)
    search_keywords = {name: keywords.pop(name) for name in _SEARCH_KEYWORDS if name in keywords}
    if keywords.pop("search", None) == "published":
        if not search_keywords.keys() >= {"tau", "switch_probability"}:
            raise InputError("--search published requires --tau and --switch-probability.")
        keywords["search"] = si.Search.published(**search_keywords)
    elif search_keywords.keys() - {"population"}:
        raise InputError("--tau and --switch-probability require --search published.")
    elif search_keywords:
        keywords["search"] = si.Search(**search_keywords)
    return keywords


def _split_term_list(text: str) -> list[str]:
    """Split a comma-separated list of terms, except at commas inside signal names."""
    terms, prefix = [], ""
    for part in text.split(","):
        try:
            if (prefix + part).strip() != "states":  # the hidden states, in --switch-on
                split_term(prefix + part)
        except InputError:
            prefix += f"{part},"
        else:
            terms.append(prefix + part)
            prefix = ""
    if prefix:
        # The fit rejects this invalid remainder with the parser's own message.
        terms.append(prefix.removesuffix(","))
    return terms


def _merge_input_lags(
    entries: Sequence[tuple[str | None, int | list[int]]],
    requested_inputs: Sequence[str],
    input_names: list[str],
) -> int | list[int] | dict[str, int | list[int]]:
    """Return one value for all inputs, or a dict by input. An unnamed entry is the default."""
    defaults = [lags for name, lags in entries if name is None]
    if len(defaults) > 1:
        raise InputError("--input-lags repeats only as INPUT=LAGS, once for each input.")
    if any(lags == 0 for _, lags in entries):
        click.echo("Warning: --input-lags 0 means no lags. Write '0,' for lag 0 alone.", err=True)
    if len(defaults) == len(entries):
        return defaults[0]
    lags_by_input = dict.fromkeys(input_names, defaults[0]) if defaults else {}
    for name, lags in entries:
        if name is not None:
            indices = find_name(input_names, name) or find_name(requested_inputs, name)
            if len(indices) != 1:
                raise InputError(f"--input-lags names {name!r}, but the inputs are {input_names}.")
            lags_by_input[input_names[indices[0]]] = lags
    return lags_by_input
