"""Rewrite the generated parts of the docs from `results/`. Run `python -m docs.generate`."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from badhmp.experiments import paper
from badhmp.experiments.record_selection import read_current_records
from badhmp.experiments.records import (
    ScanRecord,
    read_training_record,
)
from badhmp.experiments.reproduction import Reproduction
from badhmp.report.benchmark import (
    build_defence_table,
    get_group_columns,
)
from badhmp.report.claims import evaluate_claims
from badhmp.report.paper_tables import build_paper_tables
from badhmp.report.record_index import RecordIndex
from badhmp.report.reproduction import format_provenance
from badhmp.report.scores import DATASET_NAMES, format_error_columns, format_model_label, get_horizon_errors
from badhmp.report.table import Row, Table, format_markdown_grid, format_markdown_rows, to_markdown
from docs import model_study

DOCS = Path(__file__).parent
RESULTS = DOCS.parent / "results"
_DEFAULT_SCANNER = "campaigns"
_GENERATED_BLOCK = re.compile(r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def _load_record_index(preset: str) -> RecordIndex:
    return RecordIndex(preset, Reproduction(RESULTS, preset).load_records())


def format_claims(preset: str) -> str:
    index = _load_record_index(preset)
    return f"{format_provenance(index)}\n\n{format_markdown_rows(evaluate_claims(index))}"


def format_tables(*numbers: str) -> str:
    """Each published row below the measured rows of every preset. Only `paper` shows empty rows."""
    paper_tables, *other_presets = (
        build_paper_tables(_load_record_index(preset)) for preset in ("paper", "best", "quick")
    )
    merged = []
    for number in numbers:
        rows = []
        for row_index, row in enumerate(paper_tables[number].rows):
            rows.append(row)
            if not row.is_quoted:
                other_rows = [tables[number].rows[row_index] for tables in other_presets]
                rows += [other_row for other_row in other_rows if other_row.samples]
        merged.append(to_markdown(replace(paper_tables[number], rows=rows), 3))
    return "\n\n".join(merged)


def format_simlpe() -> str:
    record = read_training_record(RESULTS / "records" / "best-h36m-simlpe-ratio00-seed0.json")
    rows = [
        Row((f"best, seed {record.seed}",), [get_horizon_errors(record.cde, record.fps)]),
        Row(("its authors' weights",), [(9.6, 57.4, 76.1, 109.2)]),
    ]
    return to_markdown(
        Table("siMLPe on Human3.6M (mm)", ("model",), format_error_columns(paper.HORIZONS_MS, ["cde"]), rows),
        3,
    )


def _format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{seconds * 1000:.3g} ms"


def _read_group(file: str, group: str) -> Any:
    return json.loads((RESULTS / "benchmarks" / f"{file}.json").read_text())[group]


def format_speed(file: str, *groups: str) -> str:
    measured = [_read_group(file, group) for group in groups]
    rows = [row for group in measured for row in group["rows"]]
    baselines = list(dict.fromkeys(name for row in rows for name in row["seconds"] if name != "tuned"))

    def format_cells(row: dict[str, Any]) -> list[str]:
        times = row["seconds"]
        notes = [f"{row['megabytes']:.0f} MB"] if "megabytes" in row else []
        notes += [f"within {row['mm']:.1g} mm"] if "mm" in row else []
        startup_times = [
            f"{name} {seconds:.0f} s" for name, seconds in row.get("start", {}).items() if name != "plain"
        ]
        notes += [f"start-up: {', '.join(startup_times)}"] if "compiled" in times else []
        ratios = [
            f"{_format_duration(times[name])} ({times[name] / times['tuned']:.2f}×)" if name in times else ""
            for name in baselines
        ]
        return [row["work"], _format_duration(times["tuned"]), *ratios, "; ".join(notes)]

    device = measured[0]["device"]
    grid = format_markdown_grid(["work", "badhmp", *baselines, ""], map(format_cells, rows), 1)
    return f"{device['name']}, {device['precision']}, PyTorch {measured[0]['torch']}.\n\n{grid}"


def format_wrapping(file: str) -> str:
    group = _read_group(file, "wrapping")
    rows = [
        [row["work"], *map(_format_duration, row["seconds"].values()), f"{row['overhead']:+.1%}"]
        for row in group["rows"]
    ]
    grid = format_markdown_grid(["work", "direct", "wrapped", "overhead"], rows, 1)
    return f"{group['device']['name']}, PyTorch {group['torch']}.\n\n{grid}"


def format_parity(file: str) -> str:
    group = _read_group(file, "parity")
    (row,) = group["rows"]
    title = f"An LTD victim on CMU (mm): {row['work']}, tuned in {group['device']['precision']}"
    rows = [Row((name,), errors) for name, errors in row["errors"].items()]
    return to_markdown(Table(title, ("path",), format_error_columns(paper.HORIZONS_MS), rows), 3)


def format_scans(*columns: str) -> str:
    """The scan records, grouped by `columns`. A comparison of defences uses the sets that all scanned."""
    records = read_current_records(RESULTS / "defences")
    baseline_sets = {(record.seed, record.attack) for record in records if record.defence != _DEFAULT_SCANNER}
    selected = [
        record
        for record in records
        if (
            (record.seed, record.attack) in baseline_sets
            if "defence" in columns
            else record.defence == _DEFAULT_SCANNER
        )
    ]
    table = build_defence_table(
        ScanRecord, selected, lambda record: {column: get_group_columns(record)[column] for column in columns}
    )
    return format_markdown_rows(table.rows)


def format_defence_speed() -> str:
    result = json.loads((RESULTS / "benchmarks" / "defence-speed.json").read_text())
    labels = {
        "calibration_seconds": "calibration (s)",
        "median_ms": "push, median (ms)",
        "p99_ms": "push, 99th percentile (ms)",
    }
    rows = [
        [
            label,
            f"{(new := result['guard'][key]):.3g}",
            f"{(old := result['baseline_guard'][key]):.3g} ({old / new:.1f}×)",
        ]
        for key, label in labels.items()
    ]
    grid = format_markdown_grid(["guard of a full-size LTD", "badhmp", "0.4.1"], rows, 1)
    repair = (
        f"`repair` of a `best` LTD on Human3.6M takes {result['repair_seconds']:.0f} s, with both audits."
    )
    return f"{result['device']['name']}.\n\n{grid}\n\n{repair}"


def format_retraining() -> str:
    rows = [
        {"attack": name, "data": DATASET_NAMES[row["dataset"]], "model": format_model_label(row["model"])}
        | {
            f"{metric.upper()} ÷ benign, {stage}": f"{row[model][metric] / row['benign'][metric]:.1%}"
            for metric, model, stage in (
                ("bde", "victim", "poisoned"),
                ("bde", "retrained", "cleaned"),
                ("cde", "retrained", "cleaned"),
            )
        }
        for name, row in sorted(json.loads((RESULTS / "defences" / "retraining.json").read_text()).items())
    ]
    return format_markdown_rows(rows)


def format_commands() -> str:
    rows = [
        {"command": name}
        | {
            f"{size}: {interface}": f"{row[position]:.2g} s"
            if row[position] < 10
            else f"{row[position]:.0f} s"
            for size, row in zip(("small", "10×"), sizes, strict=True)
            for position, interface in enumerate(("Python", "shell"))
        }
        for name, sizes in _read_group("commands", "commands").items()
    ]
    return f"{_read_group('commands', 'device')['name']}.\n\n{format_markdown_rows(rows)}"


def format_scanner() -> str:
    names = {
        "windows": "windows",
        "seconds": "seconds",
        "data_mb": "data (MB)",
        "peak_mb": "peak memory (MB)",
    }
    return format_markdown_rows(
        [
            {name: f"{row[key]:,.0f}" for key, name in names.items()}
            for row in _read_group("commands", "scanner")
        ]
    )


_FORMATTERS: dict[str, Callable[..., str]] = {
    formatter.__name__.removeprefix("format_"): formatter
    for formatter in (
        format_claims,
        format_tables,
        format_simlpe,
        format_speed,
        format_wrapping,
        format_parity,
        format_scans,
        *model_study.FORMATTERS,
        format_retraining,
        format_commands,
        format_scanner,
        format_defence_speed,
    )
}


def regenerate_page(page: Path) -> str:
    def format_block(match: re.Match[str]) -> str:
        name, *arguments = match[2].split()
        return f"{match[1]}{_FORMATTERS[name](*arguments)}\n{match[3]}"

    return _GENERATED_BLOCK.sub(format_block, page.read_text())


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(regenerate_page(page))
