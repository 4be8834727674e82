"""The context that every defence receives, and the verdicts."""

from dataclasses import dataclass, field

import numpy as np

from badhmp.errors import BadHMPError
from badhmp.predictors.hardware import Hardware
from badhmp.progress import ProgressCallback
from badhmp.seeds import Purpose, create_rng

SUSPICIOUS, NOTHING_FOUND, COULD_NOT_TEST = "suspicious", "nothing-found", "could-not-test"


def get_verdict(detections: object, untested: object) -> str:
    return SUSPICIOUS if detections else COULD_NOT_TEST if untested else NOTHING_FOUND


class UntestableError(BadHMPError):
    """The defence cannot run on this model or trusted data."""


@dataclass(frozen=True)
class Setting:
    seed: int = 0
    hardware: Hardware = field(default_factory=lambda: Hardware.resolve_first("cpu"))
    report: ProgressCallback = lambda fraction, label: None
    """Takes the completed fraction of the current stage, and the stage's name."""
    deadline: float = float("inf")
    """The value of `time.monotonic` at which a search stops."""
    groups: tuple[str, ...] = ()
    """Specifications of joint groups to examine in addition to the limbs. See `resolve_groups`."""
    train_window_count: int | None = None
    """For a scan: this many windows are for training, and the rest are held out. None means all."""

    def random(self, *stream_ids: int) -> np.random.RandomState:
        return create_rng(self.seed, Purpose.DEFENCE, *stream_ids)
