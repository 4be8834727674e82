"""One self-contained HTML page: the summary and recommendation, then the evidence, then the provenance."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from badhmp.report.scenes import Scene
from badhmp.report.table import Table, TextTable

if TYPE_CHECKING:
    from badhmp.report.rendered_figure import RenderedFigure

_MAX_COORDINATE_COUNT = 600_000
"""Limit on the coordinates of all scenes together. It keeps a page under 5 MB."""
_PROVENANCE_KEYS = (
    "model",
    "model_hash",
    "repaired_hash",
    "model_input",
    "dataset",
    "data_hash",
    "method",
    "seed",
    "device",
    "versions",
)


def select_provenance(result: Mapping[str, Any]) -> dict[str, Any]:
    return {key: result[key] for key in _PROVENANCE_KEYS if key in result}


def get_frame_capacity(scene: Scene, scene_count: int) -> int:
    """The maximum frame count of `scene` on a page of `scene_count` scenes."""
    return max(
        2, _MAX_COORDINATE_COUNT // scene_count // (3 * len(scene.joint_names) * len(scene.tracks) + 6)
    )


@dataclass(frozen=True)
class Page:
    title: str
    summary: str = ""
    recommendation: str = ""
    verdict: str = ""
    notes: Sequence[str] = ()
    scenes: Sequence[Scene] = ()
    text_tables: Sequence[TextTable] = ()
    tables: Sequence[Table] = ()
    figures: Sequence["RenderedFigure"] = ()
    settings: Mapping[str, object] = field(default_factory=dict)

    def render_html(self) -> str:
        loader = PackageLoader("badhmp.report", "")
        environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
        environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
        environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
        scenes = list(self.scenes)
        while len(scenes) > 1 and any(
            len(scene.tracks[0].frames) > get_frame_capacity(scene, len(scenes)) for scene in scenes
        ):
            scenes.pop()
        return environment.get_template("page.html").render(
            page=self, scenes=[scene.to_dict() for scene in scenes]
        )
