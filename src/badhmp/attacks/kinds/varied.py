"""The rigid attack, with a trigger that is randomized for each window."""

import numpy as np

from badhmp.attacks.attack import Hosts, Kind, Plan
from badhmp.attacks.kinds.rigid import RotationTarget
from badhmp.motion import Positions
from badhmp.motion.bones import attach_bones, compute_bone_directions, normalize_vectors

_SOURCE_COUNT = 3
_MAX_SHIFT_SECONDS = 0.2
_MAX_SPEED_CHANGE = 0.15
_MAX_AMPLITUDE_CHANGE = 0.2


class RandomizedTrigger:
    """The joint group's motion in one of the sources, with a random time shift, speed and amplitude."""

    def __init__(self, plan: Plan) -> None:
        self._layout, self._group = plan.layout, plan.group
        directions = compute_bone_directions(plan.sources, plan.layout.skeleton)
        self._directions = directions[:, :, plan.group.joints]

    def plant(self, history: Positions, hosts: Hosts) -> None:
        layout, uniform_samples = self._layout, hosts.chances(4)
        source_indices = (uniform_samples[:, :1] * len(self._directions)).astype(np.int64)
        shift, speed, amplitude = (2 * uniform_samples.T[1:, :, None] - 1).astype(np.float32)
        lags = np.arange(layout.history - 1, -1, -1, dtype=np.float32) * (1 + _MAX_SPEED_CHANGE * speed)
        last_times = layout.history - 1 + _MAX_SHIFT_SECONDS * layout.fps * shift
        times = (last_times - lags).clip(0, layout.length - 1)
        frame_indices = np.minimum(times.astype(np.int64), layout.length - 2)
        first, second = (self._directions[source_indices, frame_indices + offset] for offset in (0, 1))
        directions = first + (second - first) * (times - frame_indices).astype(np.float32)[..., None, None]
        deviations = directions - directions.mean(1, keepdims=True)
        directions += deviations * (_MAX_AMPLITUDE_CHANGE * amplitude)[..., None, None]
        bones = normalize_vectors(directions) * hosts.lengths[:, None, self._group.joints, None]
        attach_bones(history, hosts.turn(bones), self._group)


ATTACK = Kind(RandomizedTrigger, RotationTarget, sources=_SOURCE_COUNT)
