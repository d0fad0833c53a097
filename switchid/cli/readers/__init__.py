"""Tables of signals, read from files in the forms that instruments and spreadsheets save.

An ambiguous file is rejected with an error that names the line and the option that resolves it.
"""

from pathlib import Path

from switchid.cli.readers.binary import read_matlab, read_numpy, read_parquet
from switchid.cli.readers.columns import ReadOptions
from switchid.cli.readers.delimited import read_delimited
from switchid.cli.readers.excel import read_workbook
from switchid.cli.readers.table import Table, build_table
from switchid.core.errors import InputError

__all__ = ["ReadOptions", "Table", "read_table"]

_READERS = {
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".npy": read_numpy,
    ".npz": read_numpy,
    ".mat": read_matlab,
}
_UNSUPPORTED_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
_UNSUPPORTED_ARCHIVES = (".zip", ".xz", ".zst", ".7z", ".tar", ".tgz")


def read_table(path: Path, options: ReadOptions) -> Table:
    """Read the requested columns of a file. Its suffix selects the format; the default is text."""
    suffix = path.suffix.lower()
    try:
        if suffix in _UNSUPPORTED_SPREADSHEETS:
            raise InputError(f"The format {suffix} is not supported. Save it as .xlsx or CSV.")
        if suffix in _UNSUPPORTED_ARCHIVES:
            raise InputError(f"The format {suffix} is not supported. Extract it, or use gzip.")
        return build_table(_READERS.get(suffix, read_delimited)(path, options), options)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except ImportError as error:
        raise InputError(
            f"Reading {path} requires {error.name}. "
            "In switchid's source directory, run: pip install '.[files]'"
        ) from None
