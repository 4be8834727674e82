"""Run groups of benchmarks, and merge their results into a JSON file."""

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

import badhmp
from badhmp import files
from badhmp.predictors.hardware import Hardware
from benchmarks import data
from benchmarks.forecasting import measure_forecasts
from benchmarks.parity import measure_parity
from benchmarks.reading import measure_bvh
from benchmarks.training import Case, measure_concurrent_training, measure_training_step
from benchmarks.wrapping import measure_wrapping

VERSION = 1
_FULL_SIZE_CASES = (Case("ltd"), Case("hri"))
_UNTUNED_CASES = (Case(batch_size=100), Case(joint_count=17), Case(joint_count=52), Case("hri", 31, 37, 200))

Group = Callable[[argparse.Namespace, Hardware], Iterable[dict[str, object]]]
GROUPS: dict[str, Group] = {
    "training": lambda _, hardware: (measure_training_step(case, hardware) for case in _FULL_SIZE_CASES),
    "shapes": lambda _, hardware: (
        measure_training_step(case, hardware, compiled=False) for case in _UNTUNED_CASES
    ),
    "together": lambda _, hardware: (
        measure_concurrent_training(case, hardware, 3) for case in (Case(), Case(batch_size=128, width=64))
    ),
    "parity": lambda arguments, hardware: [measure_parity(badhmp.load_dataset(arguments.cmu), hardware)],
    "forecasting": lambda arguments, hardware: (
        row
        for case in _FULL_SIZE_CASES
        for row in measure_forecasts(case.model, badhmp.load_dataset(arguments.h36m), hardware)
    ),
    "data": lambda arguments, _: [
        data.measure_poisoning(badhmp.load_dataset(arguments.h36m)),
        *data.measure_loading(Path(arguments.h36m)),
        data.measure_help(),
    ],
    "wrapping": lambda _, hardware: measure_wrapping(hardware.device),
    "bvh": lambda *_: [measure_bvh()],
    "growth": lambda arguments, _: data.measure_growth(badhmp.load_dataset(arguments.h36m)),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="+", choices=GROUPS)
    parser.add_argument("--cmu", default="cmu", help="a copy of the CMU split; by default it is downloaded")
    parser.add_argument("--h36m", default="h36m", help="the directory of your copy of Human3.6M")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    hardware = Hardware.resolve_first(arguments.device, arguments.precision)
    results = (
        json.loads(arguments.out.read_text())
        if arguments.out and arguments.out.exists()
        else {"version": VERSION}
    )
    with tempfile.TemporaryDirectory() as cache_directory:  # Compile times are those of a cold cache.
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache_directory, TRITON_CACHE_DIR=cache_directory)
        for group in arguments.groups:
            rows = []
            for row in GROUPS[group](arguments, hardware):
                print(json.dumps(row), flush=True)
                rows.append(row)
            results[group] = {"device": hardware.describe(), "torch": str(torch.__version__), "rows": rows}
            if arguments.out:
                files.write_json(arguments.out, results)


if __name__ == "__main__":
    main()
