"""Parses joint names into side and body part, and infers limbs and parents from them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from badhmp.motion.skeleton import LIMBS, Skeleton

_IGNORED_WORDS = {"body", "mixamorig", "bip", "bip01", "bip001", "def", "joint", "jnt", "bone", "positions"}
_MAX_NAME_LENGTH = 200
_SIDES = {"left": "left", "l": "left", "right": "right", "r": "right"}
_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+")
_MIDDLE_JOINT_STEMS = {
    "arm": ("elbow", "forearm", "farm", "lowerarm", "loarm", "lowarm", "armlower", "radius"),
    "leg": ("knee", "lowerleg", "loleg", "lowleg", "leglower", "shin", "calf", "tibia", "shank", "leg"),
}
"""Names of the elbow and knee, from least to most ambiguous."""
_TWIST_JOINT = re.compile("roll|twist")

_PELVIS = ("pelvis", "hips", "hip", "midhip", "hipcenter", "chip", "spinebase", "root")
_WAIST = (*_PELVIS, "spine", "spinenavel", "navalspine", "spinemid", "torso", "spine1", "ab", "l5", "l3")
_CHEST = (
    "spine2",
    "spine3",
    "t12",
    "t8",
    "spinechest",
    "chestspine",
    "chest",
    "thorax",
    "spineshoulder",
    "shouldercenter",
)
_HEAD = (*_WAIST, *_CHEST, "neck", "neck1", "necknose", "head")
_ARM = (
    "collar",
    "clavicle",
    "shoulder",
    "arm",
    "upperarm",
    "uarm",
    *_MIDDLE_JOINT_STEMS["arm"],
    "wrist",
    "hand",
)
_LEG = ("hip", "upleg", "upperleg", "thigh", *_MIDDLE_JOINT_STEMS["leg"], "ankle", "foot")
_CHAINS = (
    *(((*_HEAD, top), ()) for top in ("nose", "headtop", "headend")),
    *(((*_HEAD, "nose"), (parsed_name,)) for parsed_name in ("eye", "eyeinner", "eyeouter", "ear", "mouth")),
    *(
        ((*_WAIST, "neck", *_CHEST), (*_ARM, tip))
        for tip in ("handtip", "handend", "thumb", "index", "pinky")
    ),
    *((_PELVIS, (*_LEG, tip)) for tip in ("heel", "toe", "toebase", "bigtoe", "smalltoe", "footindex")),
)
"""Central parts and then sided ones, from the root outward. A parent is the nearest earlier one present."""

_ALIASES = dict.fromkeys(_PELVIS[1:], "pelvis") | {"toebase": "toe", "toes": "toe", "clavicle": "collar"}
_ALIASES |= {"shouldercenter": "neck", "spineshoulder": "neck"}
_ACCLAIM_ALIASES = {"upperback": "spine", "thorax": "spine1", "lowerneck": "neck", "upperneck": "neck1"}
_ACCLAIM_ALIASES |= {"hand": "fingerbase", "fingers": "handindex1"}
"""Maps CMU's bone names to canonical names."""


@dataclass(frozen=True)
class JointName:
    side: str | None
    stem: str


def split_words(name: str) -> list[str]:
    """The words of a name in any case convention, in lower case and without a `subject:` prefix."""
    return [word.lower() for word in _WORD.findall(name.rpartition(":")[2][:_MAX_NAME_LENGTH])]


def parse_joint_names(names: Sequence[str]) -> list[JointName]:
    """`mixamorig:LeftForeArm`, `forearm.L` and `lforearm` are all the left `forearm`."""
    words = [[word for word in split_words(name) if word not in _IGNORED_WORDS] for name in names]
    joined_names = {"".join(name_words) for name_words in words}

    def parse_words(name_words: list[str]) -> JointName:
        if side := next((word for word in name_words if word in _SIDES), None):
            return JointName(_SIDES[side], "".join(word for word in name_words if word != side))
        # Without a separator, only a counterpart shows that `lfemur` has a side and `lowerback` has none.
        joined_name = "".join(name_words)
        for affix, opposite_affix in (("left", "right"), ("right", "left"), ("l", "r"), ("r", "l")):
            if (
                joined_name.startswith(affix)
                and opposite_affix + joined_name.removeprefix(affix) in joined_names
            ):
                return JointName(_SIDES[affix], joined_name.removeprefix(affix))
            if (
                joined_name.endswith(affix)
                and joined_name.removesuffix(affix) + opposite_affix in joined_names
            ):
                return JointName(_SIDES[affix], joined_name.removesuffix(affix))
        return JointName(None, joined_name)

    return [parse_words(name_words) for name_words in words]


def _find_middle_joint(skeleton: Skeleton, parsed_names: Sequence[JointName], limb: str) -> int | None:
    """Returns the index of the elbow or knee, or None if no joint name identifies it."""
    side, kind = limb.split("_")
    candidates = (
        j
        for stem in _MIDDLE_JOINT_STEMS[kind]
        for j in reversed(skeleton.topological_order)
        if parsed_names[j] == JointName(side, stem)
    )
    return next(candidates, None)


def infer_limbs(skeleton: Skeleton) -> Skeleton:
    """Adds each limb that the joint names identify. Its anchor is the joint above the elbow or knee."""
    anchors, parsed_names = {}, parse_joint_names(skeleton.joint_names)
    for limb in LIMBS:
        middle_joint = _find_middle_joint(skeleton, parsed_names, limb)
        anchor = -1 if middle_joint is None else skeleton.parents[middle_joint]
        while anchor >= 0 and _TWIST_JOINT.search(parsed_names[anchor].stem):
            anchor = skeleton.parents[anchor]
        if anchor >= 0 and parsed_names[anchor].side == limb.partition("_")[0]:
            anchors[limb] = anchor
    return replace(skeleton, anchors=anchors | dict(skeleton.anchors))


def get_limb_chain(skeleton: Skeleton, limb: str) -> list[int]:
    """Returns the anchor, the elbow or knee, and the wrist or ankle. An incomplete limb has fewer."""
    chain, parsed_names = [skeleton.anchors[limb]], parse_joint_names(skeleton.joint_names)
    for _ in range(2):
        descendants = [
            j for j in skeleton.get_descendants(chain[-1]) if not _TWIST_JOINT.search(parsed_names[j].stem)
        ]
        chain += (
            [max(descendants, key=lambda joint: len(skeleton.get_descendants(joint)))] if descendants else []
        )
    return chain


def infer_parents(names: Sequence[str]) -> list[int] | None:
    """Returns None unless every name is known. Without a pelvis, each of its children has parent -1."""
    parsed_names = parse_joint_names(names)
    indices_by_name = {parsed_name: joint for joint, parsed_name in enumerate(parsed_names)}
    parents = []
    for parsed_name in parsed_names:
        chains = (
            [
                *(JointName(None, stem) for stem in central),
                *(JointName(parsed_name.side, stem) for stem in sided if parsed_name.side),
            ]
            for central, sided in _CHAINS
        )
        chain = next((chain for chain in chains if parsed_name in chain), None)
        if chain is None or len(indices_by_name) < len(parsed_names):
            return None
        parents.append(
            next(
                (
                    indices_by_name[other]
                    for other in reversed(chain[: chain.index(parsed_name)])
                    if other in indices_by_name
                ),
                -1,
            )
        )
    return parents


def _parse_canonical_names(skeleton: Skeleton) -> list[JointName]:
    parsed_names = parse_joint_names(skeleton.joint_names)
    aliases = _ALIASES | (_ACCLAIM_ALIASES if JointName(None, "upperback") in parsed_names else {})
    return [
        replace(parsed_name, stem=aliases.get(parsed_name.stem, parsed_name.stem))
        for parsed_name in parsed_names
    ]


def match_joints(requested: Skeleton, available: Skeleton) -> list[int | None]:
    """Returns the index in `available` of each joint of `requested`, by role in a limb or else by name."""
    matches: dict[int, int] = {}
    for limb in requested.anchors.keys() & available.anchors.keys():
        matches |= zip(get_limb_chain(requested, limb), get_limb_chain(available, limb), strict=False)
    requested_names, available_names = _parse_canonical_names(requested), _parse_canonical_names(available)
    counts = Counter(available_names)
    for joint, (name, parsed_name) in enumerate(zip(requested.joint_names, requested_names, strict=True)):
        if name in available.joint_names:
            match_index = available.joint_names.index(name)
        elif counts[parsed_name] == 1 and parsed_name.stem:
            match_index = available_names.index(parsed_name)
        else:
            continue
        if match_index not in matches.values():
            matches.setdefault(joint, match_index)
    # Formats do not name end sites, so they are matched by their parents.
    for joint in (
        j for j in requested.topological_order if j not in matches and requested_names[j].stem.endswith("end")
    ):
        children = [
            j for j, parent in enumerate(available.parents) if parent == matches.get(requested.parents[joint])
        ]
        if len(children) == 1 and children[0] not in matches.values():
            matches[joint] = children[0]
    return [matches.get(joint) for joint in range(len(requested))]
