"""Acclaim skeletons (ASF) and motion (AMC). Each joint is named after the bone that starts at it."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from badhmp.errors import InputError
from badhmp.formats import table, timing
from badhmp.formats.recording import Recording, check_expansion, check_size, deduplicate_names
from badhmp.motion.kinematics import Matrices, compose_rotations, propagate_transforms, rotate_about_axis

_MAX_ASF_BYTES = 1 << 20
_CHANNEL_NAMES = {"tx", "ty", "tz", "rx", "ry", "rz", "l"}
Fields = dict[str, list[str]]


@dataclass(frozen=True)
class _Bone:
    name: str
    parent: int
    direction: NDArray[np.float32]
    length: float
    axes: Matrices
    channel_names: list[str]


@dataclass(frozen=True)
class Asf:
    bones: list[_Bone]
    """In topological order, starting with the root."""
    radians_per_unit: float
    """Radians per angle unit."""
    units: float | None
    """Millimetres per length unit."""


def _tokenize_lines(content: bytes) -> Iterator[tuple[int, list[str]]]:
    numbered_lines = enumerate(table.decode_text(content).splitlines(), 1)
    return (
        (line_number, tokens)
        for line_number, line in numbered_lines
        if (tokens := line.partition("#")[0].split())
    )


def _parse_numbers(fields: Fields, key: str, count: int) -> NDArray[np.float32]:
    numbers = [table.parse_number(token) for token in fields.get(key, [])[:count]]
    if len(numbers) < count or not all(number is not None and abs(number) < 1e9 for number in numbers):
        raise InputError(
            f"bone {' '.join(fields.get('name', ['root']))!r}: expected {count} numbers after {key!r}."
        )
    return np.array(numbers, np.float32)


def _parse_bone(fields: Fields, name: str, parent: int, radians_per_unit: float) -> _Bone:
    """The `axis` angles are extrinsic rotations, in the declared order."""
    is_root = parent < 0
    axis_order = (fields.get("axis", [])[0 if is_root else 3 :] or ["xyz"])[0].lower()
    angles = (
        _parse_numbers({"orientation": ["0"] * 3} | fields, "orientation" if is_root else "axis", 3)
        * radians_per_unit
    )
    channel_names = [token.lower() for token in fields.get("order" if is_root else "dof", [])]
    if sorted(axis_order) != list("xyz") or not set(channel_names) <= _CHANNEL_NAMES:
        raise InputError(
            f"bone {name!r} has an unknown axis order ({axis_order[:40]!r}) or degree of freedom."
        )
    axes = np.eye(3, dtype=np.float32)[..., None]
    for axis in map("xyz".index, reversed(axis_order)):
        axes = rotate_about_axis(axes, axis, angles[axis, None])
    if is_root:
        return _Bone(name, parent, np.zeros((3, 1), np.float32), 0.0, axes, channel_names)
    direction, (length,) = _parse_numbers(fields, "direction", 3), _parse_numbers(fields, "length", 1)
    return _Bone(
        name, parent, direction[:, None] / np.linalg.norm(direction).clip(1e-9), length, axes, channel_names
    )


def read_asf(content: bytes) -> Asf:
    if len(content) > _MAX_ASF_BYTES:
        raise InputError("exceeds the size limit of 1 MiB for an ASF file.")
    sections: dict[str, Fields] = {"units": {}, "root": {}, "hierarchy": {}}
    bone_fields: list[Fields] = []
    section, fields = "", {}
    for _, (key, *values) in _tokenize_lines(content):
        if key.startswith(":"):
            section = key[1:].lower()
            fields = sections.setdefault(section, {})
        elif (section, key.lower()) == ("bonedata", "begin"):
            bone_fields.append(fields := {})
        else:
            fields.setdefault(key.lower(), []).extend(values)
    check_size(0, len(bone_fields))
    fields_by_name = {fields["name"][0].lower(): fields for fields in bone_fields if fields.get("name")}
    if not fields_by_name or "root" not in sections["hierarchy"]:
        raise InputError("has no :bonedata and :hierarchy. Expected an ASF file in UTF-8.")
    radians_per_unit = (
        1.0 if "".join(sections["units"].get("angle", [])).lower().startswith("rad") else np.pi / 180
    )
    bones = [_parse_bone(sections["root"], "root", -1, radians_per_unit)]
    for index, bone in enumerate(bones):
        for child in sections["hierarchy"].get(bone.name.lower(), []):
            if child.lower() not in fields_by_name:
                raise InputError(f"bone {child!r} is repeated in :hierarchy or missing from :bonedata.")
            bones.append(_parse_bone(fields_by_name.pop(child.lower()), child, index, radians_per_unit))
    if fields_by_name:
        raise InputError(
            f":hierarchy omits bone {next(iter(fields_by_name))!r}. The file is truncated or corrupt."
        )
    # Stored lengths are inches times `factor`. Exporters that ignore this convention write 1.
    factor = table.parse_number("".join(sections["units"].get("length", [])))
    return Asf(bones, radians_per_unit, 25.4 / factor if factor and factor > 0 and factor != 1 else None)


def _parse_channels(content: bytes, asf: Asf) -> tuple[list[int], float, dict[str, NDArray[np.float32]]]:
    """Returns the frame numbers, radians per angle unit, and each bone's `(channels, frames)` values."""
    channel_counts = {bone.name.lower(): len(bone.channel_names) for bone in asf.bones if bone.channel_names}
    tokens_by_bone: dict[str, list[str]] = {name: [] for name in channel_counts}
    frame_numbers: list[int] = []
    radians_per_unit = asf.radians_per_unit
    # A sentinel frame number triggers the validation of the last frame.
    for line_number, (key, *values) in itertools.chain(_tokenize_lines(content), [(0, ["9" * 12])]):
        name = key.lower()
        if not values and re.fullmatch(r"[0-9]{1,12}", key):
            if invalid_bones := [
                bone
                for bone, count in channel_counts.items()
                if len(tokens_by_bone[bone]) != count * len(frame_numbers)
            ]:
                raise InputError(
                    f"frame {frame_numbers[-1]} lacks or repeats {invalid_bones[0]!r}. "
                    "The file is truncated or corrupt."
                )
            if frame_numbers and int(key) <= frame_numbers[-1]:
                raise InputError(f"line {line_number}: frame {key} comes after frame {frame_numbers[-1]}.")
            frame_numbers.append(int(key))
        elif not frame_numbers:
            radians_per_unit = {":degrees": np.pi / 180, ":radians": 1.0}.get(name, radians_per_unit)
        elif name in channel_counts and channel_counts[name] == len(values):
            tokens_by_bone[name] += values
        elif values or all(bone.name.lower() != name for bone in asf.bones):
            raise InputError(
                f"line {line_number}: {key[:40]!r} with {len(values)} values does not match the skeleton."
            )
    if len(frame_numbers) < 2:
        raise InputError("contains no numbered frames. Expected an AMC file in UTF-8.")
    frame_numbers.pop()
    check_expansion(len(frame_numbers), len(asf.bones), len(content))
    channels = {}
    for name, tokens in tokens_by_bone.items():
        numbers = table.parse_columns("\n".join(tokens).encode(), "\t", 1, [0])
        if numbers is None or len(numbers) != len(tokens):
            raise InputError(f"a value of {name!r} is not a number.")
        channels[name] = np.ascontiguousarray(numbers.reshape(len(frame_numbers), -1).T)
    return frame_numbers, radians_per_unit, channels


def read_amc(content: bytes, asf: Asf) -> Recording:
    frame_numbers, radians_per_unit, channels = _parse_channels(content, asf)
    bones = asf.bones
    values = [
        dict(zip(bone.channel_names, channels.get(bone.name.lower(), []), strict=True)) for bone in bones
    ]
    leaf_indices = [index for index in range(len(bones)) if all(bone.parent != index for bone in bones)]
    parents = [bone.parent for bone in bones] + leaf_indices
    zero = np.zeros(1, np.float32)
    offsets = [
        bones[parent].direction * (bones[parent].length + values[parent].get("l", zero)) for parent in parents
    ]
    for index, bone_values in enumerate(values):
        offsets[index] = offsets[index] * (index > 0) + np.stack(
            np.broadcast_arrays(*(bone_values.get(f"t{axis}", zero) for axis in "xyz"))
        )

    def rotate_joint(index: int, orientation: Matrices) -> Matrices:
        bone = bones[index]
        orientation = compose_rotations(orientation, bone.axes)
        for name in (name for name in reversed(bone.channel_names) if name[0] == "r"):
            orientation = rotate_about_axis(
                orientation, "xyz".index(name[1]), values[index][name] * np.float32(radians_per_unit)
            )
        return compose_rotations(orientation, bone.axes.transpose(1, 0, 2))

    with np.errstate(invalid="ignore", over="ignore"):
        positions = propagate_transforms(
            parents, range(len(parents)), offsets, rotate_joint, len(frame_numbers)
        )
    timeline = timing.distribute_rows(positions, np.diff(np.array(frame_numbers, np.float64)))
    names = [bone.name for bone in bones] + [f"{bones[index].name}End" for index in leaf_indices]
    return Recording(
        timeline.positions,
        deduplicate_names(names),
        tuple(parents),
        units=asf.units,
        end_site_count=len(leaf_indices),
        is_measured=False,
        discontinuities=timeline.discontinuities,
    )
