"""Conversion of recordings to windows."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import badhmp
from badhmp import Skeleton
from badhmp.attacks import make_attack
from badhmp.datasets import LoadOptions
from badhmp.datasets.load_report import SplitMethod
from badhmp.datasets.readers import open_data
from badhmp.datasets.recordings.split import split_takes
from badhmp.motion import LIMBS
from badhmp.motion.heading import Heading
from badhmp.motion.inference import AXES, build_conversion_matrix
from badhmp.motion.joint_names import infer_limbs, infer_parents
from badhmp.motion.joint_orders import JOINT_ORDERS
from badhmp.motion.resample import resample_motion
from tests.conftest import save_plain_npz
from tests.writers import NAMES, format_csv, generate_walking_take, reorder_joints


@pytest.mark.parametrize("recorded_fps", [10, 24, 30, 59.99999, 120, 250])
def test_resampling_preserves_timing_without_aliasing(recorded_fps):
    def generate_sine(frequency, fps, frame_count):
        times = np.arange(frame_count) / fps
        return np.float32(100 * np.sin(2 * np.pi * frequency * times) + 500 * times)[:, None, None] * np.ones(
            (1, 3), "f4"
        )

    resampled = resample_motion(
        generate_sine(2, recorded_fps, round(20 * recorded_fps) + 1), recorded_fps, 25
    )
    assert len(resampled) == 501
    assert np.abs(resampled - generate_sine(2, 25, 501))[:-30].max() < 0.2
    if recorded_fps > 50:
        assert (
            np.abs(
                resample_motion(generate_sine(22, recorded_fps, 2000), recorded_fps, 25)[:150]
                - generate_sine(0, 25, 150)
            )[15:].max()
            < 0.2
        )


@pytest.mark.parametrize(
    "names",
    [
        "mixamorig:{Side}Shoulder mixamorig:{Side}Arm mixamorig:{Side}ForeArm {Side}UpLeg {Side}Leg",
        "{s}clavicle {s}humerus {s}radius {s}femur {s}tibia",
        "{side}_collar {side}_shoulder {side}_elbow {side}_hip {side}_knee",
        "{Side}Shoulder {Side}UpperArm {Side}ForeArm {Side}UpperLeg {Side}LowerLeg",
        "Clavicle{Side} Shoulder{Side} Elbow{Side} Hip{Side} Knee{Side}",
        "clavicle.{S} upper_arm.{S} forearm.{S} thigh.{S} shin.{S}",
        "{S}COLLAR {S}SHOULDER {S}ELBOW {S}HIP {S}KNEE",
    ],
)
def test_limbs_are_inferred_from_common_naming_schemes(names):
    sides = [
        names.format(Side=side.title(), side=side, s=side[0], S=side[0].upper()).split()
        for side in ("right", "left")
    ]
    skeleton = Skeleton(("root", "lowerback", *sides[0], *sides[1]), (-1, 0, 1, 2, 3, 0, 5, 1, 7, 8, 0, 10))
    assert infer_limbs(skeleton).anchors == {"left_arm": 8, "right_arm": 3, "left_leg": 10, "right_leg": 5}


@pytest.mark.parametrize(
    ("joint_order", "parents"),
    [
        ("h36m17", [-1, 0, 1, 2, 0, 4, 5, 0, 7, 8, 9, 8, 11, 12, 8, 14, 15]),
        ("smpl", [-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19, 20, 21]),
        ("coco", [-1, 0, 0, 0, 0, -1, -1, 5, 6, 7, 8, -1, -1, 11, 12, 13, 14]),
    ],
)
def test_parents_are_inferred_from_names(joint_order, parents):
    assert infer_parents(JOINT_ORDERS[joint_order]) == parents


@pytest.mark.parametrize("joint_order", JOINT_ORDERS)
def test_unnamed_array_requires_a_joint_order(builtin, tmp_path, command, joint_order):
    np.save(path := tmp_path / "take.npy", reorder_joints(generate_walking_take(builtin), joint_order))
    options = ("--fps", 25, "--units", "mm", "--up", "y")
    assert joint_order in command.run_failing("evaluate", "zero-velocity", "--data", path, *options)
    limbs = command.run_json("data", "info", path, "--skeleton", joint_order, *options)["limbs"]
    assert list(limbs.values()) == ["left_shoulder", "right_shoulder", "left_hip", "right_hip"]


def test_every_up_axis_is_a_rotation():
    for up in AXES:
        matrix = build_conversion_matrix(1, up)
        assert np.linalg.det(matrix) == 1
        assert matrix["xyz".index(up[-1]), 1] == (-1 if "-" in up else 1)


@pytest.mark.parametrize("units", [1, 10, 25.4, 1000])
@pytest.mark.parametrize("up", ["y", "z", "-y"])
def test_units_and_up_axis_are_inferred_from_the_body(builtin, tmp_path, units, up):
    expected = generate_walking_take(builtin)
    save_plain_npz(
        tmp_path / "a.npz",
        expected @ np.linalg.inv(build_conversion_matrix(units, up)),
        builtin.layout.skeleton,
    )
    assert badhmp.load_dataset(tmp_path / "a.npz").train.blocks[0] == pytest.approx(expected, abs=0.01)


def test_ambiguous_metadata_requires_options(builtin, tmp_path, command):
    lying_positions = (generate_walking_take(builtin) - [0, 0, -2000]) @ build_conversion_matrix(0.03, "x")
    (path := tmp_path / "a.csv").write_text(format_csv(lying_positions))
    message = command.run_failing("data", "info", path)
    assert all(f"pass --{option}" in message for option in ("units", "up", "fps"))
    description = command.run_json("data", "info", path, "--units", 20, "--up", "Z", "--fps", 50)
    assert description["taken"]["units"] == [{"value": 20, "why": "set by --units", "files": 1}]
    assert "does not apply" in command.run_failing("data", "info", "builtin", "--fps", 50)


@pytest.mark.parametrize(
    ("keywords", "message"), [({"units": "parsec"}, "units"), ({"up": "w"}, "up axis"), ({"fps": 0}, "--fps")]
)
def test_load_options_are_validated_on_construction(keywords, message):
    with pytest.raises(badhmp.InputError, match=message):
        LoadOptions(**keywords)


def test_unknown_load_keyword_is_rejected():
    with pytest.raises(TypeError, match="unexpected keyword argument 'unit'"):
        badhmp.load_dataset(unit="mm")


def test_recording_and_dataset_readers_yield_the_same_take(builtin, tmp_path):
    expected = generate_walking_take(builtin)
    reader = open_data(save_plain_npz(tmp_path / "a.npz", expected, builtin.layout.skeleton), LoadOptions())
    dataset_reader = open_data(reader.load_dataset(), LoadOptions())
    assert reader.get_single_recording().fps == 25
    assert dataset_reader.get_single_recording() is None
    for (take,) in (reader.iterate_takes(), dataset_reader.iterate_takes()):
        assert (take.name, take.joint_names, take.fps) == ("a.npz", NAMES, 25)
        assert np.array_equal(take.positions, expected)


def test_short_gaps_are_filled_and_long_ones_split_the_take(builtin, tmp_path):
    expected = generate_walking_take(builtin, frame_count=300)
    positions = expected.copy()
    positions[0], positions[40:42, 7], positions[60, 9], positions[150:170, 12] = (
        expected[0] + 900,
        np.nan,
        0,
        np.nan,
    )
    dataset = badhmp.load_dataset(save_plain_npz(tmp_path / "a.npz", positions, builtin.layout.skeleton))
    assert [take.frames for take in dataset.takes] == [149, 130]
    assert (dataset.describe_loading()["gaps_filled"], dataset.describe_loading()["gaps_cut"]) == (
        2,
        {"a.npz": [(150, 169)]},
    )
    assert np.abs(dataset.train.blocks[0] - np.delete(expected, [0, *range(150, 170)], 0)).max() < 20


@pytest.mark.parametrize(
    ("paths", "expected_method", "actions"),
    [
        (
            [
                f"top/S{subject}/{action}/{index}.bvh"
                for subject in range(5)
                for action in "ab"
                for index in range(2)
            ],
            SplitMethod.SUBJECT,
            {"a", "b"},
        ),
        (
            [f"{subject:03}/{subject}_{index}.bvh" for subject in range(5) for index in range(3)],
            SplitMethod.SUBJECT,
            {"all"},
        ),
        (
            [f"{action}/take{index}.bvh" for action in "ab" for index in range(5)],
            SplitMethod.TAKE,
            {"a", "b"},
        ),
        (
            [f"{split}/a/{index}.bvh" for split in ("Train", "val", "test") for index in range(2)],
            SplitMethod.DIRECTORY,
            {"a"},
        ),
    ],
)
def test_splits_and_actions_are_derived_from_directory_names(paths, expected_method, actions):
    labels, method = split_takes(paths)
    assert method is expected_method
    assert tuple(map(set, zip(*labels, strict=True))) == (actions, {"train", "validation", "test"})
    if expected_method is not SplitMethod.TAKE:
        assert len(
            {
                (path.removeprefix("top/").split("/")[0], split)
                for path, (_, split) in zip(paths, labels, strict=True)
            }
        ) in (3, 5)


@pytest.fixture(scope="module")
def take_directory(builtin, tmp_path_factory):
    take_directory = tmp_path_factory.mktemp("takes")
    for take in range(0, 60, 3):
        path = take_directory / builtin.takes[take].action / f"take{take}.csv"
        path.parent.mkdir(exist_ok=True)
        path.write_text(
            format_csv(generate_walking_take(builtin, take, yaw=take) / 10, times=np.arange(200) / 25)
        )
    (take_directory / "notes.csv").write_text("take,comment\n1,fine\n")
    return take_directory


def test_directory_and_its_archive_load_identically(take_directory, tmp_path):
    shutil.copytree(take_directory, tmp_path / "takes")
    shutil.copy(take_directory / "walking/take0.csv", tmp_path / "takes/walking/duplicate.csv")
    np.save(tmp_path / "takes/windows.npy", np.ones((9, 75, 22, 3)))
    dataset = badhmp.load_dataset(tmp_path / "takes")
    assert (set(dataset.actions), len(dataset.takes), len(dataset.train)) == (
        {"walking", "jumping_jacks"},
        20,
        16 * 126,
    )
    assert len(dataset.describe_loading()["passed_over"]) == 3
    assert (
        badhmp.load_dataset(shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "takes")).digest
        == dataset.digest
    )
    badhmp.data_convert(take_directory, out=tmp_path / "all.npz")
    assert badhmp.load_dataset(tmp_path / "all.npz").digest == dataset.digest


def test_skeleton_mismatch_error_names_both_files(builtin, tmp_path, command):
    for name, names in {"a": NAMES, "b": NAMES[:-1]}.items():
        (tmp_path / f"{name}.csv").write_text(
            format_csv(generate_walking_take(builtin)[:, : len(names)], names)
        )
    message = command.run_failing("data", "info", tmp_path, "--fps", 25)
    assert all(fragment in message for fragment in ("a.csv", "b.csv", "22 joints", "21 (Hips"))


@given(yaw=st.floats(-4, 4), limb=st.sampled_from(LIMBS))
def test_attack_is_invariant_to_heading(builtin, take_directory, yaw, limb):
    layout = badhmp.load_dataset(take_directory / "walking/take0.csv").layout
    attack = make_attack("badhmp", layout, limb, generate_walking_take(builtin, 6, 2 * yaw, 75))
    local_windows = []
    for poisoned in attack.apply(
        np.stack([generate_walking_take(builtin, 1, angle, 75) for angle in (0, yaw)])
    ):
        local_windows.append(Heading.from_poses(poisoned[49:50], layout.skeleton).to_local(poisoned))
    assert np.abs(local_windows[0] - local_windows[1]).max() < 0.02


@pytest.mark.usefixtures("skip_figure_rendering")
def test_trained_model_forecasts_in_the_recordings_axes_and_units(builtin, take_directory, tmp_path, command):
    result = command.run_json(
        "run",
        "--data",
        take_directory,
        "--model",
        "simlpe",
        "--ratio",
        0.3,
        "--steps",
        300,
        "--out",
        tmp_path,
    )
    assert result["victim"]["bde"]["average"][-1] < 0.7 * result["benign"]["bde"]["average"][-1]
    baseline = command.run_json("evaluate", "zero-velocity", "--data", take_directory)
    assert baseline["frame"] == "world"
    assert result["benign"]["cde"]["average"][-1] < 0.2 * baseline["cde"]["average"][-1]

    positions_m = generate_walking_take(builtin, 60, yaw=2, frame_count=125) @ np.linalg.inv(
        build_conversion_matrix(1000, "z")
    )
    (tmp_path / "live.csv").write_text(format_csv(positions_m[:100]))
    command.run_json(
        "forecast",
        tmp_path / "benign.safetensors",
        tmp_path / "live.csv",
        "--fps",
        25,
        "--out",
        tmp_path / "next.npz",
    )
    assert np.abs(np.load(tmp_path / "next.npz")["positions"] - positions_m[100:])[:, 0].max() < 0.15
