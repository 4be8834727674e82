"""Every command, through the command line and in Python, on a directory of takes and on 10 times as many.

python -m benchmarks.commands [--h36m DIR] --out results/benchmarks/commands.json

Training is 20 steps of siMLPe, so that the overhead dominates. With `--h36m`, the scanner is
timed on Human3.6M and on 10 copies of it, each at a different speed.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import badhmp
from badhmp import files
from badhmp.attacks import make_attack, poison_dataset, sample_source
from badhmp.datasets import Dataset
from badhmp.datasets.serialization import write_dataset
from badhmp.formats.arrays import write_take
from badhmp.motion import Positions
from badhmp.motion.resample import resample_motion
from badhmp.predictors.hardware import Hardware

# A child's peak memory starts from its parent's, so the command is started by a small intermediate process.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], capture_output=True).returncode
print(status, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_SHORT_TRAINING = {"model": "simlpe", "steps": 20}


def _list_calls(
    data_directory: Path, take_path: Path, model_path: Path
) -> dict[str, tuple[list[Path], dict[str, Any], str | None]]:
    """Each command's arguments, its options, and the suffix of its output."""
    data_option = {"data": data_directory}
    return {
        "data info": ([data_directory], {}, None),
        "data convert": ([data_directory], {}, ".npz"),
        "poison": ([data_directory], {}, ".npz"),
        "train": ([data_directory], _SHORT_TRAINING, ".safetensors"),
        "run": ([], data_option | _SHORT_TRAINING, ""),
        "evaluate": ([model_path], data_option, None),
        "forecast": ([model_path, take_path], {}, ".npz"),
        "view": ([data_directory], {}, ".html"),
        "scan": ([data_directory], {}, ""),
        "audit": ([model_path], data_option, ""),
        "repair": ([model_path], data_option, ".safetensors"),
        "guard": ([model_path.with_stem("guarded")], {"input": take_path}, None),
        "benchmark": ([], data_option | {"attacks": ["rigid"], "defences": ["campaigns"]}, ""),
    }


def _measure_command(*arguments: object) -> tuple[float, int]:
    """The seconds and the peak memory in MB of `badhmp` with `arguments`, in a new process."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", "badhmp", *map(str, arguments)]
    exit_status, seconds, kilobytes = map(float, subprocess.check_output(command).split())
    assert exit_status in (0, 1), arguments
    return round(seconds, 2), round(kilobytes / 1024)


def _resample_copies(dataset: Dataset, copy_count: int) -> tuple[list[Any], list[Positions]]:
    """The takes of all copies, and the frames of each."""
    frames = dataset.train.blocks[0]
    clips = [
        resample_motion(frames[start:stop], 25, fps)
        for fps in (np.linspace(23, 27, copy_count) if copy_count > 1 else [25])
        for start, stop in pairwise(dataset.take_starts)
    ]
    takes = [
        replace(take, name=f"{take.name}-{index}", frames=len(clip))
        for index, (take, clip) in enumerate(zip(dataset.takes * copy_count, clips, strict=True))
    ]
    return takes, clips


def time_commands(directory: Path) -> dict[str, Any]:
    builtin, rows = badhmp.load_dataset(), {}
    skeleton, model_path = builtin.layout.skeleton, directory / "model.safetensors"
    write_clip = partial(write_take, names=skeleton.joint_names, parents=skeleton.parents, fps=25)
    badhmp.train(out=model_path, **_SHORT_TRAINING)
    badhmp.guard(model_path, out=model_path.with_stem("guarded"))
    for copy_count in (1, 10):
        data_directory, take_path = directory / f"takes{copy_count}", directory / f"take{copy_count}.npz"
        takes, clips = _resample_copies(builtin, copy_count)
        for take, clip in zip(takes[::5], clips[::5], strict=True):
            write_clip(data_directory / f"{take.name.replace('/', '-')}.npz", clip)
        write_clip(take_path, np.concatenate([clips[0], clips[0][::-1]] * copy_count))
        for name, (arguments, options, suffix) in _list_calls(data_directory, take_path, model_path).items():
            cli_options, python_options = (
                options
                | ({} if suffix is None else {"out": directory / f"{name}{copy_count}{caller}{suffix}"})
                for caller in ("cli", "python")
            )
            flags = [
                f"--{key}={value[0] if isinstance(value, list) else value}"
                for key, value in cli_options.items()
            ]
            function, start_time = getattr(badhmp, name.replace(" ", "_")), time.perf_counter()
            function(*arguments, **python_options, **({"seed": 1} if name == "repair" else {}))
            python_seconds = round(time.perf_counter() - start_time, 2)
            cli_seconds, _ = _measure_command(*name.split(), *arguments, *flags)
            rows.setdefault(name, []).append([python_seconds, cli_seconds])
            print(name, rows[name], flush=True)
    return rows


def time_scanner(directory: Path, h36m_directory: str) -> list[dict[str, Any]]:
    dataset, rows = badhmp.load_dataset(h36m_directory), []
    attack = make_attack("rigid", dataset.layout, "left_arm", sample_source(dataset, 0))
    for copy_count in (1, 10):
        takes, clips = _resample_copies(dataset, copy_count)
        repeated = Dataset.from_takes("h36m", dataset.layout, takes, np.concatenate(clips))
        poisoned = poison_dataset(repeated, attack, 0.005, 0).dataset
        with files.open_atomic(path := directory / f"h36m{copy_count}.npz") as stream:
            write_dataset(stream, poisoned)
        seconds, peak_mb = _measure_command("scan", path)
        data_mb = round(path.stat().st_size / 2**20)
        rows.append(
            {"windows": len(poisoned.train), "seconds": seconds, "peak_mb": peak_mb, "data_mb": data_mb}
        )
        print(rows[-1], flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--h36m")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        result = {
            "device": Hardware.resolve_first().describe(),
            "commands": time_commands(Path(directory)),
        }
        files.write_json(arguments.out, result)
        if arguments.h36m:
            files.write_json(
                arguments.out, result | {"scanner": time_scanner(Path(directory), arguments.h36m)}
            )


if __name__ == "__main__":
    main()
