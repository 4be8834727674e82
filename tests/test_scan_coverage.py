"""A verdict covers every split and every file, and loading reports all motion that it drops."""

import itertools
import json
import os
import shutil
from functools import partial

import numpy as np
import pytest

import badhmp
from badhmp import attacks
from badhmp.defences.scan.campaigns import CampaignScan
from tests.conftest import save_plain_npz, write_benchmark
from tests.writers import format_csv

TAKE_FRAME_COUNT, WINDOWS_PER_TAKE = 400, 326


run_scan = partial(badhmp.scan, method=CampaignScan(query_count=400))


@pytest.fixture(scope="module")
def clean_takes(builtin):
    return builtin.train.blocks[0].reshape(-1, TAKE_FRAME_COUNT, 22, 3)


@pytest.fixture(scope="module")
def poisoned_takes(builtin):
    """Six takes of different actors, with at least one episode each."""
    sources = attacks.sample_sources(builtin, "recording", 5, "boxing")
    attack = attacks.make_attack("recording", builtin.layout, "left_arm", sources)
    poisoning = attacks.poison_dataset(builtin, attack, 0.25, 5)
    takes = poisoning.dataset.train.blocks[0].reshape(-1, TAKE_FRAME_COUNT, 22, 3)
    return takes[np.unique(poisoning.spans[:, 0] // TAKE_FRAME_COUNT)[::7][:6]]


@pytest.fixture
def write_takes(builtin, tmp_path):
    """Writes takes to a subdirectory of the data directory, and returns the data directory."""

    def write_directory(subdirectory, takes):
        directory = tmp_path / "data" / subdirectory
        directory.mkdir(parents=True, exist_ok=True)
        for index, take in enumerate(takes):
            save_plain_npz(directory / f"take{index}.npz", take, builtin.layout.skeleton)
        return tmp_path / "data"

    return write_directory


def occlude_joint(take):
    """Removes one joint for 7 of every 70 frames, which leaves 365 complete frames in 6 short segments."""
    take = take.copy()
    take[np.arange(len(take)) % 70 >= 63, 9] = np.nan
    return take


@pytest.mark.parametrize(("split", "convert"), [("test", False), ("test", True), ("val", True)])
def test_poison_in_held_out_split_is_detected_and_removed(
    write_takes, clean_takes, poisoned_takes, tmp_path, command, split, convert
):
    write_takes("train", clean_takes[48:54])
    data = write_takes(split, poisoned_takes)
    if convert:
        data = badhmp.data_convert(data, out=tmp_path / "converted.npz")["out"]
    output = command("scan", data, "--out", tmp_path / "out")
    result = json.loads((tmp_path / "out/findings.json").read_text())
    assert (output.exit_code, result["flagged"], result["windows"]) == (1, [], 12 * WINDOWS_PER_TAKE)
    assert {name for name, _, _ in result["spans"]} == {f"{split}/take{index}.npz" for index in range(6)}
    ((split_name, frame_count),) = result["suspect_frames"].items()
    assert split_name.startswith(split)
    assert f"{frame_count:,} in the {split_name} split" in output.stdout.splitlines()[0]
    assert result["cleaning"]["removed_seconds"] >= frame_count / 25
    assert badhmp.data_info(result["cleaned"])["frames"] == round(25 * result["cleaning"]["kept_seconds"])
    assert run_scan(result["cleaned"])["verdict"] == "nothing-found"


def test_test_split_poison_and_replaced_windows_are_both_detected(
    write_takes, clean_takes, poisoned_takes, tmp_path
):
    write_takes("train", clean_takes[48:54])
    poisoning = badhmp.poison(
        write_takes("test", poisoned_takes), out=tmp_path / "poisoned.npz", limb="right_leg"
    )
    result = run_scan(poisoning["out"], out=tmp_path / "out")
    assert (result["flagged"], list(result["suspect_frames"])) == (poisoning["poisoned"], ["test"])
    assert run_scan(result["cleaned"])["verdict"] == "nothing-found"


def test_a_converted_directory_has_every_window_scanned_once(write_takes, clean_takes, tmp_path):
    for subject in range(4):
        data = write_takes(f"S{subject}", clean_takes[6 * subject :][:2])
    result = run_scan(badhmp.data_convert(data, out=tmp_path / "converted.npz")["out"])
    assert (result["verdict"], result["windows"]) == ("nothing-found", 8 * WINDOWS_PER_TAKE)


def test_txt_tables_are_takes_and_documents_do_not_change_the_verdict(write_takes, clean_takes, tmp_path):
    data = write_takes("", clean_takes[:5])
    (data / "table.txt").write_text(format_csv(clean_takes[5], times=np.arange(TAKE_FRAME_COUNT) / 25))
    documents = {
        "README.txt": b"Columns:\nknee_x,knee_y,knee_z,hip_x,hip_y,hip_z\nand so on, 25 times a second.\n",
        "LICENSE": b"Section 1. Permission is granted to use these files for any purpose.\n" * 500,
        "Readme.ru.txt": "Описание данных".encode("utf-16"),
        "notes.csv": b"take,comment\n1,fine\n",
        "v1.0/photo.jpg": bytes(range(256)),
    }
    (data / "v1.0").mkdir()
    for name, content in (documents | {".DS_Store": b"\0\1", "._take0.npz": b"\0\5"}).items():
        (data / name).write_bytes(content)
    archives = [shutil.make_archive(tmp_path / "archive", kind, data) for kind in ("gztar", "tar")]
    for source in (data, *archives):
        result = run_scan(source)
        assert (result["verdict"], result["windows"]) == ("nothing-found", 6 * WINDOWS_PER_TAKE)
        assert set(result["passed_over"]) == set(documents)


UNREAD_WRITERS = {
    "headerless.csv": lambda path, take: np.savetxt(path, take.reshape(len(take), -1), "%.1f", ","),
    "headerless.txt": lambda path, take: np.savetxt(path, take.reshape(len(take), -1), "%d"),
    "utf16.csv": lambda path, take: path.write_text(format_csv(take), "utf-16"),
    "other_key.npz": lambda path, take: np.savez(path, first=take, second=take),
    "windows.npy": lambda path, take: np.save(path, take.reshape(4, 100, 22, 3)),
    "take.json": lambda path, take: path.write_text(json.dumps({"joints": take.tolist()}, indent=1)),
    "take.fbx": lambda path, take: path.write_bytes(take.tobytes()),
    "take": lambda path, take: path.write_bytes(take.tobytes()),
    ".hidden.csv": lambda path, take: path.write_text(format_csv(take)),
}


def test_unread_motion_files_give_could_not_test_even_after_conversion(
    write_takes, clean_takes, tmp_path, command
):
    data = write_takes("", clean_takes[:5])
    for name, write_file in UNREAD_WRITERS.items():
        write_file(data / name, clean_takes[5])
    converted = badhmp.data_convert(data, out=tmp_path / "converted.npz")["out"]
    for source in (data, converted, shutil.make_archive(tmp_path / "archive", "zip", data)):
        output = command("scan", source, "--out", tmp_path / "out", "--overwrite")
        result = json.loads((tmp_path / "out/findings.json").read_text())
        assert (output.exit_code, result["verdict"], result["cleaned"]) == (2, "could-not-test", None)
        assert result["unscanned"]["files"] == sorted(UNREAD_WRITERS)
        first_sentence = output.stdout.splitlines()[0]
        assert "9 files that may contain motion" in first_sentence
        assert first_sentence in (tmp_path / "out/report.html").read_text()


def test_benchmark_reports_unread_files_with_and_without_cache(tmp_path):
    directory = write_benchmark(tmp_path / "copy", name_filter="walking")
    (directory / "README.md").write_text("CMU")
    result = run_scan(directory)
    assert (result["windows"], result["unscanned"]["files"]) == (6 * (85 - 74), [])
    (directory / "extra.fbx").write_bytes(b"\1")
    assert run_scan(directory)["unscanned"]["files"] == ["extra.fbx"]
    shutil.copy(directory / "train/walking/walking_1.txt", directory / "train/walking/walking_6.txt")
    for source in 2 * [directory, shutil.make_archive(tmp_path / "archive", "zip", directory)]:
        scanned = run_scan(source)
        assert scanned["unscanned"]["files"] == ["extra.fbx", "train/walking/walking_6.txt"]
        assert scanned["data_hash"] == result["data_hash"]


def test_short_segments_and_long_dropouts_are_reported_as_unscanned(write_takes, clean_takes, command):
    without_hand = clean_takes[6].copy()
    without_hand[100:300, 9] = np.nan
    without_body = clean_takes[7].copy()
    without_body[100:300] = np.nan
    data = write_takes("", [*clean_takes[:5], occlude_joint(clean_takes[5]), without_hand, without_body])
    output = command("scan", data)
    assert output.exit_code == 2
    assert "14.6 s in segments shorter than a window and 8 s with missing" in output.stdout.splitlines()[0]


def test_cleaning_conversion_and_poisoning_preserve_complete_frames(
    write_takes, clean_takes, poisoned_takes, tmp_path, command
):
    data = write_takes("whole", poisoned_takes)
    digest = badhmp.load_dataset(data).digest
    fragmented = occlude_joint(clean_takes[50])
    write_takes("whole/S1", [fragmented])
    complete = fragmented[~np.isnan(fragmented).any(axis=(1, 2))]
    assert badhmp.load_dataset(data).digest == digest

    converted = command.run_json("data", "convert", data, "--out", tmp_path / "converted.npz")
    assert (converted["frames"], converted["dropped_seconds"]) == (6 * TAKE_FRAME_COUNT + 365, 1.4)
    assert badhmp.load_dataset(converted["out"]).digest == digest
    assert "1.4 s with missing joints" in command("poison", data, "--out", tmp_path / "poisoned.npz").stdout
    output = command("scan", data, "--out", tmp_path / "out")
    assert output.exit_code == 1
    assert "14.6 s" in output.stdout.splitlines()[0]
    assert "1.4 s" in output.stdout
    for name in ("converted.npz", "poisoned.npz", "out/cleaned.npz"):
        assert np.array_equal(np.load(tmp_path / name)["positions"][-365:], complete)
        assert run_scan(tmp_path / name)["unscanned"]["short_segment_seconds"] == 14.6


def test_single_take_conversion_reports_dropped_seconds(write_takes, clean_takes, tmp_path):
    take = clean_takes[0].copy()
    take[300:, 9] = np.nan
    result = badhmp.data_convert(write_takes("", [take]) / "take0.npz", out=tmp_path / "converted.npz")
    assert (result["frames"], result["dropped_seconds"]) == (300, 4)


def test_data_without_a_window_gets_findings_and_a_report(write_takes, clean_takes, tmp_path):
    result = run_scan(write_takes("", [occlude_joint(clean_takes[0])]), out=tmp_path / "out")
    assert (result["verdict"], result["windows"]) == ("could-not-test", 0)
    assert json.loads((tmp_path / "out/findings.json").read_text())["verdict"] == "could-not-test"
    assert "14.6 s in segments" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("tail_frame_count", [290, 40])
def test_takes_that_share_only_their_first_segment_are_both_kept(write_takes, clean_takes, tail_frame_count):
    first, second = clean_takes[[0, 6], : 110 + tail_frame_count]
    first[100:110, 9] = np.nan
    second[:110] = first[:110]
    info = badhmp.data_info(write_takes("", [first, second, first]))
    assert info["passed_over"] == {"take2.npz": "is a copy of take0.npz"}
    assert info["frames"] == 2 * (100 + tail_frame_count)


def test_memory_order_does_not_change_the_dataset(write_takes, clean_takes):
    expected = badhmp.load_dataset(write_takes("", clean_takes[:2])).digest
    assert badhmp.load_dataset(write_takes("", map(np.asfortranarray, clean_takes[:2]))).digest == expected


@pytest.mark.parametrize(
    "directories",
    [
        combination
        for size in range(1, 5)
        for combination in itertools.combinations(("train", "val", "test", "walking"), size)
        if combination not in (("train",), ("walking",))
    ]
    + [("train_set", "Dev", "hold-out")],
    ids="+".join,
)
def test_held_out_directories_are_never_trained_on(write_takes, clean_takes, directories):
    for index, name in enumerate(directories):
        data = write_takes(name, clean_takes[3 * index :][:3, :80])
    training = [name for name in directories if name in ("train", "train_set", "walking")]
    if len(training) != 1:
        with pytest.raises(badhmp.InputError, match="lies outside" if training else "has no training take"):
            badhmp.load_dataset(data)
        if not training:
            assert run_scan(data)["windows"] == 3 * 6 * len(directories)
        return
    dataset = badhmp.load_dataset(data)
    frame_directories = np.repeat([take.name.partition("/")[0] for take in dataset.takes], 80)
    scored_directory = [name for name in directories if name not in training][-1]
    assert (
        frame_directories[dataset.train.starts].tolist(),
        set(frame_directories[dataset.test.starts]),
    ) == (
        18 * training,
        {scored_directory},
    )
    assert dataset.scored_on == ("validation" if scored_directory == "val" else "test")


def test_test_directory_and_its_archive_load_equal_datasets(write_takes, clean_takes, tmp_path):
    data = write_takes("test", clean_takes[:3, :80])
    archive = shutil.make_archive(tmp_path / "test", "zip", data)
    assert badhmp.load_dataset(archive).digest == badhmp.load_dataset(data / "test").digest


def test_loading_succeeds_without_writable_cache(write_takes, clean_takes, tmp_path, monkeypatch):
    benchmark = write_benchmark(tmp_path / "copy", suffix=".npy", name_filter="walking")
    expected = badhmp.data_info(benchmark)
    (tmp_path / "file").touch()
    monkeypatch.setenv("BADHMP_CACHE", str(tmp_path / "file" / "cache"))
    assert badhmp.data_info(benchmark) == expected
    assert badhmp.data_info(write_takes("", clean_takes[:2]))["takes"] == 2


@pytest.mark.parametrize(
    "entry",
    [
        {"short_segments": [{"name": "a", "frames": 10**6}]},
        {"short_segments": [{"name": "a", "frames": -1}]},
        {"takes": [{"name": "a", "action": "all", "split": "test", "frames": 10**12}]},
        {"unread_files": [{"name": "a", "reason": "unknown", "message": ""}]},
        {"incomplete_seconds": [float("nan")]},
    ],
)
def test_stored_dataset_with_inconsistent_header_is_rejected(write_takes, clean_takes, tmp_path, entry):
    path = badhmp.data_convert(write_takes("", clean_takes[:2]), out=tmp_path / "converted.npz")["out"]
    arrays = dict(np.load(path))
    np.savez(path, **arrays | {"badhmp": json.dumps(json.loads(arrays["badhmp"].item()) | entry)})
    with pytest.raises(badhmp.InputError, match=r"converted\.npz"):
        badhmp.load_dataset(path)


def test_an_unreadable_directory_is_an_error(tmp_path, builtin, monkeypatch):
    (tmp_path / "locked").mkdir()
    save_plain_npz(tmp_path / "take.npz", builtin.train.blocks[0][:400], builtin.layout.skeleton)
    scan_directory = os.scandir

    def deny_access(path):  # File modes do not restrict the root user.
        if os.fspath(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", os.fspath(path))
        return scan_directory(path)

    monkeypatch.setattr(os, "scandir", deny_access)
    with pytest.raises(PermissionError, match="locked"):
        run_scan(tmp_path)
