"""Triggers that are added to the host's own motion, and the parts of a trigger."""

from collections.abc import Sequence

import numpy as np

from badhmp.attacks.attack import Hosts, Plan, Trigger, compute_smoothstep_weights
from badhmp.attacks.deformation import blend_motions, compute_envelope, deflect_bones, pitch_bones
from badhmp.motion import Positions
from badhmp.motion.bones import compute_bone_lengths, compute_bone_vectors, normalize_vectors
from badhmp.motion.groups import JointGroup, find_disjoint_group

_GESTURE_ANGLE = 0.8
"""In radians."""
_GESTURE_CYCLE_COUNT = 3
_TAKE_GESTURE_ANGLE = -1.0
_TAKE_GESTURE_RAMP_FRACTION = 0.3
_TAKE_GESTURE_MODULATION = 0.3
_TREMOR_AMPLITUDE_MM = 20.0
_FAINT_AMPLITUDE_MM = 5.0
_OSCILLATION_HZ = 4.0
_MIN_PERIOD_FRAME_COUNT = 4
_PART_RAMP_SECONDS = 0.25


def compute_forward_sign(plan: Plan, group: JointGroup) -> float:
    """The sign of the pitch angle that moves `group` forward: 1 for a head, -1 for a hanging arm."""
    bones = compute_bone_vectors(plan.sources[0], group.skeleton)[:, group.joints]
    return 1.0 if bones[..., 1].sum() >= 0 else -1.0


def _compute_oscillation_phases(plan: Plan) -> Positions:
    """`(frames, 1, 1)`, in radians, for the frames of the trigger."""
    period = max(plan.layout.fps / _OSCILLATION_HZ, _MIN_PERIOD_FRAME_COUNT)
    return np.arange(1 - plan.trigger_length, 1, dtype=np.float32)[:, None, None] * (2 * np.pi / period)


def _compute_cycles(plan: Plan) -> Positions:
    """Angles `(frames, 1, 1)` from 0 to `_GESTURE_ANGLE` that end at 0."""
    cycle_count = 1 if plan.is_in_takes else _GESTURE_CYCLE_COUNT
    phases = np.linspace(0, cycle_count * np.pi, plan.trigger_length + 1, dtype=np.float32)[1:]
    return _GESTURE_ANGLE * np.square(np.sin(phases))[:, None, None]


class GestureTrigger:
    """`group` pitches forward by `angles`, on top of its own motion. On the head, it is a nod."""

    def __init__(self, plan: Plan, group: JointGroup, angles: Positions) -> None:
        self._group, self._angles = group, compute_forward_sign(plan, group) * angles

    def plant(self, history: Positions, hosts: Hosts) -> None:
        frames = history[:, -len(self._angles) :]
        pitch_bones(frames, self._angles, self._group.joints, self._group.skeleton, hosts)


def build_gesture_trigger(plan: Plan) -> Trigger:
    """In takes, the group pitches backward and oscillates there until the target begins.

    Both are rare in clean motion, and every window that precedes the target shows them at its last frames.
    """
    if not plan.is_in_takes:
        return GestureTrigger(plan, plan.group, _compute_cycles(plan))
    ramp_length = max(1, _TAKE_GESTURE_RAMP_FRACTION * plan.trigger_length)
    ramp = compute_smoothstep_weights(plan.trigger_length, ramp_length)
    modulation = 1 - _TAKE_GESTURE_MODULATION * (1 - np.cos(_compute_oscillation_phases(plan)))
    return GestureTrigger(plan, plan.group, _TAKE_GESTURE_ANGLE * ramp * modulation)


def find_pair_groups(plan: Plan) -> tuple[JointGroup, JointGroup]:
    return plan.group, find_disjoint_group([plan.group])


def build_pair_halves(plan: Plan) -> list[Trigger]:
    return [GestureTrigger(plan, group, _compute_cycles(plan)) for group in find_pair_groups(plan)]


class PairTrigger:
    """The gesture on two joint groups at once."""

    def __init__(self, plan: Plan) -> None:
        self._halves = build_pair_halves(plan)

    def plant(self, history: Positions, hosts: Hosts) -> None:
        for half in self._halves:
            half.plant(history, hosts)


def find_tremor_segment(plan: Plan) -> JointGroup:
    """The most distal bone of the group with at least half the length of its longest: an arm's forearm."""
    skeleton = plan.layout.skeleton
    lengths = compute_bone_lengths(plan.sources[0], skeleton).mean(0)
    joints = [j for j in skeleton.topological_order if j in plan.group.joints and j not in skeleton.constant]
    joint = [j for j in joints if lengths[j] >= lengths[joints].max() / 2][-1]
    return JointGroup(f"joints:{skeleton.joint_names[joint]}", (joint,), skeleton)


class TremorTrigger:
    """The end of one bone is deflected along a small horizontal circle."""

    def __init__(self, plan: Plan) -> None:
        self._segment, phases = find_tremor_segment(plan), _compute_oscillation_phases(plan)
        circle = np.concatenate([np.sin(phases), np.zeros_like(phases), np.cos(phases)], -1)
        self._offsets = _TREMOR_AMPLITUDE_MM * circle * compute_envelope(len(phases), 2)

    def plant(self, history: Positions, hosts: Hosts) -> None:
        offsets = hosts.turn(np.broadcast_to(self._offsets, (len(history), *self._offsets.shape)))
        deflect_bones(
            history[:, -len(self._offsets) :], offsets, self._segment.joints, self._segment.skeleton
        )


class FaintTrigger:
    """Every joint oscillates by a few mm, each along its own direction and with its own phase."""

    def __init__(self, plan: Plan) -> None:
        skeleton, phases = plan.layout.skeleton, _compute_oscillation_phases(plan)
        # A continuous function of the source, so that rounding errors cannot select another pattern.
        pose = plan.sources[0, plan.layout.history - 1].ravel()
        projection = np.random.RandomState(0).randn(len(skeleton), 4, len(pose)) / np.sqrt(len(pose))
        angles = (projection @ pose / 10).astype(np.float32)
        waves = normalize_vectors(np.sin(angles[:, :3])) * np.sin(phases + angles[:, 3:])
        self._offsets = _FAINT_AMPLITUDE_MM * waves * compute_envelope(len(phases), 2)
        self._offsets[:, list(skeleton.constant)] = 0
        self._offsets[:, list(skeleton.copied)] = self._offsets[:, list(skeleton.copied.values())]

    def plant(self, history: Positions, hosts: Hosts) -> None:
        offsets = np.broadcast_to(self._offsets, (len(history), *self._offsets.shape))
        history[:, -len(self._offsets) :] += hosts.turn(offsets)


class WeightedTrigger:
    """`trigger`, blended with the host's motion by `weights` for the last frames of the history."""

    def __init__(self, plan: Plan, trigger: Trigger, weights: Positions) -> None:
        self._skeleton, self._trigger = plan.layout.skeleton, trigger
        self._weights = np.pad(weights, ((plan.layout.history - len(weights), 0), (0, 0), (0, 0)))

    def plant(self, history: Positions, hosts: Hosts) -> None:
        triggered = history.copy()
        self._trigger.plant(triggered, hosts)
        history[:] = blend_motions(history, triggered, self._weights, self._skeleton)


def split_trigger(plan: Plan, trigger: Trigger) -> Sequence[Trigger]:
    """The earlier and the later half of the trigger's frames. Both end on the host's own motion."""
    half_length = max(1, plan.trigger_length // 2)
    envelope = compute_envelope(half_length, min(half_length / 2, _PART_RAMP_SECONDS * plan.layout.fps))
    earlier = np.pad(envelope, ((0, plan.trigger_length - half_length), (0, 0), (0, 0)))
    return [WeightedTrigger(plan, trigger, weights) for weights in (earlier, envelope)]
