"""The table of a fit's outliers, and their warnings."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from switchid.core.dataset import Dataset
from switchid.core.errors import FitWarning, WarningCode
from switchid.model.outlier_rule import OutlierRule

_MAX_LISTED = 5


def list_outliers(dataset: Dataset, rule: OutlierRule) -> pd.DataFrame:
    """Build `Fit.outliers`. A "row" is a position in the user's record, counted from 0."""
    samples, signals = np.nonzero(rule.find_dataset_outliers(dataset))
    rows = np.empty(len(dataset.y), dtype=np.int64)
    for container, span in zip(dataset.formats, dataset.iter_slices() if len(samples) else ()):
        present = container.select_rows(np.arange(span.start, span.stop))
        rows[present] = np.arange(len(present))
    names = np.array(dataset.outputs.names + dataset.inputs.names)
    values = np.hstack((dataset.y[samples], dataset.u[samples]))
    return pd.DataFrame(
        {
            "record": np.searchsorted(dataset.offsets, samples, side="right") - 1,
            "row": rows[samples],
            "signal": names[signals],
            "value": values[np.arange(len(samples)), signals],
        }
    )


def format_outlier_warnings(dataset: Dataset, outliers: pd.DataFrame) -> Iterator[FitWarning]:
    """Yield one warning for each signal in the table `outliers`."""
    if outliers.empty:
        return
    template = "{value:.3g} at row {row}"
    if dataset.is_sequence_list:
        template += " of record {record}"
    for name, group in outliers.groupby("signal", sort=False):
        listed = [template.format_map(row) for row in group[:_MAX_LISTED].to_dict("records")]
        if len(group) > _MAX_LISTED:
            listed.append("and the others in fit.outliers")
        yield FitWarning(
            f"{name!r} has {len(group)} outlier(s), treated as missing: {', '.join(listed)}. Pass "
            "outliers=False to use every sample.",
            WarningCode.OUTLIERS,
        )
