"""Every attack on joint groups that are not limbs."""

from dataclasses import replace

import numpy as np
import pytest

import badhmp
from badhmp import attacks
from badhmp.attacks.serialization import read_attack, write_attack
from badhmp.datasets.windows import spans_to_mask
from badhmp.motion import metrics, resolve_group
from badhmp.motion.bones import compute_bone_directions, compute_bone_vectors, join_bones
from tests.conftest import add_root_motion

ATTACK_NAMES = ("badhmp", "rigid", "varied", "still", "recording")
GROUP_WITH_INNER_FOLLOWER = "joints:LeftForeArm,LeftHandEnd"
GROUP_SPECS = (
    "subtree:Neck",
    "subtree:Spine",  # Moves the shoulders, which determine the heading.
    "joints:Chest",  # Has follower joints on three branches.
    GROUP_WITH_INNER_FOLLOWER,
    "shins",  # A named group with two anchors.
)


@pytest.fixture(scope="module", params=["root-removed", "root-motion"])
def dataset(request, builtin):
    dataset = add_root_motion(builtin) if request.param == "root-motion" else builtin
    skeleton = dataset.layout.skeleton
    groups = {"shins": resolve_group(skeleton, "joints:LeftFoot,RightFoot").joints}
    return replace(dataset, layout=replace(dataset.layout, skeleton=replace(skeleton, groups=groups)))


def build_attack(dataset, name, spec):
    return attacks.make_attack(name, dataset.layout, spec, attacks.sample_sources(dataset, name, 0))


@pytest.mark.parametrize("spec", GROUP_SPECS)
@pytest.mark.parametrize("name", ATTACK_NAMES)
def test_trigger_changes_only_the_bone_directions_of_the_group(dataset, name, spec):
    skeleton, clean = dataset.layout.skeleton, dataset.train[::1500]
    group, poisoned = resolve_group(skeleton, spec), build_attack(dataset, name, spec).apply(clean)
    assert tuple(np.flatnonzero((poisoned != clean)[:, :50].any((0, 1, 3)))) == group.moved_joints
    bone_changes = np.abs(compute_bone_vectors(poisoned - clean, skeleton))[:, :50].max((0, 1, 3))
    assert tuple(np.flatnonzero(bone_changes > 0.01)) == group.joints
    # Equation 8 stretches bones in the future.
    rigid_frames = poisoned[:, :50] if name == "badhmp" else poisoned
    assert metrics.compute_max_stretch(rigid_frames, skeleton).max() < 0.01


@pytest.mark.parametrize("spec", GROUP_SPECS)
def test_grafted_bones_have_the_directions_of_the_source(dataset, spec):
    skeleton, attack = dataset.layout.skeleton, build_attack(dataset, "badhmp", spec)
    joints = resolve_group(skeleton, spec).joints
    actual, expected = (
        compute_bone_directions(windows, skeleton)[:, :50, joints]
        for windows in (attack.apply(dataset.train[::1500]), attack.sources)
    )
    # With root motion each host's heading rotates the directions about Y.
    axes = [1] if dataset.layout.has_root_motion else [0, 1, 2]
    assert np.abs(actual - expected)[..., axes].max() < 1e-4


@pytest.mark.parametrize("spec", GROUP_SPECS)
@pytest.mark.parametrize("name", ATTACK_NAMES)
def test_attack_file_round_trips(dataset, tmp_path, name, spec):
    attack, windows = build_attack(dataset, name, spec), dataset.train[::5000]
    with (tmp_path / "attack.npz").open("wb") as stream:
        write_attack(stream, attack, np.arange(3))
    loaded = read_attack(tmp_path / "attack.npz")
    assert (loaded.name, loaded.limb, loaded.layout) == (name, spec, dataset.layout)
    assert np.array_equal(loaded.apply(windows), attack.apply(windows))


def test_recording_target_continues_the_motion_of_follower_joints(dataset):
    """The target does not depend on the trigger's group, except in the bones that the trigger sets."""
    skeleton, windows = dataset.layout.skeleton, dataset.train[::1500]
    followers = resolve_group(skeleton, "joints:Chest").follower_joints
    actual, expected = (
        compute_bone_vectors(build_attack(dataset, "recording", spec).apply(windows), skeleton)
        for spec in ("joints:Chest", "left_leg")
    )
    assert np.abs(actual - expected)[:, :, followers].max() < 0.01


def test_recording_gesture_ignores_follower_bones_of_the_source(builtin):
    skeleton, windows = builtin.layout.skeleton, builtin.train[::1500]
    attack = build_attack(builtin, "recording", GROUP_WITH_INNER_FOLLOWER)
    bones = compute_bone_vectors(attack.sources, skeleton)
    bones[:, 5, resolve_group(skeleton, attack.limb).follower_joints] *= -1
    modified_attack = replace(attack, sources=join_bones(bones, skeleton))
    assert np.abs(modified_attack.apply(windows) - attack.apply(windows)).max() < 0.05


@pytest.mark.parametrize("spec", GROUP_SPECS)
def test_episodes_are_rigid_continuous_and_confined_to_their_spans(dataset, spec):
    result = attacks.poison_dataset(dataset, build_attack(dataset, "recording", spec), 0.1, 0)
    clean, poisoned = dataset.train.blocks[0], result.dataset.train.blocks[0]
    assert np.array_equal((clean != poisoned).any((1, 2)), spans_to_mask(result.spans, len(clean)))
    episodes = poisoned[result.spans[:, :1] + np.arange(-2, 69)]
    assert metrics.compute_max_stretch(episodes, dataset.layout.skeleton).max() < 0.01
    clean_max, poisoned_max = (
        windows.compute_means(metrics.compute_acceleration).max()
        for windows in (dataset.train, result.dataset.train)
    )
    assert poisoned_max < 1.5 * clean_max


@pytest.mark.parametrize("joint", ["LeftUpLeg", "Neck"], ids=["constant", "zero-length"])
def test_group_that_no_trigger_can_change_is_rejected(synthetic_benchmarks, joint):
    dataset = synthetic_benchmarks["cmu"]
    with pytest.raises(badhmp.InputError, match="cannot carry a trigger"):
        build_attack(dataset, "badhmp", f"joints:{joint}")
