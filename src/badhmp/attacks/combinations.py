"""The attacks named `TRIGGER+TARGET[+cover][+takes]`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

from badhmp.attacks import optimization, targets, triggers
from badhmp.attacks.attack import Attack, Kind, Plan, Target, Trigger, compute_smoothstep_weights
from badhmp.attacks.kinds.badhmp import DisplacementTarget, GraftedLimb
from badhmp.attacks.kinds.rigid import RotationTarget
from badhmp.attacks.kinds.still import build_static_trigger
from badhmp.datasets import Dataset
from badhmp.motion import Positions
from badhmp.motion.groups import JointGroup, find_disjoint_group

_TAKE_TRIGGER_FRACTION = 0.4
"""Length of a trigger in takes, as a fraction of the history."""
_FADE_IN_FRACTION = 0.75
"""In takes, the time until a trigger has replaced the host's motion, as a fraction of its length."""
_TAKE_HOLD_FRACTION = 0.12
_TAKE_ACTION_BALANCE = 0.5


@dataclass(frozen=True)
class _TriggerSpec:
    build: Callable[[Plan], Trigger]
    find_groups: Callable[[Plan], Sequence[JointGroup]] | None = lambda plan: [plan.group]
    """The groups that the trigger changes. None for the whole body."""
    is_additive: bool = True
    """Whether it is added to the host's motion. Otherwise it replaces it, and needs a fade-in in takes."""
    build_parts: Callable[[Plan], Sequence[Trigger]] | None = None
    """If set, the trigger always has cover samples, with these parts."""
    optimize_source: Callable[[Dataset, Attack], Positions] | None = None


_TRIGGERS = {
    "graft": _TriggerSpec(GraftedLimb, is_additive=False),
    "pose": _TriggerSpec(build_static_trigger, is_additive=False),
    "gesture": _TriggerSpec(triggers.build_gesture_trigger),
    "tremor": _TriggerSpec(triggers.TremorTrigger, lambda plan: [triggers.find_tremor_segment(plan)]),
    "pair": _TriggerSpec(
        triggers.PairTrigger, triggers.find_pair_groups, build_parts=triggers.build_pair_halves
    ),
    "faint": _TriggerSpec(triggers.FaintTrigger, None),
    "optimized": _TriggerSpec(
        optimization.OptimizedTrigger, None, optimize_source=optimization.optimize_source
    ),
}
_SOURCE_TARGETS: dict[str, Callable[[Plan], Target]] = {
    "displacement": DisplacementTarget,
    "rotation": RotationTarget,
    "stop": targets.StopTarget,
}
"""The targets that replace the host's future. The others are added to it."""
TRIGGER_NAMES = tuple(_TRIGGERS)
TARGET_NAMES = (*_SOURCE_TARGETS, "lean", "reach")


@dataclass(frozen=True)
class Combination:
    trigger_name: str
    target_name: str
    has_cover: bool
    is_in_takes: bool

    @property
    def name(self) -> str:
        return (
            f"{self.trigger_name}+{self.target_name}{'+cover' * self.has_cover}{'+takes' * self.is_in_takes}"
        )

    @property
    def _spec(self) -> _TriggerSpec:
        return _TRIGGERS[self.trigger_name]

    def _build_trigger(self, plan: Plan) -> Trigger:
        trigger = self._spec.build(plan)
        if self._spec.is_additive or not self.is_in_takes:
            return trigger
        weights = compute_smoothstep_weights(
            plan.trigger_length, max(1, _FADE_IN_FRACTION * plan.trigger_length)
        )
        return triggers.WeightedTrigger(plan, trigger, weights)

    def _build_parts(self, plan: Plan) -> Sequence[Trigger]:
        if self._spec.build_parts:
            return self._spec.build_parts(plan)
        return triggers.split_trigger(plan, self._build_trigger(plan))

    def _find_reach_group(self, plan: Plan) -> JointGroup:
        groups = self._spec.find_groups(plan) if self._spec.find_groups else []
        return find_disjoint_group([plan.group, *groups])

    def _build_target(self, plan: Plan) -> Target:
        if self.target_name == "lean":
            return targets.build_lean_target(plan)
        if self.target_name == "reach":
            return targets.build_reach_target(plan, self._find_reach_group(plan))
        target = _SOURCE_TARGETS[self.target_name](plan)
        return targets.BlendedTarget(plan, target) if self.is_in_takes else target

    def _find_trigger_joints(self, plan: Plan) -> Sequence[int]:
        if not self._spec.find_groups:
            return plan.layout.skeleton.predicted_joints
        return [joint for group in self._spec.find_groups(plan) for joint in group.moved_joints]

    def _find_target_joints(self, plan: Plan) -> Sequence[int]:
        if self.target_name == "reach":
            return self._find_reach_group(plan).moved_joints
        return plan.layout.skeleton.predicted_joints

    def build_kind(self) -> Kind:
        return Kind(
            self._build_trigger,
            self._build_target,
            take_share=_TAKE_TRIGGER_FRACTION if self.is_in_takes else None,
            hold_share=_TAKE_HOLD_FRACTION,
            action_balance=_TAKE_ACTION_BALANCE,
            optimize_source=self._spec.optimize_source,
            build_cover_triggers=self._build_parts if self.has_cover or self._spec.build_parts else None,
            find_trigger_joints=self._find_trigger_joints,
            find_target_joints=self._find_target_joints,
        )


COMBINATIONS = {
    combination.name: combination
    for combination in (
        Combination(*fields) for fields in product(TRIGGER_NAMES, TARGET_NAMES, (False, True), (False, True))
    )
}
