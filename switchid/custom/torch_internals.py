"""Everything that custom models need from torch and that has no stable public interface.

`tests/custom/test_torch_internals.py` fails when torch changes any of it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

# Prefixes of the names of autograd nodes that are linear in all their arguments.
_LINEAR_NODES = (
    *("Add", "Sub", "Rsub", "Neg", "Sum", "Mean", "Cat", "Stack", "Split", "Unbind", "Select"),
    *("Slice", "Index", "Flip", "View", "UnsafeView", "Reshape", "Expand", "Repeat", "Squeeze"),
    *("Unsqueeze", "Permute", "Transpose", "TB", "Clone", "ToCopy", "Copy", "Alias", "AsStrided"),
    "torch::autograd",
)
# A product is linear in any one factor, and a quotient in its numerator.
_PRODUCT_NODES = ("Mul", "Mm", "Mv", "Bmm", "Dot", "Addmm", "Addmv", "Addcmul")
_QUOTIENT_NODES = ("Div", "Addcdiv")

# `pyro.module` compares parameters by this attribute.
IDENTITY_ATTRIBUTE = "_cdata"
_METADATA_METHODS = frozenset(
    {"size", "dim", "__len__", "numel", "stride", "is_floating_point", "is_complex"}
    | {"is_contiguous", "ndimension", "nelement"}
)
# These read only the dtype, device or shape of their later arguments.
_CAST_METHODS = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})


def get_operation_name(function: Any) -> str:
    """Return the name of the function or property that a `TorchFunctionMode` intercepted."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def is_in_place(name: str) -> bool:
    """Return whether the operation `name` writes to its first argument."""
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


def iter_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iter_tensors(item)


def iter_value_operands(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any
) -> Iterator[Tensor]:
    """Yield the arguments of an operation whose values, and not only metadata, affect `result`."""
    name = get_operation_name(function)
    is_property = getattr(function, "__name__", "") == "__get__"
    if name in _METADATA_METHODS or (is_property and not isinstance(result, Tensor)):
        return
    if name in _CAST_METHODS:
        args = args[:1]
    elif name.endswith("_like") or name.startswith("new"):
        args = args[1:]
    yield from iter_tensors([args, list(kwargs.values())])


def is_view_of(result: Any, base: Tensor) -> bool:
    """Return whether `result` is a view of `base`, or a tuple that starts with one.

    Comparing storages would be public, but tensors under `torch.func` transforms have none.
    """
    first = result[0] if type(result) is tuple and result else result
    return isinstance(first, Tensor) and first._base is base


def is_affine_graph(output: Tensor) -> bool:
    """Return whether every operation in the autograd graph of `output` is affine in its leaves."""
    pending: list[Node | None] = [output.grad_fn]
    visited = set()
    while pending:
        node = pending.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        name, inputs = node.name(), [source for source, _ in node.next_functions]
        if name.startswith(_PRODUCT_NODES):
            is_linear = len(inputs) == 1 or None in inputs[-2:]
        elif name.startswith(_QUOTIENT_NODES):
            is_linear = len(inputs) == 1 or inputs[-1] is None
        else:
            is_linear = name.startswith(_LINEAR_NODES)
        if not is_linear:
            return False
        pending += inputs
    return True
