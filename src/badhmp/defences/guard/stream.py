"""The live guard: time-stamped frames in, a state and a forecast out."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from badhmp.datasets import Windows
from badhmp.defences.guard.attribution import WHOLE_BODY
from badhmp.defences.guard.bound import bound_forecasts
from badhmp.defences.guard.buffer import FrameBuffer
from badhmp.defences.guard.episodes import AlarmEpisode
from badhmp.defences.guard.frames import FrameConverter, convert_tensor
from badhmp.defences.guard.imputation import JointImputer
from badhmp.defences.guard.limb_swap import LimbSwapDetector
from badhmp.defences.guard.reference_guard import ReferenceDetector
from badhmp.defences.guard.sensor_statistics import (
    SensorStatistics,
    compute_median_bone_lengths,
    fit_sensor_statistics,
)
from badhmp.defences.guard.smoothing import NoiseSmoother
from badhmp.defences.guard.validation import HistoryValidator, find_frozen_sensor, find_root_jump
from badhmp.errors import BadHMPError
from badhmp.motion import Layout, Positions
from badhmp.motion.gaps import MAX_FILLED_GAP_SECONDS
from badhmp.predictors.retarget import RetargetedPredictor, retarget_predictor

WARMING_UP, CLEAR, ALARM, BAD_INPUT = "warming-up", "clear", "alarm", "bad-input"
MODEL_COORDINATES = "model"
"""As `units` or `up`, the value in the model's description."""
_REPLAY_BATCH_SIZE = 128

Detector = ReferenceDetector | LimbSwapDetector


@dataclass(frozen=True, eq=False)
class Status:
    state: str
    forecast: Positions | None = None
    """`(future, joints, 3)` in the guard's units and axes, in the states `clear` and `alarm`."""
    limb: str | None = None
    """In an alarm, the joint group that causes it."""
    score: float | None = None
    """Above 1 is an alarm."""
    why: str | None = None
    """The cause, in the state `bad-input`."""
    reference_forecast: Positions | None = None
    """No joint of `forecast` is farther from it than the guard's `max_deviation_mm`."""
    imputed: tuple[str, ...] = ()
    """The joints that were missing from this frame, and were estimated."""
    occluded: tuple[str, ...] = ()
    """Those of `imputed` that have been missing for more than 0.2 s."""


class _History(NamedTuple):
    """A valid history, on the guard's skeleton and on the model's."""

    positions: Positions
    model_positions: Positions
    time: float | None


class _Entry(NamedTuple):
    """A frame that has been read, with the history to classify or else its status."""

    outcome: _History | Status
    imputed: tuple[str, ...] = ()
    occluded: tuple[str, ...] = ()


def _reject_input(error: Exception) -> _Entry:
    return _Entry(Status(BAD_INPUT, why=str(error) or type(error).__name__))


class Guard:
    """Frames are `(joints, 3)` on the skeleton of `layout`. Frames and forecasts are in `units` and `up`.

    `bone_lengths` are the median ones of the trusted data, in mm. Without `sensor_statistics`, a missing
    joint is `bad-input` and noise is not removed. `from_trusted_windows` computes both.
    """

    def __init__(
        self,
        detector: Detector,
        layout: Layout,
        bone_lengths: Positions,
        name: object = "the input",
        *,
        sensor_statistics: SensorStatistics | None = None,
        units: str | float = "mm",
        up: str = "y",
    ) -> None:
        self.detector, self.layout, self.bone_lengths = detector, layout, bone_lengths
        self.sensor_statistics = sensor_statistics
        self.units = detector.predictor.describe_input()["units"] if units == MODEL_COORDINATES else units
        self.up = detector.predictor.describe_input()["up"] if up == MODEL_COORDINATES else up
        self._converter = FrameConverter(
            layout.skeleton, bone_lengths, self.units, self.up, allows_missing=bool(sensor_statistics)
        )
        self._imputer = JointImputer(layout, sensor_statistics, bone_lengths) if sensor_statistics else None
        self._smoother = NoiseSmoother(layout, sensor_statistics) if sensor_statistics else None
        retargeted = retarget_predictor(detector.predictor, layout, "the model", name)
        self._retargeted = (
            retargeted
            if isinstance(retargeted, RetargetedPredictor) and retargeted is not detector.predictor
            else None
        )
        model_layout = detector.predictor.layout
        self._validator = HistoryValidator(
            model_layout,
            detector.pose,
            self._converter.unit_name,
            self._converter.up,
            requires_removed_root=not (layout.has_root_motion or model_layout.has_root_motion),
        )
        self.reset()

    @classmethod
    def from_trusted_windows(cls, detector: ReferenceDetector, layout: Layout, trusted: Windows) -> Self:
        """`trusted` has `layout`, which can differ from the model's."""
        bone_lengths = compute_median_bone_lengths(trusted[:: 1 + len(trusted) // 256][:, 0], layout.skeleton)
        return cls(detector, layout, bone_lengths, sensor_statistics=fit_sensor_statistics(trusted, layout))

    @property
    def max_deviation_mm(self) -> float | None:
        """None for a guard from a file of version 1 or 2, which has no reference."""
        return self.detector.max_deviation_mm if isinstance(self.detector, ReferenceDetector) else None

    def with_coordinates(self, *, units: str | float | None = None, up: str | None = None) -> Self:
        """A new guard whose frames and forecasts have these `units` and `up` axis. None keeps a value."""
        return type(self)(
            self.detector,
            self.layout,
            self.bone_lengths,
            sensor_statistics=self.sensor_statistics,
            units=self.units if units is None else units,
            up=self.up if up is None else up,
        )

    def reset(self) -> None:
        """Discard the frames so far, as for another person or sensor."""
        self._buffer, self._last_time, self._episode = FrameBuffer(self.layout), 0.0, AlarmEpisode()
        self._missing_since: dict[str, float] = {}
        self._validator.reset_state()

    def _get_joint_names(self, mask: NDArray[np.bool_]) -> tuple[str, ...]:
        return tuple(compress(self.layout.skeleton.joint_names, mask.tolist()))

    def _convert_to_model_space(self, history: Positions) -> Positions:
        return self._retargeted.to_model_space(history) if self._retargeted else history

    def _prepare_history(self, observed: Positions, time: float | None) -> _History:
        """Imputes, smooths and validates. Raises `ValueError` if the history cannot be classified."""
        elapsed_seconds = None
        if time is not None:
            elapsed_seconds, self._last_time = abs(time - self._last_time), time
        complete = self._imputer.impute_joints(observed) if self._imputer else observed
        smoothed = self._smoother.smooth_history(complete) if self._smoother else complete
        model_positions = self._convert_to_model_space(smoothed)
        unsmoothed = model_positions if smoothed is complete else self._convert_to_model_space(complete)
        if fault := (
            self._validator.find_fault(model_positions, unsmoothed, elapsed_seconds)
            or find_frozen_sensor(observed, self.layout)
            or find_root_jump(complete, self.layout)
        ):
            raise ValueError(fault)
        return _History(smoothed, model_positions, time)

    @np.errstate(over="ignore", invalid="ignore")
    def _read_frame(self, time: float, frame: ArrayLike) -> _Entry:
        try:
            if not math.isfinite(time := float(convert_tensor(time))):
                raise ValueError(f"time is {time}; expected a finite number of seconds")
            self._buffer.check_time_unit(time)
            self._converter.check_bones(positions := self._converter.convert_input(frame))
            history = self._buffer.append_frame(time, positions)
            imputed = self._get_joint_names(np.isnan(positions[:, 0]))
            self._missing_since = {name: min(time, self._missing_since.get(name, time)) for name in imputed}
            outcome = Status(WARMING_UP) if history is None else self._prepare_history(history, time)
        except Exception as error:  # Converting the caller's objects can raise any type.
            return _reject_input(error)
        occluded = (name for name in imputed if time - self._missing_since[name] > MAX_FILLED_GAP_SECONDS)
        return _Entry(outcome, imputed, tuple(occluded))

    @np.errstate(over="ignore", invalid="ignore")
    def _read_history(self, history: Positions) -> _Entry:
        try:
            positions = self._converter.convert_input(history, (self.layout.history,))
            self._converter.check_size(positions[-1])
            outcome = self._prepare_history(positions, None)
        except ValueError as error:
            return _reject_input(error)
        is_missing = np.isnan(positions[..., 0])
        gap_frame_count = 2 + int(MAX_FILLED_GAP_SECONDS * self.layout.fps)
        masks = is_missing.any(0), is_missing[-gap_frame_count:].all(0)
        return _Entry(outcome, *map(self._get_joint_names, masks))

    def _convert_forecasts(self, histories: list[_History], forecasts: Positions) -> Positions:
        """From the model's layout to the guard's layout, units and axes."""
        if self._retargeted:
            positions = np.array([history.positions for history in histories])
            model_positions = np.array([history.model_positions for history in histories])
            tensors = map(torch.from_numpy, (positions, model_positions, forecasts))
            forecasts = self._retargeted.to_data_space(*tensors).numpy()
        return self._converter.convert_output(forecasts)

    def _name_limbs(
        self, detector: ReferenceDetector, histories: list[_History], scores: list[float]
    ) -> list[str | None]:
        """For each history in an alarm, the joint group of its episode."""
        needs_search = [
            score > 1 and self._episode.record_alarm(history.time, score)
            for history, score in zip(histories, scores, strict=True)
        ]
        names: list[str] = []
        if searched := [history.model_positions for history in compress(histories, needs_search)]:
            with contextlib.suppress(Exception):  # The alarm stands even if the model rejects a variant.
                names = detector.attribute_alarms(np.array(searched))
        limbs = []
        for score, is_searched in zip(scores, needs_search, strict=True):
            if is_searched:
                self._episode.limb = names.pop(0) if names else WHOLE_BODY
            limbs.append(self._episode.limb if score > 1 else None)
        return limbs

    def _compare_with_reference(self, detector: ReferenceDetector, histories: list[_History]) -> list[Status]:
        comparison = detector.forecast_unbounded(np.array([history.model_positions for history in histories]))
        # The bound is applied last, so that it holds for the values that the caller receives.
        references = self._convert_forecasts(histories, comparison.reference_forecasts)
        if not np.isfinite(references).all():
            raise BadHMPError("the reference forecasts NaN or infinity for this history")
        forecasts = bound_forecasts(
            self._convert_forecasts(histories, comparison.forecasts),
            references,
            comparison.scores > 1,
            detector.max_deviation_mm / self._converter.mm_per_unit,
        )
        limbs = self._name_limbs(detector, histories, scores := comparison.scores.tolist())
        return [
            Status(ALARM if limb else CLEAR, forecast, limb, score, reference_forecast=reference)
            for limb, forecast, score, reference in zip(limbs, forecasts, scores, references, strict=True)
        ]

    def _swap_limbs(self, detector: LimbSwapDetector, histories: list[_History]) -> list[Status]:
        judgement = detector(np.array([history.model_positions for history in histories]))
        if not np.isfinite(judgement.scores).all():
            raise BadHMPError("the model's forecast is too large to score")
        forecasts = self._convert_forecasts(histories, judgement.forecasts)
        rows = zip(judgement.limbs, forecasts, judgement.scores.tolist(), strict=True)
        return [Status(ALARM if limb else CLEAR, forecast, limb, score) for limb, forecast, score in rows]

    @np.errstate(over="ignore", invalid="ignore")
    def _run_detector(self, histories: list[_History]) -> list[Status]:
        try:
            if isinstance(self.detector, ReferenceDetector):
                return self._compare_with_reference(self.detector, histories)
            return self._swap_limbs(self.detector, histories)
        except Exception as error:  # The model is the caller's code.
            if len(histories) > 1:
                return [status for history in histories for status in self._run_detector([history])]
            reason = str(error) if isinstance(error, BadHMPError) else f"the model raised {error!r}"
            return [Status(BAD_INPUT, why=reason)]

    def _resolve_statuses(self, entries: list[_Entry]) -> list[Status]:
        histories = [entry.outcome for entry in entries if isinstance(entry.outcome, _History)]
        classified = iter(self._run_detector(histories) if histories else ())
        statuses = []
        for outcome, imputed, occluded in entries:
            status = outcome if isinstance(outcome, Status) else next(classified)
            statuses.append(replace(status, imputed=imputed, occluded=occluded) if imputed else status)
        return statuses

    def classify_histories(self, histories: Positions) -> list[Status]:
        """For a window set's histories, `(histories, frames, joints, 3)` at the model's rate.

        `imputed` names the joints that are missing from any frame of a history.
        """
        return self._resolve_statuses([self._read_history(history) for history in histories])

    def push(self, time: float, frame: ArrayLike) -> Status:
        """`time` is in seconds, on any clock. Never raises: input that cannot be judged is `bad-input`."""
        return self._resolve_statuses([self._read_frame(time, frame)])[0]

    def replay(self, frames: Iterable[tuple[float, ArrayLike]]) -> Iterator[Status]:
        """The result of `push` for each `(time, frame)`, computed in batches."""
        entries = (self._read_frame(time, frame) for time, frame in frames)
        while batch := list(islice(entries, _REPLAY_BATCH_SIZE)):
            yield from self._resolve_statuses(batch)
