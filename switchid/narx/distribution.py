"""The Pyro distribution of the outputs of a switched NARX model with fixed parameters."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from switchid.core.containers import MAX_MAGNITUDE
from switchid.core.errors import InputError
from switchid.core.torch_utils import spawn_global_generator, to_array
from switchid.distributions.base import Shape
from switchid.distributions.switching_regression import RegressionDistribution, convert_signals
from switchid.narx.inference import PolynomialEngine


class NarxDistribution(RegressionDistribution):
    """The distribution of a (T, outputs) record. It uses compiled kernels and has no gradient.

    Parameters
    ----------
    engine : PolynomialEngine
    n_inputs : int
    u : array_like, shape (T, n_inputs), or None for a model without inputs
    y : array_like or None
        Gives T if `u` is None.
    """

    def __init__(
        self,
        engine: PolynomialEngine,
        n_inputs: int,
        u: Tensor | ArrayLike | None,
        y: Tensor | ArrayLike | None,
    ) -> None:
        if u is not None:
            self.u = convert_signals(u)
        elif y is not None:
            self.u = torch.empty(np.shape(y)[0], 0)
        else:
            raise InputError("u and y are both None. Pass y, or the length as u=torch.empty(T, 0).")
        if self.u.shape[1:] != (n_inputs,) or not len(self.u):
            raise InputError(f"u must have shape (T, {n_inputs}); got {tuple(self.u.shape)}.")
        self._engine = engine
        event_shape = torch.Size([len(self.u), engine.n_outputs])
        super().__init__(torch.Size(), event_shape, validate_args=False)

    def build_engine(self) -> PolynomialEngine:
        return self._engine

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draw float64 outputs of shape ``sample_shape + batch_shape + (T, outputs)``."""
        shape, state = torch.Size(sample_shape) + self.batch_shape, self._engine.initialize_filter()
        generator = spawn_global_generator()
        y = self._engine.sample_future(state, to_array(self.u), shape.numel(), generator).y
        has_diverged = ~(np.abs(y) < MAX_MAGNITUDE).all((0, 2))
        if has_diverged.any():
            raise InputError(
                f"A draw diverged at step {has_diverged.argmax()}: the model is unstable for this "
                "u, or u has a missing value."
            )
        return torch.from_numpy(y).reshape(shape + self.event_shape).to(self.u.device)

    def log_prob(self, value: Tensor | ArrayLike) -> Tensor:
        """Return log p(y | u) for outputs `value` of shape (..., T, outputs) or (T,)."""
        y, u = self.convert_outputs(value), to_array(self.u)
        if torch.is_grad_enabled() and (y.requires_grad or self.u.requires_grad):
            raise NotImplementedError(
                "A NarxModel has no gradient with respect to y or u. Use si.SwitchingRegression."
            )
        records = to_array(y).reshape(-1, *self.event_shape)
        totals = [self._engine.compute_log_likelihood(record, u) for record in records]
        total = torch.tensor(totals, dtype=torch.float64, device=y.device).reshape(y.shape[:-2])
        return total.expand(np.broadcast_shapes(total.shape, self.batch_shape))
