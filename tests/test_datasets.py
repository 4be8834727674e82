import contextlib
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import badhmp
from badhmp.datasets import Dataset, Take, Windows, benchmarks
from badhmp.formats.angles import read_angles
from badhmp.motion import metrics
from tests.conftest import save_plain_npz, write_benchmark

TAKE_PATH = "train/walking/walking_2.txt"


@pytest.fixture
def benchmark_directory(tmp_path):
    return write_benchmark(tmp_path / "copy", name_filter="walking")


def test_builtin_is_rigid_marked_synthetic_and_has_eight_training_body_sizes(builtin):
    assert badhmp.data_info()["synthetic"] is True
    assert metrics.compute_max_stretch(builtin.train[::50], builtin.layout.skeleton).max() < 0.01
    assert len(np.unique(np.linalg.norm(builtin.train[::50][:, 0, 1], axis=-1).round())) == 8


def test_validation_split_excludes_test_takes_and_holds_out_validation_takes(builtin, synthetic_benchmarks):
    for dataset in (builtin, *synthetic_benchmarks.values()):
        frame_takes = np.repeat(dataset.takes, [take.frames for take in dataset.takes])
        validation_dataset = dataset.with_validation_split()
        assert {(take.split, take.validation) for take in frame_takes[validation_dataset.train.starts]} == {
            ("train", False)
        }
        scored_takes = frame_takes[validation_dataset.test.starts]
        assert {(take.split == "test", take.validation) for take in scored_takes} == {(False, True)}


@given(st.lists(st.integers(0, 9000), min_size=1, max_size=20), st.integers(4, 80))
def test_window_means_equal_those_of_dense_windows(starts, length):
    frames = np.random.default_rng(0).normal(size=(9080, 2, 3)).astype(np.float32)
    windows = Windows((frames,), np.array(starts), np.zeros(len(starts), np.int64), length)
    windows = windows.replace_windows(np.array([0]), 2 * windows[:1])
    assert windows.compute_means(metrics.compute_jerk) == pytest.approx(
        metrics.compute_jerk(windows[:]).mean(1), rel=1e-4
    )


def test_peak_memory_does_not_scale_with_window_overlap(builtin):
    frames = np.zeros((200_000, len(builtin.layout.skeleton), 3), np.float32)
    tracemalloc.start()
    takes = [Take("a", "all", "train", 199_000), Take("b", "all", "test", 1000)]
    dataset = Dataset.from_takes("long", builtin.layout, takes, frames)
    dataset.train.compute_means(metrics.compute_acceleration)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(dataset.train) == 199_000 - 74
    assert peak_bytes < frames.nbytes / 2


def test_directories_archives_and_npy_give_the_same_digest(benchmark_directory, tmp_path):
    expected = badhmp.load_dataset(benchmark_directory)
    assert (expected.name, len(expected.train), len(expected.test)) == ("cmu-partial", 5 * (85 - 74), 256)
    variant_paths = [
        shutil.make_archive(tmp_path / "packed", archive_format, tmp_path, "copy")
        for archive_format in ("zip", "gztar", "xztar", "zstdtar")
    ]
    variant_paths.append(write_benchmark(tmp_path / "arrays", suffix=".npy", name_filter="walking"))
    assert {badhmp.load_dataset(path).digest for path in variant_paths} == {expected.digest}


def test_cache_is_keyed_by_content_and_rebuilt_if_truncated(benchmark_directory, monkeypatch, tmp_path):
    monkeypatch.setenv("BADHMP_CACHE", str(tmp_path / "cache"))
    original_digest = badhmp.load_dataset(benchmark_directory).digest
    with monkeypatch.context() as patch:
        patch.delattr(benchmarks, "read_benchmark")
        assert badhmp.load_dataset(benchmark_directory).digest == original_digest
    (cache_path,) = (tmp_path / "cache" / "parsed").iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:5000])
    assert badhmp.load_dataset(benchmark_directory).digest == original_digest
    (benchmark_directory / TAKE_PATH).write_text(
        (benchmark_directory / TAKE_PATH).read_text().replace("1", "2")
    )
    assert badhmp.load_dataset(benchmark_directory).digest != original_digest


CANONICAL_TEXT = "1,2,3,0.5,-0.25,1e-2,0,1.5,2\n4,5,6,0.75,0,0,-1,0.125,3\n"


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_TEXT,
        *(CANONICAL_TEXT.replace(",", delimiter) for delimiter in (";", "\t", " ", ", ", "   ")),
        *(
            CANONICAL_TEXT.replace("\n", line_terminator)
            for line_terminator in ("\r\n", "\r", "\n\n", ",\n", "\n,,,,,,,,\n")
        ),
        CANONICAL_TEXT.replace(",", ";").replace(".", ","),
        *(prefix + CANONICAL_TEXT for prefix in ("\ufeff", "Walking, take 2\n\n", "0,1,2,3,4,5,6,7,8\n")),
        CANONICAL_TEXT.upper().rstrip(),
    ],
)
def test_angle_text_variants_parse_identically(text):
    expected = np.float32([[[0.5, -0.25, 0.01], [0, 1.5, 2]], [[0.75, 0, 0], [-1, 0.125, 3]]])
    assert np.array_equal(read_angles(text.encode(), "a.txt", 2), expected)


@given(
    st.integers(0, len(CANONICAL_TEXT)),
    st.integers(0, 9),
    st.binary(max_size=6),
    st.sampled_from(["a.txt", "a.npy"]),
)
def test_corrupt_angles_are_finite_or_raise_input_error(offset, deleted_count, inserted_bytes, name):
    with contextlib.suppress(badhmp.InputError):
        assert np.isfinite(
            read_angles(
                CANONICAL_TEXT.encode()[:offset]
                + inserted_bytes
                + CANONICAL_TEXT.encode()[offset + deleted_count :],
                name,
                2,
            )
        ).all()


@pytest.mark.parametrize(
    ("corrupt_text", "expected_message"),
    [
        (lambda text: text[:-300], "line 170 has"),
        (
            lambda text: text + ",".join(["0"] * 116 + ["left"]),
            "line 171, column 117: 'left' is not a number",
        ),
        (lambda text: text + ",".join(["0"] * 116 + ["NaN"]), "frame 171, column 117"),
        (lambda text: text + ",".join(["90"] * 117), "radians"),
        (lambda text: "", "no rows of numbers"),
    ],
)
def test_corrupt_take_is_named_and_no_output_is_written(
    benchmark_directory, tmp_path, command, corrupt_text, expected_message
):
    (benchmark_directory / TAKE_PATH).write_text(corrupt_text((benchmark_directory / TAKE_PATH).read_text()))
    message = command.run_failing("run", "--data", benchmark_directory, "--out", tmp_path / "out")
    assert TAKE_PATH in message
    assert expected_message in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("method", ["DEFLATED", "BZIP2", "LZMA", "ZSTANDARD"])
@pytest.mark.parametrize(("name", "member"), [("takes.zip", "a.bvh"), ("take.npz", "positions.npy")])
def test_corrupt_archive_is_reported_for_every_compression_method(tmp_path, command, method, name, member):
    path = tmp_path / name
    with zipfile.ZipFile(path, "w", getattr(zipfile, f"ZIP_{method}")) as archive:
        archive.writestr(member, bytes(range(256)) * 8)
    content = path.read_bytes()
    offset = content.index(member.encode()) + len(member) + 4
    path.write_bytes(content[:offset] + b"\xff" * 8 + content[offset + 8 :])
    assert f"{name}: is truncated" in command.run_failing("data", "info", path)


def test_missing_empty_and_truncated_sources_are_named(benchmark_directory, tmp_path, command):
    (tmp_path / "empty").mkdir()
    archive_path = tmp_path / shutil.make_archive(tmp_path / "packed", "gztar", benchmark_directory)
    archive_path.write_bytes(archive_path.read_bytes()[:50_000])
    (tmp_path / "cut.npz").write_bytes(b"PK\3\4")
    for name, expected_message in {
        "absent": "no such",
        "empty": "holds no",
        archive_path.name: "truncated",
        "cut.npz": "truncated",
    }.items():
        message = command.run_failing("data", "info", tmp_path / name)
        assert name in message
        assert expected_message in message


def test_test_take_duplicated_in_training_split_is_rejected(benchmark_directory, command):
    shutil.copy(benchmark_directory / "test/walking/walking_1.txt", benchmark_directory / TAKE_PATH)
    assert "duplicates the test take" in command.run_failing("data", "info", benchmark_directory)


def test_npz_with_objects_or_nan_is_rejected(small, tmp_path, command):
    windows, skeleton = small.train[:3], small.layout.skeleton
    path = save_plain_npz(tmp_path / "a.npz", windows.astype(object), skeleton, history=50)
    assert "never loaded" in command.run_failing("data", "info", path)
    windows[2, 7, 3] = np.nan
    assert "positions[2] holds NaN" in command.run_failing(
        "data", "info", save_plain_npz(path, windows, skeleton, history=50)
    )
