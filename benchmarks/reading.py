"""A BVH file of 100 MB, from disk to world positions, compared with other Python readers."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from badhmp.datasets.benchmarks import CMU
from badhmp.formats.bvh import read_bvh
from benchmarks.timing import benchmark_interleaved, measure_seconds

_FRAME_COUNT = 112_000
_BVHIO_SCALE = 200
"""bvhio takes minutes, so it reads this many times fewer frames, and its time is scaled up."""


def _write_bvh(path: Path, frame_count: int) -> Path:
    skeleton = CMU.layout.skeleton

    def format_joint(index: int) -> str:
        keyword, leading_channels = ("JOINT", "3") if index else ("ROOT", "6 Xposition Yposition Zposition")
        children = [format_joint(child) for child, parent in enumerate(skeleton.parents) if parent == index]
        body = "".join(children) or "End Site\n{\nOFFSET 0 1 0\n}\n"
        offset = " ".join(map(str, CMU.offsets[index]))
        channels = f"CHANNELS {leading_channels} Zrotation Yrotation Xrotation"
        name = skeleton.joint_names[index]
        return f"{keyword} {name}\n{{\nOFFSET {offset}\n{channels}\n{body}}}\n"

    header = f"HIERARCHY\n{format_joint(0)}MOTION\nFrames: {frame_count}\nFrame Time: 0.0083333"
    np.savetxt(
        path,
        np.random.default_rng(0).normal(0, 30, (frame_count, 3 + 3 * len(skeleton))),
        "%.4f",
        header=header,
        comments="",
    )
    return path


def measure_bvh() -> dict[str, object]:
    """Needs `pip install upc-pymotion bvhio`."""
    import bvhio
    from pymotion.io.bvh import BVH
    from pymotion.ops.skeleton import fk

    def read_with_pymotion(path: Path) -> np.ndarray:
        (bvh := BVH()).load(str(path))
        rotations, positions, parents, offsets, *_ = bvh.get_data()
        return fk(rotations, positions[:, 0], offsets, parents)[0]

    def read_with_bvhio(path: Path) -> list[object]:
        root = bvhio.readAsHierarchy(str(path))
        joints, frames = [joint for joint, _, _ in root.layout()], range(len(root.Keyframes))
        return [[joint.PositionWorld for joint in joints] for frame in frames if root.loadPose(frame)]

    with tempfile.TemporaryDirectory() as directory:
        large_path, small_path = (
            _write_bvh(Path(directory, f"{count}.bvh"), count)
            for count in (_FRAME_COUNT, _FRAME_COUNT // _BVHIO_SCALE)
        )
        expected_positions = read_bvh(small_path.read_bytes()).positions[:, : len(CMU.offsets)]
        readers: list[Callable[[Path], object]] = [read_with_pymotion, read_with_bvhio]
        max_difference = max(
            float(np.abs(np.array(read(small_path)) - expected_positions).max()) for read in readers
        )
        seconds = benchmark_interleaved(
            {
                "pymotion": lambda: read_with_pymotion(large_path),
                "tuned": lambda: read_bvh(large_path.read_bytes()),
            },
            round_count=1,
        )
        seconds["bvhio"] = _BVHIO_SCALE * measure_seconds(lambda: read_with_bvhio(small_path))
        return {
            "work": f"reading a BVH file of {large_path.stat().st_size / 1e6:.0f} MB",
            "seconds": seconds,
            "mm": max_difference,
        }
