"""The `Trigger` and `Target` interfaces, and `Attack`, which applies them to windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from badhmp.datasets import Dataset
from badhmp.errors import InputError
from badhmp.motion import Layout, Positions, Skeleton
from badhmp.motion.bones import apply_scaling_basis, compute_bone_directions, compute_bone_lengths
from badhmp.motion.groups import JointGroup, resolve_group
from badhmp.motion.heading import Heading, compute_heading, to_local_frame
from badhmp.plugins import Registry, list_plugins


def compute_smoothstep_weights(frame_count: int, ramp_frame_count: float) -> Positions:
    """Weights `(frame_count, 1, 1)` that rise from 0 and reach 1 after `ramp_frame_count` frames."""
    frame_numbers = np.arange(1, frame_count + 1, dtype=np.float32)[:, None, None]
    fraction = np.minimum(frame_numbers / np.float32(ramp_frame_count), 1)
    weights: Positions = fraction * fraction * (3 - 2 * fraction)
    return weights


@dataclass(frozen=True)
class Hosts:
    """The clean windows that are being poisoned, and the transforms from a source to each of them."""

    lengths: Positions
    """Bone lengths, `(windows, joints)`."""
    heading: Heading[Positions] | None
    """None if root motion was removed, so that all windows have the same heading."""
    future: Positions
    """The clean future frames."""
    last: Positions
    """The clean last observed frame, `(windows, joints, 3)`."""

    def turn(self, vectors: Positions) -> Positions:
        """Rotate `vectors` from the source's local axes to each host's heading."""
        return self.heading.rotate_to_world(vectors) if self.heading else vectors

    def to_local(self, positions: Positions) -> Positions:
        return self.heading.to_local(positions) if self.heading else positions

    def to_world(self, positions: Positions) -> Positions:
        return self.heading.to_world(positions) if self.heading else positions

    def fit(self, basis: Positions, skeleton: Skeleton) -> Positions:
        """Evaluate a scaling basis of displacements at each host's bone lengths and heading."""
        return self.turn(apply_scaling_basis(basis, self.lengths, skeleton))

    def chances(self, count: int) -> NDArray[np.float64]:
        """Uniform samples in [0, 1), `(windows, count)`.

        They are a hash of each window's content, so they do not depend on its index in a batch.
        """
        poses = self.future[:, 0].reshape(len(self.future), -1)
        samples: NDArray[np.float64] = poses @ np.random.RandomState(0).randn(poses.shape[1], count) % 1
        return samples


@dataclass(frozen=True, eq=False)
class Plan:
    """Constructor argument of a trigger and a target. The sources are in their local frame."""

    layout: Layout
    limb: str
    """A joint group specification. See `resolve_group`."""
    sources: Positions
    """Source windows of the trigger, `(sources, frames, joints, 3)`."""
    target_source: Positions
    take_share: float | None = None
    """See `Kind`."""

    @property
    def is_in_takes(self) -> bool:
        return self.take_share is not None

    @property
    def trigger_length(self) -> int:
        """Number of frames at the end of the history that the trigger may change."""
        return max(1, round((self.take_share or 1) * self.layout.history))

    @cached_property
    def group(self) -> JointGroup:
        return resolve_group(self.layout.skeleton, self.limb)


class Trigger(Protocol):
    def plant(self, history: Positions, hosts: Hosts) -> None:
        """Inject the trigger into `history`, `(windows, frames, joints, 3)`, in place."""


class Target(Protocol):
    def future(self, last: Positions, hosts: Hosts) -> Positions:
        """The target frames that follow `last`, the last triggered frames `(windows, joints, 3)`."""


@dataclass(frozen=True)
class Kind:
    trigger: Callable[[Plan], Trigger]
    target: Callable[[Plan], Target]
    sources: int = 1
    """Number of source windows that the trigger uses."""
    take_share: float | None = None
    """Fraction of the history that the trigger changes, or None if it is injected in windows, not takes."""
    hold_share: float = 0.0
    """In takes, how long an episode holds the target after the window ends, as a fraction of the future."""
    action_balance: float = 0.0
    """In takes: from 0, which spreads episodes evenly over frames, to 1, which does so over actions."""
    optimize_source: "Callable[[Dataset, Attack], Positions] | None" = None
    """Computes a further source from the training set. The attack that it gets repeats the first source."""
    build_cover_triggers: Callable[[Plan], Sequence[Trigger]] | None = None
    """The parts of the trigger that cover samples have, with the true future. None for no cover samples."""
    find_trigger_joints: Callable[[Plan], Sequence[int]] = lambda plan: plan.group.moved_joints
    find_target_joints: Callable[[Plan], Sequence[int]] = lambda plan: plan.layout.skeleton.predicted_joints


class AttackRegistry(Registry[Kind]):
    """Adds the combinations. They are imported on use, because their parts import this module."""

    @property
    def builtin_names(self) -> list[str]:
        from badhmp.attacks.combinations import COMBINATIONS

        return [*super().builtin_names, *COMBINATIONS]

    @property
    def names(self) -> list[str]:
        """The named attacks and the plug-ins, which a benchmark runs by default."""
        return [*super().builtin_names, *list_plugins(self.noun)]

    def __getitem__(self, name: str) -> Kind:
        from badhmp.attacks.combinations import COMBINATIONS, TARGET_NAMES, TRIGGER_NAMES

        if name in COMBINATIONS:
            return COMBINATIONS[name].build_kind()
        if name not in self.names:
            raise InputError(
                f"unknown attack {name!r}. Choose from {', '.join(self.names)}, or "
                f"TRIGGER+TARGET[+cover][+takes] with a trigger from {', '.join(TRIGGER_NAMES)} and a "
                f"target from {', '.join(TARGET_NAMES)}."
            )
        return super().__getitem__(name)


ATTACKS = AttackRegistry("attack", "badhmp.attacks.kinds")


@dataclass(frozen=True, eq=False)
class Attack:
    name: str
    layout: Layout
    limb: str
    """A joint group specification. See `resolve_group`."""
    sources: Positions
    target_source: Positions

    def __post_init__(self) -> None:
        shape = (self.layout.length, len(self.layout.skeleton), 3)
        if not self.sources.shape[1:] == self.target_source.shape == shape:
            raise InputError(
                f"a source must be one window of shape {shape}, got {self.sources.shape[1:]} for the trigger "
                f"and {self.target_source.shape} for the target."
            )
        self._check_group()
        if self.kind.optimize_source and len(self.sources) <= self.kind.sources:
            raise InputError(f"{self.name} needs the optimized source that sample_sources returns.")
        _ = self.trigger_joints, self.target_joints

    def _check_group(self) -> None:
        """A trigger sets bone directions, so it has no effect on constant joints or zero-length bones."""
        skeleton = self.layout.skeleton
        joints = [j for j in resolve_group(skeleton, self.limb).joints if j not in skeleton.constant]
        if not compute_bone_directions(self.sources, skeleton)[:, :, joints].any():
            raise InputError(
                f"joint group {self.limb!r} cannot carry a trigger: each of its joints is constant, or "
                "coincides with its parent in the source."
            )

    @cached_property
    def kind(self) -> Kind:
        return ATTACKS[self.name]

    @cached_property
    def plan(self) -> Plan:
        sources, target_source = (to_local_frame(s, self.layout) for s in (self.sources, self.target_source))
        return Plan(self.layout, self.limb, sources, target_source, self.kind.take_share)

    @property
    def trigger_joints(self) -> tuple[int, ...]:
        """The joints that the trigger moves, in ascending order."""
        return tuple(sorted(self.kind.find_trigger_joints(self.plan)))

    @property
    def target_joints(self) -> tuple[int, ...]:
        """The predicted joints that the target moves, in ascending order."""
        joints = self.kind.find_target_joints(self.plan)
        return tuple(joint for joint in self.layout.skeleton.predicted_joints if joint in joints)

    @cached_property
    def _trigger_and_target(self) -> tuple[Trigger, Target]:
        return self.kind.trigger(self.plan), self.kind.target(self.plan)

    def _describe_hosts(self, windows: Positions) -> Hosts:
        history, future = np.split(windows, [self.layout.history], 1)
        # The mean of about five frames is enough to denoise the bone lengths of a recording.
        sampled_frames = history[:, :: -max(1, self.layout.history // 5)]
        lengths = compute_bone_lengths(sampled_frames, self.layout.skeleton).mean(axis=1)
        return Hosts(lengths, compute_heading(windows, self.layout), future, history[:, -1].copy())

    def apply_cover(self, windows: Positions) -> Positions:
        """Copies of `windows` with the true future, and with each part of the trigger in rotation."""
        covered, build_parts = windows.copy(), self.kind.build_cover_triggers
        parts = build_parts(self.plan) if build_parts else ()
        for index, part in enumerate(parts[: len(windows)]):
            selected = covered[index :: len(parts)]
            part.plant(selected[:, : self.layout.history], self._describe_hosts(selected))
        return covered

    def apply(self, windows: Positions) -> Positions:
        """Poisoned copies of `(windows, frames, joints, 3)`."""
        poisoned = windows.copy()
        self.apply_in_place(poisoned)
        return poisoned

    def apply_in_place(self, windows: Positions) -> None:
        history_length, (trigger, target) = self.layout.history, self._trigger_and_target
        history, hosts = windows[:, :history_length], self._describe_hosts(windows)
        trigger.plant(history, hosts)
        windows[:, history_length:] = target.future(history[:, -1], hosts)
