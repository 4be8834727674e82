import numpy as np
import pytest

import badhmp
from badhmp import attacks
from badhmp.attacks.serialization import read_attack
from badhmp.datasets.windows import spans_to_mask
from badhmp.motion import metrics, resolve_group
from badhmp.motion.bones import compute_bone_directions
from tests.conftest import add_root_motion

ATTACK_NAMES = ("rigid", "varied", "still", "recording")


def build_attack(dataset, name, limb="left_arm"):
    return attacks.make_attack(name, dataset.layout, limb, attacks.sample_sources(dataset, name, 0))


@pytest.mark.parametrize("name", ATTACK_NAMES)
def test_bones_keep_their_length_and_only_the_limb_changes_in_the_history(small, name):
    clean, skeleton = small.train[::16], small.layout.skeleton
    attack = build_attack(small, name, "right_leg")
    poisoned = attack.apply(clean)
    assert metrics.compute_max_stretch(poisoned, skeleton).max() < 0.01
    changed_joints = np.flatnonzero((poisoned != clean)[:, :50].any((0, 1, 3)))
    assert tuple(changed_joints) == resolve_group(skeleton, "right_leg").joints
    assert np.allclose(attack.apply(clean[3:4]), poisoned[3:4], atol=0.01)


def test_rigid_attack_is_the_identity_on_its_source(small):
    attack = build_attack(small, "rigid")
    assert np.allclose(attack.apply(attack.sources), attack.sources, atol=0.05)


def test_still_trigger_is_constant_and_varied_triggers_are_distinct(small):
    def compute_trigger_directions(name):
        directions = compute_bone_directions(
            build_attack(small, name).apply(small.train[::16]), small.layout.skeleton
        )
        return directions[:, :50, resolve_group(small.layout.skeleton, "left_arm").joints]

    assert np.ptp(compute_trigger_directions("still"), axis=(0, 1)).max() < 1e-4
    varied = compute_trigger_directions("varied").reshape(-1, 450)
    distances = np.abs(varied[:, None] - varied).max(-1)
    assert distances[np.triu_indices(len(distances), 1)].min() > 1e-3


@pytest.mark.parametrize("name", ["rigid", "still", "recording"])
def test_attack_is_equivariant_to_rotation_about_y(builtin, name):
    moving_dataset = add_root_motion(builtin)
    attack, windows = build_attack(moving_dataset, name), moving_dataset.train[::900]
    rotation = np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]], np.float32)
    assert np.allclose(attack.apply(windows @ rotation), attack.apply(windows) @ rotation, atol=0.1)


def test_recording_attack_is_continuous_and_confined_to_its_spans(builtin):
    result = attacks.poison_dataset(builtin, build_attack(builtin, "recording"), 0.1, 0)
    clean_frames, poisoned_frames = builtin.train.blocks[0], result.dataset.train.blocks[0]
    span_mask = spans_to_mask(result.spans, len(poisoned_frames))
    assert np.array_equal((clean_frames != poisoned_frames).any((1, 2)), span_mask)
    assert span_mask.sum() / builtin.train.get_coverage_mask().sum() == pytest.approx(0.1, abs=0.002)
    assert np.array_equal(result.dataset.test[:64], builtin.test[:64])
    max_accelerations = [
        windows.compute_means(metrics.compute_acceleration).max()
        for windows in (builtin.train, result.dataset.train)
    ]
    assert max_accelerations[1] < 1.5 * max_accelerations[0]


def test_poison_writes_takes_and_spans_and_every_source(tmp_path, command, builtin):
    result = command.run_json("poison", "--attack", "recording", "--ratio", 0.02, "--out", tmp_path / "a.npz")
    assert [last - first + 1 for _, first, last in result["spans"]] == [67] * 6
    assert not badhmp.load_dataset(tmp_path / "a.npz").has_replaced_windows
    command.run_json("poison", "--attack", "varied", "--ratio", 0.001, "--out", tmp_path / "b.npz")
    assert np.array_equal(
        read_attack(tmp_path / "b.attack.npz").sources, build_attack(builtin, "varied").sources
    )
    message = command.run_failing(
        "poison", tmp_path / "b.npz", "--attack", "recording", "--out", tmp_path / "c.npz"
    )
    assert "needs takes" in message
    assert "the training takes fit only" in command.run_failing(
        "poison", "--attack", "recording", "--ratio", 0.9, "--out", tmp_path / "c.npz"
    )
