"""The kernels' disk cache, in a copy of the kernel package that a test may edit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import switchid

CALLEE = """
from switchid.core.limits import MAX_STATES
from switchid.kernels.compilation import compile_kernel

@compile_kernel
def get_value():
    return 1 + MAX_STATES
"""
CALLER = """
from switchid.kernels.callee import get_value
from switchid.kernels.compilation import compile_kernel

@compile_kernel
def double_value():
    return 2 * get_value()
"""


@pytest.fixture
def package(tmp_path):
    """A package with the real compilation module and two kernels, which imports quickly."""
    root = tmp_path / "switchid"
    for name, source in {
        "__init__.py": "",
        "core/limits.py": "MAX_STATES = 50",
        "kernels/callee.py": CALLEE,
        "kernels/caller.py": CALLER,
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(source)
    shutil.copy(Path(switchid.__file__).parent / "kernels/compilation.py", root / "kernels")
    return root


def call_kernel(package):
    """Return the kernel's result in a new process, and whether that process compiled it."""
    code = "from switchid.kernels.caller import double_value; print(double_value())"
    process = subprocess.run(
        [sys.executable, "-B", "-c", code],
        cwd=package.parent,
        env=os.environ | {"NUMBA_CACHE_DIR": str(package.parent / "cache"), "PYTHONPATH": ""},
        capture_output=True,
        text=True,
        check=True,
    )
    return int(process.stdout), "compiling" in process.stderr


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"),
    [
        ("kernels/callee.py", "1 +", "2 +", 104),
        ("core/limits.py", "50", "60", 122),
        ("kernels/compilation.py", '"reassoc", ', "", 102),
    ],
    ids=["callee", "MAX_STATES", "fast_math_flags"],
)
def test_an_edit_to_a_dependency_invalidates_the_cache(package, name, old, new, expected):
    assert call_kernel(package) == (102, True)
    source = (package / name).read_text()
    assert old in source
    (package / name).write_text(source.replace(old, new))
    assert call_kernel(package) == (expected, True)


@pytest.mark.parametrize(("suffix", "fraction"), [("nbi", 0), ("nbi", 0.5), ("nbc", 0.5)])
def test_a_truncated_cache_file_is_rebuilt(package, suffix, fraction):
    call_kernel(package)
    paths = list((package.parent / "cache").rglob(f"*.{suffix}"))
    assert len(paths) == 2
    for path in paths:
        os.truncate(path, int(fraction * path.stat().st_size))
    assert call_kernel(package) == (102, True)
    assert call_kernel(package) == (102, False)


def test_kernels_run_without_a_writable_cache_directory(package):
    # A file at the directory's path prevents even root from writing there.
    (package.parent / "cache").touch()
    assert call_kernel(package) == (102, True)
    assert not list(package.rglob("*.nbi"))
