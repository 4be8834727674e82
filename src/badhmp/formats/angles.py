"""Numeric tables without named columns, as delimited text or `.npy`, such as the benchmarks' joint angles."""

import codecs
import io

import numpy as np
from numpy.typing import NDArray

from badhmp.errors import InputError, prefix_errors
from badhmp.formats import table
from badhmp.formats.npz import read_array

_MAX_RADIANS = 8 * np.pi


def _find_first_row(content: bytes, column_count: int) -> tuple[int, str]:
    """Returns the byte offset and delimiter of the first numeric line, skipping pandas' default header."""
    for line, start, _ in table.iterate_header_lines(content):
        # The comma is tried last, because together with another delimiter it is a decimal separator.
        for delimiter in (
            *table.DELIMITERS[1:-1],
            *((" ", ",") if ", " not in line and " " in line.strip() else (",",)),
        ):
            cells = [cell for cell in table.split_cells(line, delimiter) if cell]
            number_count = sum(
                table.parse_number(cell) is not None or cell.lower() == "nan" for cell in cells
            )
            is_index_row = cells in (
                [str(first_index + i) for i in range(len(cells))] for first_index in (0, 1)
            )
            if number_count > max(min(3, column_count - 1), len(cells) / 2) and not is_index_row:
                return start, delimiter
    raise InputError("holds no rows of numbers. Expected UTF-8 text with one row a line.")


def read_numbers(content: bytes, name: str, column_count: int) -> NDArray[np.float32]:
    """Returns `(rows, column_count)` finite values."""
    if name.lower().endswith(".npy"):
        rows = read_array(io.BytesIO(content), name, len(content))
        if rows.ndim != 2 or rows.shape[1] != column_count or rows.dtype != np.float32:
            raise InputError(f"expected rows of {column_count} floats, got {rows.dtype} {rows.shape}.")
    else:
        content = content.removeprefix(codecs.BOM_UTF8)
        rows = table.read_rows(
            content, *_find_first_row(content, column_count), column_count, range(column_count)
        )
    if not np.isfinite(rows).all():
        rows = rows if name.lower().endswith(".npy") else rows[~np.isnan(rows).all(axis=1)]
        for row, column in np.argwhere(~np.isfinite(rows))[:1] + 1:
            raise InputError(f"frame {row}, column {column} is empty, NaN or infinite.")
    if not len(rows):
        raise InputError("holds no frames.")
    return rows


def read_angles(content: bytes, name: str, joint_count: int) -> NDArray[np.float32]:
    """Returns exponential maps `(frames, joints, 3)`. A row is a root translation and 3 values per joint."""
    with prefix_errors(name):
        angles = read_numbers(content, name, 3 + 3 * joint_count)[:, 3:].reshape(-1, joint_count, 3)
        if (max_angle := np.abs(angles[:, 1:]).max()) > _MAX_RADIANS:
            raise InputError(
                f"the largest joint angle is {max_angle:g}. Expected exponential maps in radians."
            )
    return angles
