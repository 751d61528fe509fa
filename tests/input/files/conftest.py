import numpy as np
import pytest

from polylsq._input.files import ReadOptions, open_table, text


@pytest.fixture
def open_content(tmp_path):
    """A function that writes text or bytes to a file, and opens it as a table."""

    def open_content(content, **options):
        path = tmp_path / "table.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return open_table(path, ReadOptions(**options))

    return open_content


@pytest.fixture
def read_xy(open_content):
    """A function that reads the x and y columns of text or bytes as arrays."""

    def read_xy(content, x=None, y=None, **options):
        table = open_content(content, **options)
        blocks = [rows.values for rows in table.read_blocks(table.select_x_and_y(x, y))]
        return [np.concatenate(column) for column in zip(*blocks, strict=True)]

    return read_xy


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes a file of a few hundred lines span many chunks."""
    monkeypatch.setattr(text, "CHUNK_BYTES", 256)
