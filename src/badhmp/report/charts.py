"""Error against horizon, and BDE against ratio."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from badhmp.report.colors import SERIES_COLORS
from badhmp.report.rendered_figure import RenderedFigure, render_figure

Lines = Mapping[str, tuple[ArrayLike, ArrayLike]]

_LINE_STYLES = ("-", "--", "-.", ":")
"""Distinguishes the lines in grayscale."""
_AXIS_LABELS = {"cde": "CDE (mm)\nlower is a better model", "bde": "BDE (mm)\nlower is a stronger backdoor"}


def _plot_lines(axes: Axes, lines: Lines, x_label: str, metric: str, marker: str = "") -> None:
    for (label, (x, y)), color, style in zip(lines.items(), SERIES_COLORS, _LINE_STYLES, strict=False):
        axes.plot(
            x, y, color=color, linestyle=style, marker=marker, markersize=4, label=label.replace("$", r"\$")
        )
    axes.set(xlabel=x_label, ylabel=_AXIS_LABELS[metric], xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
    axes.legend(frameon=False, fontsize=9)


def plot_error_by_horizon(
    errors: Mapping[str, Mapping[str, Sequence[float]]], fps: float, caption: str
) -> RenderedFigure:
    """`errors` maps `cde`, and optionally `bde`, to each line's error in mm at every future frame."""
    figure = Figure(figsize=(4.4 * len(errors), 3.5), layout="constrained")
    for axes, (metric, lines) in zip(
        figure.subplots(1, len(errors), squeeze=False)[0], errors.items(), strict=True
    ):
        lines_by_time = {
            label: (np.arange(1, len(line) + 1) * 1000 / fps, line) for label, line in lines.items()
        }
        _plot_lines(axes, lines_by_time, "horizon (ms)", metric)
    return render_figure("horizon", "Error against horizon", caption, figure)


def plot_bde_by_ratio(lines: Lines, caption: str) -> RenderedFigure:
    figure = Figure(figsize=(5.2, 3.5), layout="constrained")
    _plot_lines(figure.subplots(), lines, "poisoned training windows (%)", "bde", "o")
    return render_figure("ratio", "BDE against ratio", caption, figure)
