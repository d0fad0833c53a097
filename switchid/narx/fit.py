"""`fit_narx`, the identification of switched NARX models."""

from collections.abc import Sequence
from typing import Literal

import torch
from numpy.typing import ArrayLike

from switchid.core.dataset import read_dataset
from switchid.core.limits import MAX_MODES
from switchid.core.serialization import PathLike
from switchid.core.validation import parse_count
from switchid.fitting.driver import run_fit
from switchid.fitting.options import get_logged_sizes, parse_sizes
from switchid.fitting.result import Fit
from switchid.narx.basis import InputLags, Lags
from switchid.narx.form_selection import FormSelector
from switchid.narx.model import NarxModel
from switchid.narx.options import NarxArguments, TermTexts
from switchid.narx.search.settings import Search
from switchid.reporting.monitor import Callback, Monitor


def fit_narx(
    y: ArrayLike | Sequence[ArrayLike],
    *,
    u: ArrayLike | Sequence[ArrayLike] | None = None,
    n_modes: int | Sequence[int] | None = None,
    lags: Lags | None = None,
    input_lags: InputLags | None = None,
    degree: int = 1,
    functions: TermTexts | None = None,
    terms: TermTexts | None = None,
    keep: TermTexts | None = None,
    shared: TermTexts | None = None,
    select: bool = True,
    shared_noise: bool = False,
    noise: Literal["gaussian", "student"] | None = None,
    switch_on: TermTexts | None = "auto",
    switch_form: Literal["guards", "logistic"] | None = None,
    labels: ArrayLike | Sequence[ArrayLike] | None = None,
    allowed_transitions: ArrayLike | None = None,
    initial_probs: ArrayLike | Literal["learn"] | None = None,
    outliers: bool = True,
    search: Search | None = None,
    init: NarxModel | None = None,
    seed: int = 0,
    max_iterations: int | None = None,
    progress: bool | None = None,
    log_dir: PathLike | None = None,
    callback: Callback | None = None,
    device: str | torch.device | None = None,
) -> Fit[NarxModel]:
    """Estimate each mode's polynomial equation, and the mode of every sample.

    Parameters
    ----------
    y : (T,) or (T, outputs), or a list of such records
        The outputs, with NaN where missing.
    u : (T,) or (T, inputs), or a list of such records, optional
        The inputs, with NaN where missing.
    n_modes : int or range, optional
        K, by default 2. For a range, the best size is chosen and `fit.comparison` lists all.
    lags : int or list of int, optional
        The output lags. An integer n means 1 to n. If unset, they are chosen from the data, or
        are 2 with ``select=False``, `Search.published` or `init`.
    input_lags : int, list of int, or dict of these by input name, optional
        A list may contain 0. If unset, they follow a given `lags`, or are ``[0]`` if that is 0.
        Otherwise they are chosen with it, including any dead time and feedthrough.
    degree : int
        The candidate terms are the constant and all products of at most this many lagged signals.
    functions : list of str, optional
        Names such as ``["abs", "sign"]``. Each is applied to each lagged signal of the candidates,
        to make further candidates.
    terms : list of str, optional
        The candidate terms. Replaces `lags`, `input_lags` and `degree`.
    keep : list of str, optional
        Terms that every equation has.
    shared : list of str, optional
        Terms that every equation has, with one coefficient for all modes.
    select : bool
        False keeps every candidate.
    shared_noise : bool
        Whether all modes have the same noise covariance.
    noise : {"gaussian", "student"}, optional
        If unset, it is that of `init`, or is chosen from the data, or is Gaussian with
        ``select=False`` or `Search.published`.
    switch_on : "auto", list of str or None
        "auto" searches for guards, and keeps those that pay their penalty as `model.guards`. A list
        gives the terms that drive the transitions. None or ``[]`` gives constant transitions.
    switch_form : {"guards", "logistic"}, optional
        For a list in `switch_on`. The default, "logistic", fits `model.switch_weights` on every
        term. "guards" searches for guards on these terms only.
    labels : (T,) int, or a list of such records, optional
        Known modes, with -1 where unknown.
    allowed_transitions : (K, K) bool, optional
        Entry (i, j) is False if mode j cannot follow mode i.
    initial_probs : (K,) or "learn", optional
        The distribution of each record's first mode.
    outliers : bool
        Whether to detect outliers and exclude them from the fit.
    search : Search, optional
        The settings of the structure search.
    init : NarxModel, optional
        A model to refine, which replaces the default search. It provides the defaults of
        `n_modes`, `terms`, `noise`, `switch_on`, `allowed_transitions` and `initial_probs`. Unless
        another argument changes its form, the fit is at least as likely as `init`.
    seed : int
        Seeds the structure search.
    max_iterations : int, optional
        The limit on search generations plus EM iterations.
    progress : bool, optional
        Whether to show a progress line.
    log_dir : path, optional
        The directory for TensorBoard events.
    callback : callable, optional
        Called as ``callback(iteration, model)``. It may return a dict of scalars to log.
    device : str or torch.device, optional
        The device for least squares, by default the CPU.

    Returns
    -------
    Fit
        Its `model` is a `NarxModel`, and its `choices` holds the arguments that were chosen.
    """
    arguments = NarxArguments(
        lags=lags,
        input_lags=input_lags,
        degree=degree,
        functions=functions,
        terms=terms,
        keep=keep,
        shared=shared,
        select=select,
        shared_noise=shared_noise,
        noise=noise,
        switch_on=switch_on,
        switch_form=switch_form,
        allowed_transitions=allowed_transitions,
        initial_probs=initial_probs,
        search=search,
        init=init,
        seed=seed,
        max_iterations=max_iterations,
        device=device,
    )
    outputs, inputs, default_mode_count = None, None, 2
    if isinstance(init, NarxModel):
        outputs, inputs, default_mode_count = init.output_signals, init.input_signals, init.n_modes
    dataset = read_dataset(y, u, labels, outputs=outputs, inputs=inputs)
    n_modes = default_mode_count if n_modes is None else n_modes
    mode_counts = parse_sizes(n_modes, "n_modes", MAX_MODES, "modes")
    selector = FormSelector(dataset, mode_counts, arguments)
    hyperparameters = vars(arguments) | get_logged_sizes(n_modes=mode_counts)
    hyperparameters |= {"init": init is not None, "outliers": outliers}
    return run_fit(
        dataset,
        [{"n_modes": mode_count} for mode_count in mode_counts],
        selector.estimate_size,
        Monitor(progress, log_dir, callback, hyperparameters, 10 + 2 * mode_counts[-1]),
        seed=parse_count(seed, "seed", 0),
        outliers=outliers,
        revise_selection=selector.revise_selection,
    )
