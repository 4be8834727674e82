"""C3D point data, following the specification at c3d.org.

No library is used: ezc3d cannot read MIPS files, and c3d rejects some Vicon files and miscounts the frames of
OptiTrack files.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from badhmp.errors import InputError
from badhmp.formats import table
from badhmp.formats.recording import (
    NotMotionError,
    Recording,
    check_frame_count,
    check_size,
    deduplicate_names,
    parse_unit_name,
)

_BLOCK_BYTES = 512
_INTEL, _DEC, _MIPS = 84, 85, 86
_NON_POSITION_GROUPS = ("ANGLES", "FORCES", "MOMENTS", "POWERS", "SCALARS", "REACTIONS")


class _C3dFile:
    def __init__(self, content: bytes) -> None:
        start = (content[0] - 1) * _BLOCK_BYTES if content else 0
        if len(content) < start + _BLOCK_BYTES or start <= 0 or content[1] != 0x50:
            raise InputError("is truncated, or is not a C3D file.")
        self.processor = content[start + 3]
        if self.processor not in (_INTEL, _DEC, _MIPS):
            raise InputError(f"has the unknown processor type {self.processor}.")
        self.byte_order = ">" if self.processor == _MIPS else "<"
        self.header: list[int] = np.frombuffer(content, f"{self.byte_order}u2", 12).tolist()
        self._parameters = self._read_parameters(memoryview(content)[start + 4 : start + 256 * _BLOCK_BYTES])

    def decode_floats(self, words: NDArray[np.uint32]) -> NDArray[np.float32]:
        words = words.astype(np.uint32)
        if self.processor != _DEC:
            return words.view(np.float32)
        # A DEC float has its 16-bit halves swapped, and an exponent that is higher by 2 than in IEEE 754.
        return (words << np.uint32(16) | words >> np.uint32(16)).view(np.float32) / np.float32(4)

    def _read_parameters(self, section: memoryview) -> dict[str, tuple[int, list[int], memoryview]]:
        """Maps each `GROUP:NAME` to its type, shape and data. Real files often end in a corrupt entry."""
        group_names, parameters, offset = {}, {}, 0
        while offset + 2 < len(section):
            name_length, group_id = (int(value) for value in np.frombuffer(section, np.int8, 2, offset))
            link_offset = offset + 2 + abs(name_length)
            if not name_length or not group_id or link_offset + 4 > len(section):
                break
            name = table.decode_text(bytes(section[offset + 2 : link_offset])).strip().upper()
            if group_id < 0:
                group_names[-group_id] = name
            else:
                data_type, data_offset = (
                    int(np.frombuffer(section, np.int8, 1, link_offset + 2)[0]),
                    link_offset + 4 + section[link_offset + 3],
                )
                shape = list(section[link_offset + 4 : data_offset])
                parameters[group_id, name] = (
                    data_type,
                    shape,
                    section[data_offset : data_offset + abs(data_type) * math.prod(shape)],
                )
            next_distance = int(np.frombuffer(section, f"{self.byte_order}u2", 1, link_offset)[0])
            # Some MIPS writers store this field as little-endian.
            next_distance = (
                next_distance
                if self.processor != _MIPS
                or next_distance < 1 << 13
                or link_offset + next_distance < len(section)
                else next_distance >> 8 | (next_distance & 255) << 8
            )
            offset = link_offset + next_distance if next_distance else len(section)
        return {
            f"{group_names.get(group_id)}:{name}": value for (group_id, name), value in parameters.items()
        }

    def get_numbers(self, key: str) -> list[Any]:
        data_type, _, data = self._parameters.get(key, (0, [], b""))
        if data_type not in (2, 4):
            return []
        words = np.frombuffer(data, f"{self.byte_order}u{data_type}", len(data) // data_type)
        return [
            value
            for value in (words if data_type == 2 else self.decode_floats(words)).tolist()
            if math.isfinite(value)
        ]

    def get_strings(self, key: str) -> list[str]:
        """A list of more than 255 strings continues in `KEY2` and `KEY3`."""
        strings = []
        for key_suffix in ("", "2", "3"):
            data_type, shape, data = self._parameters.get(key + key_suffix, (0, [], b""))
            width = max([1, *shape[:1]])
            strings += [
                table.decode_text(bytes(data[offset : offset + width])).strip(" \0")
                for offset in range(0, len(data) * (data_type == -1), width)
            ]
        return strings

    def get_frame_count(self) -> int:
        header_count = self.header[4] - self.header[3] + 1
        declared_count = int([*self.get_numbers("POINT:FRAMES"), header_count][0])
        if 0 < declared_count < 0xFFFF and self.header[4] < 0xFFFF:
            return declared_count
        frame_range = [self.get_numbers(f"TRIAL:ACTUAL_{end}_FIELD") for end in ("START", "END")]
        if all(len(words) == 2 for words in frame_range):
            first_frame, last_frame = (int(low) + (int(high) << 16) for low, high in frame_range)
            declared_count = max(declared_count, last_frame - first_frame + 1)
        return max([declared_count or header_count, *map(int, self.get_numbers("POINT:LONG_FRAMES"))])


@np.errstate(invalid="ignore", over="ignore")
def read_c3d(content: bytes) -> Recording:
    file = _C3dFile(content)
    _, point_count, analog_count, *_ = file.header
    scale, _, fps = file.decode_floats(np.frombuffer(content, f"{file.byte_order}u4", 3, 12)).tolist()
    scale = [*file.get_numbers("POINT:SCALE"), scale][0]
    labels = [*file.get_strings("POINT:LABELS"), *[""] * point_count][:point_count]
    derived_labels = {
        label for group in _NON_POSITION_GROUPS for label in file.get_strings(f"POINT:{group}") if label
    }
    marker_indices = [point for point, label in enumerate(labels) if label not in derived_labels]
    if not marker_indices and any(file.get_numbers("ROTATION:USED")):
        raise NotMotionError(
            "contains segment transforms (the ROTATION group), which are not supported, and no markers. "
            "Export the joint positions as C3D points, TRC or CSV."
        )
    if not marker_indices:
        raise NotMotionError("contains no markers.")

    word_bytes, data_offset, declared_count = (
        4 if scale < 0 else 2,
        (file.header[8] - 1) * _BLOCK_BYTES,
        file.get_frame_count(),
    )
    if data_offset < _BLOCK_BYTES or not scale:
        raise InputError("has a corrupt header: the data offset or POINT:SCALE is missing.")
    check_size(declared_count, len(marker_indices))
    words_per_frame = 4 * point_count + analog_count
    available_count = max(0, len(content) - data_offset) // (word_bytes * words_per_frame)
    # The 16-bit frame count saturates at 0xFFFF. The data then extends to the padding of the last block.
    frame_count = (
        available_count
        if declared_count == 0xFFFF
        and (available_count - declared_count) * word_bytes * words_per_frame >= _BLOCK_BYTES
        else min(available_count, declared_count)
    )
    check_frame_count(max(frame_count, 0), declared_count)
    check_size(frame_count, len(marker_indices))
    words = np.frombuffer(
        content,
        file.byte_order + ("u4" if word_bytes == 4 else "i2"),
        frame_count * words_per_frame,
        data_offset,
    )
    words = words.reshape(frame_count, words_per_frame)[:, : 4 * point_count].reshape(
        frame_count, point_count, 4
    )[:, marker_indices]
    values = (
        file.decode_floats(words)
        if word_bytes == 4
        else words * np.array([scale, scale, scale, 1], np.float32)
    )
    positions = np.where(values[..., 3:] < 0, np.float32(np.nan), values[..., :3])

    screen_axis = "".join(file.get_strings("POINT:Y_SCREEN")).lower()
    return Recording(
        positions,
        deduplicate_names([labels[point] for point in marker_indices]),
        fps=[*file.get_numbers("POINT:RATE"), fps][0] or None,
        units=parse_unit_name("".join(file.get_strings("POINT:UNITS"))),
        default_up=screen_axis[1] if screen_axis in ("+y", "+z") else None,
    )
