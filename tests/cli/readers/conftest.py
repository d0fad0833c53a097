import pytest

from switchid.cli.readers import ReadOptions, read_table


@pytest.fixture
def read_content(tmp_path):
    """Write text or bytes to a file, and read the given columns (by default, level and pump)."""

    def read_content(content, *columns, file_name="data.csv", **options):
        path = tmp_path / file_name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, ReadOptions(columns or ["level", "pump"], **options))

    return read_content
