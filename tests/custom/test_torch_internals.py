"""The unstable parts of torch and Pyro that custom models rely on."""

import pyro
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from switchid.custom.torch_internals import (
    IDENTITY_ATTRIBUTE,
    get_operation_name,
    is_affine_graph,
    is_view_of,
)

M = torch.ones(2, 2)
AFFINE = {
    "add": lambda x: 1 - (x + x - M).neg(),
    "reduce": lambda x: x.sum(0) + x.mean(1),
    "join": lambda x: torch.stack(torch.cat(x.split(1)).unbind()),
    "index": lambda x: x[0, 1:] + x[[1, 0]].flip(0),
    "reshape": lambda x: x.T.reshape(1, 4).squeeze(0).unsqueeze(0).expand(3, 4).repeat(1, 2),
    "permute": lambda x: x.permute(1, 0).transpose(0, 1).t().clone().double(),
    "assign": lambda x: torch.zeros(2, 2).index_put((torch.tensor([0]),), x[0]),
    "scale": lambda x: x * M / 2 + torch.addcmul(M, x, M) + torch.addcdiv(M, x, M),
    "matmul": lambda x: x @ M + x @ M[0] + x[0] @ M[0] + torch.einsum("ij,jk->ik", x, M),
    "linear": lambda x: nn.functional.linear(x[None], M, M[0]) + torch.addmv(M[0], x, M[0]),
}
NONLINEAR = {
    "square": lambda x: x * x,
    "matmul": lambda x: x @ x,
    "reciprocal": lambda x: M / x,
    "clamp": lambda x: x.clamp(-9, 9),
    "relu": torch.relu,
    "abs": torch.abs,
    "max": torch.max,
}


@pytest.mark.parametrize("function", AFFINE.values(), ids=AFFINE)
def test_affine_operations_are_recognized(function):
    assert is_affine_graph(function(torch.ones(2, 2, requires_grad=True)))


@pytest.mark.parametrize("function", NONLINEAR.values(), ids=NONLINEAR)
def test_nonlinear_operations_are_recognized(function):
    assert not is_affine_graph(function(torch.ones(2, 2, requires_grad=True)))


def test_views_are_distinguished_from_copies():
    assert is_view_of(M[0], M) and is_view_of(M.unbind(), M) and not is_view_of(M + 0, M)


def test_pyro_module_reads_the_identity_attribute(pyro_sandbox):
    names = set()

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.add(get_operation_name(func))
            return func(*args, **kwargs or {})

    layer = nn.Linear(1, 1)
    with Recorder():
        pyro.module("layer", layer)
    assert {IDENTITY_ATTRIBUTE, "requires_grad"} <= names
