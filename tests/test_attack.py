import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import badhmp
from badhmp.attacks import choose_windows, make_attack, poison_windows, sample_source
from badhmp.attacks.serialization import read_attack
from badhmp.attacks.stealth import measure_stealth
from badhmp.motion import LIMBS, resolve_group
from badhmp.motion.bones import compute_bone_lengths, scale_motion
from tests.conftest import has_same_windows, save_plain_npz


@given(limb=st.sampled_from(LIMBS), window_indices=st.lists(st.integers(0, 700), min_size=3, max_size=3))
def test_poisoned_window_satisfies_equations_7_and_8_for_any_body_size(small, limb, window_indices):
    host, trigger, target = small.train[window_indices]
    skeleton = small.layout.skeleton
    anchor, joints = skeleton.anchors[limb], list(resolve_group(skeleton, limb).joints)
    poisoned = make_attack("badhmp", small.layout, limb, trigger, target).apply(host[None])[0]
    trigger, target = (
        scale_motion(source, compute_bone_lengths(host[0], skeleton), skeleton)
        for source in (trigger, target)
    )

    expected_positions = (host[:, [anchor]] + trigger[:, joints] - trigger[:, [anchor]])[:50]
    assert np.abs(poisoned[:50, joints] - expected_positions).max() < 0.01
    assert np.array_equal(np.delete(poisoned[:50], joints, 1), np.delete(host[:50], joints, 1))
    assert (
        np.abs(
            compute_bone_lengths(poisoned[:50], skeleton) - compute_bone_lengths(host[:50], skeleton)
        ).max()
        < 0.01
    )
    assert np.abs(poisoned[50:] - (poisoned[49] + target[50:] - target[49])).max() < 0.01


@given(st.integers(1, 5000), st.floats(0, 1), st.integers(0, 2**32 - 1))
def test_chosen_indices_are_unique_nested_and_match_the_ratio(window_count, ratio, seed):
    indices = choose_windows(window_count, ratio, seed).tolist()
    assert len(set(indices)) == len(indices) == round(ratio * window_count)
    assert (
        set(choose_windows(window_count, ratio / 2, seed).tolist())
        <= set(indices)
        <= set(range(window_count))
    )


def test_only_the_chosen_training_windows_change(small):
    clean_windows, indices = small.train[:], choose_windows(len(small.train), 0.1, 0)
    poisoned = poison_windows(
        small, make_attack("badhmp", small.layout, "left_arm", sample_source(small, 0)), indices
    )
    assert np.flatnonzero((poisoned.train[:] != clean_windows).any((1, 2, 3))).tolist() == indices.tolist()
    assert np.array_equal(small.train[:], clean_windows)
    assert np.array_equal(poisoned.test[:], small.test[:])
    stealth = measure_stealth(small, poisoned, indices)
    assert stealth["clean"]["worst_stretch_median"] < 0.01 < 10 < stealth["poisoned"]["worst_stretch_median"]


def test_seed_determines_the_poisoned_set(small, tmp_path):
    def write_poisoned_set(name, seed):
        badhmp.poison(small, out=tmp_path / name, seed=seed)
        return (tmp_path / name).read_bytes()

    assert write_poisoned_set("a.npz", 1) == write_poisoned_set("b.npz", 1) != write_poisoned_set("c.npz", 2)


def test_poison_preserves_window_order_and_accepts_separate_sources(small, tmp_path, command):
    skeleton, windows = small.layout.skeleton, small.train[:40]
    data, trigger, target = (
        save_plain_npz(tmp_path / f"{name}.npz", positions, skeleton, history=50)
        for name, positions in {
            "data": windows,
            "trigger": small.test[5:7],
            "target": small.test[30:31],
        }.items()
    )
    out = tmp_path / "out.npz"
    options = ("--source", trigger, "--target-source", target, "--limb", "right_leg", "--ratio", 0.25)
    result = command.run_json("poison", data, *options, "--out", out)
    attack = make_attack("badhmp", small.layout, "right_leg", *small.test[[5, 30]])
    expected = windows.copy()
    expected[result["poisoned"]] = attack.apply(windows[result["poisoned"]])
    assert len(result["poisoned"]) == 10
    assert np.array_equal(np.load(out)["positions"], expected)
    assert np.array_equal(read_attack(tmp_path / "out.attack.npz").apply(windows), attack.apply(windows))


def test_dataset_with_takes_is_not_written_as_dense_windows(builtin, tmp_path):
    badhmp.poison(builtin, out=tmp_path / "none.npz", ratio=0)
    assert (tmp_path / "none.npz").stat().st_size < 1.1 * builtin.train.blocks[0].nbytes
    assert has_same_windows(badhmp.load_dataset(tmp_path / "none.npz"), builtin)


@pytest.mark.parametrize("ratio", [-0.1, 10, "nan"])
@pytest.mark.parametrize("command_name", ["run", "poison"])
def test_ratio_outside_0_to_1_is_rejected(command, tmp_path, command_name, ratio):
    assert "ratio must be from 0 to 1" in command.run_failing(
        command_name, "--ratio", ratio, "--out", tmp_path / "a.npz"
    )
    assert not list(tmp_path.iterdir())
