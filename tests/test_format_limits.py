"""A small file is read or rejected within time and memory limits, whatever sizes it declares."""

import contextlib
import struct
import time
import tracemalloc
import zipfile

import numpy as np
import pytest

import badhmp
from tests.writers import AMC, ASF, encode_c3d, format_csv

MAX_CPU_SECONDS, MAX_BYTES = 2, 200e6
WIDE_HEADER = format_csv(np.ones((1, 500, 3)), range(500), [0]).splitlines()[0]
TRC_TITLE = "DataRate,NumFrames\n100,1\n"


def build_clock_table(times, joint_count=21):
    positions = np.random.default_rng(0).uniform(0, 999, (joint_count, 3)) * np.ones((len(times), 1, 1))
    return format_csv(positions, range(joint_count), times)


def build_bvh(joint_definitions, frame_count=2):
    root = "HIERARCHY\nROOT a\n{\nOFFSET 0 0 0\nCHANNELS 1 Xposition\n"
    return (
        f"{root}{joint_definitions}}}\nMOTION\nFrames: {frame_count}\nFrame Time: 0.04\n"
        + "1\n" * frame_count
    )


def write_npz_of_many_members(path, member_count, member_bytes):
    members = {f"array{index}": np.zeros(member_bytes, np.uint8) for index in range(member_count)}
    np.savez_compressed(path, badhmp="{}", train_actions=[0], **members)


def write_zip_with_false_size(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("a.csv", "w") as member:
            for _ in range(25):
                member.write(bytes(10_000_000))
        archive.infolist()[0].file_size = 100


def write_c3d_of_overlapping_parameters(path):
    entries = (
        struct.pack(
            "<bb2sHbB3B", 2, 1, bytes([65 + index % 26, 65 + index // 26 % 26]), 7, 4, 3, 255, 255, 255
        )
        for index in range(676)
    )
    section = b"".join(entry[:1] + bytes([group]) + entry[2:] for entry in entries for group in range(1, 15))
    path.write_bytes(encode_c3d(np.ones((1, 2, 4)))[:516] + section + bytes(30_000))


FILES = {
    "clock_jump.csv": lambda: build_clock_table(np.arange(100) / 30 + 172_800 * (np.arange(100) >= 50)),
    "many_gaps.csv": lambda: build_clock_table(np.cumsum([1, 1, 900] * 600) / 30),
    "many_jumps.csv": lambda: build_clock_table(np.cumsum([1, 1, 9000] * 600) / 10_000),
    "frame_jump.amc": lambda: AMC.replace("\n2\n", "\n30000000\n"),
    "short_rows.trc": lambda: TRC_TITLE + WIDE_HEADER + "\n1" * 30_000,
    "empty_rows.csv": lambda: WIDE_HEADER + "\n," * 30_000,
    "long_number.csv": lambda: build_clock_table([0]) + "0," + "1" * 60_000 + "x" + ",1" * 62,
    "long_titles.csv": lambda: (("x" + " " * 197 + "a,") * 600 + "\n") * 8,
    "no_channels.bvh": lambda: build_bvh("JOINT b\n{ OFFSET 0 1 0 }\n" * 500, 100_000),
    "empty_lines.bvh": lambda: build_bvh("").replace("ROOT", "\n" * 60_000 + "x\nROOT"),
    "long_name.bvh": lambda: build_bvh("JOINT" + " " * 60_000 + "\nx\n"),
}
WRITERS = {
    "large_members.npz": lambda path: write_npz_of_many_members(path, 50, 5_000_000),
    "false_size.zip": write_zip_with_false_size,
    "parameters.c3d": write_c3d_of_overlapping_parameters,
}


@pytest.mark.parametrize("name", [*FILES, *WRITERS])
def test_small_file_stays_within_time_and_memory_limits(tmp_path, name):
    (tmp_path / "skeleton.asf").write_text(ASF)
    path = tmp_path / name
    path.write_text(FILES[name]()) if name in FILES else WRITERS[name](path)
    assert path.stat().st_size < 2e6
    options = {"units": "mm", "up": "y"} | ({"fps": 25} if name.endswith(".amc") else {})

    def read_file():
        with contextlib.suppress(badhmp.InputError):
            badhmp.data_info(path, **options)

    tracemalloc.start()
    try:
        read_file()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < MAX_BYTES
    start = time.process_time()
    read_file()
    assert time.process_time() - start < MAX_CPU_SECONDS


def test_npz_member_count_is_limited(tmp_path):
    write_npz_of_many_members(path := tmp_path / "a.npz", 1000, 1)
    with pytest.raises(badhmp.InputError, match="1,002 arrays, which exceeds the limit of 1,000"):
        badhmp.data_info(path)
