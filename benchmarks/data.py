"""Loading and poisoning Human3.6M, starting the command line, and memory at ten times the data."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import badhmp
from badhmp.attacks import choose_windows, make_attack, poison_windows, sample_source
from badhmp.datasets import Dataset
from badhmp.datasets.benchmarks import H36M, find_benchmark_take
from badhmp.datasets.serialization import write_dataset
from badhmp.motion.kinematics import compute_forward_kinematics
from benchmarks.timing import benchmark_interleaved, measure_seconds

_PRINT_PEAK_MEMORY = "print(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"


def measure_in_subprocess(label: str, code: str) -> dict[str, object]:
    """Wall time and peak resident memory, the interpreter and imports included. Linux only."""
    output_words = []
    command = [sys.executable, "-c", f"import badhmp\n{code}\n{_PRINT_PEAK_MEMORY}"]
    seconds = measure_seconds(lambda: output_words.extend(subprocess.check_output(command).split()))
    return {"work": label, "seconds": {"tuned": seconds}, "megabytes": int(output_words[-1]) * 1024 / 1e6}


def _convert_to_text(source_directory: Path, output_directory: Path) -> list[Path]:
    """The takes in the text format in which Human3.6M is distributed, from `.npy` or text files."""
    output_paths = []
    for path in source_directory.rglob("*.*"):
        if not find_benchmark_take(path.as_posix()):
            continue
        output_path = output_directory / path.parent.name / f"{path.stem}.txt"
        output_path.parent.mkdir(exist_ok=True)
        if path.suffix == ".npy":
            np.savetxt(output_path, np.load(path), "%.7f", ",")
        else:
            output_path.symlink_to(path.resolve())
        output_paths.append(output_path)
    return output_paths


def measure_loading(source_directory: Path) -> Iterator[dict[str, object]]:
    with tempfile.TemporaryDirectory() as directory:
        paths = _convert_to_text(source_directory, Path(directory))

        def load_plain() -> None:
            for path in paths:
                angles = np.loadtxt(path, np.float32, delimiter=",")[::2, 3:].reshape(
                    -1, len(H36M.offsets), 3
                )
                compute_forward_kinematics(H36M.layout.skeleton, H36M.offsets, angles)

        def load_uncached() -> None:
            os.environ["BADHMP_CACHE"] = tempfile.mkdtemp(dir=directory)
            badhmp.load_dataset(directory)

        yield {
            "work": "loading Human3.6M from text",
            "seconds": benchmark_interleaved({"plain": load_plain, "tuned": load_uncached}, 3),
        }
        yield measure_in_subprocess(
            "loading it again, in a new process", f"badhmp.load_dataset({directory!r})"
        )
        del os.environ["BADHMP_CACHE"]


def measure_poisoning(dataset: Dataset) -> dict[str, object]:
    attack = make_attack("badhmp", dataset.layout, "left_arm", sample_source(dataset, 0))
    window_indices = choose_windows(len(dataset.train), 0.1, 0)
    seconds = benchmark_interleaved({"tuned": lambda: poison_windows(dataset, attack, window_indices)})
    return {"work": f"poisoning {len(window_indices):,} windows", "seconds": seconds}


def measure_help() -> dict[str, object]:
    command = [Path(sys.executable).with_name("badhmp"), "--help"]
    return {
        "work": "badhmp --help",
        "seconds": benchmark_interleaved({"tuned": lambda: subprocess.check_output(command)}),
    }


def measure_growth(dataset: Dataset) -> Iterator[dict[str, object]]:
    """The same takes, repeated 1 and 10 times, through 20 training steps."""
    for copy_count in (1, 10):
        takes = [
            replace(take, name=f"{copy}/{take.name}") for copy in range(copy_count) for take in dataset.takes
        ]
        repeated = Dataset.from_takes(
            "repeated", dataset.layout, takes, np.concatenate(dataset.train.blocks * copy_count)
        )
        label = f"20 steps on {repeated.train.frame_count:,} frames, {len(repeated.train):,} windows"
        with tempfile.TemporaryDirectory() as directory:
            with (path := Path(directory, "repeated.npz")).open("wb") as stream:
                write_dataset(stream, repeated)
            yield measure_in_subprocess(
                label, f"badhmp.train({str(path)!r}, steps=20, out={directory!r} + '/model')"
            )
