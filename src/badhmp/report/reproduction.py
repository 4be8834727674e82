"""The files that `reproduce` writes."""

from collections import Counter
from collections.abc import Sequence
from itertools import product

from badhmp.experiments import paper
from badhmp.experiments.clips import Clips
from badhmp.experiments.records import TrainingRecord
from badhmp.report import table
from badhmp.report.charts import plot_bde_by_ratio, plot_error_by_horizon
from badhmp.report.claims import evaluate_claims
from badhmp.report.figures import build_clip_scenes, draw_figures
from badhmp.report.page import Page
from badhmp.report.paper_tables import build_paper_tables
from badhmp.report.record_index import METRICS, RecordIndex, format_setting_name
from badhmp.report.rendered_figure import RenderedFigure, get_figure_file_names, get_figure_files
from badhmp.report.scores import DATASET_NAMES, ERROR_NOTE

OUTPUTS = (
    "report.html",
    "tables.md",
    "tables.csv",
    "tables.tex",
    *get_figure_file_names("horizon", "ratio", "figure1", "figure2"),
)


def format_provenance(index: RecordIndex) -> str:
    seeds = sorted({record.seed for record in index.records})
    devices = sorted(
        {f"{record.device.name.partition(',')[0]} in {record.device.precision}" for record in index.records}
    )
    text = f"{len(index.records)} models of the preset {index.label}, trained on {' and '.join(devices)}."
    if len(seeds) == 1:
        return f"{text} The seed, which also draws the source, is {seeds[0]}."
    return (
        f"{text} Figures with ± are the mean and standard deviation over the seeds run for that row, of "
        f"{', '.join(map(str, seeds))}. Each seed draws its own source."
    )


def _plot_horizon_chart(index: RecordIndex) -> list[RenderedFigure]:
    """The chart of the first benign and victim pair that has records, if there is one."""
    for dataset, model in product(paper.DATASETS, paper.MODELS):
        benign, victim = paper.get_model_pair(dataset, model)
        if index[benign] and index[victim]:
            roles = {"benign": benign, "victim": victim}
            errors = {
                str(metric): {role: index.compute_frame_means(metric, key) for role, key in roles.items()}
                for metric in METRICS
            }
            caption = f"{format_setting_name(benign)}, mean over seeds."
            return [plot_error_by_horizon(errors, index[benign][0].fps, caption)]
    return []


def _plot_ratio_chart(index: RecordIndex) -> list[RenderedFigure]:
    """The chart of the settings that have records at two or more ratios, if there are any."""
    lines = {}
    for setting in paper.ABLATION_SETTINGS:
        keys = [key for ratio in paper.RATIOS if index[key := paper.PaperModelKey(*setting, ratio)]]
        if len(keys) > 1:
            percentages, name = [100 * key.ratio for key in keys], format_setting_name(keys[0])
            measured = [index.compute_frame_means("bde", key)[-1] for key in keys]
            lines[f"{name}, ours ({index.label})"] = percentages, measured
            lines[f"{name}, BadHMP paper"] = percentages, [paper.ERRORS[key]["bde"][-1] for key in keys]
    return [plot_bde_by_ratio(lines, "At 1000 ms, mean over seeds.")] if lines else []


def render_reproduction(
    preset: str, records: Sequence[TrainingRecord], clips: Clips | None
) -> tuple[dict[str, str | bytes], list[dict[str, str]]]:
    """The content of each of `OUTPUTS` (except figures that lack records), and the claims."""
    index = RecordIndex(preset, records)
    tables, claims = list(build_paper_tables(index).values()), evaluate_claims(index)
    verdict_counts = ", ".join(
        f"{verdict}: {count}" for verdict, count in Counter(claim["verdict"] for claim in claims).items()
    )
    paragraphs = [
        f"Verdicts on {len(claims)} claims of the paper. {verdict_counts.capitalize()}.",
        format_provenance(index),
        ERROR_NOTE,
    ]
    if index.label != "paper":
        paragraphs.append(
            "These are not the paper's networks or recipe. For those, use the preset paper unaltered."
        )
    hashes = {record.dataset: record.data_hash for record in index.records}
    paragraphs += [f"{DATASET_NAMES[name]} was left out." for name in paper.DATASETS if name not in hashes]
    figures = draw_figures(clips, DATASET_NAMES[paper.FIGURE_MODEL.dataset]) if clips else []
    if not figures:
        paragraphs.append(f"Figures 1 and 2: {table.NOT_RUN}. They show the LTD victim of Table III.")

    title = f"BadHMP reproduced with the preset {index.label}"
    settings = {"data hashes": hashes, "versions": index.records[0].versions}
    markdown = [
        f"# {title}",
        *map(table.escape_markdown, paragraphs),
        "## The paper's claims",
        table.format_markdown_rows(claims),
    ]
    markdown += map(table.to_markdown, tables)
    figures = [*_plot_horizon_chart(index), *_plot_ratio_chart(index), *figures]
    markdown += [f"## {figure.title}\n\n![{figure.caption}]({figure.name}.png)" for figure in figures]
    recommendation = (
        "Read each verdict with its test. Rows that say “not run” fill "
        "in as the same command runs more tables."
    )
    page = Page(
        title,
        paragraphs[0],
        recommendation,
        notes=paragraphs[1:],
        scenes=build_clip_scenes(clips) if clips else (),
        text_tables=[table.TextTable("The paper's claims", claims)],
        tables=tables,
        figures=figures,
        settings=settings,
    )
    texts = (
        page.render_html(),
        "\n\n".join(markdown) + "\n",
        table.to_csv(tables),
        "\n\n".join(["% Needs \\usepackage{booktabs,graphicx}.", *map(table.to_latex, tables)]) + "\n",
    )
    return {**dict(zip(OUTPUTS, texts, strict=False)), **get_figure_files(figures)}, claims
