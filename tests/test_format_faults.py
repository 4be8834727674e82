"""Files from exporters and spreadsheets yield the expected values, or an error that names the cause."""

import io
import zipfile

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import badhmp
from badhmp.formats.bvh import read_bvh
from badhmp.formats.columns import read_columns
from badhmp.formats.file_collection import FileCollection
from badhmp.motion import LIMBS
from badhmp.motion.gaps import fill_gaps
from tests.conftest import save_plain_npz
from tests.writers import NAMES, format_bvh, format_csv, generate_walking_take, reorder_joints

COORDINATES = "hip_x,hip_y,hip_z,knee_x,knee_y,knee_z"
POINTS = [[[1, 2, 3], [4, 5, 6]]]


def build_table(title, labels, values=None):
    """A table with leading columns `title`, in which every coordinate of a row is that row's value."""
    rows = zip(labels, range(len(labels)) if values is None else values, strict=True)
    return "\n".join(
        [f"{title},{COORDINATES}", *(f"{label}" + f",{value}" * 6 for label, value in rows)]
    ).encode()


@pytest.mark.parametrize(
    "text",
    [
        "hip_x,hip_y,hip_z,hip_QX,hip_QY,hip_QZ,hip_QW,knee_x,knee_y,knee_z\n1,2,3,0,0,0,1,4,5,6",
        f"{COORDINATES},hip_rot_x,hip_rot_y,hip_rot_z,knee_vx,knee_vy,knee_vz\n1,2,3,4,5,6,0,0,0,0,0,0",
        f"{COORDINATES},flex_x (deg),flex_y (deg),flex_z (deg)\n1,2,3,4,5,6,7,8,9",
        ",hip,,,flex,,,knee,,\nFrame,X,Y,Z,X,Y,Z,X,Y,Z\n,mm,mm,mm,deg,deg,deg,mm,mm,mm\n1,1,2,3,7,8,9,4,5,6",
    ],
)
def test_only_position_columns_become_joints(text):
    recording = read_columns(text.encode())
    assert (recording.names, recording.positions.tolist()) == (("hip", "knee"), POINTS)


def test_right_side_suffix_is_not_parsed_as_a_rotation():
    header = ",".join(f"{joint}_{axis}" for joint in ("hip", "hip_l", "hip_r") for axis in "xyz")
    assert read_columns(f"{header}\n1,2,3,4,5,6,7,8,9".encode()).names == ("hip", "hip_l", "hip_r")


def test_trc_names_separated_by_single_tabs_are_parsed():
    axes = "\t".join(f"{axis}{index}" for index in range(5) for axis in "XYZ")
    text = f"Frame#\tTime\ta\tb\tc\td\te\n\t\t{axes}\n1\t0" + "\t1" * 15
    assert read_columns(text.encode()).names == tuple("abcde")


MOTIVE = (
    "Format Version,1.23,Export Frame Rate,120.0,Length Units,Meters,Coordinate Space,Global\n\n"
    f",Name{',A:Hip' * 7}{',A:Ab' * 7}\n,ID{',1' * 7}{',2' * 7}\n,{(',Rotation' * 4 + ',Position' * 3) * 2}\n"
    f"Frame,Time (Seconds){',X,Y,Z,W,X,Y,Z' * 2}\n0,0,0,0,0,1,1,2,3,0,0,0,1,4,5,6\n"
)


@pytest.mark.parametrize("text", [MOTIVE, MOTIVE.replace("Name", "").replace("ID", "")])
def test_motive_export_gives_named_positions_units_and_fps(text):
    recording = read_columns(text.encode())
    assert (recording.names, recording.positions.tolist()) == (("A:Hip", "A:Ab"), POINTS)
    assert (recording.units, recording.fps) == (1000, 120)


def test_qualisys_frequency_sets_fps():
    assert read_columns(f"FREQUENCY,60\n{COORDINATES}\n1,2,3,4,5,6".encode()).fps == 60


@pytest.mark.parametrize(
    ("trunk", "arm", "leg"),
    [
        ("Hip Ab Chest", "{S}UArm {S}FArm {S}Hand", "{S}Thigh {S}Shin {S}Foot"),
        (
            "Pelvis L5 T8",
            "{Side}UpperArm {Side}Forearm {Side}Hand",
            "{Side}UpperLeg {Side}LowerLeg {Side}Foot",
        ),
        ("PELVIS NAVAL_SPINE CHEST_SPINE", "{S}_SHOULDER {S}_ELBOW {S}_WRIST", "{S}_HIP {S}_KNEE {S}_ANKLE"),
    ],
)
def test_vendor_joint_names_give_four_limbs(builtin, tmp_path, trunk, arm, leg):
    names = " ".join([trunk, *(f"{arm} {leg}".format(Side=side, S=side[0]) for side in ("Left", "Right"))])
    positions = generate_walking_take(builtin)[:, [0, 1, 2, 6, 7, 8, 10, 11, 12, 14, 15, 16, 18, 19, 20]]
    (path := tmp_path / "take.csv").write_text(format_csv(positions, names.split()))
    assert tuple(badhmp.data_info(path, fps=25)["limbs"]) == LIMBS


@pytest.mark.parametrize("fps", [None, 30])
@pytest.mark.parametrize(
    ("title", "format_time"),
    [
        ("time", lambda seconds: f"{seconds:.4f}"),
        ("timestamp_usec", lambda seconds: round(1e6 * seconds)),
        ("timestamp", lambda seconds: round(1.6e12 + 1e3 * seconds)),
        ("Time (ns)", lambda seconds: round(1e9 * seconds)),
        ("timestamp", lambda seconds: f"2024-05-01T10:00:{seconds:06.3f}Z"),
    ],
)
def test_dropout_is_detected_from_timestamps_with_and_without_fps(title, format_time, fps):
    frames = np.delete(np.arange(210), range(90, 120))
    labels = [f"{row},{format_time(frame / 30)}" for row, frame in enumerate(frames)]
    recording = read_columns(build_table(f"frame,{title}", labels, frames), fps)
    assert recording.fps == pytest.approx(30, rel=1e-3)
    expected = np.where(np.isin(np.arange(210), frames), np.arange(210), np.nan)
    assert np.array_equal(recording.positions[:, 0, 0], expected, equal_nan=True)


@pytest.mark.parametrize(("true_fps", "fps"), [(60, None), (60, 60), (75, 75), (120, 120)])
def test_rounded_timestamps_do_not_cause_interpolation(true_fps, fps):
    recording = read_columns(build_table("time", (np.arange(299) / true_fps).round(2)), fps)
    assert recording.positions[:, 0, 0].tolist() == list(range(299))


@given(jump_row=st.integers(1, 59), seconds=st.floats(40, 1e9), jitter=st.sampled_from([0, 0.2]))
@example(jump_row=59, seconds=40.0, jitter=0.2)
def test_clock_jump_is_neither_allocated_nor_interpolated(jump_row, seconds, jitter):
    rows = np.arange(60)
    times = (rows + jitter * np.sin(2 * rows)) / 30 + seconds * (rows >= jump_row)
    recording = read_columns(build_table("time", times, (rows >= jump_row).astype(int)))
    assert recording.discontinuities == (jump_row,) or jitter
    (index,) = recording.discontinuities
    assert recording.positions[:, 0, 0].tolist() == [0] * index + [1] * (60 - index)


def test_clock_jump_splits_the_take_before_and_after_conversion(builtin, tmp_path):
    times = np.arange(200) / 25 + 172_800 * (np.arange(200) >= 90)
    (path := tmp_path / "take.csv").write_text(format_csv(generate_walking_take(builtin), times=times))
    assert badhmp.data_info(path)["frames"] == 200
    badhmp.data_convert(path, keep_world=True, out=tmp_path / "out.npz")
    converted = np.load(tmp_path / "out.npz")["positions"]
    assert [take.frames for take in badhmp.load_dataset(path).takes] == [90, 110]
    assert [len(segment) for _, segment in fill_gaps(converted, 25).segments] == [90, 110]


def test_gap_is_not_filled_across_a_discontinuity():
    positions = np.arange(10, dtype=np.float32)[:, None, None] * np.ones((2, 3), np.float32)
    positions[[2, 5], 0] = np.nan
    result = fill_gaps(positions, 25, [5, 8])
    assert [(start, segment[:, 0, 0].tolist()) for start, segment in result.segments] == [
        (0, [0, 1, 2, 3, 4]),
        (6, [6, 7]),
        (8, [8, 9]),
    ]


@pytest.mark.parametrize(
    ("title", "labels"),
    [
        ("time", [0, 0.04, 0.08, 0, 0.04, 0.08]),
        ("person", ["ann"] * 3 + ["bob"] * 3),
        ("time,body_id", [f"{row / 25},{row // 3}" for row in range(6)]),
    ],
)
def test_clock_reset_or_change_of_person_is_a_discontinuity(title, labels):
    assert read_columns(build_table(title, labels), 25).discontinuities == (3,)


@pytest.mark.parametrize("fps", [None, 25])
@pytest.mark.parametrize("clock", ["time", "frame", "label"])
def test_two_people_in_one_table_are_rejected(clock, fps):
    content = build_table(f"{clock},body_id", [f"{row // 2},{row % 2}" for row in range(20)])
    with pytest.raises(badhmp.InputError, match=r"2 people.*'body_id'"):
        read_columns(content, fps)


@pytest.mark.parametrize(
    ("delimiter", "cell"), [(",", '"1,047"'), (";", "1.047"), (";", "1,047"), (";", "1 047")]
)
def test_thousands_separator_is_rejected(delimiter, cell):
    text = f"time,{COORDINATES}\n0.04,150,CELL,200,150,470,-20\n".replace(",", delimiter).replace(
        "CELL", cell
    )
    with pytest.raises(badhmp.InputError, match=r"line 2, column 3: '1.047'.*thousands separators"):
        read_columns(text.encode())


@pytest.mark.parametrize("row", ["1,047;2;3;4;5;0,125", "1,047;2;3;4;5;6,5", "1,047" + ";2,000" * 5])
def test_three_decimals_are_not_parsed_as_thousands(row):
    recording = read_columns(f"{COORDINATES.replace(',', ';')}\n{row}".encode())
    assert recording.positions[0, 0, 0] == pytest.approx(1.047)


def test_bvh_position_channels_near_zero_add_to_the_offset():
    rows = np.random.default_rng(0).uniform(-180, 180, (3, 15)).round(3)
    rows[:, 9:12] = 0, 0.25, 0
    absolute_rows = rows.copy()
    absolute_rows[:, :3] += 7, 8, 9
    absolute_rows[:, 9:12] += 5
    expected = read_bvh(format_bvh(absolute_rows).encode()).positions
    assert read_bvh(format_bvh(rows).encode()).positions == pytest.approx(expected, abs=1e-3)


def test_fortran_ordered_array_loads_unchanged_at_the_target_fps(builtin, tmp_path):
    positions = generate_walking_take(builtin)
    path = save_plain_npz(tmp_path / "take.npz", np.asfortranarray(positions), builtin.layout.skeleton)
    assert np.array_equal(badhmp.load_dataset(path).train.blocks[0], positions)


def test_zip_members_with_backslashes_keep_their_directories(builtin, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "takes.zip", "w") as archive:
        for take, name in enumerate(["train\\walk\\a.csv", "train\\walk\\b.csv", "test\\walk\\c.csv"]):
            archive.writestr(name, format_csv(generate_walking_take(builtin, take), NAMES))
    takes = badhmp.load_dataset(path, fps=25).takes
    assert {take.action for take in takes} == {"walk"}
    assert [take.name for take in takes if take.split == "test"] == ["test/walk/c.csv"]


def test_different_zip_members_with_the_same_name_are_rejected(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "takes.zip", "w") as archive:
        archive.writestr("a/take.csv", "1")
        archive.writestr("a\\take.csv", "2")
    with pytest.raises(badhmp.InputError, match="two different members"):
        list(FileCollection(path, bool))


def encode_arrays(save, *arrays, **named_arrays):
    save(stream := io.BytesIO(), *arrays, **named_arrays)
    return stream.getvalue()


TABLE = f"{COORDINATES}\n1,2,3,4,5,6\n"
REJECTED_FILES = [
    ("a.mvnx", b"<?xml version='1.0'?><mvnx/>", r"unsupported format \(\.mvnx\)\. Export"),
    ("a.csv", build_table("label", ["walk", "walk", "Total"]), "last row is a summary"),
    ("a.csv", build_table("time", [0, 0.04, "end"]), "line 4, column 1: 'end'"),
    ("a.json", b"{}", r"unsupported format \(\.json\)"),
    ("a.pkl", b"\x80\x04N.", "pickle, which is never loaded"),
    ("a.tsv", TABLE.encode("utf-16"), "UTF-16.*Save it as UTF-8"),
    ("a.bvh", format_bvh(np.ones((3, 15)), child="左腕").encode("shift_jis"), "encoding other than UTF-8"),
    (
        "a.csv",
        b"BodyID,JointIndex,PosX,PosY,PosZ,OriW,OriX,OriY,OriZ\n1,0,1,2,3,1,0,0,0",
        "one row per joint",
    ),
    ("a.csv", b"frame,landmark,x,y,z\n1,0,1,2,3", "one row per joint"),
    ("a.csv", TABLE.replace("_", "_rot_").encode(), "rotations or other quantities"),
    ("a.csv", TABLE.replace("6\n", "6,7\n").encode(), "values that the header does not name"),
    ("a.csv", MOTIVE.replace("Global", "Local").encode(), "Export it with global coordinates"),
    ("a.tsv", b"MARKER_NAMES\thip\tknee\n1\t2\t3\t4\t5\t6", "Export it with the column header"),
    (
        "a.bvh",
        format_bvh(np.ones((3, 15))).replace("s: 3", "s: 9").encode(),
        "frame count in its header to 3",
    ),
    ("a.npz", encode_arrays(np.savez, reconstruction=np.ones(3)), "Its arrays: 'reconstruction'"),
    ("a.npz", encode_arrays(np.savez, positions_3d={}), r"'positions_3d' \(pickled"),
    ("a.npy", encode_arrays(np.save, np.ones((1, 99, 17, 3))), r"save positions\[0\]"),
]


@pytest.mark.parametrize(("name", "content", "cause"), REJECTED_FILES, ids=[row[2] for row in REJECTED_FILES])
def test_rejection_names_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(badhmp.InputError, match=cause):
        badhmp.data_info(tmp_path / name, fps=25)


def test_flat_array_with_a_confidence_per_joint_is_rejected(builtin, tmp_path):
    positions = reorder_joints(generate_walking_take(builtin), "mediapipe") / 1000
    np.save(path := tmp_path / "a.npy", np.insert(positions, 3, 0.9, axis=2).reshape(200, 132))
    with pytest.raises(badhmp.InputError, match="33 joints of 4 values"):
        badhmp.data_info(path, fps=25, up="y")
    np.save(path, reorder_joints(generate_walking_take(builtin), "smpl").reshape(200, 72) / 1000)
    assert badhmp.data_info(path, fps=25, skeleton="smpl")["joints"] == 24
