"""Parses the header of a coordinate table: the position columns and the declared metadata."""

import itertools
import re
from dataclasses import dataclass

from badhmp.errors import InputError
from badhmp.formats import table
from badhmp.formats.recording import NotMotionError, check_size
from badhmp.motion.joint_names import split_words

_UNIT = re.compile(r"(.*?)[(\[]([^()\[\]]*+)[)\]]|(.*[xyz])[_ ](mm|cm|m)", re.IGNORECASE)
_AXIS_LABEL = re.compile(r"([xyz])\d*", re.IGNORECASE)
_COORDINATE_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?P<joint>.+?)[\s._:/-]{0,8}+(?:pos(?:ition)?[\s._:]*+)?(?P<axis>[xyz])(?:pos(?:ition)?)?",
        r"(?P<axis>[xyz])[\s._:-]*(?P<joint>.+)",
    )
]
_OTHER_QUANTITY = re.compile(
    r"quat(ernion)?s?|ori(ent(ation)?)?s?|rot(ation)?s?|angles?|euler|vel(ocity|ocities)?"
    r"|acc(el(eration)?)?s?|gyro?|forces?|moments?"
)
"""A word that marks x, y and z columns as something other than a position."""
_OTHER_UNIT = re.compile(r"deg\w*|°|rad\w*|.*/s.*|n|n\W?mm?", re.IGNORECASE)
_QUANTITY_LETTERS = "qrva"
"""Quaternion, rotation, velocity and acceleration, as in `knee_qx`."""
_JOINT_COLUMN = re.compile(
    r"(joint|landmark|keypoint|marker|bone)[\s_]*(id|idx|index|name|type|no\.?|number)?", re.IGNORECASE
)
_MAX_COLUMNS = 1 << 14

JointColumns = list[tuple[str, list[int]]]
"""Each joint's name and its columns for x, y and z."""


@dataclass(frozen=True)
class Header:
    delimiter: str
    titles: list[list[str]]
    """The header rows, up to and including the row that names the axes."""
    joints: JointColumns
    units: set[str]
    start: int
    """Byte offset of the first data row."""


def split_unit(cell: str) -> tuple[str, str]:
    match = _UNIT.fullmatch(cell[:200])
    return ((match[1] or match[3] or "").rstrip(), match[2] or match[4] or "") if match else (cell, "")


def _is_other_quantity(label: str) -> bool:
    return any(_OTHER_QUANTITY.fullmatch(word) for word in split_words(label))


def _find_motive_positions(
    quantities: list[str], x_columns: list[int], rows_above: list[list[str]]
) -> JointColumns:
    """Motive writes rows of types, names and IDs, repeated in each column, above Position or Rotation."""
    x_columns = [
        x_column
        for x_column, quantity in zip(x_columns, quantities, strict=True)
        if quantity.lower() == "position"
    ]
    for row in rows_above:
        labels = [
            row[x_column]
            for x_column in x_columns
            if x_column + 1 < len(row) and row[x_column] == row[x_column + 1]
        ]
        # A marker can be listed both as measured and as solved, under one name.
        if len(labels) == len(x_columns) and len(set(labels)) > max(1, len(x_columns) / 3):
            return [
                (name, [x_column, x_column + 1, x_column + 2])
                for name, x_column in zip(labels, x_columns, strict=True)
            ]
    return []


def _parse_axis_row(cells: list[str], rows_above: list[list[str]]) -> JointColumns:
    """Parses a row of X, Y, Z cells, with each joint's name above its X."""
    axes = "".join(match[1].lower() if (match := _AXIS_LABEL.fullmatch(cell)) else " " for cell in cells)
    x_columns = [match.start() for match in re.finditer("xyz", axes)]
    if len(x_columns) < 2 or not rows_above:
        return []
    if len(axes.replace(" ", "")) > 3 * len(x_columns):
        raise InputError("the axis row does not have X, Y and Z, in that order, for each joint.")
    name_row = rows_above[-1]
    names = [cell for cell in name_row[x_columns[0] :] if cell]
    if len(names) != len(x_columns):
        if len(name_row) <= x_columns[-1] - 3:
            return []
        name_row = name_row + [""] * len(cells)
        names = [name_row[x_column] for x_column in x_columns]
    if {name.lower() for name in names} <= {"position", "rotation"}:
        return _find_motive_positions(names, x_columns, rows_above[:-1])
    triples = [
        (name, [x_column, x_column + 1, x_column + 2])
        for name, x_column in zip(names, x_columns, strict=True)
    ]
    return triples if any(names) else []


def _parse_coordinate_labels(cells: list[str]) -> JointColumns:
    """Parses cells such as `knee_x`, `Knee.X`, `x_knee` or `x3`."""
    best_triples: JointColumns = []
    for pattern in _COORDINATE_PATTERNS:
        columns_by_joint: dict[str, list[tuple[str, int]]] = {}
        for column, match in enumerate(pattern.fullmatch(cell[:200]) for cell in cells):
            if match:
                columns_by_joint.setdefault(match["joint"], []).append((match["axis"].lower(), column))
        complete_joints = {
            name: sorted(axes)
            for name, axes in columns_by_joint.items()
            if sorted(axis for axis, _ in axes) == list("xyz")
        }
        if len(complete_joints) > len(best_triples):
            best_triples = [(name, [column for _, column in axes]) for name, axes in complete_joints.items()]
            incomplete_joints = [
                name
                for name, axes in columns_by_joint.items()
                if len(axes) > 1 and name not in complete_joints
            ]
    if len(best_triples) > 1 and incomplete_joints:
        raise InputError(f"{incomplete_joints[0]!r} does not have exactly one column for each of x, y and z.")
    return best_triples


def _select_positions(triples: JointColumns, units: list[str]) -> JointColumns:
    """Drops the rotations, velocities and forces that many exporters write next to each position."""
    keys = ["".join(filter(str.isalnum, name.lower())) for name, _ in triples]
    key_set = set(keys)

    def has_quantity_letter(key: str) -> bool:
        joint, letter = key[:-1], key[-1:]
        is_side = letter == "r" and f"{joint}l" in key_set
        return letter in _QUANTITY_LETTERS and (joint in key_set or f"{joint}p" in key_set) and not is_side

    return [
        (name, columns)
        for key, (name, columns) in zip(keys, triples, strict=True)
        if not (
            _is_other_quantity(name)
            or _OTHER_UNIT.fullmatch(units[columns[0]])
            or (key and has_quantity_letter(key))
        )
    ]


def _reject_other_layout(rows: list[list[str]], triples: JointColumns, joints: JointColumns) -> None:
    """Raises where the last of `rows` is the header of motion in a layout that is not supported."""
    joint_columns = [cell for cell in rows[-1] if _JOINT_COLUMN.fullmatch(cell[:40])]
    if joint_columns and (joints or {"x", "y", "z"} <= {cell.lower() for cell in rows[-1]}):
        raise InputError(
            f"has one row per joint (column {joint_columns[0]!r}), which is not supported. Pivot it to one "
            "row per frame, with columns such as knee_x, knee_y, knee_z."
        )
    if len(triples) > 1:
        raise NotMotionError(
            f"has x, y and z columns of rotations or other quantities, and positions of {len(joints)} "
            "joints. Export the positions of two joints or more."
        )


def find_header(content: bytes) -> Header:
    lines = list(table.iterate_header_lines(content))
    for delimiter in table.DELIMITERS:
        rows: list[list[str]] = []
        for index, (line, _, stop) in enumerate(lines):
            if not any(row := table.split_cells(line, delimiter)):
                continue
            if len(row) > _MAX_COLUMNS:
                raise NotMotionError(f"has a line that exceeds the limit of {_MAX_COLUMNS:,} columns.")
            if not re.search("[xX]", line):
                rows.append(row)
                continue
            cells, units = map(list, zip(*map(split_unit, row), strict=True))
            triples = _parse_axis_row(cells, rows) or _parse_coordinate_labels(cells)
            rows.append(row)
            for next_line, _, end in lines[index + 1 :] if triples else ():
                if not any(next_row := table.split_cells(next_line, delimiter)):
                    continue
                if not any(
                    table.parse_number(cell) is not None or cell.lower() in table.MISSING[1:]
                    for cell in next_row
                ):
                    units, stop = [cell.strip("()[]") for cell in next_row] + [""] * len(row), end
                break
            if len(joints := _select_positions(triples, units)) < 2:
                _reject_other_layout(rows, triples, joints)
                continue
            check_size(0, len(joints))
            joint_units = {units[column].lower() for _, columns in joints for column in columns}
            return Header(delimiter, rows, joints, joint_units, stop)
    if any(line.upper().startswith("MARKER_NAMES") for line, _, _ in lines):
        raise NotMotionError(
            "is a Qualisys TSV export without a row of column names. Export it with the column header."
        )
    raise NotMotionError(
        "has no header that names x, y and z columns for two joints or more, such as knee_x, knee_y, knee_z."
    )


def parse_metadata(titles: list[list[str]]) -> dict[str, str]:
    """Returns the declared `up` and TRC's keys `datarate`, `numframes` and `units`.

    TRC has a row of keys over a row of values, Vicon the rate under the section's name, Qualisys a row for
    each key and value, and Motive one row in which keys and values alternate.
    """
    metadata: dict[str, str] = {}
    for keys, values in itertools.pairwise(titles):
        match keys[0].lower():
            case "datarate":
                metadata |= zip((key.lower() for key in keys if key), filter(None, values), strict=False)
            case "trajectories":
                metadata |= {"datarate": values[0], "up": "z"}
            case "frequency":
                metadata["datarate"] = "".join(keys[1:2])
            case "format version":
                fields = {key.lower(): value for key, value in zip(keys[::2], keys[1::2], strict=False)}
                if fields.get("coordinate space", "").lower() == "local":
                    raise InputError(
                        "has Coordinate Space Local, in which a bone's position is relative to its parent. "
                        "Export it with global coordinates."
                    )
                metadata["datarate"] = fields.get("export frame rate", "")
                metadata["units"] = fields.get("length units", "")
    return metadata
