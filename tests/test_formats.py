"""Tests each reader on files with known positions and on corrupt files."""

import contextlib
import io
import itertools
import json
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import badhmp
from badhmp.datasets.options import LoadOptions
from badhmp.datasets.recordings.reader import read_recordings
from badhmp.formats.acclaim import read_amc, read_asf
from badhmp.formats.bvh import read_bvh
from badhmp.formats.c3d import read_c3d
from badhmp.formats.columns import read_columns
from badhmp.motion import LIMBS
from tests.conftest import require_reference_file
from tests.writers import AMC, ASF, encode_c3d, format_bvh, format_csv

ROWS = np.random.default_rng(0).uniform(-180, 180, (3, 15)).round(3)
BVH = format_bvh(ROWS)
POINTS = np.array([[[1.5, -2, 300, 0], [4, 5, 6.5, 1]], [[0, 0, 0, -1], [-7, 8, 9, 0]]])
EXPECTED_POSITIONS = np.array(
    [[[1.5, -2, 300], [4, 5, 6.5]], [[np.nan] * 3, [-7, 8, 9]], [[2, 3, 4], [5, 6, 7]]], np.float32
)
CSV = "time,hip_x,hip_y,hip_z,knee_x,knee_y,knee_z\n0,1.5,-2,300,4,5,6.5\n0.02,,,,-7,8,9\n0.04,2,3,4,5,6,7\n"
DATA_ROWS = "1\t0\t1.5\t-2\t300\t4\t5\t6.5\n2\t0.02\t\t\t\t-7\t8\t9\n3\t0.04\t2\t3\t4\t5\t6\t7\n"
TRC = (
    "PathFileType\t4\t(X/Y/Z)\ta.trc\nDataRate\tCameraRate\tNumFrames\tNumMarkers\tUnits\n50\t50\t3\t2\tcm\n"
    "Frame#\tTime\thip\t\t\tknee\t\t\n\t\tX1\tY1\tZ1\tX2\tY2\tZ2\n\n" + DATA_ROWS
)
VICON = (
    "Devices\n1000\n,,Force\nFrame,Sub Frame,Fx,Fy,Fz\n1,0,1,2,3\n\n"
    "Trajectories\n50\n,,hip,,,knee,,\nFrame,Sub Frame,X,Y,Z,X,Y,Z\n,,mm,mm,mm,mm,mm,mm\n"
    + DATA_ROWS.replace("\t", ",")
    + "\nModel Outputs\n50\n"
)


@pytest.mark.parametrize("order", list(map("".join, itertools.permutations("XYZ"))))
def test_bvh_matches_scipy_in_every_rotation_order(order):
    recording = read_bvh(format_bvh(ROWS, order).encode())
    hips, arm, hand = (
        Rotation.from_euler(order, ROWS[:, offset : offset + 3], degrees=True) for offset in (3, 6, 12)
    )
    steps = [
        ROWS[:, :3],
        hips.apply(ROWS[:, 9:12]),
        (hips * arm).apply([0, 10.5, 0]),
        (hips * arm * hand).apply([1, 2, 3]),
    ]
    assert recording.positions == pytest.approx(np.stack(steps, 1).cumsum(1), abs=1e-3)
    assert (recording.names, recording.parents, recording.end_site_count) == (
        ("Hips", "Bip01 L.Arm:1", "Hand", "HandEnd"),
        (-1, 0, 1, 2),
        1,
    )


@pytest.mark.parametrize(
    "text",
    [
        *(BVH.replace("\n", end) for end in ("\r\n", "\r", " \n\n")),
        BVH.replace(" ", "\t").replace("\tL.", " L."),
        BVH.replace(".", ","),
        BVH.lower(),
        "\ufeffTake 3, by the window\n" + BVH.rstrip(),
        BVH.replace("\n{", " {").replace("Frames: 3", "Frames: 4"),
    ],
)
def test_bvh_formatting_variants_give_identical_positions(text):
    assert np.array_equal(read_bvh(text.encode()).positions, read_bvh(BVH.encode()).positions)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (BVH[:-30], "line 26 has 12 values, not 15"),
        (BVH.replace("Frames: 3", "Frames: 30"), "declares 30 frames but contains 3"),
        (BVH[:-4] + "x\n", "line 26, column 15"),
        (BVH.replace("CHANNELS 3", "CHANNELS 4"), "line 13: CHANNELS"),
        (BVH.replace("}\nMOTION", "MOTION"), "brace"),
    ],
)
def test_malformed_bvh_error_names_the_cause(text, cause):
    with pytest.raises(badhmp.InputError, match=cause):
        read_bvh(text.encode())


@pytest.mark.parametrize(
    "transform", [str, str.upper, lambda text: text.replace("\n", "\r\n\r\n").replace(".", ",")]
)
def test_amc_rotates_about_local_bone_axes(transform):
    recording = read_amc(transform(AMC).encode(), read_asf(transform(ASF).encode()))
    # The bone's X is the world's Y. In the second frame the root rotates about X and then about Z.
    expected = [
        [[1, 2, 3], [1, 2, 3], [1, 4, 3], [1, 4, 0]],
        [[0.5, 0, 0], [0.5, 0, 0], [0.5, 0, 2], [0.5, 3, 2]],
    ]
    assert recording.positions == pytest.approx(np.array(expected), abs=1e-5)
    assert recording.units == pytest.approx(56.444, abs=1e-3)


@pytest.mark.parametrize("processor", ["intel", "dec", "mips"])
@pytest.mark.parametrize("scale", [-1.0, 0.5])
def test_c3d_is_decoded_for_every_processor_and_number_type(processor, scale):
    recording = read_c3d(encode_c3d(POINTS, processor, scale))
    assert np.array_equal(recording.positions, EXPECTED_POSITIONS[:2], equal_nan=True)
    assert (recording.names, recording.fps, recording.units) == (("LKNE", "RKNE"), 100, 1)


@pytest.mark.parametrize("frame_count_field", ["FLOAT", "LONG_FRAMES", "TRIAL", "FRAMES"])
def test_c3d_frame_count_can_exceed_16_bits(frame_count_field):
    points = np.zeros((70_000, 2, 4))
    points[:, 0, 0] = np.arange(70_000)
    assert np.array_equal(
        read_c3d(encode_c3d(points, frame_count_field=frame_count_field)).positions, points[..., :3]
    )


@pytest.mark.parametrize("text", [CSV, TRC, VICON])
@pytest.mark.parametrize(
    "transform",
    [
        str,
        str.upper,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeffSession 4\n\n" + text.replace("\n", "\n\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace("\t", ",").replace(",", ", "),
        lambda text: text.replace("\t", ",").replace("\n", ",\n"),
        lambda text: text.replace("\t", ",").replace("\n", "\n,,,,,,\n"),
    ],
)
def test_table_formatting_variants_give_identical_positions(text, transform):
    recording = read_columns(transform(text).encode())
    assert np.array_equal(recording.positions, EXPECTED_POSITIONS, equal_nan=True)
    assert ([name.lower() for name in recording.names], recording.fps) == (["hip", "knee"], 50)
    assert recording.units == {CSV: None, TRC: 10, VICON: 1}[text]


@pytest.mark.parametrize("label_format", ["{}.{}", "{1}_{0}", "{} {} (m)", "{}_pos_{}", "{}{}"])
def test_columns_are_found_by_name_in_any_order(label_format):
    header = [label_format.format(joint, axis) for axis in "ZXY" for joint in ("Hips", "Index")]
    recording = read_columns(f"label,{','.join(header)}\nsit,3,6,1,4,2,5\n".encode())
    assert (recording.names, recording.positions.tolist()) == (("Hips", "Index"), [[[1, 2, 3], [4, 5, 6]]])


def test_rows_are_resampled_by_timestamp():
    positions = np.arange(40.0)[:, None, None] * np.ones((2, 3))
    frame_indices = np.delete(np.arange(40), [7, 8])
    recording = read_columns(
        format_csv(positions[frame_indices], ["a", "b"], (frame_indices / 120).round(3)).encode()
    )
    assert recording.fps == pytest.approx(120, rel=2e-3)
    assert np.flatnonzero(np.isnan(recording.positions[:, 0, 0])).tolist() == [7, 8]

    frame_times = np.arange(40) + 0.2 * np.sin(np.arange(40) * np.pi * 17 / 39)
    recording = read_columns(
        format_csv(frame_times[:, None, None] * np.ones((2, 3)), ["a", "b"], frame_times / 30).encode()
    )
    assert recording.positions == pytest.approx(positions, abs=1e-3)


def test_empty_row_is_a_missing_frame_only_if_positions_jump():
    positions = np.arange(9.0)[:, None, None] * np.ones((2, 3))
    assert np.array_equal(
        read_columns(format_csv(np.insert(positions, 4, np.nan, 0), "ab").encode()).positions, positions
    )
    positions[4] = np.nan
    assert np.array_equal(
        read_columns(format_csv(positions, "ab").encode()).positions, positions, equal_nan=True
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CSV.replace("0.02", "#DIV/0!"), "line 3, column 1"),
        (VICON.replace("X,Y,Z,X,Y,Z", "X,Y,Z,X,Y,Z,X,Z"), "X, Y and Z"),
        (CSV[:-5], "line 4 has 5 values"),
        (CSV.replace("300", "3OO"), "line 2, column 4: '3OO'"),
        (CSV.replace(",", ";").replace("300", "1,300"), "mixes decimal points and commas"),
        (CSV.replace("0.04", "0.02"), "time column does not increase at row 3"),
        (TRC.replace("50\t3\t2", "50\t9\t2"), "declares 9 frames"),
    ],
)
def test_malformed_table_error_names_the_cause(text, cause):
    with pytest.raises(badhmp.InputError, match=cause):
        read_columns(text.encode())


@pytest.mark.parametrize("offsets_name", ["offsets.json", "rest.npz", "offsets.csv"])
def test_amass_with_offsets_file_matches_scipy(tmp_path, offsets_name):
    rng = np.random.default_rng(0)
    parents = [-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19]
    offsets = rng.normal(0, 0.02, (22, 3))
    offsets[[4, 5, 7, 8], 1] -= 0.4
    offsets[[1, 16, 18, 20], 0] += 0.2
    offsets[[2, 17, 19, 21], 0] -= 0.2
    poses, trans = rng.normal(0, 0.5, (4, 156)), rng.normal(0, 1, (4, 3))
    rest_positions, expected, orientations = [], [], {-1: Rotation.identity(4)}
    for joint, parent in enumerate(parents):
        rest_positions.append(offsets[joint] + (rest_positions[parent] if joint else 0))
        expected.append(orientations[parent].apply(offsets[joint]) + (expected[parent] if joint else trans))
        orientations[joint] = orientations[parent] * Rotation.from_rotvec(poses[:, 3 * joint : 3 * joint + 3])
    (tmp_path / "offsets.json").write_text(json.dumps(offsets.tolist()))
    np.savetxt(tmp_path / "offsets.csv", offsets, delimiter=";", header="x;y;z")
    np.savez(tmp_path / "rest.npz", p3d0=[rest_positions])
    np.savez(take := tmp_path / "take.npz", poses=poses, trans=trans, mocap_framerate=59.99999, other=[{}])

    with pytest.raises(badhmp.InputError, match="--offsets"):
        badhmp.data_info(take)
    assert (
        badhmp.data_convert(take, offsets=tmp_path / offsets_name, keep_world=True, out=tmp_path / "out.npz")[
            "fps"
        ]
        == 60
    )
    x, y, z = 1000 * np.array(expected).T
    assert np.load(tmp_path / "out.npz")["positions"] == pytest.approx(np.stack([x, z, -y], -1), abs=0.01)


def encode_npz():
    np.savez(
        stream := io.BytesIO(), positions=EXPECTED_POSITIONS, joint_names=["a", "b"], parents=[-1, 0], fps=25
    )
    return stream.getvalue()


SKELETON = '{"joints": {"a": {"parent": null, "from": ["hip"]}, "knee": {"parent": "a"}}, '
SKELETON += '"limbs": {"left_leg": "a"}}'
FILES = {
    "a.bvh": BVH,
    "a.amc": AMC,
    "a.asf": ASF,
    "a.csv": CSV,
    "b.csv": VICON,
    "a.trc": TRC,
    "a.json": SKELETON,
}
FILES = {name: text.encode() for name, text in FILES.items()} | {
    "a.c3d": encode_c3d(POINTS),
    "a.npz": encode_npz(),
}
INSERTED_BYTES = st.binary(max_size=4) | st.sampled_from(
    [b"-", b"1e99", b"9" * 11, b"nan", b"\n", b"{", b"}", b'"', b"0", b"\xff\xff"]
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
@settings(max_examples=150)
@given(
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.sampled_from([None, 0, 1, 5, 40, 9999]), INSERTED_BYTES),
        min_size=1,
        max_size=3,
    )
)
def test_corrupt_file_raises_only_input_error(tmp_path_factory, name, edits):
    directory, content = tmp_path_factory.getbasetemp() / f"damaged-{name}", FILES[name]
    for relative_offset, deleted_length, inserted_bytes in edits:
        offset = int(relative_offset * len(content))
        content = (
            content[:offset]
            + inserted_bytes
            + content[offset + (len(inserted_bytes) if deleted_length is None else deleted_length) :]
        )
    directory.mkdir(exist_ok=True)
    for file_name, file_content in (FILES | {name: content}).items():
        (directory / file_name).write_bytes(file_content)
    input_name = {"a.asf": "a.amc", "a.json": "a.csv"}.get(name, name)
    options = (
        {"skeleton": directory / name} if name == "a.json" else {"fps": 25} if input_name == "a.amc" else {}
    )
    with contextlib.suppress(badhmp.InputError):
        assert badhmp.data_info(directory / input_name, units="mm", up="y", **options)["frames"] > 0


def test_oversized_files_are_rejected_under_a_memory_limit_and_archives_are_not_extracted(tmp_path):
    with (tmp_path / "huge.bvh").open("wb") as stream:
        stream.truncate(3 << 30)
    head, tail = BVH.split("End Site")
    (tmp_path / "deep.bvh").write_text(head + "JOINT a\n{\n" * 5000 + tail)
    (tmp_path / "wide.bvh").write_text(head + "JOINT a\n{ OFFSET 0 0 0 }\n" * 5000 + tail)
    (tmp_path / "long.bvh").write_text(BVH.replace("Frames: 3", "Frames: 999999999"))
    (tmp_path / "wide.csv").write_text(format_csv(np.ones((1, 600, 3)), range(600)))
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.bvh", bytes(300 << 20))
    header = tarfile.TarInfo("a.bvh")
    header.size = 40 << 30
    (tmp_path / "bomb.tar").write_bytes(header.tobuf() + bytes(1024))
    oversized_names = sorted(path.name for path in tmp_path.iterdir())
    with zipfile.ZipFile(tmp_path / "escape.zip", "w") as archive:
        archive.writestr("../escaped.bvh", BVH)

    code = (
        "import resource, sys\nresource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))\n"
        "import badhmp\nfor name in sys.argv[1:]:\n"
        " try: badhmp.data_info(name)\n except badhmp.InputError as error: print(error)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code, *oversized_names, "escape.zip"], cwd=tmp_path, text=True
    )
    assert [
        name
        for name, positions in zip(oversized_names, output.splitlines(), strict=False)
        if name in positions and "limit" in positions
    ] == oversized_names
    assert not list(tmp_path.parent.rglob("escaped.bvh"))


SAMPLES = {
    "cmu_12_01_walk.bvh": (524, 120, 31, 56.44, "y"),
    "cmu_jumping_jacks.bvh": (125, 30, 31, 56.44, "y"),
    "zup_dab.bvh": (339, 30, 27, 40, "z"),
    "xsens_style_crlf.bvh": (61, 120, 23, 10, "y"),
    "kinect_openni.bvh": (1206, 30, 15, 10, "y"),
    "bandai_namco_dash.bvh": (20, 30, 22, 10, "y"),
    "motionbuilder_style_walk.bvh": (101, 24, 19, 10, "y"),
    "blender_style_walk.bvh": (14, 24, 75, 100, "z"),
    "11_01.amc": (597, 120, 31, 56.44, "y"),
    "pose2sim_balancing.trc": (100, 60, 21, 1000, "y"),
    "freemocap_squat.csv": (235, 30, 33, 1, "z"),
    "qualisys_full_body.c3d": (340, 200, 55, 1, "z"),
    "optitrack_leg_gaps.c3d": (3361, 160, 12, 1, "z"),
    "opensim_subject01_walk1.trc": (151, 60, 41, 1, "y"),
    "vicon_trajectories.csv": (580, 100, 51, 1, "z"),
}
REQUIRED_OPTIONS = {
    "zup_dab.bvh": {"units": 40},
    "11_01.amc": {"fps": 120},
    "freemocap_squat.csv": {"fps": 30},
}
MARKER_FILES = list(SAMPLES)[-4:]


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_file_has_expected_metadata_and_positions(name):
    path, options = require_reference_file(f"samples/{name}"), REQUIRED_OPTIONS.get(name, {})
    for option in options:
        with pytest.raises(badhmp.InputError, match=f"pass --{option}"):
            badhmp.data_info(path)
    info = badhmp.data_info(path, **options)
    units, up = (info["taken"][key][0]["value"] for key in ("units", "up"))
    assert (info["frames"], info["fps"], info["joints"], round(units, 2), up) == SAMPLES[name]
    assert tuple(info["limbs"]) == (() if name in MARKER_FILES else LIMBS)
    if name.endswith(".bvh"):
        expected = json.loads(require_reference_file("samples/bvh_frame_10.json").read_text())["files"][name][
            "positions"
        ]
        recording = read_recordings(path, LoadOptions(**options)).recordings[0].recording
        actual = recording.positions[10, list(map(recording.names.index, expected))]
        assert actual == pytest.approx(np.array(list(expected.values())), abs=2e-3)


def test_raw_marker_error_contains_a_valid_skeleton_template(tmp_path, command):
    path = require_reference_file("samples/qualisys_full_body.c3d")
    message = command.run_failing("evaluate", "zero-velocity", "--data", path)
    (tmp_path / "body.json").write_text(message[message.index('{"version"') : message.index("The points")])
    info = command.run_json(
        "data", "info", path, "--skeleton", tmp_path / "body.json", "--history", 20, "--future", 10
    )
    assert (tuple(info["limbs"]), info["train_windows"]) == (LIMBS, 14)


def test_conversion_preserves_gaps(tmp_path):
    badhmp.data_convert(
        require_reference_file("samples/optitrack_leg_gaps.c3d"), keep_world=True, out=tmp_path / "out.npz"
    )
    assert np.isnan(np.load(tmp_path / "out.npz")["positions"][..., 0]).sum() == 2996


def test_frame_stride_of_two_requires_explicit_fps():
    text = TRC.replace("\n3\t", "\n5\t").replace("\n2\t", "\n3\t").encode()
    assert read_columns(text).fps is None
    assert np.array_equal(read_columns(text, fps=25).positions, EXPECTED_POSITIONS, equal_nan=True)
