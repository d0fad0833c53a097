"""Just-in-time compilation of the kernels, and their disk cache.

numba invalidates a cached function only when the file that defines it changes, although the
machine code also contains its callees, its global constants and the compiler flags. Each kernel
module is therefore cached in a directory whose name is a hash of all of these.

numba has no public interface for the directory of one function or for an unreadable cache entry.
This is the only module that uses its cache classes.
"""

import hashlib
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import caching, event

# A size encoded as the length of a tuple, which is a compile-time constant. Empty if dynamic.
type StaticSize = tuple[int, ...]

_PACKAGE = __name__.rpartition(".")[0]
# Each static size is compiled separately, and unrolling longer loops does not repay that.
_MAX_STATIC_SIZE = 4
# Sums may be reassociated so that they vectorize. NaN and infinity keep their IEEE semantics.
_FAST_MATH_FLAGS = {"reassoc", "contract", "nsz", "arcp"}


def compile_kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Decorate `function` so that it is compiled on first use and cached on disk.

    Parameters
    ----------
    function : a function of a module in this package
    options : further keywords of `numba.njit`

    Returns
    -------
    The numba dispatcher. It releases the global interpreter lock.
    """
    jit = numba.njit(nogil=True, error_model="numpy", fastmath=_FAST_MATH_FLAGS, **options)
    kernel = jit(function)
    with suppress(RuntimeError):  # the cache directory is not writable: compile in each process
        kernel._cache = _KernelCache(function)
    return kernel


# For a small subroutine. Inlining propagates the caller's static sizes into its loops.
inline_kernel = partial(compile_kernel, forceinline=True)


def bind_kernel(kernel: Any, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """Return the machine code of `kernel` for the types of `arguments`.

    Calling it skips numba's type dispatch, which takes microseconds for named tuples. The caller
    must pass the same dtypes and array layouts every time.
    """
    return kernel.compile(tuple(map(numba.typeof, arguments)))


def make_static_size(size: int, max_size: int = _MAX_STATIC_SIZE) -> StaticSize:
    """Encode `size` as a tuple of that length, or as an empty tuple if it exceeds `max_size`.

    A kernel decodes it with ``n = len(static_size) or array.shape[0]``.
    """
    return (0,) * size if size <= max_size else ()


@cache
def _compute_cache_key(module_name: str) -> str:
    """Hash a module's source, its imported constants, and the keys of the kernels it imports."""
    module = sys.modules[module_name]
    origins = {
        value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        for value in vars(module).values()
    }
    dependencies = sorted(
        origin
        for origin in (origins | {__name__}) - {module_name}
        if origin and origin.startswith(f"{_PACKAGE}.")
    )
    constants = {
        name: value
        for name, value in vars(module).items()
        if name.isupper() and isinstance(value, int | float | tuple | type)
    }
    parts = [numba.__version__, inspect.getsource(module), repr(constants)]
    parts += map(_compute_cache_key, dependencies)
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]


class _KernelCacheLocator(caching.InTreeCacheLocator):
    """Locates a kernel under NUMBA_CACHE_DIR, or else under the user's cache directory."""

    def __init__(self, function: Callable[..., Any], source_path: str) -> None:
        super().__init__(function, source_path)
        root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("switchid")
        self._directory = Path(root) / _compute_cache_key(function.__module__)

    def get_cache_path(self) -> str:
        return str(self._directory)


class _KernelCacheImpl(caching.CompileResultCacheImpl):
    _locator_classes: Any = (_KernelCacheLocator,)


class _KernelCache(caching.FunctionCache):
    """A cache that treats a truncated file as a miss, and a failed write as harmless."""

    _impl_class: Any = _KernelCacheImpl

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except EOFError, pickle.UnpicklingError:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            super().save_overload(signature, compile_result)


class _CompilationNotice(event.Listener):
    """Reports the first compilation in a process, which delays the call that triggers it."""

    is_reported = False

    def on_start(self, started: event.Event) -> None:
        module_name = started.data["dispatcher"].py_func.__module__
        if not self.is_reported and module_name.startswith(_PACKAGE):
            self.is_reported = True
            print("switchid: compiling kernels. Later runs reuse them.", file=sys.stderr)

    def on_end(self, ended: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationNotice())
