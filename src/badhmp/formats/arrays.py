"""NumPy files that contain one take: positions, or AMASS joint angles."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from badhmp import files
from badhmp.errors import InputError
from badhmp.formats import npz
from badhmp.formats.recording import NotMotionError, Recording, check_size, deduplicate_names, parse_unit_name
from badhmp.motion import Positions
from badhmp.motion.joint_orders import JOINT_ORDERS
from badhmp.motion.kinematics import Matrices, compose_rotations, propagate_transforms, rotvec_to_matrix

Arrays = Mapping[str, NDArray[Any]]
VERSION = 1
KEYS = (
    *("badhmp", "version"),
    *("positions", "joint_names", "parents", "fps", "units", "up", "history"),
    *("poses", "trans", "mocap_framerate", "mocap_frame_rate"),
)
SMPL_NAMES = tuple(JOINT_ORDERS["smpl22"])
"""The body joints common to SMPL, SMPL-H and SMPL-X."""
_MIN_TRACKED_JOINTS = 9
_SMPL_PARENTS = (-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19)


def check_take_header(arrays: Arrays, name: str) -> None:
    """Rejects a badhmp file of a kind other than `take`, or of an unsupported version."""
    if (kind := json.loads(arrays["badhmp"].item())["kind"]) != "take":
        raise NotMotionError(f"is a badhmp {kind} file, not a recording.")
    files.check_version(name, arrays["version"].item(), VERSION)


def _has_confidence_columns(rows: Positions) -> bool:
    """Whether every fourth column is within 0 to 1, as in rows of x, y, z, visibility."""
    if rows.shape[1] % 4 or rows.shape[1] < 4 * _MIN_TRACKED_JOINTS:
        return False
    confidences = rows[:, 3::4]
    return bool(np.fmin.reduce(confidences, None) >= 0 and np.fmax.reduce(confidences, None) <= 1)


def parse_positions(arrays: Arrays) -> Recording:
    """Requires `positions`, whose windows are concatenated.

    `joint_names`, `parents`, `fps`, `units` and `up` are optional.
    """
    positions = npz.require_numeric(arrays["positions"], "positions")
    if positions.ndim == 2 and _has_confidence_columns(positions):
        raise NotMotionError(
            f"holds {positions.shape[1] // 4} joints of 4 values each: x, y, z and a confidence. "
            "Save array.reshape(len(array), -1, 4)[..., :3]."
        )
    if positions.ndim == 2 and positions.shape[1] % 3 == 0:
        positions = positions.reshape(len(positions), -1, 3)
    if positions.ndim not in (3, 4) or positions.shape[-1] != 3:
        hint = " If the fourth value is a confidence, save array[..., :3]." * (positions.shape[-1:] == (4,))
        raise NotMotionError(f"holds an array of shape {positions.shape}, not frames × joints × 3.{hint}")
    joint_count = positions.shape[-2]
    check_size(len(positions) * (positions.ndim == 3), joint_count)
    for key in ("joint_names", "parents"):
        if key in arrays and arrays[key].shape != (joint_count,):
            raise InputError(f"positions has {joint_count} joints, but {key} has shape {arrays[key].shape}.")
    parents = tuple(map(int, arrays["parents"])) if "parents" in arrays else ()
    units = arrays["units"].item() if "units" in arrays else None
    has_skeleton = {"joint_names", "parents"} <= set(arrays)
    return Recording(
        positions.reshape(-1, joint_count, 3),
        deduplicate_names(arrays["joint_names"].astype(str).tolist()) if "joint_names" in arrays else None,
        parents if parents.count(-1) == 1 else None,
        fps=float(arrays["fps"].item()) if "fps" in arrays else None,
        units=parse_unit_name(units) if isinstance(units, str) else units,
        up=str(arrays["up"].item()).lower() if "up" in arrays else None,
        default_units=1.0 if has_skeleton else None,
        default_up="y" if has_skeleton else None,
    )


def parse_smpl_offsets(table: NDArray[Any]) -> NDArray[np.float32]:
    """Each row of `table` is a joint's rest position or its offset from its parent, in metres."""
    rows = npz.require_numeric(np.squeeze(table), "the offsets")
    if rows.ndim != 2 or rows.shape[1] != 3 or len(rows) < len(SMPL_NAMES) or not np.isfinite(rows).all():
        raise InputError(
            f"expected x, y and z of at least {len(SMPL_NAMES)} SMPL joints, got shape {rows.shape}."
        )
    rows = rows[: len(SMPL_NAMES)].copy()
    knee_norm, foot_norm = (
        np.linalg.norm(rows[SMPL_NAMES.index(name)]) for name in ("left_knee", "left_foot")
    )
    if foot_norm > knee_norm:
        rows[1:] -= rows[list(_SMPL_PARENTS[1:])]
    if not 0.1 < (thigh_length := np.linalg.norm(rows[SMPL_NAMES.index("left_knee")])) < 1:
        raise InputError(f"the thigh length is {thigh_length:g}. Expected SMPL joints in metres (0.1 to 1).")
    return rows


def parse_amass(arrays: Arrays, offsets: NDArray[np.float32] | None) -> Recording:
    if offsets is None:
        raise InputError(
            "is an AMASS file, which has joint angles but no bone lengths. Pass --offsets with a file of "
            "SMPL joint offsets or rest positions."
        )
    poses = npz.require_numeric(arrays["poses"], "poses")
    translations, joint_count = npz.require_numeric(arrays["trans"], "trans"), len(offsets)
    poses = poses.reshape(len(poses), -1)
    if poses.shape[1] < 3 * joint_count or translations.shape != (len(poses), 3):
        raise InputError(
            f"the shapes of poses {poses.shape} and trans {translations.shape} do not match SMPL."
        )
    check_size(len(poses), joint_count)
    rotation_vectors = np.ascontiguousarray(poses[:, : 3 * joint_count].T).reshape(joint_count, 3, -1)

    def rotate_joint(joint: int, parent_orientation: Matrices) -> Matrices:
        return compose_rotations(parent_orientation, rotvec_to_matrix(rotation_vectors[joint]))

    joint_offsets = [offsets[0, :, None] + translations.T, *offsets[1:, :, None]]
    frame_rates = [
        float(arrays[key].item()) for key in ("mocap_framerate", "mocap_frame_rate") if key in arrays
    ]
    with np.errstate(invalid="ignore", over="ignore"):
        positions = propagate_transforms(
            _SMPL_PARENTS, range(joint_count), joint_offsets, rotate_joint, len(poses)
        )
    return Recording(
        positions,
        SMPL_NAMES,
        _SMPL_PARENTS,
        next(iter(frame_rates), None),
        1000.0,
        default_up="z",
        is_measured=False,
    )


def write_take(
    path: Path,
    positions: Positions,
    names: Sequence[str],
    parents: Sequence[int],
    fps: float,
    units: float = 1.0,
    up: str = "y",
) -> None:
    with files.open_atomic(path) as stream:
        npz.write_npz(
            stream,
            "take",
            VERSION,
            {},
            positions=positions,
            joint_names=names,
            parents=parents,
            fps=fps,
            units=units,
            up=up,
        )
