"""Skeleton files, and the joint groups that they define."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import badhmp
from badhmp import InputError
from badhmp.api.defence_inputs import DefenceInputs
from badhmp.attacks.serialization import read_attack
from badhmp.datasets.recordings.skeleton_file import format_skeleton_file, read_skeleton_file
from badhmp.defences.setting import Setting
from badhmp.predictors import ZeroVelocity
from tests.writers import NAMES, format_csv, generate_walking_take

STORED_DIRECTORY = Path(__file__).with_name("stored")
STORED_SKELETON = STORED_DIRECTORY / "2" / "skeleton.json"
POINT_NAMES = tuple("012345")
GROUP_JOINTS = ["Neck", "Head"]
GROUP_INDICES = tuple(map(NAMES.index, GROUP_JOINTS))


def read_modified_skeleton(directory, **changes):
    """Reads the stored file with some keys replaced. None removes a key."""
    fields = json.loads(STORED_SKELETON.read_text()) | changes
    path = directory / "skeleton.json"
    path.write_text(json.dumps({key: value for key, value in fields.items() if value is not None}))
    return read_skeleton_file(path, POINT_NAMES)


def test_stored_version_2_file_opens():
    skeleton, point_indices = read_skeleton_file(STORED_SKELETON, POINT_NAMES)
    assert skeleton.joint_names == ("pelvis", "neck", "head", "upper", "lower")
    assert (skeleton.parents, skeleton.anchors) == ((-1, 0, 1, 0, 3), {"left_leg": 3})
    assert skeleton.groups == {"head": (1, 2), "trunk": (1,)}
    assert point_indices == [[0], [1, 2], [3], [4], [5]]


@pytest.mark.parametrize("version", [None, 1])
def test_file_without_groups_opens_at_version_1(tmp_path, version):
    expected, _ = read_skeleton_file(STORED_SKELETON, POINT_NAMES)
    skeleton, _ = read_modified_skeleton(tmp_path, version=version, groups=None)
    assert skeleton == replace(expected, groups={})
    assert json.loads(format_skeleton_file(skeleton))["version"] == 1


def test_points_can_be_integer_indices(tmp_path):
    joints = {"a": {"parent": None, "from": [2, 4]}, "5": {"parent": "a"}}
    assert read_modified_skeleton(tmp_path, joints=joints, limbs=None, groups=None)[1] == [[2, 4], [5]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "version 3"),
        ({"version": 1}, 'requires "version": 2'),
        ({"version": None}, 'requires "version": 2'),
        ({"groups": {"head": "neck"}}, r"Expected `array`.*\$\.groups"),
        ({"groups": {"head": ["skull"]}}, "group 'head' names 'skull'"),
        ({"groups": {"left_arm": ["head"]}}, "invalid group name 'left_arm'"),
        ({"groups": {"subtree:neck": ["head"]}}, "invalid group name"),
        ({"groups": {"all": ["pelvis"]}}, "root"),
        ({"groups": {"back": ["spine"]}}, "group 'back' has no joint"),
        ({"limbs": {"tail": "upper"}}, "unknown limb 'tail'"),
        ({"limbs": {"left_leg": "hip"}}, "limb 'left_leg' names 'hip'"),
        ({"joints": {"0": {}}}, "parent"),
        ({"joints": None}, "joints"),
    ],
)
def test_invalid_file_is_rejected_with_path_and_cause(tmp_path, changes, message):
    with pytest.raises(InputError, match=rf"skeleton\.json: .*{message}"):
        read_modified_skeleton(tmp_path, **changes)


@pytest.fixture
def grouped_skeleton(builtin):
    return replace(builtin.layout.skeleton, groups={"head": GROUP_INDICES})


@pytest.fixture
def load_keywords(grouped_skeleton, tmp_path):
    (path := tmp_path / "skeleton.json").write_text(format_skeleton_file(grouped_skeleton))
    return {"skeleton": path, "fps": 25}


@pytest.fixture
def take_path(builtin, tmp_path):
    (path := tmp_path / "take.csv").write_text(format_csv(generate_walking_take(builtin)))
    return path


def test_data_info_lists_groups(take_path, load_keywords):
    assert badhmp.data_info(take_path, **load_keywords)["groups"] == {"head": GROUP_JOINTS}
    assert badhmp.data_info(take_path, history=900, **load_keywords)["groups"] == {"head": GROUP_JOINTS}
    assert "groups" not in badhmp.data_info(take_path, fps=25)


def test_groups_are_reindexed_when_untracked_joints_are_dropped(builtin, tmp_path, load_keywords):
    skeleton, positions = builtin.layout.skeleton, generate_walking_take(builtin)
    positions[:, skeleton.get_descendants(skeleton.anchors["left_leg"])] = 0
    (path := tmp_path / "partial.csv").write_text(format_csv(positions))
    description = badhmp.data_info(path, **load_keywords)
    assert "left_leg" not in description["limbs"]
    assert description["groups"] == {"head": GROUP_JOINTS}


def test_groups_survive_convert_poison_and_train(take_path, load_keywords, tmp_path):
    converted, poisoned, model = (tmp_path / name for name in ("a.npz", "b.npz", "c.safetensors"))
    badhmp.data_convert(take_path, out=converted, **load_keywords)
    result = badhmp.poison(converted, out=poisoned, limb="head")
    badhmp.train(poisoned, out=model, steps=1, device="cpu")
    attack = read_attack(Path(result["attack_file"]))
    assert attack.limb == "head"
    for stored in (
        badhmp.load_dataset(converted),
        badhmp.load_dataset(poisoned),
        attack,
        badhmp.load_model(model),
    ):
        assert stored.layout.skeleton.groups == {"head": GROUP_INDICES}


@pytest.mark.parametrize(
    ("spec", "expected_joints"),
    [("head", GROUP_JOINTS), ("joints:Neck,Head", GROUP_JOINTS), ("subtree:Neck", ["Head", "HeadEnd"])],
)
def test_poison_and_view_accept_any_group_spec(take_path, load_keywords, tmp_path, spec, expected_joints):
    result = badhmp.poison(take_path, out=tmp_path / "poisoned.npz", limb=spec, **load_keywords)
    clean = badhmp.load_dataset(take_path, **load_keywords).train[result["poisoned"]]
    poisoned = badhmp.load_dataset(result["out"]).train[result["poisoned"]]
    is_moved = np.abs(poisoned - clean)[:, :50].max(axis=(0, 1, 3)) > 0.01
    assert is_moved[NAMES.index("Head")]
    assert not is_moved[NAMES.index("LeftHand")]
    # Without the skeleton file, only the attack file defines the group.
    page = badhmp.view(take_path, window=0, attack_file=result["attack_file"], fps=25).page
    highlighted_joints = re.search(r'"joints": ?(\[[\d, ]*\])', page)[1]
    assert json.loads(highlighted_joints) == list(map(NAMES.index, expected_joints))


def test_group_of_the_data_is_resolved_for_a_model_without_it(builtin, grouped_skeleton):
    dataset = replace(builtin, layout=replace(builtin.layout, skeleton=grouped_skeleton))
    inputs = DefenceInputs("model", ZeroVelocity(builtin.layout), dataset, None)
    assert inputs.resolve_setting(Setting(groups=("head",))).groups == ("joints:Neck,Head",)
    with pytest.raises(InputError, match="'tail'"):
        inputs.resolve_setting(Setting(groups=("tail",)))


@pytest.mark.parametrize(
    ("keywords", "option"),
    [({"groups": "subtree:x"}, "--groups"), ({"method": "x"}, "method"), ({"fps": 30}, "--fps")],
)
def test_saved_guard_rejects_options_that_need_data(keywords, option):
    with pytest.raises(InputError, match=f"{option} does not apply"):
        badhmp.guard(STORED_DIRECTORY / "1" / "guard.safetensors", **keywords)
