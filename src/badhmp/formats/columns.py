"""Delimited text with one column per coordinate: TRC, Vicon and FreeMoCap exports, and similar CSV files."""

import re

import numpy as np

from badhmp.errors import InputError
from badhmp.formats import clocks, table, timing
from badhmp.formats.header import find_header, parse_metadata
from badhmp.formats.recording import (
    Recording,
    check_frame_count,
    check_size,
    deduplicate_names,
    parse_unit_name,
)

_NEXT_SECTION = re.compile(rb"[\r\n](?:Devices|Joints|Model Outputs|Segments)\b", re.IGNORECASE)
_SUMMARY_LABEL = re.compile(rb'"?((?:grand )?totals?|sum|mean|average)"?[,;\t| ]', re.IGNORECASE)
_MAX_SUMMARY_BYTES = 1 << 17
_VICON = re.compile(rb"(?<![^\r\n])(?:\xef\xbb\xbf)?\W?Trajectories\W*?[\r\n]", re.IGNORECASE)


def has_coordinate_header(content: bytes) -> bool:
    try:
        return bool(find_header(content))
    except InputError:
        return False


def _reject_summary_row(content: bytes) -> None:
    last_line = b"".join(content[-_MAX_SUMMARY_BYTES:].rstrip().splitlines()[-1:])
    if match := _SUMMARY_LABEL.match(last_line):
        raise InputError(f"the last row is a summary ({match[1].decode()!r}) and not a frame. Remove it.")


def read_columns(content: bytes, fps: float | None = None) -> Recording:
    """`fps` overrides the file's frame rate. Gaps are still detected from the frame and time columns."""
    # The substring test is much faster than the regular expression.
    if (b"rajectories" in content or b"RAJECTORIES" in content) and (vicon_section := _VICON.search(content)):
        next_section = _NEXT_SECTION.search(content, vicon_section.end())
        # Empty lines replace the preceding sections, to preserve the line numbers in error messages.
        padding = b"\n" * len(content[: vicon_section.start()].splitlines())
        content = padding + content[vicon_section.start() : next_section.start() if next_section else None]
    header = find_header(content)
    metadata, clock_columns = parse_metadata(header.titles), clocks.find_clock_columns(header)
    declared_fps = table.parse_number(metadata.get("datarate", ""))
    coordinate_columns = [column for _, columns in header.joints for column in columns]
    converters = {
        column.index: clocks.create_converter(kind, kind == "time" and not (fps or declared_fps))
        for kind, column in clock_columns.items()
    }
    _reject_summary_row(content)
    rows = table.read_rows(
        content,
        header.start,
        header.delimiter,
        len(header.titles[-1]),
        [*coordinate_columns, *converters],
        dtype=np.float64,
        allow_ragged="numframes" in metadata,
        converters=converters,
    )
    check_size(len(rows), len(header.joints))
    is_blank = np.isnan(rows).all(axis=1)
    check_frame_count(
        int((~is_blank).sum()), int(min(table.parse_number(metadata.get("numframes", "")) or 0, 1e12))
    )
    values = rows[:, : len(coordinate_columns)]
    table.check_thousands_separators(content, header.start, header.delimiter, coordinate_columns, values)
    with np.errstate(over="ignore"):
        positions = values.astype(np.float32).reshape(len(rows), -1, 3)
    is_frame = ~is_blank if clock_columns.keys() - {"body"} else timing.find_frame_rows(positions)
    clock_indices = list(converters)
    clock_values = {
        kind: rows[is_frame, len(coordinate_columns) + clock_indices.index(column.index)]
        for kind, column in clock_columns.items()
    }
    timeline, resolved_fps = clocks.apply_clocks(
        positions[is_frame], clock_columns, clock_values, declared_fps, fps
    )

    units = (header.units | {metadata.get("units", "").lower()}) - {"", "-"}
    if len({parse_unit_name(unit) for unit in units}) > 1:
        raise InputError(
            f"the position columns are in different units: {', '.join(sorted(units))}. Convert them to one."
        )
    return Recording(
        timeline.positions,
        deduplicate_names([name for name, _ in header.joints]),
        fps=resolved_fps,
        units=parse_unit_name(min(units, default="")),
        up=metadata.get("up"),
        discontinuities=timeline.discontinuities,
    )
