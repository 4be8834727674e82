"""Positions that cannot be one human body are rejected, and imperfect recordings of one are not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import badhmp
from badhmp.motion import LIMBS, resolve_group
from badhmp.motion.inference import build_conversion_matrix
from badhmp.motion.plausibility import check_body
from tests.conftest import save_plain_npz
from tests.writers import NAMES, encode_c3d, format_csv, generate_walking_take, reorder_joints


@pytest.fixture
def load_positions(builtin, tmp_path):
    def save_and_load(positions, **options):
        if "skeleton" in options:
            np.save(path := tmp_path / "take.npy", positions)
            return badhmp.load_dataset(path, fps=25, **options)
        return badhmp.load_dataset(
            save_plain_npz(tmp_path / "take.npz", positions, builtin.layout.skeleton), **options
        )

    return save_and_load


@pytest.mark.parametrize(("actual", "declared"), [("coco", "h36m17"), ("h36m17", "coco")])
def test_wrong_joint_order_is_rejected(builtin, load_positions, actual, declared):
    positions = reorder_joints(generate_walking_take(builtin), actual)
    assert len(load_positions(positions, skeleton=actual).train) == 126
    with pytest.raises(badhmp.InputError, match=r"not a rigid human body.*--skeleton"):
        load_positions(positions, skeleton=declared, units="mm", up="y")


def test_2d_keypoints_with_a_confidence_are_rejected(builtin, load_positions):
    pixels = reorder_joints(generate_walking_take(builtin, yaw=1), "coco") / [5, -5, 1]
    pixels[..., 2] = np.random.default_rng(0).uniform(0, 1, pixels.shape[:2])
    with pytest.raises(badhmp.InputError, match="no depth"):
        load_positions(pixels, skeleton="coco", up="-y")


def test_anisotropic_scale_is_rejected(builtin, load_positions):
    with pytest.raises(badhmp.InputError, match="axes of different scales"):
        load_positions(generate_walking_take(builtin) * [9 / 16, 1, 9 / 16])


def test_noisy_image_coordinates_are_rejected(builtin, load_positions):
    positions = reorder_joints(builtin.train.blocks[0][:200], "mediapipe")
    positions = positions + np.random.default_rng(0).normal(0, 25, positions.shape)
    positions -= positions[:, 23:25].mean(axis=1, keepdims=True)
    with pytest.raises(badhmp.InputError, match="pose_world_landmarks"):
        load_positions(positions / [3400, -1900, -3400] + [0.5, 0.5, 0], skeleton="mediapipe", units="m")
    assert len(load_positions(positions / [1000, -1000, -1000], skeleton="mediapipe").train) == 126


@pytest.mark.parametrize("up", ["y", "z", "-y"])
def test_left_handed_axes_are_rejected_until_declared(builtin, load_positions, up):
    expected = generate_walking_take(builtin, yaw=1)
    right_handed = expected @ np.linalg.inv(build_conversion_matrix(1, up))
    with pytest.raises(badhmp.InputError, match="--up y:left-handed"):
        load_positions(right_handed * [-1, 1, 1])
    assert load_positions(right_handed * [-1, 1, 1], up=f"{up}:left-handed").train.blocks[0] == pytest.approx(
        expected
    )
    with pytest.raises(badhmp.InputError, match="Remove :left-handed"):
        load_positions(right_handed, up=f"{up}:left-handed")


def test_forecast_of_left_handed_data_is_in_the_same_axes(builtin, tmp_path):
    mirrored = generate_walking_take(builtin, yaw=1) * [-1, 1, 1]
    path = save_plain_npz(tmp_path / "take.npz", mirrored, builtin.layout.skeleton, up="y:left-handed")
    assert np.array(badhmp.forecast("zero-velocity", path)["positions"][0]) == pytest.approx(
        mirrored[-1], abs=0.01
    )


@pytest.mark.parametrize("person_count", [2, 3])
def test_frames_that_alternate_between_people_are_rejected(builtin, load_positions, person_count):
    people = [
        generate_walking_take(builtin, 6 * index) + np.array([1200 * index, 0, 0])
        for index in range(person_count)
    ]
    with pytest.raises(badhmp.InputError, match=f"{person_count} people"):
        load_positions(np.stack(people, 1).reshape(-1, 22, 3))


def test_units_that_give_an_impossible_size_are_rejected(builtin, load_positions, tmp_path):
    with pytest.raises(badhmp.InputError, match=r"with --units mm, the leg would be 0.7"):
        load_positions(generate_walking_take(builtin) / 1000, units="mm")
    (path := tmp_path / "metres.c3d").write_bytes(
        encode_c3d(np.array([[[0, 0, 0.1, 0], [0, 0, 1.6, 0]]] * 5))
    )
    with pytest.raises(badhmp.InputError, match=r"would be 1.5 mm long: pass --units"):
        badhmp.data_info(path)
    assert badhmp.data_info(path, units="m")["frames"] == 5


@given(
    take=st.integers(0, 65),
    frame_count=st.integers(1, 200),
    noise_mm=st.tuples(*[st.floats(0, 50)] * 3),
    gap_fraction=st.floats(0, 0.3),
    occluded_limbs=st.sampled_from([(), LIMBS[:2], LIMBS[2:], *((limb,) for limb in LIMBS)]),
)
def test_noisy_and_partly_tracked_bodies_pass(
    builtin, take, frame_count, noise_mm, gap_fraction, occluded_limbs
):
    rng, skeleton = np.random.default_rng(take), builtin.layout.skeleton
    poses = generate_walking_take(builtin, take, take, frame_count)
    poses += rng.normal(0, noise_mm, poses.shape)
    for limb in occluded_limbs:
        joints = resolve_group(skeleton, limb).joints
        poses[:, joints] += rng.normal(0, 300, poses[:, joints].shape)
    poses[rng.random(poses.shape[:2]) < gap_fraction] = np.nan
    assert check_body(poses, poses[:, 0], skeleton, is_left_handed=False) is None


@pytest.mark.parametrize("limb", LIMBS)
def test_window_set_with_stretched_bones_is_read(builtin, tmp_path, limb):
    skeleton, windows = builtin.layout.skeleton, builtin.train[::100]
    windows[:, :, resolve_group(skeleton, limb).joints] *= 2.5
    windows[:, 50:] += np.random.default_rng(0).normal(0, 300, (len(windows), 25, 22, 3))
    path = save_plain_npz(tmp_path / "set.npz", windows, skeleton, history=50, units="mm", up="y")
    assert np.array_equal(badhmp.load_dataset(path).train[:], windows)


def test_untracked_legs_are_excluded(builtin, tmp_path):
    positions = generate_walking_take(builtin)
    legs = [index for index, name in enumerate(NAMES) if name.endswith(("Leg", "Foot", "Toe"))]
    positions[:, legs] = 0
    path = save_plain_npz(tmp_path / "take.npz", positions, builtin.layout.skeleton)
    dataset = badhmp.load_dataset(path)
    assert np.array_equal(dataset.train.blocks[0], np.delete(positions, legs, axis=1))
    assert set(dataset.layout.skeleton.anchors) == {"left_arm", "right_arm"}
    assert "without LeftUpLeg" in dataset.describe_loading()["skeleton_from"]


def test_up_axis_is_inferred_for_a_stationary_root_centered_body(builtin, load_positions):
    positions = builtin.train.blocks[0][2000:2200]
    assert load_positions(positions @ np.linalg.inv(build_conversion_matrix(1, "z"))).train.blocks[
        0
    ] == pytest.approx(positions, abs=0.01)


def test_similar_files_override_the_default_up_axis(builtin, tmp_path):
    for take in range(3):
        positions = generate_walking_take(builtin, take) @ (
            build_conversion_matrix(1, "x") if take == 0 else np.eye(3)
        )
        save_plain_npz(
            tmp_path / f"{take}.npz",
            positions @ np.linalg.inv(build_conversion_matrix(1, "z")),
            builtin.layout.skeleton,
        )
    assert [(up["value"], up["files"]) for up in badhmp.data_info(tmp_path)["taken"]["up"]] == [("z", 3)]


def test_zeros_are_a_gap_in_a_joint_that_also_passes_the_origin(builtin, load_positions):
    expected, joint = generate_walking_take(builtin), NAMES.index("LeftFoot")
    expected -= expected[5, joint] + 1
    positions = expected.copy()
    positions[70:74, joint] = 0
    dataset = load_positions(positions)
    assert dataset.describe_loading()["gaps_filled"] == 1
    assert np.abs(dataset.train.blocks[0] - expected).max() < 60


def test_root_that_starts_at_the_origin_has_no_gap(builtin, load_positions):
    positions = generate_walking_take(builtin) - generate_walking_take(builtin)[0, 0]
    assert np.array_equal(load_positions(positions).train.blocks[0], positions)


def test_rest_pose_is_dropped_despite_an_occluded_joint(builtin, load_positions):
    positions = generate_walking_take(builtin)
    positions[0] += 900
    positions[1, 5] = np.nan
    assert load_positions(positions).describe_loading()["rest_poses_dropped"] == 1


def test_error_names_the_root_with_an_empty_from_list(builtin, tmp_path):
    (tmp_path / "take.csv").write_text(format_csv(generate_walking_take(builtin)))
    (tmp_path / "body.json").write_text(
        '{"joints": {"pelvis": {"parent": null, "from": []}, "Head": {"parent": "pelvis"}, '
        '"LeftLeg": {"parent": "pelvis"}}}'
    )
    with pytest.raises(badhmp.InputError, match="'pelvis' has an empty 'from'"):
        badhmp.data_info(tmp_path / "take.csv", skeleton=tmp_path / "body.json")
