"""Runs a predictor on another skeleton, or on a moving body although it was trained without root motion."""

import copy
import math
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from badhmp.datasets.recordings.skeleton_mapping import build_substitute_skeleton_file
from badhmp.motion import Layout
from badhmp.motion.heading import Heading
from badhmp.motion.joint_names import match_joints
from badhmp.predictors.predictor import Predictor

_ROOT_VELOCITY_SECONDS = 0.2
"""Length of the interval, at the end of the history, over which the root's velocity is measured."""


class RetargetedPredictor(Predictor):
    """Matches joints by name. A joint that `base_predictor` lacks moves with its nearest matched ancestor."""

    def __init__(self, base_predictor: Predictor, layout: Layout, name: object, data_name: object) -> None:
        self.base_predictor, self.layout = base_predictor, layout
        model_skeleton, data_skeleton = base_predictor.layout.skeleton, layout.skeleton
        matches = match_joints(model_skeleton, data_skeleton)
        missing = [joint for joint in model_skeleton.predicted_joints if matches[joint] is None]
        if missing:
            names = ", ".join(model_skeleton.joint_names[joint] for joint in missing)
            hint = (
                f" No joint matches the model's {names}. To substitute neighbouring joints, which reduces "
                "accuracy, save this and pass it as --skeleton FILE:\n"
                f"{build_substitute_skeleton_file(model_skeleton, data_skeleton, matches)}"
            )
            raise model_skeleton.build_mismatch_error(data_skeleton, name, data_name, hint)
        # An unmatched joint is not predicted. It takes the joint that it coincides with, or else the root.
        sources = [
            matches[model_skeleton.copied.get(joint, joint)] if match is None else match
            for joint, match in enumerate(matches)
        ]
        self._data_indices = [
            data_skeleton.topological_order[0] if each is None else each for each in sources
        ]
        self._root_index = matches[model_skeleton.topological_order[0]]
        model_indices = {match: joint for joint, match in enumerate(matches) if match is not None}
        for joint in data_skeleton.topological_order:
            model_indices.setdefault(joint, model_indices.get(data_skeleton.parents[joint], -1))
        self._model_indices = [model_indices[joint] for joint in range(len(data_skeleton))]
        self._scale = base_predictor.layout.convention.body_scale / layout.convention.body_scale
        self._removes_root = layout.has_root_motion and not base_predictor.layout.has_root_motion

    @property
    def device(self) -> torch.device:
        return self.base_predictor.device

    @property
    def differentiable(self) -> bool:
        return self.base_predictor.differentiable

    def describe_input(self) -> dict[str, Any]:
        return self.base_predictor.describe_input()

    def with_seed(self, seed: int) -> Self:
        predictor = copy.copy(self)
        predictor.base_predictor = self.base_predictor.with_seed(seed)
        return predictor

    def to_model_space[Array: Any](self, motion: Array) -> Array:
        """Convert histories or windows, as NumPy arrays or tensors, to the layout of `base_predictor`."""
        if self._removes_root:
            heading = Heading.from_poses(motion, self.layout.skeleton)
            origin = heading.origin if self._root_index is None else motion[..., [self._root_index], :]
            motion = replace(heading, origin=origin).to_local(motion)
        converted: Array = motion[..., self._data_indices, :] * self._scale
        return converted

    def to_data_space(self, history: Tensor, model_history: Tensor, model_forecast: Tensor) -> Tensor:
        """Convert `model_forecast`, which continues `model_history`, so that it continues `history`.

        A joint without a matched ancestor takes the mean displacement.
        """
        displacements = (model_forecast - model_history[..., -1:, :, :]) / self._scale
        mean = displacements.mean(-2, keepdim=True) * self.base_predictor.layout.has_root_motion
        displacements = torch.cat([displacements, mean], -2)[..., self._model_indices, :]
        last, skeleton = history[..., -1:, :, :], self.layout.skeleton
        if not self._removes_root:
            return last + displacements
        lag = min(math.ceil(_ROOT_VELOCITY_SECONDS * self.layout.fps), self.layout.history - 1)
        origins = Heading.from_poses(history[..., [-1 - lag, -1], :, :], skeleton).origin
        velocity = origins.diff(dim=-3) / max(1, lag) * last.new_tensor([1, 0, 1])
        horizons = torch.arange(1, self.layout.future + 1, device=last.device)[:, None, None]
        return last + Heading.from_poses(last, skeleton).rotate_to_world(displacements) + velocity * horizons

    def forecast_batch(self, history: Tensor) -> Tensor:
        model_history = self.to_model_space(history)
        return self.to_data_space(history, model_history, self.base_predictor(model_history))


def retarget_predictor(predictor: Predictor, layout: Layout, name: object, data_name: object) -> Predictor:
    """Return `predictor` itself if it takes windows of `layout` unchanged."""
    model_layout = predictor.layout
    same_tree = model_layout.skeleton.has_same_tree(layout.skeleton)
    if same_tree and not layout.has_root_motion and model_layout.fps == layout.fps:
        # Windows without root motion, on the model's skeleton, already use its time and body scales.
        model_layout.require_same_timing(layout, name, data_name)
        return predictor
    retargeted = RetargetedPredictor(predictor, layout, name, data_name)
    model_timing, data_timing = (replace(each, fps=each.true_fps) for each in (model_layout, layout))
    model_timing.require_same_timing(data_timing, name, data_name)
    return predictor if same_tree and model_layout.convention == layout.convention else retargeted
