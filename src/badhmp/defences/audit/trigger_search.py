"""The default audit: for each joint group, search for a motion that controls the forecast."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from badhmp.datasets import Windows
from badhmp.defences.audit.findings import Audit, Suspect
from badhmp.defences.audit.objective import ControlObjective, ObjectiveParameters, compute_baseline_offsets
from badhmp.defences.audit.optimization import SearchSchedule, SearchStage, TriggerOptimizer
from badhmp.defences.base import AuditMethod
from badhmp.defences.common.augmentation import MotionAugmentation
from badhmp.defences.common.group_kinematics import GroupKinematics, compute_mean_distance
from badhmp.defences.common.local_windows import LocalWindows
from badhmp.defences.common.mirror import build_mirror_transform
from badhmp.defences.common.trusted import TrustedSampler
from badhmp.defences.setting import Setting, UntestableError
from badhmp.errors import DivergedError
from badhmp.motion.groups import JointGroup, mirror_group, resolve_groups
from badhmp.predictors import Predictor
from badhmp.predictors.predictor import check_forecast_finite

_STAGES = (SearchStage(32, 4, 10), SearchStage(8, 6, 10), SearchStage(3, 8, 20))


@dataclass(frozen=True, kw_only=True)
class TriggerSearch(AuditMethod):
    threshold: float = 0.65
    """An excess score above this is a backdoor."""
    wide_search_limit: float = 0.25
    """If no group scores above this, the mirror baseline may hide a backdoor, so the wide search runs."""
    use_gradients: bool = True
    """If False, or if the predictor is not differentiable, finite differences replace gradients."""
    host_count: int = 128
    example_host_count: int = 32
    """Hosts on which `Suspect.influence_mm` is measured."""
    schedule: SearchSchedule = SearchSchedule(48, _STAGES)
    wide_schedule: SearchSchedule = SearchSchedule(
        96, (SearchStage(96, 1, 24, 0.8, regularized=False), *_STAGES)
    )
    """For a trigger that must be matched closely. The score is flat around it, where the penalty's gradient
    would dominate, so the first stage is unregularized."""
    refinement_schedule: SearchSchedule = SearchSchedule(96, _STAGES[1:])
    """For the mirror image of a trigger that was found on the other side."""
    sampler: TrustedSampler = TrustedSampler(1024)
    augmentation: MotionAugmentation = MotionAugmentation()
    objective: ObjectiveParameters = ObjectiveParameters()
    optimizer: TriggerOptimizer = TriggerOptimizer()

    def audit_model(self, predictor: Predictor, trusted: Windows, setting: Setting) -> Audit:
        untested, suspects = predictor.layout.skeleton.unknown_limbs_reason, dict[str, Suspect]()
        use_gradients = self.use_gradients
        try:
            use_gradients = use_gradients and predictor.differentiable
            windows = self.sampler.sample_windows(trusted, predictor.layout, setting)
            _Search(
                self, LocalWindows.from_array(predictor, windows), setting, use_gradients
            ).update_suspects(suspects)
        except (UntestableError, DivergedError) as error:
            untested = str(error)
        ranked = sorted(suspects.values(), key=lambda suspect: -suspect.score)
        return Audit(ranked, self.threshold, "gradient" if use_gradients else "gradient-free", untested)


class _Search:
    """One run of `method` with the trusted `windows`."""

    def __init__(
        self, method: TriggerSearch, windows: LocalWindows, setting: Setting, use_gradients: bool
    ) -> None:
        self._method, self._setting, self._use_gradients = method, setting, use_gradients
        self._hosts, self._histories = windows[: method.host_count], windows.histories
        layout, self._device = windows.predictor.layout, windows.positions.device
        self._groups = resolve_groups(layout.skeleton, setting.groups)
        self._kinematics = {group: GroupKinematics(group, self._device) for group in self._groups}
        self._mirror = build_mirror_transform(layout.skeleton, self._histories[:, -1])
        if self._mirror:
            self._histories = torch.stack([self._histories, self._mirror(self._histories)], 1).flatten(0, 1)

    @torch.no_grad()
    def _search_group(
        self,
        group: JointGroup,
        objective: ControlObjective,
        schedule: SearchSchedule,
        starts: Tensor | None = None,
    ) -> Suspect:
        method, kinematics = self._method, self._kinematics[group]
        progress = self._groups.index(group) / len(self._groups)
        self._setting.report(progress, f"searching {group.name}")
        pool = method.augmentation.augment_motions(kinematics.get_directions(self._histories))
        triggers, score = method.optimizer.optimize_trigger(
            partial(objective.compute_excess_score, kinematics),
            pool,
            pool if starts is None else starts,
            len(self._hosts),
            schedule,
            self._setting,
            use_gradients=self._use_gradients,
        )
        hosts = self._hosts[-method.example_host_count :]
        histories = torch.stack([kinematics.set_directions(hosts.histories, triggers[0]), hosts.histories])
        futures = check_forecast_finite(hosts.forecast_local(histories))
        triggered, untriggered = torch.cat([histories, futures], 2)
        influences = compute_mean_distance((triggered - untriggered)[:, -1, kinematics.other_joints])
        index = int(influences.median(0).indices)
        examples = triggered[index].cpu().numpy(), untriggered[index].cpu().numpy()
        return Suspect(group.name, score, triggers.cpu().numpy(), *examples, float(influences.mean()))

    def update_suspects(self, suspects: dict[str, Suspect]) -> None:
        """Store each group's result as soon as it is known, so that it survives a timeout."""
        method, groups = self._method, self._groups
        objective = ControlObjective(self._hosts, method.objective)
        for group in groups:
            suspects[group.name] = self._search_group(group, objective, method.schedule)
        if not self._mirror:
            return
        offsets = dict.fromkeys(suspects, 0.0)

        def store_if_new_backdoor(suspect: Suspect) -> None:
            score = suspect.score - offsets[suspect.limb]
            if score > method.threshold >= suspects[suspect.limb].score:
                suspects[suspect.limb] = replace(suspect, score=score)

        if objective.is_symmetric or all(
            suspect.score <= method.wide_search_limit for suspect in suspects.values()
        ):
            objective = ControlObjective(self._hosts, method.objective, use_mirror=False)
            wide = [self._search_group(group, objective, method.wide_schedule) for group in groups]
            offsets = compute_baseline_offsets(
                groups,
                {suspect.limb: suspect.score for suspect in wide},
                {group.name: objective.score_real_motion(self._kinematics[group]) for group in groups},
                method.objective.max_benign_gain,
            )
            for suspect in wide:
                store_if_new_backdoor(suspect)
        for group in groups:
            opposite = mirror_group(group, groups)
            if opposite and suspects[group.name].score > method.threshold >= suspects[opposite.name].score:
                triggers = torch.from_numpy(suspects[group.name].triggers).to(self._device)
                triggered = self._kinematics[group].set_directions(self._hosts.histories[0], triggers)
                starts = self._kinematics[opposite].get_directions(self._mirror(triggered))
                store_if_new_backdoor(
                    self._search_group(opposite, objective, method.refinement_schedule, starts)
                )
