"""The part of a search that a NARX fit keeps, and the published algorithm's predictor."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.distributions import Bernoulli, Categorical

from switchid.core.errors import InputError
from switchid.core.types import Array
from switchid.inference.regression import Window
from switchid.narx.model import NarxModel
from switchid.transitions.chain import Chain


class RecursivePrediction(NamedTuple):
    """The inference of Bianchi et al. (2020) on one record, in the container type of `y`.

    Attributes
    ----------
    prediction : (T, outputs)
        The one-step prediction of the predicted mode.
    predicted_modes : (T,)
        From the outputs up to t - 1.
    modes : (T,)
        The sequence of least cost (12), given all the outputs.
    """

    prediction: Any
    predicted_modes: Any
    modes: Any


@dataclass(frozen=True)
class Structure:
    """The search's final sampling distribution over structures. It is not a posterior.

    Attributes
    ----------
    terms : Bernoulli
        With batch shape (K, candidates), or (K, outputs, candidates) for several outputs.
    modes : Categorical
        With batch shape (T,), over the concatenated records. A sample outside the searched
        segments of a long dataset has the fitted model's smoothed probabilities.
    candidates : list of str
        The candidate terms.
    n_generations : int
    n_sequences, n_structures : int and list of int, or None
        The numbers of distinct mode sequences, and of each mode's distinct term sets, that
        `Search.published` drew.
    """

    terms: Bernoulli
    modes: Categorical
    candidates: list[str]
    n_generations: int
    n_sequences: int | None
    n_structures: list[int] | None
    _model: NarxModel
    _costs: Array | None

    @property
    def transition_costs(self) -> torch.Tensor | None:
        """The (K, K) costs of `Search.published`, from (22) or (14) of its paper."""
        return None if self._costs is None else torch.from_numpy(self._costs.copy())

    def predict(self, y: Any, *, u: Any = None) -> RecursivePrediction | list[RecursivePrediction]:
        """Run the one-step predictor of `Search.published`.

        Parameters
        ----------
        y, u : (T,) or (T, columns), or a list of records

        Returns
        -------
        RecursivePrediction, or a list with one per record
        """
        if self._costs is None:
            raise InputError(
                "structure.predict needs the transition costs of Search.published, but this fit "
                "used the default search. Use model.filter."
            )
        return predict_recursively(self._model, self._costs, y, u)


def predict_recursively(
    model: NarxModel, costs: Array, y: Any, u: Any
) -> RecursivePrediction | list[RecursivePrediction]:
    """Predict each output by the mode of least accumulated cost plus (K, K) transition cost."""
    dataset, engine = model.read_data(y, u), model.polynomial
    chain, results = Chain(np.zeros(engine.n_modes), -costs[None]), []
    for record, container in zip(dataset.iter_slices(), dataset.formats):
        window = Window(dataset.y[record], dataset.u[record])
        means = engine.compute_moments(window)[0]
        valid_mask = engine.compute_mode_log_likelihoods(window).any(0)
        losses = ((means - window.y.T) ** 2).sum(1)
        scores = np.ascontiguousarray(np.where(valid_mask, -losses, 0.0))
        modes = chain.decode_viterbi(scores)  # overwrites `scores` with the accumulated ones
        predicted_modes = np.zeros_like(modes)
        predicted_modes[1:] = (scores[:, None, :-1] - costs[..., None]).max(0).argmax(0)
        prediction = means[predicted_modes, :, np.arange(len(modes))]
        results.append(
            RecursivePrediction(
                container.wrap_outputs(prediction, dataset.outputs),
                container.wrap_samples(predicted_modes, "mode"),
                container.wrap_samples(modes, "mode"),
            )
        )
    return dataset.collect_results(results)
