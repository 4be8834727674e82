"""The frame, time and body ID columns of a table."""

import math
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from badhmp.errors import InputError
from badhmp.formats import table, timing
from badhmp.formats.header import Header, split_unit
from badhmp.formats.timing import Series, Timeline
from badhmp.motion import Positions
from badhmp.motion.joint_names import split_words

_TICKS_PER_SECOND = {
    r"s|secs?|seconds?": 1.0,
    r"ms|msecs?|millis|milliseconds?": 1e3,
    r"[uµμ]s|usecs?|micros|microseconds?": 1e6,
    r"ns|nsecs?|nanos|nanoseconds?": 1e9,
}
_TIME_UNIT = "|".join(_TICKS_PER_SECOND)
_TITLE_PATTERNS = {
    "frame": r"frame(no|nr|num|number|id|idx|index)?",
    "time": r"t|seconds|(device|system|sensor|unix|epoch|elapsed|relative|capture|frame(?=timestamp))?"
    rf"(time|timestamp|elapsed)(in)?({_TIME_UNIT})?|t({_TIME_UNIT})",
    "body": r"(body|person|skeleton|user|track|tracking|actor|subject|player)(id|idx|index)?",
}
"""Patterns for a column's title, in lower case and without separators."""
_TIME_OF_DAY = re.compile(r"(?:\S{1,10}[T ])?(\d\d?):(\d\d):(\d\d(?:[.,]\d+)?)(?:Z|[-+]\d\d:?\d\d)?")
_TYPICAL_FPS = (14, 250)
"""A time column without a declared unit gets the unit that puts its fps in this range, if there is one."""


@dataclass(frozen=True)
class Column:
    index: int
    title: str


def find_clock_columns(header: Header) -> dict[str, Column]:
    """Returns those of the `frame`, `time` and `body` columns that the table has."""
    coordinates = {column for _, columns in header.joints for column in columns}
    clock_columns: dict[str, Column] = {}
    for row in reversed([row for row in header.titles[-2:] if len(row) > min(5, len(header.joints) + 1)]):
        for index, title in enumerate(row[: len(header.titles[-1])]):
            key = "".join(filter(str.isalnum, split_unit(title)[0].lower()))
            for kind, pattern in _TITLE_PATTERNS.items():
                if index not in coordinates and re.fullmatch(pattern, key):
                    clock_columns.setdefault(kind, Column(index, title))
    return clock_columns


def _parse_time(cell: str) -> float | None:
    """Parses a number, or a time of day as seconds since midnight."""
    if match := _TIME_OF_DAY.fullmatch(cell):
        return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3].replace(",", "."))
    return table.parse_number(cell)


def create_converter(kind: str, is_required: bool) -> Callable[[str], float | None]:
    """Returns the cell parser for a column. An unknown clock format yields NaN unless `is_required`."""
    if kind == "body":
        return lambda cell: zlib.crc32(cell.encode())

    def parse_cell(cell: str) -> float | None:
        nonlocal is_required
        time = _parse_time(cell)
        is_required |= time is not None
        return time if is_required else math.nan

    return parse_cell


def _infer_fps(title: str, period: float) -> float:
    """Returns the fps, from the title and the period of the time column."""
    last_word = (split_unit(title)[1] or "".join(split_words(title)[-1:])).strip().lower()
    for pattern, ticks in _TICKS_PER_SECOND.items():
        if re.fullmatch(pattern, last_word) or re.fullmatch(rf"time(stamp)?(?!s$)({pattern})", last_word):
            return ticks / period
    frame_rates = [ticks / period for ticks in _TICKS_PER_SECOND.values()]
    return next((fps for fps in frame_rates if _TYPICAL_FPS[0] <= fps <= _TYPICAL_FPS[1]), frame_rates[0])


def _find_body_changes(values: Mapping[str, Series], column: Column) -> NDArray[np.bool_]:
    """Marks the rows after which the body ID changes. Raises if two bodies were recorded simultaneously."""
    labels = np.nan_to_num(values["body"], nan=-1)
    changes = labels[1:] != labels[:-1]
    clocks = [values[kind] for kind in ("time", "frame") if kind in values]
    body_count = len(np.unique(labels))
    if any((np.diff(clock)[changes] <= 0).any() for clock in clocks) or (
        changes.sum() >= body_count and changes.mean() > 0.25
    ):
        raise InputError(
            f"has rows of {body_count} people who were recorded at the same time (column {column.title!r}). "
            "Save the rows of each person in a separate file."
        )
    return np.asarray(changes)


def _require_increasing(clock: Series, kind: str) -> None:
    if (is_empty := np.isnan(clock)).any():
        raise InputError(
            f"the {kind} column is empty or infinite at row {is_empty.argmax() + 1} of the data."
        )
    if not (is_increasing := np.diff(clock) > 0).all():
        hint = " If the rows are consecutive frames of one person, pass --fps." * (kind == "time")
        raise InputError(
            f"the {kind} column does not increase at row {is_increasing.argmin() + 2} of the data.{hint}"
        )


def _count_time_steps(times: Series, title: str, fps: float) -> Series:
    """Returns the frames between rows at `fps`. `times` may be rounded, incomplete or in any unit."""
    intervals = np.diff(times)
    if not (intervals > 0).any():
        return timing.count_steps(intervals, 1.0)
    period = float(np.median(intervals[intervals > 0]))
    # Rounding biases the median interval, so `fps` is more accurate if the two approximately agree.
    ratio = _infer_fps(title, period) / fps
    steps = timing.count_steps(intervals, period * ratio if 1 < ratio < 1.5 else period)
    # A clock that is coarser than the frames locates missing frames, but does not give their count.
    is_coarse = (intervals == 0).mean() > 0.25
    return np.where(is_coarse & (steps > 1), np.inf, steps)


@np.errstate(invalid="ignore", over="ignore")
def apply_clocks(
    rows: Positions,
    columns: Mapping[str, Column],
    values: Mapping[str, Series],
    declared_fps: float | None,
    given_fps: float | None,
) -> tuple[Timeline, float | None]:
    """Returns evenly spaced frames and their fps. Gaps are detected even if the fps is declared or given."""
    fps = given_fps or declared_fps
    if len(rows) < 2:
        return Timeline(rows), fps
    values = {kind: np.where(np.isfinite(series), series, np.nan) for kind, series in values.items()}
    is_discontinuity = (
        _find_body_changes(values, columns["body"]) if "body" in values else np.zeros(len(rows) - 1, bool)
    )
    if "time" in values and not fps:
        _require_increasing(values["time"], "time")
        timeline, period = timing.resample_to_grid(rows, values["time"], is_discontinuity)
        return timeline, _infer_fps(columns["time"].title, period)

    steps = np.ones(len(rows) - 1)
    if "frame" in values and not np.isnan(values["frame"]).all():
        _require_increasing(values["frame"], "frame")
        stride = (intervals := np.diff(values["frame"])).min()
        steps = np.round(intervals / stride)
        # With a stride above 1, `declared_fps` could refer to either the rows or the frame numbers.
        fps = fps if stride == 1 else given_fps
    if "time" in values and (steps == 1).all():
        steps = _count_time_steps(values["time"], columns["time"].title, given_fps or declared_fps or 1)
    return timing.distribute_rows(rows, np.where(is_discontinuity, np.inf, steps)), fps
