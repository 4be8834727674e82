"""Human3.6M and CMU as the literature uses them: their skeletons, splits and test windows."""

import hashlib
import io
import json
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib import resources

import numpy as np

from badhmp.datasets.dataset import Dataset, StartSampler, Take, UntrainableError, sample_uniform_start
from badhmp.errors import InputError
from badhmp.formats import npz
from badhmp.formats.angles import read_angles
from badhmp.formats.columns import has_coordinate_header
from badhmp.motion import Convention, Layout, Positions, Skeleton
from badhmp.motion.kinematics import compute_forward_kinematics

H36M_ACTIONS = (
    *("walking", "eating", "smoking", "discussion", "directions", "greeting", "phoning", "posing"),
    *("purchases", "sitting", "sittingdown", "takingphoto", "waiting", "walkingdog", "walkingtogether"),
)
CMU_ACTIONS = (
    *("basketball", "basketball_signal", "directing_traffic", "jumping"),
    *("running", "soccer", "walking", "washwindow"),
)
_SUBJECT_SPLITS = {1: "train", 6: "train", 7: "train", 8: "train", 9: "train", 11: "spare", 5: "test"}
_TAKE_PATH_PATTERN = re.compile(r"(?:^|/)(s\d+/\w+|(?:train|test)/\w+/\w+)\.(?:txt|npy|csv)$")


def _sample_h36m_start(rng: np.random.RandomState, take: Take, length: int) -> int:
    if take.frames <= 166:
        raise InputError(f"{take.name}: has {take.frames} frames; expected more than 166 in a test take.")
    return int(rng.randint(16, take.frames - 150))


@dataclass(frozen=True, eq=False)
class Benchmark:
    name: str
    layout: Layout
    offsets: Positions
    takes: dict[str, Take]
    """Every take of a complete copy, by its lower-case path without the suffix."""
    sample_start: StartSampler


def _build_benchmark(
    name: str, convention: Convention, sample_start: StartSampler, takes: Iterable[Take]
) -> Benchmark:
    fields = json.loads(resources.files("badhmp.datasets").joinpath("skeletons.json").read_text())[name]
    layout = Layout(Skeleton.from_dict(fields), convention=convention)
    offsets = np.array(fields["offsets_mm"], np.float32)
    return Benchmark(name, layout, offsets, {take.name.lower(): take for take in takes}, sample_start)


H36M = _build_benchmark(
    "h36m",
    Convention(root="removed"),
    _sample_h36m_start,
    (
        Take(f"S{subject}/{action}_{number}", action, split, 0, validation=split == "spare")
        for subject, split in _SUBJECT_SPLITS.items()
        for action in H36M_ACTIONS
        for number in (1, 2)
    ),
)
# Every second row of 120 Hz is labelled 25 Hz, and a unit of 25.4 / 0.45 mm is taken as 70 mm.
CMU = _build_benchmark(
    "cmu",
    Convention(time_scale=60 / 25, body_scale=70 / (25.4 / 0.45), root="removed"),
    sample_uniform_start,
    (
        Take(f"{split}/{action}/{action}_{number}", action, split, 0, validation=number == 5)
        for split, take_count in (("train", 5), ("test", 1))
        for action in CMU_ACTIONS
        for number in range(1, take_count + 1)
    ),
)
BENCHMARKS = (H36M, CMU)


def find_benchmark_take(path: str) -> tuple[Benchmark, str] | None:
    """The benchmark and the key in `Benchmark.takes` that `path` matches, or None."""
    match = _TAKE_PATH_PATTERN.search(path.lower().replace("\\", "/"))
    return next(
        ((benchmark, match[1]) for benchmark in BENCHMARKS if match and match[1] in benchmark.takes), None
    )


_ParsedTake = tuple[Benchmark, str, str, Positions]


def is_benchmark_take(path: str, content: bytes) -> bool:
    """Checks the content too, because a user's positions may be in directories named like a benchmark's."""
    if not (location := find_benchmark_take(path)):
        return False
    if path.lower().endswith(".npy"):
        return npz.read_header(io.BytesIO(content), path)[0][1:] == (3 + location[0].offsets.size,)
    return not has_coordinate_header(content)


def _read_take(benchmark: Benchmark, key: str, path: str, content: bytes) -> _ParsedTake:
    skeleton = benchmark.layout.skeleton
    angles = read_angles(content, path, len(skeleton))[::2]
    return benchmark, key, path, compute_forward_kinematics(skeleton, benchmark.offsets, angles)


def _parse_takes(contents: Iterable[tuple[str, bytes]]) -> Iterator[_ParsedTake]:
    """Parses in a thread pool, with at most `2 * worker_count + 1` files pending in memory."""
    worker_count = min(8, os.cpu_count() or 1)
    pending: deque[Future[_ParsedTake]] = deque()
    with ThreadPoolExecutor(worker_count) as pool:
        for path, content in contents:
            if location := find_benchmark_take(path):
                pending.append(pool.submit(_read_take, *location, path, content))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def read_benchmark(source: object, contents: Iterable[tuple[str, bytes]]) -> Dataset | None:
    """From `(path, bytes)` pairs that pass `is_benchmark_take`. A copy that lacks takes is `-partial`."""
    loaded_takes: dict[str, tuple[str, Positions]] = {}
    matched_benchmarks = set()
    for benchmark, key, path, positions in _parse_takes(contents):
        matched_benchmarks.add(benchmark)
        first_path, first_positions = loaded_takes.setdefault(key, (path, positions))
        if first_positions is not positions and (
            first_positions.shape != positions.shape or np.abs(first_positions - positions).max() > 0.01
        ):
            raise InputError(f"{path} and {first_path} are the same take with different motion. Keep one.")
    if len(matched_benchmarks) > 1:
        raise InputError(f"{source}: contains both Human3.6M and CMU. Pass the path of one of them.")
    if not matched_benchmarks:
        return None
    (benchmark,) = matched_benchmarks
    present_takes = {key: take for key, take in benchmark.takes.items() if key in loaded_takes}
    _check_test_takes(source, benchmark, present_takes)
    takes = [replace(take, frames=len(loaded_takes[key][1])) for key, take in present_takes.items()]
    is_complete = all(key in loaded_takes for key, take in benchmark.takes.items() if take.split != "spare")
    frames = np.concatenate([loaded_takes[key][1] for key in present_takes])
    name = benchmark.name if is_complete else f"{benchmark.name}-partial"
    try:
        dataset = Dataset.from_takes(name, benchmark.layout, takes, frames, benchmark.sample_start)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    if leak_message := _find_test_leak(present_takes, loaded_takes):
        raise UntrainableError(leak_message, dataset)
    return dataset


def _check_test_takes(source: object, benchmark: Benchmark, present_takes: dict[str, Take]) -> None:
    """Raise `InputError` if an action that is present lacks one of its test takes."""
    actions = {take.action for take in present_takes.values()}
    for key, take in benchmark.takes.items():
        if take.split == "test" and take.action in actions and key not in present_takes:
            raise InputError(f"{source}: lacks the test take {take.name}.")


def _find_test_leak(
    present_takes: dict[str, Take], loaded_takes: dict[str, tuple[str, Positions]]
) -> str | None:
    """The error message for the first take outside the test split that duplicates a test take, or None."""
    test_paths: dict[bytes, str] = {}
    for key, take in sorted(present_takes.items(), key=lambda item: item[1].split != "test"):
        path, positions = loaded_takes[key]
        digest = hashlib.sha256(positions[::16].tobytes()).digest()
        if take.split == "test":
            test_paths[digest] = path
        elif digest in test_paths:
            return f"{path}: duplicates the test take {test_paths[digest]}, so this copy leaks test data."
    return None
