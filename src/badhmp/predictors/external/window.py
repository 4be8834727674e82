"""The layout, `context` and `step` of an authors' checkpoint, which its tensors do not determine."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from badhmp.datasets.options import parse_units
from badhmp.errors import InputError, prefix_errors
from badhmp.motion import Layout
from badhmp.predictors import Architecture
from badhmp.predictors.external.model_spec import (
    AMASS_LAYOUT,
    EXAMPLE_SPEC,
    PUBLISHED_LAYOUTS,
    ModelSpec,
    ModelSpecSchema,
    parse_count,
)

_WINDOW_PATTERN = re.compile(r"in_?(\d+)_out_?(\d+)")
_KEY_DESCRIPTIONS = {"context": "reads", "step": "forecasts at a time"}


class CheckpointSpecSchema(ModelSpecSchema):
    """The description of an authors' checkpoint. The network supplies `units` and `up` if omitted."""

    context: int | float | None = None


class _Window(NamedTuple):
    """Frames that a network was trained to read, and to forecast at a time."""

    context: int
    step: int


_LTD_WINDOWS = {
    ("ltd", 15): _Window(10, 10),
    ("ltd", 20): _Window(10, 10),
    ("ltd", 30): _Window(10, 25),
    ("ltd", 35): _Window(10, 25),
}
_BENCHMARK_WINDOWS = _LTD_WINDOWS | {("hri", 20): _Window(50, 10), ("simlpe", 50): _Window(50, 10)}
"""The published windows on Human3.6M and CMU, by model and number of coefficients."""
_AMASS_WINDOWS = _LTD_WINDOWS | dict.fromkeys([("hri", 30), ("hri", 35), ("simlpe", 50)], _Window(50, 25))


def _parse_window(path: Path) -> _Window | None:
    match = _WINDOW_PATTERN.search(path.name) or _WINDOW_PATTERN.search(path.absolute().parent.name)
    return _Window(int(match[1]), int(match[2])) if match else None


def _parse_layout(description: ModelSpecSchema, model: str) -> Layout:
    native_units = "m" if model == "simlpe" else "mm"
    spec = msgspec.structs.replace(
        description,
        units=native_units if description.units is None else description.units,
        up="y" if description.up is None else description.up,
    ).to_spec()
    if (spec.units, spec.up) != (parse_units(native_units), "y") or spec.layout.has_root_motion:
        raise InputError(f"the authors' {model} requires units {native_units!r}, up 'y' and root 'removed'.")
    if spec != ModelSpec(spec.layout, spec.units, step=spec.step):
        raise InputError(
            "the keys 'input_layout', 'output_layout', 'joints', 'output' and 'samples' "
            f"do not apply to the authors' {model}."
        )
    return spec.layout


def _find_defaults(
    architecture: Architecture, layout: Layout, published_window: _Window | None
) -> dict[str, int]:
    """The values of `context` and `step` that a description may omit, because only one is plausible."""
    if architecture.model == "ltd":
        # LTD reads and forecasts its whole window, unless it is a published model on a longer one.
        described_window = _Window(layout.history, layout.future)._asdict()
        return (
            dict(described_window.items() & published_window._asdict().items())
            if published_window
            else described_window
        )
    if published_window:
        return {"step": published_window.step}
    covers_future = architecture.coefficients == architecture.context + layout.future
    return {"step": layout.future} if architecture.model == "hri" and covers_future else {}


def _apply_description(
    architecture: Architecture,
    description: CheckpointSpecSchema,
    name_window: _Window | None,
    published_window: _Window | None,
) -> tuple[Architecture, Layout]:
    layout, is_ltd = _parse_layout(description, architecture.model), architecture.model == "ltd"
    if description.context is not None and not is_ltd:
        raise InputError("the key 'context' applies only to LTD.")
    defaults = (
        name_window._asdict() if name_window else _find_defaults(architecture, layout, published_window)
    )
    declared = {"context": description.context, "step": description.step}
    values = defaults | {key: value for key, value in declared.items() if value is not None}
    keys = ("context", "step") if is_ltd else ("step",)
    for key in keys:
        if key not in values:
            hint = f" The published model has {getattr(published_window, key)}." if published_window else ""
            raise InputError(
                f"lacks the key {key!r}: "
                f"the number of frames that the network {_KEY_DESCRIPTIONS[key]}.{hint}"
            )
    architecture = replace(architecture, **{key: parse_count(key, values[key]) for key in keys})  # type: ignore[arg-type]
    # A shorter window would change the length of the DCT, and so the meaning of the weights.
    if architecture.context > layout.history:
        raise InputError(f"history must be at least context ({architecture.context}), got {layout.history}.")
    if architecture.model != "simlpe" and (architecture.step or 0) > layout.future:
        raise InputError(f"future must be at least step ({architecture.step}), got {layout.future}.")
    return architecture, layout


def resolve_window(
    path: Path,
    architecture: Architecture,
    node_count: int,
    description_path: Path,
    description: CheckpointSpecSchema | None,
) -> tuple[Architecture, Layout]:
    """Resolve from `description`, then the name in `path`, then the published setting."""
    layouts = PUBLISHED_LAYOUTS.values()
    layout = next(
        (layout for layout in layouts if 3 * len(layout.skeleton.predicted_joints) == node_count), None
    )
    if layout is AMASS_LAYOUT and description is not None and description.skeleton != "amass":
        layout = None  # Any other skeleton with 18 joints has 54 coordinates too.
    windows = _AMASS_WINDOWS if layout is AMASS_LAYOUT else _BENCHMARK_WINDOWS
    published_window = windows.get((architecture.model, architecture.coefficients)) if layout else None
    name_window = _parse_window(path)
    if description is not None:
        with prefix_errors(description_path):
            return _apply_description(architecture, description, name_window, published_window)
    if layout is None or (window := name_window or published_window) is None:
        raise InputError(
            f"is {architecture.model.upper()} with {node_count} coordinates and {architecture.coefficients} "
            f"coefficients, which is not a published setting. Describe it in {description_path}, like this: "
            f"{EXAMPLE_SPEC.replace('world', 'removed')}"
        )
    # No shorter than the benchmark's window, so errors are comparable. LTD reads the history's end.
    history = window.context
    if architecture.model == "ltd":
        architecture, history = replace(architecture, context=history), max(history, layout.history)
    layout = replace(layout, history=history, future=max(window.step, layout.future))
    return replace(architecture, step=window.step), layout
