"""A draft skeleton file for points that have no skeleton."""

import json
import re

from badhmp.datasets.recordings.skeleton_file import BASE_VERSION
from badhmp.errors import InputError
from badhmp.motion.joint_names import parse_joint_names
from badhmp.motion.joint_orders import JOINT_ORDERS

_TEMPLATE_JOINTS = {
    "pelvis": (None, r"asis?|psis?|ias|ips|fwt|bwt|sacr\w*|midhip|waist(front|back)?"),
    "neck": ("pelvis", r"c7|cv7|snj|clav|sternum|neck"),
    "head": ("neck", r"[fb]hd|hd[fb]|temple|head(front|top)?"),
    "hip": ("pelvis", r"hip|hjc|ftc|gtr?|troch\w*|asis?|waist(front|back)"),
    "knee": ("hip", r"knee?\w{0,3}|kjc|f[lm]e|shankupper"),
    "ankle": ("knee", r"ank\w*|ajc|fal|tam|heel"),
    "shoulder": ("neck", r"sho(ulder(top)?)?|sjc|sa[ej]|acrom\w*"),
    "elbow": ("shoulder", r"elb\w*|ejc|h[lm]e"),
    "wrist": ("elbow", r"wr[ab]|wrist\w*|wjc|rsp|usp|uhe"),
}
"""Each joint's parent, and a pattern for the markers that common marker sets attach near it."""
_MIDLINE_JOINTS = ("pelvis", "neck", "head")


def build_skeleton_template(point_names: tuple[str, ...]) -> str:
    """A skeleton file in which each joint's `from` is guessed from `point_names`."""
    points, lines = list(zip(point_names, parse_joint_names(point_names), strict=True)), []
    for stem, (parent_stem, pattern) in _TEMPLATE_JOINTS.items():
        for side in (None,) if stem in _MIDLINE_JOINTS else ("left", "right"):
            markers = [
                name
                for name, parsed_name in points
                if side in (None, parsed_name.side) and re.fullmatch(pattern, parsed_name.stem)
            ]
            parent = parent_stem if parent_stem in (None, *_MIDLINE_JOINTS) else f"{side}_{parent_stem}"
            entry = {"_".join(filter(None, (side, stem))): {"parent": parent, "from": markers}}
            lines.append(f"  {json.dumps(entry)[1:-1]}")
    return f'{{"version": {BASE_VERSION}, "joints": {{\n' + ",\n".join(lines) + "\n}}"


def build_missing_skeleton_error(point_names: tuple[str, ...]) -> InputError:
    point_count = len(point_names)
    orders = [order for order, names in JOINT_ORDERS.items() if len(names) == point_count]
    hint = ""
    if orders and point_names == tuple(map(str, range(point_count))):
        hint = f"If they are in a common order, pass --skeleton {' or '.join(orders)}. Otherwise: "
    return InputError(
        f"defines no skeleton for its {point_count} points. {hint}Save the text below, check each joint's "
        "'from' (the points whose mean it is; a joint with none is omitted), and pass it as "
        f"--skeleton FILE.\n{build_skeleton_template(point_names)}\nThe points: {json.dumps(point_names)}"
    )
