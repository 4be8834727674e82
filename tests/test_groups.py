"""Joint groups: specification parsing, validation, bone attachment, mirroring and serialization."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from badhmp import InputError, Skeleton
from badhmp.motion import LIMBS, Layout, resolve_group
from badhmp.motion.bones import attach_bones, compute_bone_vectors
from badhmp.motion.groups import get_opposite_limb, mirror_group, resolve_groups
from badhmp.motion.joint_names import infer_limbs
from tests.test_motion import generate_skeleton_and_rng

PARENTS = {
    "pelvis": None,  # 0
    "spine": "pelvis",
    "rig:head": "spine",
    "left_shoulder": "spine",  # 3
    "left_elbow": "left_shoulder",
    "left_wrist": "left_elbow",
    "right_shoulder": "spine",  # 6
    "right_elbow": "right_shoulder",
    "right_wrist": "right_elbow",
    "left_hip": "pelvis",  # 9
    "left_knee": "left_hip",
    "right_hip": "pelvis",  # 11
    "right_knee": "right_hip",
}
ANCHORS = dict(zip(LIMBS, ("left_shoulder", "right_shoulder", "left_hip", "right_hip"), strict=True))
SKELETON = replace(
    Skeleton.from_names(list(PARENTS.items()), ANCHORS), groups={"wrists": (8, 5), "neck": (2,)}
)


@pytest.mark.parametrize(
    ("spec", "joints", "moved_joints", "anchor_joints"),
    [
        ("left_arm", (4, 5), (4, 5), (3, 3)),
        ("right_leg", (12,), (12,), (11,)),
        ("wrists", (5, 8), (5, 8), (4, 7)),
        ("subtree:spine", (2, 3, 4, 5, 6, 7, 8), (2, 3, 4, 5, 6, 7, 8), (1,) * 7),
        ("subtree: left_elbow ", (5,), (5,), (4,)),
        ("joints:left_shoulder", (3,), (3, 4, 5), (1, 1, 1)),
        ("joints:left_wrist,left_shoulder", (3, 5), (3, 4, 5), (1, 1, 1)),
        ("joints:left_hip, right_elbow,left_hip", (7, 9), (7, 8, 9, 10), (6, 6, 0, 0)),
        ("joints:rig:head", (2,), (2,), (1,)),
    ],
)
def test_spec_resolves_to_expected_joints(spec, joints, moved_joints, anchor_joints):
    group = resolve_group(SKELETON, spec)
    assert (group.name, group.joints) == (spec, joints)
    assert (group.moved_joints, group.anchor_joints) == (moved_joints, anchor_joints)
    assert group.follower_joints == tuple(sorted({*moved_joints} - {*joints}))
    assert group.other_joints == tuple(sorted({*range(13)} - {*moved_joints}))


def test_other_joints_exclude_constant_and_copied_joints():
    skeleton = replace(SKELETON, constant=(0, 9, 11), copied={2: 1})
    assert resolve_group(skeleton, "left_arm").other_joints == (1, 3, 6, 7, 8, 10, 12)


@pytest.mark.parametrize(
    ("changes", "spec", "message"),
    [
        ({}, "tail", "unknown limb or joint group 'tail'.*right_leg, wrists, neck, head, subtree:JOINT"),
        ({}, "bones:spine", "unknown limb or joint group 'bones:spine'"),
        ({}, "", "unknown limb or joint group ''"),
        ({}, "subtree:tail", "no joint 'tail'. Its joints are pelvis, spine"),
        ({}, "joints:spine,tail", "no joint 'tail'"),
        ({}, "joints:", "no joint ''"),
        ({}, "subtree:left_wrist", "'subtree:left_wrist' is empty"),
        ({"groups": {"none": ()}}, "none", "'none' is empty"),
        ({}, "joints:spine,pelvis", "contains the root 'pelvis'"),
        ({"groups": {"base": (0,)}}, "base", "contains the root 'pelvis'"),
        ({"constant": (0,)}, "subtree:pelvis", "moves every predicted joint"),
        ({"constant": (0,)}, "joints:spine,left_hip,right_hip", "moves every predicted joint"),
        ({"anchors": {}}, "left_arm", "does not define left_arm.*--skeleton"),
    ],
)
def test_invalid_spec_is_rejected(changes, spec, message):
    with pytest.raises(InputError, match=message):
        resolve_group(replace(SKELETON, **changes), spec)


def test_resolve_groups_lists_limbs_first_and_skips_duplicates_and_empty_limbs():
    specs = ["neck", "subtree:left_shoulder", "right_leg", "joints:rig:head", "wrists"]
    assert [group.name for group in resolve_groups(SKELETON, specs)] == [*LIMBS, "neck", "wrists"]
    skeleton = replace(SKELETON, anchors={"right_leg": 11, "left_leg": 10, "left_arm": 3})
    assert [group.name for group in resolve_groups(skeleton)] == ["right_leg", "left_arm"]


def test_attach_bones_translates_followers_rigidly():
    # The chain is root, a, b, c, stored in reverse, with a separate leaf.
    skeleton = Skeleton(("c", "b", "a", "root", "leaf"), (1, 2, 3, -1, 3))
    positions = np.float32([[1, 6, 0], [1, 3, 0], [1, 1, 0], [1, 0, 0], [9, 9, 9]])
    attach_bones(positions, np.float32([[0, 0, 7], [4, 0, 0]]), resolve_group(skeleton, "joints:a,c"))
    assert positions.tolist() == [[5, 2, 7], [5, 2, 0], [5, 0, 0], [1, 0, 0], [9, 9, 9]]


@given(generate_skeleton_and_rng(), st.sampled_from([(), (3,), (2, 3)]), st.data())
def test_attach_bones_sets_only_the_bones_of_the_group(skeleton_and_rng, batch_shape, data):
    skeleton, rng = skeleton_and_rng
    joints = sorted(data.draw(st.sets(st.sampled_from(skeleton.topological_order[1:]), min_size=1)))
    group = resolve_group(skeleton, "joints:" + ",".join(skeleton.joint_names[joint] for joint in joints))
    original = rng.normal(0, 500, (*batch_shape, len(skeleton), 3)).astype(np.float32)
    bones = rng.normal(0, 200, (*batch_shape, len(joints), 3)).astype(np.float32)

    attach_bones(positions := original.copy(), bones, group)

    expected_bones = compute_bone_vectors(original, skeleton)
    expected_bones[..., joints, :] = bones
    assert compute_bone_vectors(positions, skeleton) == pytest.approx(expected_bones, abs=0.01)
    moved_joints = set(joints).union(*map(skeleton.get_descendants, joints))
    other_joints = [joint for joint in range(len(skeleton)) if joint not in moved_joints]
    assert group.other_joints == tuple(other_joints)
    assert positions[..., other_joints, :].tobytes() == original[..., other_joints, :].tobytes()


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("left_arm", "right_arm"),
        ("right_leg", "left_leg"),
        ("subtree:left_shoulder", "right_arm"),
        ("joints:left_elbow,right_knee", "joints:right_elbow,left_knee"),
        ("neck", "neck"),
        ("wrists", "wrists"),
        ("joints:left_wrist", None),
    ],
)
def test_mirror_group_returns_the_counterpart_among_the_candidates(spec, expected):
    candidates = resolve_groups(SKELETON, ["neck", "wrists", "joints:right_elbow,left_knee"])
    counterpart = mirror_group(resolve_group(SKELETON, spec), candidates)
    assert (counterpart and counterpart.name) == expected


def test_only_limbs_are_mirrored_without_mirror_indices():
    skeleton = replace(SKELETON, anchors={"left_arm": 3, "right_arm": 6})
    left_arm, right_arm, neck = candidates = resolve_groups(skeleton, ["neck"])
    assert (mirror_group(left_arm, candidates), mirror_group(neck, candidates)) == (right_arm, None)


def test_opposite_limb_is_defined_only_for_limbs():
    names = [*LIMBS, "left_wing", "neck"]
    expected = ["right_arm", "left_arm", "right_leg", "left_leg", None, None]
    assert list(map(get_opposite_limb, names)) == expected


def test_to_dict_omits_empty_groups():
    fields = replace(SKELETON, groups={}).to_dict()
    assert list(fields) == ["joint_names", "parents", "anchors", "constant", "copied"]
    assert Skeleton.from_dict(fields).groups == {}


def test_groups_round_trip_through_json():
    fields = json.loads(json.dumps(Layout(SKELETON).to_dict()))
    assert list(fields["skeleton"]["groups"].items()) == [("wrists", [8, 5]), ("neck", [2])]
    assert Layout.from_dict(fields).skeleton == SKELETON


def test_infer_limbs_preserves_groups():
    assert infer_limbs(replace(SKELETON, anchors={})) == SKELETON


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        *((groups, "groups must map each name") for groups in (None, [], [["neck", [2]]], "neck", 2)),
        *(({"neck": joints}, "'neck' must be a list") for joints in (None, 2, "2", {"2": 2})),
        *(
            ({"neck": [1, joint]}, "'neck' must contain joint indices from 0 to 12")
            for joint in (-1, 13, 2.0, True, "spine", None, [2])
        ),
        *(({name: [2]}, "must be a non-empty string") for name in ("", " ", 7)),
        *(({limb: [2]}, f"'{limb}' is the name of a limb") for limb in LIMBS),
        *(({name: [2]}, f"'{name}' contains ':'") for name in ("subtree:spine", "upper:body")),
    ],
)
def test_from_dict_rejects_malformed_groups(groups, message):
    with pytest.raises(InputError, match=message):
        Skeleton.from_dict(SKELETON.to_dict() | {"anchors": {}, "groups": groups})


def test_constructor_rejects_a_group_that_an_anchor_would_shadow():
    with pytest.raises(InputError, match="'neck' is the name of a limb"):
        replace(SKELETON, anchors={"neck": 1})
