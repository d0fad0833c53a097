"""Type aliases that all layers share. Importing them loads neither torch nor pandas."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

type Array = np.ndarray[Any, np.dtype[Any]]
type Container = Array | Tensor | pd.Series | pd.DataFrame
# One record: a container, or a plain list of numbers or of rows.
type Record = Container | Sequence[float | None] | Sequence[Sequence[float | None]]
# One record, or a list of records.
type Data = Record | Sequence[Container]

# Stored mode sequences. 16 bits leave room for chains with more states than modes.
MODE_DTYPE = np.int16
