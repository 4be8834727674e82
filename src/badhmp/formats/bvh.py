"""Biovision hierarchy files."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from badhmp.errors import InputError
from badhmp.formats import table
from badhmp.formats.recording import (
    Recording,
    check_expansion,
    check_frame_count,
    check_size,
    deduplicate_names,
)
from badhmp.motion import Positions
from badhmp.motion.kinematics import Matrices, propagate_transforms, rotate_about_axis

MAX_DEPTH = 128
_MAX_HEADER_BYTES = 1 << 20
_CHUNK_FRAMES = 8192
_SAMPLED_FRAMES = 100
_MOTION = re.compile(rb"\bFrames\s*:\s*(\d{1,12})\s+Frame\s*Time\s*+:?\s*+(\S+)", re.IGNORECASE)
_ROOT = re.compile(r"(?:^|(?<=[\r\n])|(?<=HIERARCHY))[^\S\r\n]*+(?=ROOT\s)", re.IGNORECASE)
_STATEMENT = re.compile(
    r"\s*+(?:(?:ROOT|JOINT)\b(?P<name>[^{\r\n]*+)\s*+\{|(?P<tip>End\s*Site)[^{}]{0,200}\{|(?P<close>\})"
    r"|OFFSET\s+(?P<offset>\S+\s+\S+\s+[^\s{}]+)|CHANNELS\s+(?P<count>\d{1,2})(?P<channels>(?:\s+[XYZ]\w+)*)"
    r"|(?:#|//)[^\r\n]*|MOTION\b)",
    re.IGNORECASE,
)
_SEPARATORS_TO_NEWLINES = bytes.maketrans(b" \t\r\v\f\x1a,", b"\n\n\n\n\n\n.")


@dataclass
class _Joint:
    name: str | None
    """None for an End Site."""
    parent: int
    offset: list[float] = field(default_factory=list)
    channels: list[tuple[str, int]] = field(default_factory=list)
    """The lower-case name and column index of each channel."""


def _parse_hierarchy(text: str) -> list[_Joint]:
    if not (root := _ROOT.search(text)):
        raise InputError("has no ROOT. Expected a BVH file in UTF-8.")
    joints: list[_Joint] = []
    open_joints: list[int] = []
    cursor, column_count, text = root.end(), 0, text.rstrip()

    def build_error(reason: str) -> InputError:
        remaining_text = text[cursor:].lstrip()
        return InputError(
            f"line {len((text[: len(text) - len(remaining_text)] + 'x').splitlines())}: {reason}."
        )

    while cursor < len(text):
        match = _STATEMENT.match(text, cursor)
        if not match or (match.lastgroup and joints and not open_joints):
            raise build_error(
                "only one ROOT is supported"
                if match and match["name"]
                else f"unexpected {text[cursor:].split()[0][:40]!r}"
            )
        if match["name"] is not None or match["tip"]:
            open_joints.append(len(joints))
            joints.append(_Joint(match["name"], open_joints[-2] if joints else -1))
            check_size(0, len(joints))
            if len(open_joints) > MAX_DEPTH:
                raise build_error(f"joints nest deeper than the limit of {MAX_DEPTH}")
        elif match["offset"]:
            numbers = [table.parse_number(token) for token in match["offset"].split()]
            joints[open_joints[-1]].offset = [number for number in numbers if number is not None]
        elif match["count"]:
            names = match["channels"].lower().split()
            if len(set(names)) != int(match["count"]) or any(
                name[1:] not in ("position", "rotation", "scale") for name in names
            ):
                raise build_error(
                    f"CHANNELS must list {match['count']} distinct positions, rotations or scales"
                )
            joints[open_joints[-1]].channels += zip(
                names, range(column_count, column_count + len(names)), strict=True
            )
            column_count += len(names)
        elif match["close"] and len(joints[open_joints.pop()].offset) != 3:
            raise build_error("the joint that ends here has no OFFSET of three numbers")
        cursor = match.end()
    if open_joints or not column_count:
        raise build_error("a brace is not closed" if open_joints else "no joint has CHANNELS")
    return joints


def _parse_frames(
    content: bytes, start: int, column_count: int, declared_frame_count: int
) -> NDArray[np.float32]:
    """Parses all values as one column, so that the fast path accepts any whitespace."""
    values = table.parse_columns(memoryview(content.translate(_SEPARATORS_TO_NEWLINES))[start:], "\t", 1, [0])
    if values is not None and len(values) == declared_frame_count * column_count:
        return values.reshape(-1, column_count)
    rows = table.read_rows(content, start, " ", column_count, range(column_count))
    return rows.compress(~np.isnan(rows).all(axis=1), axis=0)


@np.errstate(invalid="ignore", over="ignore")
def _has_additive_positions(joints: list[_Joint], rows: NDArray[np.float32]) -> bool:
    """Whether position channels add to OFFSET. Most exporters write channels that replace it.

    The norm of replacing channels is close to the bone length, and that of additive channels is near 0.
    """
    sample, votes = rows[:: 1 + len(rows) // _SAMPLED_FRAMES], []
    for joint in joints[1:]:
        columns = {"xyz".index(name[0]): column for name, column in joint.channels if name[1:] == "position"}
        if offset_length := math.hypot(*(joint.offset[axis] for axis in columns)):
            channel_length = np.median(np.linalg.norm(sample[:, list(columns.values())], axis=1))
            votes.append(float(channel_length) < offset_length / 2)
    return 2 * sum(votes) > len(votes)


@np.errstate(invalid="ignore", over="ignore")
def _compute_positions(joints: list[_Joint], rows: NDArray[np.float32], is_additive: bool) -> Positions:
    values = np.ascontiguousarray(rows.T)
    offsets = []
    for joint in joints:
        components = [np.array([component], np.float32) for component in joint.offset]
        for name, column in joint.channels:
            if name[1:] == "position":
                axis = "xyz".index(name[0])
                components[axis] = values[column] + components[axis] if is_additive else values[column]
        offsets.append(np.stack(np.broadcast_arrays(*components)))

    def rotate_joint(index: int, orientation: Matrices) -> Matrices:
        for name, column in joints[index].channels:
            axis = "xyz".index(name[0])
            if name[1:] == "rotation":
                orientation = rotate_about_axis(orientation, axis, values[column] * np.float32(np.pi / 180))
        for name, column in joints[index].channels:
            if name[1:] == "scale":
                orientation = orientation.copy()
                orientation[:, "xyz".index(name[0])] *= values[column]
        return orientation

    return propagate_transforms(
        [joint.parent for joint in joints], range(len(joints)), offsets, rotate_joint, len(rows)
    )


def read_bvh(content: bytes) -> Recording:
    if not (motion_header := _MOTION.search(content, 0, _MAX_HEADER_BYTES)):
        raise InputError("has no 'Frames:' and 'Frame Time:' in its first MiB. Expected a BVH file in UTF-8.")
    parsed_joints = _parse_hierarchy(table.decode_text(content[: motion_header.start()]))
    declared_frame_count, period = (
        int(motion_header[1]),
        table.parse_number(table.decode_text(motion_header[2])),
    )
    check_size(declared_frame_count, len(parsed_joints))
    rows = _parse_frames(
        content,
        motion_header.end(),
        sum(len(joint.channels) for joint in parsed_joints),
        declared_frame_count,
    )
    check_frame_count(len(rows), declared_frame_count)
    check_expansion(len(rows), len(parsed_joints), len(content))

    order = sorted(range(len(parsed_joints)), key=lambda index: parsed_joints[index].name is None)
    if any(parsed_joints[joint.parent].name is None for joint in parsed_joints[1:]):
        raise InputError("has a joint inside an End Site.")
    joints = [parsed_joints[index] for index in order]
    for joint in joints[1:]:
        joint.parent = order.index(joint.parent)
    names = [
        f"{(joints[joint.parent].name or '').strip()}End" if joint.name is None else joint.name
        for joint in joints
    ]
    positions = np.empty((len(rows), len(joints), 3), np.float32)
    is_additive = _has_additive_positions(joints, rows)

    def compute_chunk(start: int) -> None:
        positions[start : start + _CHUNK_FRAMES] = _compute_positions(
            joints, rows[start : start + _CHUNK_FRAMES], is_additive
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compute_chunk, range(0, len(rows), _CHUNK_FRAMES)))
    return Recording(
        positions,
        deduplicate_names(names),
        tuple(joint.parent for joint in joints),
        fps=1 / period if period else None,
        is_measured=False,
        end_site_count=sum(joint.name is None for joint in joints),
    )
