"""Upper bounds on problem sizes and memory use."""

import psutil

from switchid.core.errors import InputError

MAX_CANDIDATES = 5_000
MAX_DEGREE = 20
MAX_SUMMANDS = 100
MAX_LAG = 10_000
MAX_MODES = 32
MAX_STATES = 50
MAX_PARAMETERS = 2_000
MAX_PARAMETERS_WITH_ERRORS = 500
# Allocations below this size skip the query to the operating system.
_UNCHECKED_BYTES = 2**26


def check_limit(size: int, limit: int, quantity: str, advice: str) -> None:
    """Raise `InputError` if `size` exceeds `limit`.

    `quantity` is a plural noun, such as "modes". `advice` is a sentence that ends the message.
    """
    if size > limit:
        raise InputError(f"{size:,} {quantity} exceed the limit of {limit:,}. {advice}")


def check_memory(float_count: float, operation: str, advice: str) -> None:
    """Raise `InputError` if `float_count` float64 values exceed half of the available memory.

    `operation` is the subject of the message, and `advice` is a sentence that ends it.
    """
    required_bytes = 8.0 * float_count
    if required_bytes < _UNCHECKED_BYTES:
        return
    available_bytes = _get_available_bytes()
    if required_bytes > available_bytes / 2:
        raise InputError(
            f"{operation} needs about {required_bytes / 1e9:,.1f} GB, over half of the "
            f"{available_bytes / 1e9:.1f} GB that is available. {advice}"
        )


def _get_available_bytes() -> int:
    available: int = psutil.virtual_memory().available
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        soft_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if soft_limit != psutil.RLIM_INFINITY:
            available = min(available, soft_limit - process.memory_info().vms)
    return available
