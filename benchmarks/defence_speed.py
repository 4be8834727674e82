"""The guard at full size, and the repair of a `best` model, through the public functions.

    python -m benchmarks.defence_speed VICTIM --data DATA [--baseline SOURCE] --out FILE

VICTIM is a `best` checkpoint, and DATA its trusted motion. SOURCE is the `src` directory of another release,
whose guard is timed in the same run. The full-size LTD trains for a few steps on `builtin`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import badhmp
from badhmp import files
from badhmp.predictors.hardware import Hardware

# It uses only documented functions, so that it runs on any release.
_GUARD_PROGRAM = """
import json, sys, time
import badhmp, numpy
dataset = badhmp.load_dataset("builtin")
start_time = time.perf_counter()
guard = badhmp.calibrate_guard(sys.argv[1], dataset)
calibration_seconds, latencies = time.perf_counter() - start_time, []
for window in dataset.test[:: len(dataset.test) // 40]:
    guard.reset()
    for index, frame in enumerate(window):
        start_time = time.perf_counter()
        if guard.push(index / guard.layout.fps, frame).forecast is not None:
            latencies.append(1000 * (time.perf_counter() - start_time))
values = [calibration_seconds, *numpy.quantile(latencies, [0.5, 0.99])]
print(json.dumps(dict(zip(["calibration_seconds", "median_ms", "p99_ms"], numpy.round(values, 2).tolist()))))
"""
_TRAINING_STEP_COUNT = 8


def time_guard(model_path: Path, source_directory: Path) -> dict[str, float]:
    command = [sys.executable, "-c", _GUARD_PROGRAM, str(model_path)]
    return dict(
        json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source_directory)}))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("victim", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    sources = {"guard": Path(badhmp.__file__).parents[1], "baseline_guard": options.baseline}
    with tempfile.TemporaryDirectory() as directory:
        model_path, start_time = Path(directory) / "model.safetensors", time.perf_counter()
        badhmp.repair(options.victim, options.data, out=model_path.with_stem("repaired"))
        result = {
            "device": Hardware.resolve_first().describe(),
            "repair_seconds": round(time.perf_counter() - start_time, 1),
        }
        badhmp.train(out=model_path, preset="paper", steps=_TRAINING_STEP_COUNT)
        guards = {name: time_guard(model_path, source) for name, source in sources.items() if source}
    files.write_json(options.out, result | guards)


if __name__ == "__main__":
    main()
