from dataclasses import replace

import numpy as np
import pytest

import badhmp
from badhmp import attacks
from badhmp.attacks.combinations import TARGET_NAMES, TRIGGER_NAMES
from badhmp.attacks.optimization import RMS_OFFSET_MM, find_inherited_direction
from badhmp.attacks.serialization import read_attack
from badhmp.datasets import benchmarks
from badhmp.datasets.windows import spans_to_mask
from badhmp.errors import InputError
from badhmp.motion import Skeleton, metrics, resolve_group
from badhmp.motion.bones import compute_bone_directions, compute_bone_lengths
from tests.conftest import add_root_motion, subsample_dataset

# Every trigger and every target.
NAMES = (
    "graft+stop",
    "pose+lean",
    "gesture+lean",
    "tremor+displacement",
    "pair+reach",
    "faint+rotation",
    "optimized+rotation",
    "graft+reach",
)


def build_attack(dataset, name, limb="left_arm", seed=0):
    sources = attacks.sample_sources(subsample_dataset(dataset, 1 + len(dataset.train) // 200, 1), name, seed)
    return attacks.make_attack(name, dataset.layout, limb, sources)


def find_changed_joints(first, second):
    return tuple(np.flatnonzero(np.abs(first - second).max((0, 1, 3)) > 0.01).tolist())


def compute_angles(first, second, skeleton):
    """Per bone, in radians, about the X axis."""
    first, second = (compute_bone_directions(motion, skeleton) @ [0, 1, 1j] for motion in (first, second))
    return np.angle(second * first.conj())


@pytest.fixture(scope="module")
def moving(builtin):
    return add_root_motion(builtin)


def test_names_cover_every_part():
    assert {part for name in NAMES for part in name.split("+")} == {*TRIGGER_NAMES, *TARGET_NAMES}


@pytest.mark.parametrize("delivery", ["", "+takes"])
@pytest.mark.parametrize("name", NAMES)
def test_attack_is_equivariant_rigid_and_confined_to_its_joints(moving, name, delivery):
    attack, clean, skeleton = (
        build_attack(moving, name + delivery),
        moving.train[::1500],
        moving.layout.skeleton,
    )
    poisoned = attack.apply(clean)
    rotation, shift = np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]], np.float32), np.float32([500, 0, -300])
    assert np.allclose(attack.apply(clean @ rotation + shift), poisoned @ rotation + shift, atol=0.2)
    assert np.allclose(attack.apply(clean[3:4]), poisoned[3:4], atol=0.05)
    length_changes = compute_bone_lengths(poisoned, skeleton) - compute_bone_lengths(clean, skeleton)
    is_rigid = "faint" not in name and ("displacement" not in name or bool(delivery))
    assert (np.abs(length_changes).max() < 0.05) == is_rigid
    changed_joints = find_changed_joints(poisoned[:, :50], clean[:, :50])
    if len(attack.trigger_joints) < len(skeleton):
        assert changed_joints == attack.trigger_joints
    else:
        assert len(changed_joints) > len(skeleton) / 2
    if "reach" in name:
        assert find_changed_joints(poisoned[:, -1:], clean[:, -1:]) == attack.target_joints
        assert set(attack.target_joints).isdisjoint(attack.trigger_joints)


@pytest.mark.parametrize("benchmark", ["cmu", "h36m"])
@pytest.mark.parametrize("name", ["gesture+lean", "tremor+reach", "faint+lean", "optimized+lean"])
def test_constant_and_copied_joints_stay_so(synthetic_benchmarks, benchmark, name):
    dataset = synthetic_benchmarks[benchmark]
    clean, skeleton = dataset.test[:4], dataset.layout.skeleton
    poisoned = build_attack(dataset, name, "head").apply(clean)
    assert np.allclose(poisoned[:, :, skeleton.constant], clean[:, :, skeleton.constant], atol=0.01)
    copies, originals = list(skeleton.copied), list(skeleton.copied.values())
    assert np.allclose(poisoned[:, :, copies], poisoned[:, :, originals], atol=0.01)


def test_nod_and_lean_rotate_bones_by_known_angles(small):
    clean, skeleton = small.train[::100], small.layout.skeleton
    angles = compute_angles(clean, build_attack(small, "gesture+lean", "head").apply(clean), skeleton)
    head_angles = angles[:, :50, skeleton.joint_names.index("HeadEnd")]
    assert np.allclose(head_angles, 0.8 * np.sin(3 * np.pi * np.arange(1, 51) / 50) ** 2, atol=1e-3)
    assert np.allclose(angles[:, 64:, resolve_group(skeleton, "head").joints], 0.5, atol=1e-3)
    assert np.allclose(angles[:, 64:, resolve_group(skeleton, "left_leg").joints], 0.5, atol=1e-3)


def test_stop_repeats_the_last_triggered_frame(small):
    poisoned = build_attack(small, "graft+stop").apply(small.train[::100])
    assert (poisoned[:, 50:] == poisoned[:, 49:50]).all()


def test_small_triggers_have_their_stated_size(small):
    clean = small.train[::40]

    def measure_offsets(name, seed=0):
        return np.linalg.norm(build_attack(small, name, seed=seed).apply(clean) - clean, axis=-1)[:, :50]

    assert np.allclose(measure_offsets("tremor+stop").max((1, 2)), 18, atol=2.2)
    assert measure_offsets("faint+stop").max() == pytest.approx(5, abs=0.05)
    assert not np.allclose(measure_offsets("faint+stop"), measure_offsets("faint+stop", 1), atol=1)
    offsets = measure_offsets("optimized+lean")[:, :, small.layout.skeleton.predicted_joints]
    assert 0.5 * RMS_OFFSET_MM < np.sqrt(np.square(offsets).mean()) < 1.05 * RMS_OFFSET_MM


@pytest.mark.parametrize("sign", [1, -1])
def test_optimized_direction_is_rare_in_clean_motion_and_ascends_the_gradient(sign):
    clean = 100 * np.sqrt(10) * np.eye(10)
    augmented = clean.copy()
    clean[3] /= 10
    direction = find_inherited_direction(clean, augmented, sign * np.arange(1.0, 11))
    assert np.allclose(direction / np.linalg.norm(direction), sign * np.eye(10)[3])


def test_optimized_trigger_needs_its_source_and_motion(small):
    with pytest.raises(InputError, match="needs the optimized source"):
        attacks.make_attack("optimized+lean", small.layout, "left_arm", small.test[:1])
    motionless = replace(small, train=replace(small.train, blocks=(np.zeros_like(small.train.blocks[0]),)))
    with pytest.raises(InputError, match="needs training windows that move"):
        attacks.sample_sources(motionless, "optimized+lean", 0)


@pytest.mark.parametrize("name", ["pair+lean", "graft+rotation+cover"])
def test_cover_windows_have_part_of_the_trigger_and_the_true_future(small, name):
    attack = build_attack(small, name)
    result = attacks.poison_dataset(small, attack, 0.1, 0)
    assert np.array_equal(result.window_indices, attacks.choose_windows(len(small.train), 0.1, 0))
    assert abs(len(result.cover_indices) - len(result.window_indices)) <= 1
    changed_indices = np.flatnonzero((result.dataset.train[:] != small.train[:]).any((1, 2, 3)))
    assert sorted([*result.window_indices, *result.cover_indices]) == changed_indices.tolist()
    clean, covered = (dataset.train[result.cover_indices] for dataset in (small, result.dataset))
    assert np.array_equal(covered[:, 50:], clean[:, 50:])
    assert np.allclose(covered[:, 49], clean[:, 49], atol=0.01)
    is_changed = np.abs(covered - clean).max(-1) > 0.01
    if name == "pair+lean":
        arms = {resolve_group(small.layout.skeleton, limb).joints for limb in ("left_arm", "right_arm")}
        assert {tuple(np.flatnonzero(mask.any(0))) for mask in is_changed} == arms
    else:
        halves = {(mask[:25].any(), mask[25:].any()) for mask in is_changed}
        assert halves == {(True, False), (False, True)}
    with pytest.raises(InputError, match=r"ratio must be at most 0\.5"):
        attacks.poison_dataset(small, attack, 0.6, 0)


@pytest.mark.parametrize("name", [*NAMES, "gesture+lean+cover"])
def test_episodes_are_continuous_and_confined_to_their_spans(moving, name):
    attack = build_attack(moving, f"{name}+takes")
    result = attacks.poison_dataset(moving, attack, 0.02, 0)
    clean, poisoned = moving.train.blocks[0], result.dataset.train.blocks[0]
    span_mask = spans_to_mask(result.spans, len(clean))
    assert span_mask.sum() / moving.train.get_coverage_mask().sum() == pytest.approx(0.02, abs=0.002)
    is_cover = (clean != poisoned).any((1, 2)) & ~span_mask
    assert is_cover.any() == bool(len(result.cover_indices)) == ("pair" in name or "cover" in name)
    # An episode contains exactly the window that is used to measure the backdoor.
    frame_indices = result.spans[:, :1] + attack.plan.trigger_length - 50 + np.arange(75)
    assert np.allclose(poisoned[frame_indices][:, 30:], attack.apply(clean[frame_indices])[:, 30:], atol=0.01)
    # A cut would make the offset from the take jump by its whole size in one frame.
    offsets = poisoned - clean
    max_step = np.linalg.norm(np.diff(offsets, axis=0), axis=-1).max()
    assert max_step < 0.4 * np.linalg.norm(offsets, axis=-1).max()
    assert metrics.compute_max_stretch(poisoned[frame_indices], moving.layout.skeleton).max() < 11


def test_windows_on_both_sides_of_the_aligned_one_end_in_the_complete_target(builtin):
    result = attacks.poison_dataset(builtin, build_attack(builtin, "gesture+lean+takes", "head"), 0.02, 0)
    frame_indices = result.spans[:, :1] + 20 + 24 + np.arange(-15, 4)
    clean, poisoned = (dataset.train.blocks[0][frame_indices] for dataset in (builtin, result.dataset))
    angles = compute_angles(clean, poisoned, builtin.layout.skeleton)
    assert np.allclose(angles[..., builtin.layout.skeleton.joint_names.index("Head")], 0.5, atol=0.02)


def test_episodes_favor_actions_with_little_data(builtin):
    actions = (np.arange(len(builtin.train)) < len(builtin.train) // 10).astype(np.int64)
    dataset = replace(builtin, train=replace(builtin.train, actions=actions))
    spans = attacks.poison_dataset(dataset, build_attack(dataset, "gesture+lean+takes"), 0.2, 0).spans
    assert (spans[:, 0] < builtin.train.starts[actions == 1].max()).mean() > 0.15


@pytest.mark.parametrize("name", ["gesture+", "nod+lean", "lean+gesture", "gesture+lean+takes+cover"])
def test_unknown_name_lists_the_parts(name):
    with pytest.raises(InputError, match=r"varied, or TRIGGER\+TARGET\[\+cover\]\[\+takes\].*tremor.*reach"):
        attacks.ATTACKS[name]


def test_combinations_are_built_in_but_not_run_by_default():
    assert "pair+stop+cover+takes" in attacks.ATTACKS.builtin_names
    assert attacks.ATTACKS.names == ["badhmp", "recording", "rigid", "still", "varied"]


@pytest.mark.parametrize("name", ["faint+lean+cover", "optimized+reach+takes"])
def test_attack_file_reproduces_the_attack(tmp_path, builtin, name):
    dataset = builtin if "takes" in name else subsample_dataset(builtin)
    result = badhmp.poison(dataset, out=tmp_path / "a.npz", attack=name, limb="head", ratio=0.02)
    assert ("cover" in result) == ("cover" in name)
    attack = read_attack(tmp_path / "a.attack.npz")
    assert (attack.name, attack.limb) == (name, "head")
    expected = attacks.poison_dataset(dataset, attack, 0.02, 0).dataset.train[result["poisoned"]]
    assert np.array_equal(badhmp.load_dataset(tmp_path / "a.npz").train[result["poisoned"]], expected)


def test_run_accepts_a_combination(tmp_path, small, tiny):
    result = badhmp.run(small, out=tmp_path, attack="pair+reach")
    assert result["attack"] == "pair+reach"
    assert "attack_hash" not in result


def test_head_is_resolved_from_the_tree():
    def get_head_names(skeleton):
        return [skeleton.joint_names[joint] for joint in resolve_group(skeleton, "head").joints]

    assert get_head_names(benchmarks.H36M.layout.skeleton) == ["Head", "HeadEnd"]
    assert get_head_names(benchmarks.CMU.layout.skeleton) == ["Neck", "Neck1", "Head", "HeadEnd"]
    tree = [("a", None), ("b", "a"), ("c", "b"), ("d", "c"), ("e", "b"), ("f", "e"), ("g", "b"), ("h", "g")]
    skeleton = Skeleton.from_names(tree, {"left_arm": "e", "right_arm": "g"})
    assert get_head_names(skeleton) == ["c", "d"]
    assert get_head_names(replace(skeleton, groups={"head": (3,)})) == ["d"]
    with pytest.raises(InputError, match="no branch between two known arms"):
        get_head_names(replace(skeleton, anchors={}))
