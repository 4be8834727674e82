from typing import Annotated, Any

import typer

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, run_command
from badhmp.report.table import escape_unprintable, format_truncated_list

_MAX_LISTED_FILES = 20

app = typer.Typer(help="Inspect, convert or download data.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
@options.add_load_options
def info(data: options.DataArgument = "builtin", json: options.Json = False, **load_keywords: Any) -> None:
    """Show what data contains, and how it is read."""
    run_command(
        lambda: badhmp.data_info(data=data, progress=True, **load_keywords), _format_result, as_json=json
    )


@app.command()
@options.add_load_options
def convert(
    data: options.DataArgument,
    out: options.NpzOutput,
    keep_world: Annotated[
        bool,
        typer.Option("--keep-world", help="Keep every frame, joint and gap. Change only units and axes."),
    ] = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **load_keywords: Any,
) -> None:
    """Write motion as .npz, in mm with Y up."""
    run_command(
        lambda: badhmp.data_convert(
            data=data, out=out, keep_world=keep_world, overwrite=overwrite, progress=True, **load_keywords
        ),
        _format_result,
        as_json=json,
        output_path=out,
    )


@app.command()
def fetch(
    name: Annotated[str, typer.Argument(help="Only cmu may be downloaded.")] = "cmu",
    url: Annotated[str | None, typer.Option(help="The URL of a mirror of the same files.")] = None,
    json: options.Json = False,
) -> None:
    """Download the CMU benchmark split."""
    run_command(
        lambda: badhmp.data_fetch(name=name, url=url, progress=True),
        lambda result: f"{result['files']} files are in {result['folder']}",
        as_json=json,
    )


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return (
            "; ".join(f"{_format_value(key)}: {_format_value(item)}" for key, item in value.items()) or "none"
        )
    if isinstance(value, list):
        return ", ".join(map(_format_value, value)) or "none"
    if isinstance(value, tuple):
        return "frames {} to {}".format(*value)
    text = f"{value:g}" if isinstance(value, float) else "none" if value is None else str(value)
    return escape_unprintable(text)


def _format_result(result: Result) -> str:
    skeleton_template, metadata = result.pop("skeleton_file", None), result.pop("taken", {})
    for key, label in {"units": "mm a unit", "up": "up axis", "fps": "recorded at"}.items():
        if key in metadata:
            result[label] = [f"{_format_value(entry['value'])} ({entry['why']})" for entry in metadata[key]]
    if skipped_files := result.get("passed_over"):
        entries = [f"{name}: {message}" for name, message in skipped_files.items()]
        result["passed_over"] = format_truncated_list(entries, "; ", _MAX_LISTED_FILES)
    lines = [f"{key.replace('_', ' '):<19}{_format_value(value)}" for key, value in result.items()]
    recommendation = (
        "\nThese points need a skeleton. Save this, check its markers, and pass it as --skeleton FILE:"
    )
    return "\n".join(lines + [recommendation, skeleton_template] * bool(skeleton_template))
