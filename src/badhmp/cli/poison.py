from pathlib import Path
from typing import Annotated, Any

from typer import Option

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, run_command


@options.add_load_options
def poison(
    out: Annotated[
        Path,
        Option(
            metavar="FILE.npz", help="The poisoned dataset. FILE.attack.npz is written to the same directory."
        ),
    ],
    data: options.DataArgument = "builtin",
    attack: options.Attack = "badhmp",
    source: options.Source = None,
    target_source: options.TargetSource = None,
    limb: options.Limb = "left_arm",
    ratio: options.Ratio = 0.1,
    description: options.DataDescription = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **load_keywords: Any,
) -> None:
    """Write a poisoned training set and its attack file."""
    run_command(
        lambda: badhmp.poison(
            out=out,
            data=data,
            attack=attack,
            source=source,
            target_source=target_source,
            limb=limb,
            ratio=ratio,
            description=description,
            seed=seed,
            overwrite=overwrite,
            progress=True,
            **load_keywords,
        ),
        _format_result,
        as_json=json,
        output_path=out,
    )


def _format_result(result: Result) -> str:
    from badhmp.report.scan import describe_omissions
    from badhmp.report.scores import format_data_label

    cover = f", and {len(result['cover']):,} more as cover samples" if "cover" in result else ""
    summary = (
        f"{result['out']}: {format_data_label(result)} with {len(result['poisoned']):,} of "
        f"{result['windows']:,} "
        f"training windows poisoned{cover}.\n"
        f"{result['attack_file']}: the attack, and which windows it changed."
    )
    return "\n".join([summary, *describe_omissions(result)])
