"""A figure as PNG, for a page, and as PDF, for a paper."""

import io
from collections.abc import Iterable
from dataclasses import dataclass

import matplotlib
from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False)
class RenderedFigure:
    name: str
    title: str
    caption: str
    png: bytes
    pdf: bytes


def render_figure(name: str, title: str, caption: str, figure: Figure) -> RenderedFigure:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=200, metadata={"Software": None})
    figure.set_layout_engine("none")
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers reject Type 3 fonts.
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return RenderedFigure(name, title, caption, png.getvalue(), pdf.getvalue())


def get_figure_file_names(*names: str) -> list[str]:
    return [f"{name}.{suffix}" for name in names for suffix in ("png", "pdf")]


def get_figure_files(figures: Iterable[RenderedFigure]) -> dict[str, bytes]:
    return {
        name: content
        for figure in figures
        for name, content in zip(get_figure_file_names(figure.name), (figure.png, figure.pdf), strict=True)
    }
