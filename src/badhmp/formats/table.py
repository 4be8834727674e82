"""Parses numeric rows of delimited text, in the dialects that spreadsheets and scripts write."""

import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from badhmp.errors import InputError
from badhmp.formats.recording import check_expansion
from badhmp.motion.skeleton import MAX_JOINTS

DELIMITERS = (",", ";", "\t", "|", " ")
NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?", re.ASCII | re.IGNORECASE)
MISSING = ("", "nan", "-nan", "na", "n/a", "#n/a", "null", "none")
_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A)")
"""Excludes spreadsheet error values such as `#DIV/0!`, which also start with `#`."""
_LINE = re.compile(rb"[^\r\n]+")
_GROUPED_INTEGER = re.compile(r"[-+]?[1-9]\d{0,2}(?:[.,'\u2019\s]\d{3})+")
"""An integer with thousands separators."""
_MAX_TITLE_LINES = 100
_SAMPLED_ROWS = 1000
_BLOCK_BYTES = 1 << 22
_MAX_LINE_BYTES = 1 << 17

Converter = Callable[[str], float | None]


def decode_text(content: bytes) -> str:
    return content.decode("utf-8-sig", "replace")


def iterate_header_lines(content: bytes) -> Iterator[tuple[str, int, int]]:
    """Yields the first non-empty lines, each with its start and stop offsets."""
    for line in itertools.islice(_LINE.finditer(content, 0, 8 * _MAX_LINE_BYTES), _MAX_TITLE_LINES):
        yield decode_text(line[0][:_MAX_LINE_BYTES]), *line.span()


def split_cells(line: str, delimiter: str) -> list[str]:
    """A space as `delimiter` matches any run of whitespace."""
    if len(line) > _MAX_LINE_BYTES:
        raise InputError(f"has a line that exceeds the limit of {_MAX_LINE_BYTES >> 10} KiB.")
    if delimiter == " ":
        line = " ".join(line.split())
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def parse_number(cell: str) -> float | None:
    text = cell.strip().replace(",", ".")
    return float(text) if NUMBER.fullmatch(text) else None


def _read_arrow_table(
    body: bytes | memoryview,
    delimiter: str,
    column_count: int,
    column_types: Mapping[str, Any],
    **convert_options: Any,
) -> Any:
    """Reads the columns in `column_types`. A column's name is its index as a string."""
    import pyarrow
    from pyarrow import csv as arrow

    return arrow.read_csv(
        pyarrow.py_buffer(body),
        arrow.ReadOptions(column_names=list(map(str, range(column_count))), block_size=_BLOCK_BYTES),
        arrow.ParseOptions(delimiter=delimiter),
        arrow.ConvertOptions(
            column_types=column_types, include_columns=list(column_types), **convert_options
        ),
    )


def parse_columns(
    body: bytes | memoryview,
    delimiter: str,
    column_count: int,
    indices: Sequence[int],
    dtype: type = np.float32,
) -> NDArray[Any] | None:
    """The fast path for uniform rows. Empty cells are NaN. Returns None if Arrow cannot parse `body`."""
    import pyarrow

    column_types = dict.fromkeys(map(str, indices), pyarrow.from_numpy_dtype(dtype))
    null_values = [spelling for word in MISSING for spelling in (word, word.upper(), word.title())]
    for separator in ".,":
        with contextlib.suppress(pyarrow.ArrowInvalid):
            table = _read_arrow_table(
                body, delimiter, column_count, column_types, null_values=null_values, decimal_point=separator
            )
            batches = [batch.to_tensor(null_to_nan=True).to_numpy() for batch in table.to_batches()]
            return np.concatenate([np.empty((0, len(indices)), dtype), *batches])
    return None


def _iterate_lines(content: bytes, start: int) -> Iterator[tuple[int, str]]:
    """The offset and text of each line from `start` on that is neither blank nor a comment."""
    for match in _LINE.finditer(content, start):
        if (line := decode_text(match[0])).strip() and not _COMMENT.match(line):
            yield match.start(), line


def _format_location(content: bytes, offset: int, column: int | None = None) -> str:
    terminator_count = content.count(b"\n", 0, offset) + content.count(b"\r", 0, offset)
    newline_count = terminator_count - content.count(b"\r\n", 0, offset)
    return f"line {newline_count + 1}" + ("" if column is None else f", column {column + 1}")


def _convert_cell(cell: str, converter: Converter) -> float | None:
    return np.nan if cell.lower() in MISSING else converter(cell)


def _parse_with_text_columns(
    body: memoryview,
    delimiter: str,
    column_count: int,
    indices: Sequence[int],
    converters: Mapping[int, Converter],
) -> NDArray[np.float64] | None:
    """Like `parse_columns`, where the columns in `converters` contain text."""
    import pyarrow

    numeric_indices = [index for index in indices if index not in converters]
    if (
        not converters
        or (numbers := parse_columns(body, delimiter, column_count, numeric_indices, np.float64)) is None
    ):
        return None
    text_table = _read_arrow_table(
        body, delimiter, column_count, dict.fromkeys(map(str, converters), pyarrow.binary())
    )
    values = dict(zip(numeric_indices, numbers.T, strict=True))
    for index, converter in converters.items():
        cells = [decode_text(cell).strip() for cell in text_table[str(index)].to_pylist()]
        if None in (converted := [_convert_cell(cell, converter) for cell in cells]) or any(
            map(_COMMENT.match, cells)
        ):
            return None
        values[index] = np.array(converted, np.float64)
    return np.column_stack([values[index] for index in indices])


def read_rows(
    content: bytes,
    start: int,
    delimiter: str,
    column_count: int,
    indices: Sequence[int],
    *,
    dtype: type = np.float32,
    allow_ragged: bool = False,
    converters: Mapping[int, Converter] | None = None,
) -> NDArray[Any]:
    """Parses the columns at `indices` from the byte offset `start`.

    With `allow_ragged`, a row may omit trailing cells. A column in `converters` may contain text, which its
    converter maps to a number, or to None if it is invalid.
    """
    body, converters = memoryview(content)[start:], converters or {}
    if (rows := parse_columns(body, delimiter, column_count, indices, dtype)) is not None:
        return rows
    if (rows := _parse_with_text_columns(body, delimiter, column_count, indices, converters)) is not None:
        return rows.astype(dtype, copy=False)
    line_count = sum(1 for _ in _LINE.finditer(content, start))
    check_expansion(line_count, min(len(indices) // 3, MAX_JOINTS), len(content))
    rows, row_count, decimal_separators = np.full((line_count, len(indices)), np.nan, dtype), 0, set()
    last_column = max(indices)
    lines = itertools.chain(_iterate_lines(content, start), [(len(content), "")])
    for (offset, line), (_, next_line) in itertools.pairwise(lines):
        cells = split_cells(line, delimiter)
        if len(cells) <= last_column and any(cells) and not (allow_ragged and next_line):
            raise InputError(
                f"{_format_location(content, offset)} has {len(cells)} values, not {column_count}. "
                "The file is truncated or corrupt, or the line is not a table row."
            )
        if any(cells[column_count:]) and not allow_ragged:
            raise InputError(
                f"{_format_location(content, offset)} has {len(cells)} values, not {column_count}. "
                "Remove the values that the header does not name, or add their columns to the header."
            )
        values = []
        for column in indices if any(cells) else ():
            cell = cells[column] if column < len(cells) else ""
            value = _convert_cell(cell, converters.get(column, parse_number))
            if value is None:
                hint = " Save the table without thousands separators." * bool(_GROUPED_INTEGER.match(cell))
                raise InputError(
                    f"{_format_location(content, offset, column)}: {cell[:40]!r} is not a number.{hint}"
                )
            if column not in converters:
                decimal_separators |= {separator for separator in ".," if separator in cell}
            if len(decimal_separators) > 1:
                raise InputError(
                    f"{_format_location(content, offset, column)}: {cell!r} mixes decimal points and commas. "
                    "Save the table with one decimal separator and no thousands separators."
                )
            values.append(value)
        with np.errstate(over="ignore"):
            rows[row_count] = values or np.nan
        row_count += 1
    return rows[:row_count]


def check_thousands_separators(
    content: bytes, start: int, delimiter: str, columns: Sequence[int], values: NDArray[np.float64]
) -> None:
    """Rejects a table in which `1,047` or `1.047` occurs among plain integers and no cell is a decimal.

    `values` are the parsed `columns`, which exclude this case for most tables without a scan of the text.
    """
    sample = np.abs(values[:: 1 + len(values) // _SAMPLED_ROWS])
    if ((sample > 0) & (sample < 1) | (sample >= 1000)).any() or not (np.modf(np.abs(values))[0] > 0).any():
        return
    first_grouped, has_integer = None, False
    for offset, line in _iterate_lines(content, start):
        cells = split_cells(line, delimiter)
        for column in (column for column in columns if column < len(cells)):
            if _GROUPED_INTEGER.fullmatch(cell := cells[column]):
                first_grouped = first_grouped or (offset, column, cell)
            elif "." in cell or "," in cell:
                return
            else:
                has_integer = has_integer or bool(parse_number(cell))
    if first_grouped and has_integer:
        offset, column, cell = first_grouped
        raise InputError(
            f"{_format_location(content, offset, column)}: {cell!r} appears to have a thousands separator, "
            "since the smaller values are integers. Save the table without thousands separators."
        )
