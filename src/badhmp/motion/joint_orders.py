"""The joint orders of common pose formats, for arrays without joint names."""


def _prefix_both_sides(*parts: str) -> list[str]:
    return [f"{side}_{part}" for part in parts for side in ("left", "right")]


def _prefix_side(side: str, *parts: str) -> list[str]:
    return [f"{side}_{part}" for part in parts]


_ARM, _LEG = ("shoulder", "elbow", "wrist"), ("hip", "knee", "ankle")
_SMPL = [
    "pelvis",
    *_prefix_both_sides("hip"),
    "spine1",
    *_prefix_both_sides("knee"),
    "spine2",
    *_prefix_both_sides("ankle"),
    "spine3",
    *_prefix_both_sides("foot"),
    "neck",
    *_prefix_both_sides("collar"),
    "head",
    *_prefix_both_sides(*_ARM, "hand"),
]

JOINT_ORDERS: dict[str, list[str]] = {
    "coco": ["nose", *_prefix_both_sides("eye", "ear", *_ARM, *_LEG)],
    "h36m17": [
        "pelvis",
        *_prefix_side("right", *_LEG),
        *_prefix_side("left", *_LEG),
        *("spine", "thorax", "neck", "head"),
        *_prefix_side("left", *_ARM),
        *_prefix_side("right", *_ARM),
    ],
    "kinect": [
        *("spine_base", "spine_mid", "neck", "head"),
        *_prefix_side("left", *_ARM, "hand"),
        *_prefix_side("right", *_ARM, "hand"),
        *_prefix_side("left", *_LEG, "foot"),
        *_prefix_side("right", *_LEG, "foot"),
        "spine_shoulder",
        *_prefix_side("left", "hand_tip", "thumb"),
        *_prefix_side("right", "hand_tip", "thumb"),
    ],
    "mediapipe": [
        "nose",
        *_prefix_side("left", "eye_inner", "eye", "eye_outer"),
        *_prefix_side("right", "eye_inner", "eye", "eye_outer"),
        *_prefix_both_sides("ear", "mouth", *_ARM, "pinky", "index", "thumb", *_LEG, "heel", "foot_index"),
    ],
    "smpl": _SMPL,
    "smpl22": _SMPL[:22],
}
