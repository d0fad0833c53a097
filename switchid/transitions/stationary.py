"""The default distribution of the first mode."""

from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from switchid.core.types import Array


def is_irreducible(allowed: Array) -> Array:
    """Return whether every mode can reach every other, for (..., K, K) allowed transitions."""
    n_modes = allowed.shape[-1]
    if not allowed.all():
        allowed = np.linalg.matrix_power(allowed | np.eye(n_modes, dtype=bool), n_modes)
    return np.asarray(allowed.all((-2, -1)))


def compute_stationary_distribution[Values: (Array, Tensor)](transition: Values) -> Values:
    """Solve ``probs @ transition = probs`` for irreducible (..., K, K) matrices.

    The state reduction of Grassmann, Taksar and Heyman (1985) never subtracts, so it stays
    accurate when switches are very rare. It is differentiable if `transition` is a tensor.
    """
    library, reduced, inflows = _get_library(transition), transition, []
    for k in range(transition.shape[-1] - 1, 0, -1):
        inflows.append(reduced[..., :k, k] / reduced[..., k, :k].sum(-1)[..., None])
        reduced = reduced[..., :k, :k] + inflows[-1][..., None] * reduced[..., None, k, :k]
    probs = library.ones_like(reduced[..., 0])
    for inflow in reversed(inflows):
        probs = library.concat([probs, (probs * inflow).sum(-1)[..., None]], -1)
    return probs / probs.sum(-1)[..., None]


def compute_default_initial_probs[Values: (Array, Tensor)](transition: Values) -> Values:
    """Return, for each (..., K, K) matrix, its stationary distribution if it is irreducible.

    A reducible chain, such as one with an absorbing mode, starts from the uniform distribution.
    """
    allowed = transition > 0
    irreducible = is_irreducible(allowed.cpu().numpy() if isinstance(allowed, Tensor) else allowed)
    if irreducible.all():
        return compute_stationary_distribution(transition)
    library = _get_library(transition)
    mask = library.asarray(irreducible[..., None, None], device=transition.device)
    return compute_stationary_distribution(library.where(mask, transition, 1.0))


def _get_library(values: Array | Tensor) -> ModuleType:
    return torch if isinstance(values, Tensor) else np
