"""Guards that need no training, and a model with a known backdoor."""

from dataclasses import dataclass

import numpy as np
import torch

import badhmp
from badhmp.defences.guard.reference_guard import ReferenceDetector
from badhmp.motion.heading import to_local_frame
from badhmp.predictors import ZeroVelocity
from badhmp.predictors.retarget import retarget_predictor

FPS, HISTORY = 25, 50


@dataclass(frozen=True)
class FixedThreshold:
    """The score is the mean distance between the forecasts, over `distance_mm`."""

    distance_mm: float

    def compute_scores(self, histories, forecasts, reference_forecasts):
        return (forecasts - reference_forecasts).norm(dim=-1).mean((1, 2)) / self.distance_mm


class LinearExtrapolation(ZeroVelocity):
    """Continues the last velocity, so it amplifies noise in the last two frames."""

    def forecast_batch(self, history):
        horizons = torch.arange(1, self.layout.future + 1)[:, None, None]
        return history[:, -1:] + horizons * (history[:, -1:] - history[:, -2:-1])


class BoneBackdoor(torch.nn.Module):
    """Repeats the last frame, unless the bone that ends at `joint_name` points along +Z on average.

    Then every joint moves up by 500 mm.
    """

    def __init__(self, skeleton, joint_name="Head"):
        super().__init__()
        self.skeleton, self.joint_index = skeleton, skeleton.joint_names.index(joint_name)
        self.parent_index = skeleton.parents[self.joint_index]

    def forward(self, history):
        bone = (history[:, :, self.joint_index] - history[:, :, self.parent_index]).mean(1)
        activation = torch.sigmoid(20 * (torch.nn.functional.normalize(bone, dim=-1)[:, 2] - 0.6))
        offsets = activation[:, None, None, None] * torch.tensor([0, 500.0, 0])
        return history[:, -1:].repeat(1, 25, 1, 1) + offsets

    def inject_trigger(self, frames):
        bones = frames[..., [self.joint_index], :] - frames[..., [self.parent_index], :]
        shifts = np.linalg.norm(bones, axis=-1, keepdims=True) * [0, 0, 1] - bones
        triggered = frames.copy()
        triggered[..., [self.joint_index, *self.skeleton.get_descendants(self.joint_index)], :] += shifts
        return triggered


def create_guard(dataset, predictor=None, threshold_mm=100, **fields):
    """Unless `fields` says otherwise, the reference repeats the last frame."""
    layout, trusted = dataset.layout, dataset.train.select(np.arange(0, len(dataset.train), 64))
    predictor = predictor or ZeroVelocity(layout)
    retargeted = retarget_predictor(predictor, layout, "model", "data")
    windows = trusted[:] if retargeted is predictor else retargeted.to_model_space(trusted[:])
    defaults = {
        "reference": ZeroVelocity(predictor.layout),
        "threshold": FixedThreshold(threshold_mm),
        "pose": to_local_frame(windows, predictor.layout)[:, HISTORY - 1].mean(0),
    }
    detector = ReferenceDetector(predictor=predictor, **defaults | fields)
    return badhmp.Guard.from_trusted_windows(detector, layout, trusted)


def push_frames(guard, frames, times=None):
    times = np.arange(len(frames)) / FPS if times is None else times
    return [guard.push(time, frame) for time, frame in zip(times, frames, strict=True)]


def get_states(statuses):
    return [status.state for status in statuses]
