"""The description of an external model: its skeleton, window, frame rate, units, axes and tensors."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from badhmp import files
from badhmp.datasets.benchmarks import BENCHMARKS
from badhmp.datasets.options import parse_units, parse_up_axis
from badhmp.errors import InputError, prefix_errors
from badhmp.files import StrPath
from badhmp.motion import Convention, Layout, Skeleton
from badhmp.motion.joint_names import infer_limbs, infer_parents
from badhmp.motion.joint_orders import JOINT_ORDERS
from badhmp.predictors.external.tensor_layout import DEFAULT_LAYOUT, TensorLayout
from badhmp.predictors.limits import MAX_SAMPLES, MAX_WINDOW_FRAMES, check_layout
from badhmp.predictors.schemas import SkeletonSchema
from badhmp.predictors.validation import allow_none, require_choice, require_integer

VERSION = 1
EXAMPLE_SPEC = (
    '{"skeleton": {"joint_names": [...], "parents": [...]}, "history": 50, "future": 25, "fps": 25, '
    '"units": "mm", "up": "y", "root": "world"}'
)
_UNIT_NAMES = {1.0: "mm", 10.0: "cm", 1000.0: "m"}


def _parse_skeleton(value: str | SkeletonSchema) -> Skeleton:
    if isinstance(value, SkeletonSchema):
        return infer_limbs(value.to_skeleton())
    parents = infer_parents(JOINT_ORDERS[value]) if value in JOINT_ORDERS else None
    if not parents or parents.count(-1) > 1:
        raise InputError(
            f"unknown skeleton {value!r}. Give h36m, cmu, amass, h36m17, smpl, or joint_names and parents."
        )
    return infer_limbs(Skeleton(tuple(JOINT_ORDERS[value]), tuple(parents)))


AMASS_LAYOUT = Layout(
    replace(_parse_skeleton("smpl22"), constant=(0, 1, 2, 3)), convention=Convention(root="removed")
)
"""The literature's setting: SMPL joints 4 to 21. The pelvis is at the origin, and is not rotated."""
PUBLISHED_LAYOUTS = {benchmark.name: benchmark.layout for benchmark in BENCHMARKS} | {"amass": AMASS_LAYOUT}


@dataclass(frozen=True)
class ModelSpec:
    layout: Layout
    units: float = 1.0
    """mm per unit of the model's input and output."""
    up: str = "y"
    input_layout: str = DEFAULT_LAYOUT
    output_layout: str | None = None
    """None means `input_layout`."""
    joints: tuple[str, ...] | None = None
    """The joints that the model takes and returns, in its order. None means the whole skeleton."""
    output: str = "positions"
    step: int | None = None
    """Frames that one call returns. None means the whole future."""
    samples: int | None = None
    """Samples that a stochastic model's forecast averages. None means the default."""

    def __post_init__(self) -> None:
        require_choice("positions", "displacements", "velocities").check_value("output", self.output)
        allow_none(require_integer(1, MAX_WINDOW_FRAMES)).check_value("step", self.step)
        allow_none(require_integer(1, MAX_SAMPLES)).check_value("samples", self.samples)
        if not self.joint_names:
            raise InputError("joints must name at least one joint.")
        skeleton_names = self.layout.skeleton.joint_names
        for name in self.joints or ():
            if name not in skeleton_names:
                raise InputError(
                    f"joints has the unknown joint {name!r}. Choose from {', '.join(skeleton_names)}."
                )
            if self.joint_names.count(name) > 1:
                raise InputError(f"joints has {name!r} more than once.")

    @property
    def joint_names(self) -> tuple[str, ...]:
        """The joints that the model takes and returns."""
        return self.layout.skeleton.joint_names if self.joints is None else self.joints

    @property
    def output_frame_count(self) -> int:
        return self.step or self.layout.future

    def to_dict(self) -> dict[str, Any]:
        """The keys of a description file, as JSON values. `from_dict` accepts them."""
        layout = self.layout
        names = (
            name for name, published in PUBLISHED_LAYOUTS.items() if published.skeleton == layout.skeleton
        )
        skeleton = {key: value for key, value in layout.skeleton.to_dict().items() if key != "groups"}
        return {
            "skeleton": next(names, skeleton),
            "history": layout.history,
            "future": layout.future,
            "fps": layout.true_fps,
            "root": layout.convention.root,
            "units": _UNIT_NAMES.get(self.units, self.units),
            "up": self.up,
            "input_layout": self.input_layout,
            "output_layout": self.output_layout,
            "joints": None if self.joints is None else list(self.joints),
            "output": self.output,
            "step": self.step,
            "samples": self.samples,
        }

    @staticmethod
    def load(description: "Mapping[str, Any] | StrPath | ModelSpec") -> "ModelSpec":
        """From the keys of a description file, or from the file's path."""
        if isinstance(description, ModelSpec):
            return description
        if isinstance(description, Mapping):
            return ModelSpec.from_dict(description)
        if not isinstance(description, str | os.PathLike):
            raise InputError(
                f"description must be a dictionary or the path of a JSON file, got {description!r:.60}."
            )
        with prefix_errors(path := Path(description)):
            if not path.is_file():
                raise InputError("no such description file.")
            return files.read_versioned(path, ModelSpecSchema, VERSION).to_spec()

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> "ModelSpec":
        """`fields` has the keys of a description file. Its values may be NumPy scalars or arrays."""
        with prefix_errors(name := "description"):
            content = json.dumps(fields, default=_convert_to_json_type)
            return files.decode_versioned(content, ModelSpecSchema, name, VERSION).to_spec()


class ModelSpecSchema(msgspec.Struct, forbid_unknown_fields=True):
    """The schema of a description file. A benchmark's skeleton supplies `fps`, `root` and `up` if omitted."""

    skeleton: str | SkeletonSchema
    history: int | float
    future: int | float
    fps: float | None = None
    root: str | None = None
    units: str | float | None = None
    up: str | None = None
    input_layout: str = DEFAULT_LAYOUT
    output_layout: str | None = None
    joints: tuple[str, ...] | None = None
    output: str = "positions"
    step: int | float | None = None
    samples: int | float | None = None
    version: int = VERSION

    def to_spec(self) -> ModelSpec:
        published = PUBLISHED_LAYOUTS.get(self.skeleton) if isinstance(self.skeleton, str) else None
        # `root` is applied below. Until then "removed" admits a skeleton with constant or copied joints.
        layout = published or Layout(_parse_skeleton(self.skeleton), convention=Convention(root="removed"))
        defaults = {"fps": layout.fps, "root": layout.convention.root, "up": "y"} if published else {}

        def get_value(key: str) -> Any:
            if (value := getattr(self, key)) is None and key not in defaults:
                raise InputError(f"lacks the key {key!r}. Example of a description: {EXAMPLE_SPEC}")
            return defaults[key] if value is None else value

        layout = _override_fps(layout, get_value("fps"))
        layout = replace(
            layout,
            history=parse_count("history", self.history),
            future=parse_count("future", self.future),
            convention=replace(layout.convention, root=get_value("root")),
        )
        check_layout(layout)
        return ModelSpec(
            layout,
            parse_units(get_value("units")),
            parse_up_axis(get_value("up")),
            str(TensorLayout.parse(self.input_layout, "input_layout")),
            None if self.output_layout is None else str(TensorLayout.parse(self.output_layout)),
            self.joints,
            self.output,
            None if self.step is None else parse_count("step", self.step),
            None if self.samples is None else parse_count("samples", self.samples),
        )


def _convert_to_json_type(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise InputError(f"contains a {type(value).__name__}; expected numbers, strings, lists and dictionaries.")


def parse_count(key: str, value: float) -> int:
    """JSON writers may encode an integer as `50.0`."""
    count = int(value) if isinstance(value, float) and value.is_integer() else value
    require_integer(1).check_value(key, count)
    return int(count)


def _override_fps(layout: Layout, fps: float) -> Layout:
    """A benchmark's labelled or true frame rate keeps its layout. Any other `fps` is a true frame rate."""
    if fps in (layout.fps, layout.true_fps):
        return layout
    return replace(layout, fps=fps, convention=replace(layout.convention, time_scale=1.0))


def read_sidecar_description[Schema: ModelSpecSchema](
    model_path: Path, schema: type[Schema]
) -> tuple[Path, Schema | None]:
    """The path `model.onnx.json`, or else `model.json`, and its content, which is None if neither exists."""
    paths = model_path.with_name(f"{model_path.name}.json"), model_path.with_suffix(".json")
    for path in paths:
        if path.is_file():
            return path, files.read_versioned(path, schema, VERSION)
    return paths[0], None
