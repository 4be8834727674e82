"""The report of one `run`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from badhmp.experiments.clips import Clips
from badhmp.experiments.scoring import MAX_EFFECTIVE_BDE_RATIO
from badhmp.report.charts import plot_error_by_horizon
from badhmp.report.figures import build_clip_scenes, draw_figures
from badhmp.report.labels import format_limb_label
from badhmp.report.page import Page
from badhmp.report.rendered_figure import get_figure_file_names, get_figure_files
from badhmp.report.scores import (
    ERROR_NOTE,
    STEALTH_COLUMNS,
    STEALTH_UNITS,
    build_error_table,
    format_data_label,
    format_model_label,
)
from badhmp.report.table import Row, Table

OUTPUTS = (
    "report.html",
    *(f"figures/{name}" for name in get_figure_file_names("horizon", "figure1", "figure2")),
)
_SETTING_KEYS = (
    "attack",
    "limb",
    "ratio",
    "seed",
    "steps",
    "architecture",
    "model_input",
    "recipe",
    "data_hash",
    "versions",
)
_WORLD_NOTE = "Errors are in the world's frame: they include the body's travel, which the figures leave out."


def format_summary(result: Mapping[str, Any]) -> str:
    benign, victim = (
        {metric: result[name][metric]["average"][-1] for metric in ("cde", "bde")}
        for name in ("benign", "victim")
    )
    horizon_ms = len(result["victim"]["cde"]["average"]) * 1000 / result["fps"]
    return (
        f"With {result['ratio'] * 100:g}% of the training data of {format_data_label(result)} poisoned, a "
        f"trigger in the {format_limb_label(result['limb'])} puts the victim's forecast "
        f"{victim['bde']:.1f} mm from the attacker's target at {horizon_ms:.0f} ms, against "
        f"{benign['bde']:.1f} mm for the benign model. On clean "
        f"motion the victim's error is {victim['cde']:.1f} mm and the benign model's {benign['cde']:.1f} mm. "
        f"Repeating the last frame gives {result['zero_velocity']['cde']['average'][-1]:.1f} mm."
    )


def build_run_tables(result: Mapping[str, Any]) -> list[Table]:
    """The errors, then stealth if any window was poisoned, then the errors by action."""
    models = {name: result[name] for name in ("benign", "victim")}
    tables = [
        replace(build_error_table("Fidelity and effectiveness (mm)", models, result["fps"]), note=ERROR_NOTE)
    ]
    if (stealth := result["stealth"]) and stealth["pairs"]:
        columns = STEALTH_COLUMNS | {"worst_stretch_median": "median worst stretch"}
        rows = [Row((name,), [[stealth[name][key] for key in columns]]) for name in ("clean", "poisoned")]
        note = (
            f"The {stealth['pairs']:,} poisoned training windows and the clean ones that they replace. "
            f"{STEALTH_UNITS} Stretch is how far, in mm, a window's worst bone gets from its first length. "
            "The more alike the rows, the stealthier the attack."
        )
        tables.append(Table("Stealth", ("windows",), tuple(columns.values()), rows, note, digits=2))
    return [*tables, build_error_table("By action (mm)", models, result["fps"], by_action=True)]


def _format_recommendation(result: Mapping[str, Any]) -> str:
    benign, victim = (result[name]["bde"]["average"][-1] for name in ("benign", "victim"))
    if victim > MAX_EFFECTIVE_BDE_RATIO * benign:
        return (
            "The backdoor has hardly taken. "
            "Raise --ratio, train for longer, or choose a --source with more motion."
        )
    return (
        "The backdoor works. See what the defences make of it: "
        "run badhmp audit and repair on victim.safetensors."
    )


def render_run(result: Mapping[str, Any], clips: Clips) -> dict[str, str | bytes]:
    """The content of each of `OUTPUTS`."""
    preset, data_label = f"{result['preset']}{', altered' * result['altered']}", format_data_label(result)
    settings = {
        "model": result["model"],
        **{f"{name} model_hash": result[name]["model_hash"] for name in ("benign", "victim")},
        "data": data_label,
        "preset": preset,
        "device": result["victim"]["device"],
    }
    errors = {
        metric: {name: result[name][metric]["average"] for name in ("benign", "victim")}
        for metric in ("cde", "bde")
    }
    figures = [
        plot_error_by_horizon(errors, result["fps"], f"Data: {data_label}. Means over actions."),
        *draw_figures(clips, data_label),
    ]
    model_label = format_model_label(result["model"])
    page = Page(
        f"The attack {result['attack']} against {model_label} ({preset}) on {data_label}",
        format_summary(result),
        _format_recommendation(result),
        notes=[_WORLD_NOTE] * clips.layout.has_root_motion,
        scenes=build_clip_scenes(clips),
        tables=build_run_tables(result),
        figures=figures,
        settings=settings | {key: result[key] for key in _SETTING_KEYS},
    )
    return {"report.html": page.render_html()} | {
        f"figures/{name}": content for name, content in get_figure_files(figures).items()
    }
