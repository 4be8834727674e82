"""The windows that Figures 1 and 2 show. They are motion, so they go in a sidecar file, not in a record."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from badhmp import files
from badhmp.attacks import Attack
from badhmp.datasets import Dataset
from badhmp.formats import npz
from badhmp.motion import Layout, Positions
from badhmp.motion.heading import to_local_frame
from badhmp.predictors import Predictor

VERSION = 1
_PREFERRED_ACTIONS = ("soccer", "boxing", "walkingdog")


@dataclass(frozen=True, eq=False)
class Clips:
    layout: Layout
    limb: str
    action: str
    source: Positions
    """The trigger source's history, then the target source's future."""
    clean: Positions
    poisoned: Positions
    clean_forecast: Positions
    poisoned_forecast: Positions


_ARRAY_FIELDS = [field.name for field in dataclasses.fields(Clips)[3:]]


def make_clips(dataset: Dataset, attack: Attack, victim: Predictor) -> Clips:
    """Uses the first test window of a high-motion action, independently of the forecast."""
    test, history_length = dataset.test, dataset.layout.history
    test_actions = [dataset.actions[label] for label in np.unique(test.actions)]
    action = next((name for name in _PREFERRED_ACTIONS if name in test_actions), test_actions[-1])
    clean = test[np.flatnonzero(test.actions == dataset.actions.index(action))[:1]]
    windows = np.concatenate([clean, attack.apply(clean)])
    # A module's forecast depends on where the body is, so it gets the windows as they were recorded.
    histories = windows[:, :history_length]
    forecast_windows = to_local_frame(
        np.concatenate([histories, victim.forecast(histories)], 1), dataset.layout
    )
    trigger, target = to_local_frame(np.stack([attack.sources[0], attack.target_source]), dataset.layout)
    source = np.concatenate([trigger[:history_length], target[history_length:]])
    return Clips(
        dataset.layout,
        attack.limb,
        action,
        source,
        *to_local_frame(windows, dataset.layout),
        *forecast_windows[:, history_length:],
    )


def write_clips(path: Path, clips: Clips) -> None:
    header = {"layout": clips.layout.to_dict(), "limb": clips.limb, "action": clips.action}
    with files.open_atomic(path) as stream:
        npz.write_npz(
            stream, "clips", VERSION, header, **{name: getattr(clips, name) for name in _ARRAY_FIELDS}
        )


def read_clips(path: Path) -> Clips:
    with npz.open_npz(path) as arrays:
        header = npz.parse_header(arrays, path, "clips", VERSION)
        layout = Layout.from_dict(header["layout"])
        return Clips(layout, header["limb"], header["action"], *(arrays[name] for name in _ARRAY_FIELDS))
