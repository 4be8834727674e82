"""Every command that writes: with a full disk, with a concurrent writer, and after SIGKILL."""

import errno
import os
import signal
import stat
import subprocess
import sys

import pytest

import badhmp
from badhmp import files
from tests.conftest import save_plain_npz


@pytest.fixture
def command_arguments(small, synthetic_benchmarks, tmp_path, tiny, short_search, skip_figure_rendering):
    """For each command, the name of its output and its other arguments."""
    model = badhmp.train(small, out=tmp_path / "model.safetensors")["out"]
    take = save_plain_npz(tmp_path / "take.npz", small.train.blocks[0][:100], small.layout.skeleton)
    defence_arguments = {"model": model, "data": small}
    return {
        "run": ("out", {"data": small}),
        "train": ("out.safetensors", {"data": small}),
        "poison": ("out.npz", {"data": small}),
        "scan": ("out", {"data": small}),
        "audit": ("out", defence_arguments),
        "repair": ("out.safetensors", defence_arguments | {"method": "fine-tuning"}),
        "guard": ("out.safetensors", defence_arguments),
        "view": ("out.html", {"data": take}),
        "forecast": ("out.npz", {"model": model, "file": take}),
        "data_convert": ("out.npz", {"data": take}),
        "benchmark": ("out", {"data": small, "attacks": ["none"], "defences": ["campaigns"]}),
        "reproduce": ("out", {"cmu": synthetic_benchmarks["cmu"], "tables": ["IV"]}),
    }


def read_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    "name",
    [
        "run",
        "train",
        "poison",
        "scan",
        "audit",
        "repair",
        "guard",
        "view",
        "forecast",
        "data_convert",
        "benchmark",
        "reproduce",
    ],
)
def test_outputs_are_locked_atomic_and_preserved_on_full_disk(name, command_arguments, tmp_path, monkeypatch):
    directory, (output, arguments) = tmp_path / "work", command_arguments[name]

    def run_command(**options):
        return getattr(badhmp, name)(out=directory / output, **arguments, **options)

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        files.lock_output(directory / output, is_directory=output == "out"),
        pytest.raises(badhmp.InputError, match="another badhmp command"),
    ):
        run_command()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", raise_disk_full)
        run_command()
    assert not [path for path in directory.rglob("*") if path.is_file()]
    run_command()
    expected_files = read_directory(directory)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", raise_disk_full)
        run_command(overwrite=True)
        raise_disk_full(None)  # Finished training is not repeated, so there may have been nothing to write.
    preserved_files = {
        path.with_name(path.name.removesuffix(".stale")): data
        for path, data in read_directory(directory).items()
    }
    assert expected_files and preserved_files == expected_files


@pytest.mark.parametrize(
    ("name", "file_names"),
    [
        ("scan", ["findings.json", "report.html", "cleaned.npz"]),
        ("audit", ["findings.json", "report.html", "recovered.npz"]),
        ("repair", ["out.safetensors", "out.html"]),
    ],
)
def test_failed_overwrite_keeps_previous_outputs_with_stale_suffix(
    name, file_names, command_arguments, tmp_path
):
    output, arguments = (
        tmp_path / "work" / command_arguments[name][0],
        command_arguments[name][1] | {"data": tmp_path / "missing.npz"},
    )
    directory = output.parent if name == "repair" else output
    for file_name in file_names:
        files.write_file(directory / file_name, "previous")
    for _ in range(2):
        with pytest.raises(badhmp.InputError, match=r"with the suffix \.stale"):
            getattr(badhmp, name)(out=output, overwrite=True, **arguments)
        assert read_directory(directory) == {
            directory / f"{file_name}.stale": b"previous" for file_name in file_names
        }


def test_an_inconclusive_scan_leaves_no_output_of_another_dataset(small, tmp_path, command):
    take = save_plain_npz(tmp_path / "short.npz", small.train.blocks[0][:40], small.layout.skeleton)
    (directory := tmp_path / "out").mkdir()
    for name in ("findings.json", "cleaned.npz"):
        (directory / name).write_text("previous")
    assert command("scan", take, "--out", directory, "--overwrite").exit_code == 2
    assert b"previous" not in [
        data for path, data in read_directory(directory).items() if path.suffix != ".stale"
    ]


_HOLD_LOCK_SCRIPT = """
import sys
from badhmp import files
with (
    files.reserve_output_directory(sys.argv[1], ("a",), overwrite=False) as staged,
    staged.open("a") as stream,
):
    print("locked", flush=True)
    stream.write(sys.stdin.buffer.read())
"""


def test_the_lock_needs_only_the_output_directory(tmp_path, monkeypatch):
    directory, unusable_cache = tmp_path / "out", tmp_path / "file"
    unusable_cache.touch()
    arguments = [sys.executable, "-c", _HOLD_LOCK_SCRIPT, directory]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"locked\n"
        monkeypatch.setenv("BADHMP_CACHE", str(unusable_cache))
        with (
            pytest.raises(badhmp.InputError, match="another badhmp command"),
            files.reserve_output_directory(directory, ("a",), overwrite=True),
        ):
            pytest.fail("two processes hold the lock")
        assert stat.S_IMODE((directory / ".badhmp.lock").stat().st_mode) == 0o666
        process.communicate(b"first")
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == {"a": b"first"}


@pytest.mark.parametrize("is_directory", [False, True])
def test_the_lock_removes_only_the_directories_that_it_created(tmp_path, is_directory):
    (existing := tmp_path / "existing").mkdir()
    with files.lock_output(existing / "new" / "out", is_directory=is_directory):
        assert len(list(existing.rglob("*.lock"))) == 1
    assert list(tmp_path.rglob("*")) == [existing]


_KILL_DURING_WRITE_SCRIPT = """
import signal, sys
from badhmp import files
with files.reserve_output_directory(sys.argv[1], ("a", "b"), overwrite=True) as staged:
    staged.write("a", "new")
    signal.raise_signal(signal.SIGKILL)
"""


def test_sigkill_preserves_previous_files_and_next_run_deletes_temporary_files(tmp_path):
    for name in "ab":
        files.write_file(tmp_path / name, "old")
    # A new interpreter, since it is not safe to fork one in which other tests have started threads.
    process = subprocess.run([sys.executable, "-c", _KILL_DURING_WRITE_SCRIPT, tmp_path], check=False)
    assert process.returncode == -signal.SIGKILL
    assert read_directory(tmp_path) == {tmp_path / "a.stale": b"old", tmp_path / "b.stale": b"old"}
    assert [temporary_path.read_text() for temporary_path in tmp_path.glob(".*.draft")] == ["new"]
    with files.reserve_output_directory(tmp_path, ("a", "b"), overwrite=True, inputs=[]) as staged:
        staged.write("a", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "new"}
