"""Tables, and their plain text, Markdown, LaTeX and CSV forms. Each form escapes the cells."""

import csv
import io
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

NOT_RUN = "not run"
_MAX_COLUMN_WIDTH = 48


@dataclass(frozen=True)
class Row:
    labels: tuple[str, ...]
    samples: Sequence[Sequence[float]]
    """One value per column, for each seed. Empty if the row was not run."""
    is_quoted: bool = False
    """Whether the values are quoted from the paper."""

    def summarize(self) -> list[tuple[float, float | None]]:
        """Each column's mean and standard deviation, which is None for a single seed."""
        columns = zip(*self.samples, strict=True)
        return [
            (statistics.fmean(column), statistics.stdev(column) if len(column) > 1 else None)
            for column in columns
        ]


@dataclass(frozen=True)
class Table:
    title: str
    label_names: tuple[str, ...]
    columns: tuple[str, ...]
    rows: Sequence[Row]
    note: str = ""
    digits: int = 1

    @property
    def header(self) -> tuple[str, ...]:
        return (*self.label_names, *self.columns)

    def format_cells(self, row: Row) -> list[str]:
        values = [
            f"{mean:.{self.digits}f}" + ("" if deviation is None else f" ± {deviation:.{self.digits}f}")
            for mean, deviation in row.summarize()
        ]
        return [*row.labels, *(values or [NOT_RUN] * len(self.columns))]


@dataclass(frozen=True)
class TextTable:
    """A table of strings. Each row has the same keys."""

    title: str
    rows: Sequence[Mapping[str, str]]
    note: str = ""


def format_truncated_list(items: Sequence[object], separator: str = "; ", max_count: int = 5) -> str:
    return separator.join(map(str, items[:max_count])) + f" and {len(items) - max_count:,} more" * (
        len(items) > max_count
    )


def escape_unprintable(text: str) -> str:
    """`text`, or its ASCII literal if it has a character that is unsafe for a terminal."""
    return text if text.isprintable() else ascii(text)


def _align_columns(title: str, cells: Iterable[Iterable[str]], text_column_count: int) -> str:
    lines = [list(map(escape_unprintable, line)) for line in cells]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    alignments = ("<" * text_column_count).ljust(len(widths), ">")
    format_specs = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    rows = ("  ".join(map(format, line, format_specs)) for line in lines)
    return "\n".join([escape_unprintable(title), *map(str.rstrip, rows)])


def to_text(table: Table) -> str:
    return _align_columns(
        table.title, [table.header, *map(table.format_cells, table.rows)], len(table.label_names)
    )


def format_text_table(table: TextTable) -> str:
    """In columns, or one cell per line if any is longer than `_MAX_COLUMN_WIDTH`."""
    cells = [list(table.rows[0]), *(list(row.values()) for row in table.rows)]
    if max(len(cell) for line in cells for cell in line) > _MAX_COLUMN_WIDTH:
        cells = [[f"  {key}", value] for row in table.rows for key, value in row.items()]
    return _align_columns(table.title, cells, len(cells[0]))


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_<>\[\]|&$])", r"\\\1", " ".join(text.split()))


def format_markdown_grid(header: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int) -> str:
    delimiter_row = ["---"] * text_column_count + ["---:"] * (len(header) - text_column_count)
    lines = [map(escape_markdown, header), delimiter_row, *(map(escape_markdown, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _format_section(title: str, note: str, grid: str, level: int) -> str:
    return "\n\n".join(filter(None, (f"{'#' * level} {escape_markdown(title)}", escape_markdown(note), grid)))


def to_markdown(table: Table, level: int = 2) -> str:
    grid = format_markdown_grid(table.header, map(table.format_cells, table.rows), len(table.label_names))
    return _format_section(table.title, table.note, grid, level)


def format_markdown_rows(rows: Sequence[Mapping[str, str]]) -> str:
    return format_markdown_grid(list(rows[0]), (list(row.values()) for row in rows), len(rows[0]))


def format_markdown_text_table(table: TextTable, level: int = 2) -> str:
    return _format_section(table.title, table.note, format_markdown_rows(table.rows), level)


_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "\n": " "}
    | {"±": r"$\pm$", "²": "$^2$", "³": "$^3$"}
)


def to_latex(table: Table) -> str:
    """Needs the packages booktabs and graphicx."""

    def format_row(cells: Sequence[str]) -> str:
        return " & ".join(cell.translate(_LATEX_ESCAPES) for cell in cells) + r" \\"

    caption = re.sub(r"^Table \w+: ", "", f"{table.title}. {table.note}").strip()  # LaTeX numbers it.
    return "\n".join(
        [
            r"\begin{table*}\centering\footnotesize",
            rf"\caption{{{caption.translate(_LATEX_ESCAPES)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(table.label_names)}{'r' * len(table.columns)}}}",
            *(r"\toprule", format_row(table.header), r"\midrule"),
            *(format_row(table.format_cells(row)) for row in table.rows),
            *(r"\bottomrule", r"\end{tabular}}", r"\end{table*}"),
        ]
    )


def _format_csv(rows: Iterable[Sequence[object]]) -> str:
    def escape_formula(cell: object) -> object:
        """A spreadsheet would evaluate text that starts like a formula."""
        return (
            f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
        )

    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(escape_formula, row) for row in rows)
    return buffer.getvalue()


def to_csv(tables: Sequence[Table]) -> str:
    """One value per line. A row's last label is the source of its values."""
    lines: list[Sequence[object]] = [
        ["table", "row", "source", "column", "mean", "standard_deviation", "seeds"]
    ]
    for table in tables:
        for row in table.rows:
            summaries: list[tuple[object, object]] = [
                (round(mean, 4), deviation and round(deviation, 4)) for mean, deviation in row.summarize()
            ]
            summaries = summaries or [(NOT_RUN, None)] * len(table.columns)
            for column, summary in zip(table.columns, summaries, strict=True):
                labels = (table.title, " / ".join(row.labels[:-1]), row.labels[-1], column)
                lines.append([*labels, *summary, None if row.is_quoted else len(row.samples)])
    return _format_csv(lines)


def format_text_tables_csv(tables: Sequence[TextTable]) -> str:
    """One cell per line."""
    cells = (
        (table.title, number, *cell)
        for table in tables
        for number, row in enumerate(table.rows, 1)
        for cell in row.items()
    )
    return _format_csv([("table", "row", "column", "value"), *cells])
