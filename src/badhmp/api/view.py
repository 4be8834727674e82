"""Renders motion as an animated page or GIF."""

import html
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from badhmp import files
from badhmp.attacks.serialization import read_attack
from badhmp.datasets import Dataset, LoadKeywords, LoadOptions
from badhmp.datasets.readers import DataReader, open_data
from badhmp.errors import InputError
from badhmp.files import StrPath
from badhmp.report.gif import render_gif
from badhmp.report.page import Page, get_frame_capacity
from badhmp.report.scenes import Scene, Track, build_comparison_scene, replace_future
from badhmp.report.table import escape_unprintable, format_truncated_list

if TYPE_CHECKING:
    from badhmp.api.models import AnyModel, PredictorFactory

_MAX_SCENE_COUNT = 24


class ViewResult(dict[str, Any]):
    """The result of `view`. A notebook displays its `page`."""

    page = ""

    def _repr_html_(self) -> str:
        attributes = 'sandbox="allow-scripts" title="Motion" style="width:100%;height:720px;border:0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.page)}"></iframe>'


def _build_take_scenes(reader: DataReader, take_name: str | None) -> list[Scene]:
    """The take called `take_name`, or else every take whose name contains it."""
    scenes = [
        Scene(take.name, take.joint_names, take.parents, take.fps, [Track(take.name, take.positions)])
        for take in reader.iterate_takes()
        if (take_name or "") in take.name
    ]
    return [scene for scene in scenes if scene.title == take_name] or scenes


def _build_window_scenes(
    dataset: Dataset, window: int | None, factory: "PredictorFactory | None", attack_file: StrPath | None
) -> list[Scene]:
    """The training window with index `window`, or else up to 12 evenly spaced test windows."""
    layout, windows = dataset.layout, dataset.test if window is None else dataset.train
    if window is not None and not 0 <= window < len(windows):
        raise InputError(f"{dataset.name}: has windows 0 to {len(windows) - 1}, not {window}.")
    attack = read_attack(Path(attack_file)) if attack_file else None
    if attack:
        attack.layout.require_compatible(layout, attack_file, dataset.name)
    predictor, scenes = factory.create_predictor(layout, dataset.name) if factory else None, []
    # The attack's group name is defined by the attack's skeleton, and the data's may lack it.
    scene_layout = replace(layout, skeleton=attack.layout.skeleton) if attack else layout
    for index in np.unique(np.linspace(0, len(windows) - 1, 12).astype(int)) if window is None else [window]:
        (displayed,) = clean = windows[[index]]
        tracks = {"clean" if attack else "recorded": displayed}
        if attack:
            displayed = tracks["poisoned"] = attack.apply(clean)[0]
        if predictor is not None:
            forecast = predictor.forecast(displayed[: layout.history])
            tracks["forecast"] = replace_future(displayed, forecast)
        kind = "window" if windows is dataset.train else "test window"
        title = f"{kind} {index}: {dataset.actions[windows.actions[index]]}"
        scenes.append(build_comparison_scene(title, scene_layout, tracks, attack.limb if attack else None))
    return scenes


def _limit_scenes(scenes: list[Scene], start: float) -> tuple[list[Scene], list[str]]:
    """The scenes and frames from `start` seconds on that fit one page, and notes on what was omitted."""
    limited_scenes, notes = [], []
    selected = [
        scenes[index] for index in np.unique(np.linspace(0, len(scenes) - 1, _MAX_SCENE_COUNT).astype(int))
    ]
    for scene in selected:
        step = max(1, int(scene.fps // 25))
        capacity = get_frame_capacity(scene, len(selected))
        frame_range = slice(first := round(start * scene.fps), first + capacity * step, step)
        tracks = [replace(track, frames=track.frames[frame_range]) for track in scene.tracks]
        if len(tracks[0].frames):
            limited_scenes.append(
                scene if scene.history else replace(scene, tracks=tracks, fps=scene.fps / step, start=start)
            )
        if not scene.history and frame_range.stop < len(scene.tracks[0].frames):
            notes = ["Long takes are cut short, to keep this page small. --take and --start show more."]
    if len(selected) < len(scenes):
        notes.append(f"These are {len(selected)} of {len(scenes)} takes. --take shows any other.")
    return limited_scenes, notes


def view(
    data: StrPath | Dataset = "builtin",
    *,
    out: StrPath | None = None,
    take: str | None = None,
    start: float = 0.0,
    window: int | None = None,
    model: "AnyModel | None" = None,
    attack_file: StrPath | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
    **load_keywords: Unpack[LoadKeywords],
) -> ViewResult:
    """Render `data` as an animated page, which a notebook displays.

    `out` is an `.html` file, or a `.gif` of the first scene.

    With `window`, `model` or `attack_file` it shows windows, with the forecast or the attack overlaid.
    """
    path = Path(out) if out else None
    is_gif = bool(path and path.suffix.lower() == ".gif")
    with files.reserve_output_file(path, ".gif" if is_gif else ".html", overwrite=overwrite):
        factory = None
        if model is not None:
            # Imported here, because importing PyTorch takes longer than rendering a page.
            from badhmp.api.models import PredictorFactory

            factory = PredictorFactory(model, device, "auto")
        reader = open_data(data, LoadOptions(**load_keywords), factory.layout if factory else None, progress)
        if window is not None or factory or attack_file or reader.is_window_set:
            if take or start:
                raise InputError(
                    "--take and --start choose among takes, and windows are being shown. See --window."
                )
            scenes = _build_window_scenes(reader.load_dataset(), window, factory, attack_file)
        else:
            scenes = _build_take_scenes(reader, take)
        scenes, notes = (
            _limit_scenes(scenes[:1] if is_gif else scenes, start)
            if scenes and 0 <= start < 1e9
            else ([], [])
        )
        if not scenes:
            take_label = f"take called {take!r}" if take else "take"
            raise InputError(f"{reader.name}: has no {take_label} with frames from {start:g} s on.")
        if unread_names := [file.name for file in reader.list_unread_files()]:
            notes.append(
                escape_unprintable(
                    "These files may contain motion and were not read: "
                    f"{format_truncated_list(unread_names, ', ')}."
                )
            )
        result = ViewResult(out=path and str(path), scenes=[scene.title for scene in scenes], left_out=notes)
        result.page = Page(reader.name, notes=notes, scenes=scenes).render_html()
        if path:
            files.write_file(path, render_gif(scenes[0]) if is_gif else result.page)
    return result
