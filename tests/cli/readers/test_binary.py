import sys

import h5py
import numpy as np
import pytest
import scipy.io

from switchid import InputError
from switchid.cli.readers import ReadOptions, read_table

from .sample_table import BY_NAME, BY_NUMBER, CLEAN, FRAME, VALUES


def save_matlab_73(path, variables=FRAME, class_names=()):
    """Write column vectors or structs as MATLAB's ``save -v7.3`` does."""
    with h5py.File(path, "w", userblock_size=512, track_order=True) as file:
        for name, column in variables.items():
            file[name] = [np.asarray(column, float)]
            file[name].attrs["MATLAB_class"] = np.bytes_(dict(class_names).get(name, "double"))
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize(
    ("file_name", "save_file", "columns"),
    [
        ("a.parquet", lambda path: FRAME.convert_dtypes().to_parquet(path), BY_NUMBER),
        ("a.parquet", lambda path: FRAME.set_index("pump").to_parquet(path), BY_NAME),
        ("a.npy", lambda path: np.save(path, FRAME.to_numpy()), BY_NUMBER),
        ("a.npy", lambda path: np.save(path, FRAME.to_records(index=False)), BY_NAME),
        ("a.npz", lambda path: np.savez(path, rate=4, **FRAME), BY_NAME),
        ("a.npz", lambda path: np.savez(path, log=FRAME.to_numpy()), ("log_3", "2")),
        ("a.mat", lambda path: scipy.io.savemat(path, FRAME.to_dict("list")), BY_NAME),
        (
            "a.mat",
            lambda path: scipy.io.savemat(path, {"run": FRAME.to_dict("list")}),
            ("run.level", "run.pump"),
        ),
        ("a.mat", save_matlab_73, BY_NAME),
        ("a.mat", lambda path: save_matlab_73(path, FRAME.add_prefix("r/")), ("r.level", "r.pump")),
    ],
)
def test_every_format_gives_the_clean_values(tmp_path, file_name, save_file, columns):
    save_file(tmp_path / file_name)
    table = read_table(tmp_path / file_name, ReadOptions(columns))
    np.testing.assert_array_equal(table.signals, VALUES)


@pytest.mark.parametrize(
    ("file_name", "save_file", "message"),
    [
        ("a.parquet", lambda path: FRAME.astype(str).to_parquet(path), "Row 1, column 'level'"),
        ("a.npy", lambda path: np.save(path, np.array([{}, {}])), "allow_pickle"),
        ("a.npy", lambda path: np.save(path, FRAME.to_numpy().T), r"shape \(3, 4\)"),
        ("a.npz", lambda path: np.savez(path, level=[1, 2], pump=[1, 2, 3]), "'pump' has 3"),
        ("a.npz", lambda path: np.savez(path, level=[1j, 2], pump=[1, 2]), "real number"),
        ("a.xls", lambda path: path.touch(), "as .xlsx or CSV"),
        ("a.csv", lambda path: None, "Cannot read"),
        *[
            (f"a.{suffix}", lambda path: path.write_text(CLEAN), "not a readable")
            for suffix in ("xlsx", "parquet", "npz", "mat")
        ],
        ("a.zip", lambda path: path.touch(), "format .zip is not supported"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, file_name, save_file, message):
    save_file(tmp_path / file_name)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / file_name, ReadOptions(BY_NAME))


def test_matlab_73_columns_are_numbered_in_name_order(tmp_path):
    save_matlab_73(tmp_path / "a.mat", {name: [1, 2] for name in "hdbgafce"})
    table = read_table(tmp_path / "a.mat", ReadOptions(list("12345678")))
    assert "".join(table.signals) == "abcdefgh"


@pytest.mark.parametrize(
    "options", [ReadOptions(["3"]), ReadOptions(["time"]), ReadOptions(["level"], time="time")]
)
def test_matlab_73_object_handle_is_rejected(tmp_path, options):
    handle = [0xDD000000, 2, 1, 1, 1, 1]
    variables = {"level": range(6), "pump": range(6), "time": handle}
    save_matlab_73(tmp_path / "a.mat", variables, {"time": "datetime"})
    with pytest.raises(InputError, match="'time' is a MATLAB datetime object"):
        read_table(tmp_path / "a.mat", options)


def test_missing_dependency_is_named_with_the_install_command(tmp_path, monkeypatch):
    save_matlab_73(tmp_path / "a.mat")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match=r"requires h5py.*pip install '\.\[files\]'"):
        read_table(tmp_path / "a.mat", ReadOptions(BY_NAME))
