"""Small motion files with known contents."""

import struct
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from badhmp.datasets import builtin
from badhmp.motion.joint_orders import JOINT_ORDERS

NAMES = builtin.LAYOUT.skeleton.joint_names


def generate_walking_take(dataset, take=0, yaw=0.0, frame_count=200):
    """A take of `builtin` that moves forward at 1 m/s, rotated by `yaw` radians about the vertical axis."""
    positions = (
        dataset.train.blocks[0][400 * take :][:frame_count]
        + np.outer(np.arange(frame_count), [0, 0, 40])[:, None]
    )
    return ((positions + np.array([500, 950, 0])) @ Rotation.from_euler("y", yaw).as_matrix().T).astype(
        np.float32
    )


def reorder_joints(positions, joint_order):
    """`builtin`'s joints in a named joint order. A joint that `builtin` lacks coincides with a nearby one."""
    limb_joints = {"shoulder": "Arm", "elbow": "ForeArm", "wrist": "Hand", "hip": "UpLeg", "knee": "Leg"}
    limb_joints |= {"ankle": "Foot", "heel": "Foot", "foot": "Toe", "foot_index": "Toe", "collar": "Arm"}
    limb_joints |= dict.fromkeys(("hand", "hand_tip", "thumb", "index", "pinky"), "HandEnd")

    def find_source(name):
        side, _, part = name.partition("_")
        if side in ("left", "right") and part in limb_joints:
            return side.title() + limb_joints[part]
        return "Hips" if name in ("pelvis", "spine_base") else "Chest" if "spine" in name else "Head"

    return positions[:, [NAMES.index(find_source(name)) for name in JOINT_ORDERS[joint_order]]]


def format_csv(positions, names=NAMES, times=None):
    header = ["time"] * (times is not None) + [f"{name}_{axis}" for name in names for axis in "xyz"]
    rows = positions.reshape(len(positions), -1)
    rows = rows if times is None else np.column_stack([times, rows])
    return (
        "\n".join(
            [
                ",".join(header),
                *(",".join(f"{value:.6f}".replace("nan", "") for value in row) for row in rows),
            ]
        )
        + "\n"
    )


def format_bvh(rows, order="ZXY", child="Bip01 L.Arm:1"):
    """A root, a child with six channels, a grandchild and its End Site."""
    rotations = " ".join(f"{axis}rotation" for axis in order)
    return (
        f"HIERARCHY\nROOT Hips\n{{\n OFFSET 7 8 9\n CHANNELS 6 Xposition Yposition Zposition {rotations}\n"
        f" JOINT {child}\n {{\n  OFFSET 5 5 5\n  CHANNELS 6 {rotations} Xposition Yposition Zposition\n"
        f"  JOINT Hand\n  {{\n   OFFSET 0 10.5 0\n   CHANNELS 3 {rotations}\n"
        "   End Site\n   {\n    OFFSET 1 2 3\n   }\n  }\n }\n}\n"
        f"MOTION\nFrames: {len(rows)}\nFrame Time: 0.0083333\n"
    ) + "".join(" ".join(f"{value:.3f}" for value in row) + "\n" for row in rows)


ASF = """:units
 length 0.45
 angle deg
:root
 order TX TY TZ RX RY RZ
 axis XYZ
 orientation 0 0 0
:bonedata
 begin
  name upper
  direction 0 1 0
  length 2
  axis 0 0 90 XYZ
  dof rx ry
 end
 begin
  name lower
  direction 1 0 0
  length 3
  axis 0 0 0 XYZ
 end
:hierarchy
 begin
  root upper
  upper lower
 end
"""
AMC = ":FULLY-SPECIFIED\n:DEGREES\n1\nroot 1 2 3 0 0 0\nupper 90 0\n2\nroot 0.5 0 0 90 0 90\nupper 0 0\n"


def encode_c3d(points, processor="intel", scale=-1.0, frame_count_field="FRAMES", analog_count=3):
    """`points` is `(frames, 2, 4)`, with a negative residual in a gap.

    `frame_count_field` selects the parameter that stores the frame count.
    """
    byte_order, frame_count = ">" if processor == "mips" else "<", len(points)

    def encode_floats(values):
        array = np.asarray(values, f"{byte_order}f4").ravel()
        if processor == "dec":
            return (array * 4).view("<u2").reshape(-1, 2)[:, ::-1].tobytes()
        return array.tobytes()

    def encode_words(*values):
        return struct.pack(f"{byte_order}{len(values)}H", *values)

    def encode_entry(group, name, body):
        return (
            struct.pack("bb", len(name), group) + name.encode() + encode_words(len(body) + 3) + body + b"\0"
        )

    def encode_parameter(name, data_type, shape, data, group=1):
        return encode_entry(group, name, struct.pack("bB", data_type, len(shape)) + bytes(shape) + data)

    section = bytes([1, 80, 1, {"intel": 84, "dec": 85, "mips": 86}[processor]]) + encode_entry(
        -1, "POINT", b""
    )
    section += encode_parameter("LABELS", -1, [4, 2], b"LKNERKNE") + encode_parameter("UNITS", -1, [2], b"mm")
    if frame_count_field == "FLOAT":
        section += encode_parameter("FRAMES", 4, [], encode_floats(frame_count))
    else:
        section += encode_parameter("FRAMES", 2, [], encode_words(min(frame_count, 65535)))
    if frame_count_field == "LONG_FRAMES":
        section += encode_parameter("LONG_FRAMES", 4, [], encode_floats(frame_count))
    if frame_count_field == "TRIAL":
        section += encode_entry(-2, "TRIAL", b"") + encode_parameter(
            "ACTUAL_START_FIELD", 2, [2], encode_words(1, 0), 2
        )
        section += encode_parameter(
            "ACTUAL_END_FIELD", 2, [2], encode_words(frame_count & 65535, frame_count >> 16), 2
        )
    header = (
        bytes([2, 80])
        + encode_words(2, analog_count, 1, min(frame_count, 65535), 0)
        + encode_floats(scale)
        + encode_words(3, 1)
        + encode_floats(100)
    )
    scaled = np.array(points, float) / ([1] if scale < 0 else [scale, scale, scale, 1])
    table = np.column_stack([scaled.reshape(frame_count, -1), np.ones((frame_count, analog_count))])
    data = encode_floats(table) if scale < 0 else table.round().astype(f"{byte_order}i2").tobytes()
    return header.ljust(512, b"\0") + section.ljust(512, b"\0") + data


def write_walk(path, skeleton, pose, frame_count=80):
    """Writes a BVH file in which `pose`, in mm, translates forward."""

    def format_joint(index):
        parent = skeleton.parents[index]
        offset = " ".join(map(str, pose[index] - pose[max(parent, 0)]))
        channels = "3 Xposition Yposition Zposition" if parent < 0 else "0"
        children = "".join(
            format_joint(child)
            for child, child_parent in enumerate(skeleton.parents)
            if child_parent == index
        )
        kind = "ROOT" if parent < 0 else "JOINT"
        return (
            f"{kind} {skeleton.joint_names[index]}\n{{\nOFFSET {offset}\nCHANNELS {channels}\n{children}}}\n"
        )

    rows = "".join(f"0 900 {20 * frame}\n" for frame in range(frame_count))
    Path(path).write_text(
        f"HIERARCHY\n{format_joint(0)}MOTION\nFrames: {frame_count}\nFrame Time: 0.04\n{rows}"
    )
