"""The default scanner: it detects a joint group's motion that recurs on dissimilar bodies."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from badhmp.datasets import Windows
from badhmp.defences.base import ScanMethod
from badhmp.defences.scan.detectors.bone_stretch import BoneStretchParameters, detect_bone_stretch
from badhmp.defences.scan.detectors.repeated_gestures import (
    RepeatedGestureParameters,
    detect_repeated_gestures,
)
from badhmp.defences.scan.detectors.shared_targets import SharedTargetParameters, detect_shared_targets
from badhmp.defences.scan.findings import Campaign, Findings, describe_group
from badhmp.defences.scan.stitch import stitch_windows
from badhmp.defences.scan.window_features import MIN_FRAME_COUNT, FeatureParameters, WindowFeatures
from badhmp.defences.setting import Setting
from badhmp.motion import Layout, Skeleton
from badhmp.motion.groups import JointGroup, resolve_group, resolve_groups


def _resolve_requested_groups(skeleton: Skeleton, specs: tuple[str, ...]) -> list[JointGroup]:
    """The distinct groups of `specs`. One that has exactly a limb's joints has the limb's name."""
    requested = {resolve_group(skeleton, spec).joints for spec in specs}
    return [group for group in resolve_groups(skeleton, specs) if group.joints in requested] if specs else []


def _build_flagged_mask(campaigns: list[Campaign], windows: Windows) -> Tensor:
    return torch.from_numpy(np.isin(np.arange(len(windows)), Findings(campaigns).flagged))


def _has_unflagged_span(campaign: Campaign, windows: Windows, is_flagged: Tensor) -> bool:
    """Whether an unflagged window contains the middle frame of one of the campaign's spans."""
    middle_frames = Findings([campaign]).get_spans(windows).sum(1, keepdims=True) // 2
    return not is_flagged[windows.find_overlapping(middle_frames.repeat(2, 1))].all()


@dataclass(frozen=True, kw_only=True)
class CampaignScan(ScanMethod):
    query_count: int = 2000
    """Windows whose neighbourhoods are searched. A campaign is detected only if it contains one."""
    min_window_count: int = 32
    min_window_lengths: int = 20
    """The minimum number of distinct frames, as a multiple of the window length."""
    features: FeatureParameters = FeatureParameters()
    repeated_gestures: RepeatedGestureParameters = RepeatedGestureParameters()
    shared_targets: SharedTargetParameters = SharedTargetParameters()
    bone_stretch: BoneStretchParameters = BoneStretchParameters()

    def scan_windows(self, windows: Windows, layout: Layout, setting: Setting) -> Findings:
        groups = _resolve_requested_groups(layout.skeleton, setting.groups)
        if min(layout.history, layout.future) < MIN_FRAME_COUNT:
            return Findings(
                untested=f"history is {layout.history} frames and future is {layout.future}; "
                f"expected at least {MIN_FRAME_COUNT} each"
            )
        if len(windows) < self.min_window_count:
            return Findings(
                untested=f"the data has {len(windows)} windows; expected at least {self.min_window_count}"
            )
        stitched = stitch_windows(windows)
        campaigns, unexamined = self._scan_groups(stitched, layout, groups, setting, [])
        # Held-out windows take a part of the queries, and the take that a trigger was copied from enters its
        # neighbourhoods. So the training windows are also scanned alone.
        if self.min_window_count <= (train_count := setting.train_window_count or 0) < len(windows):
            train = stitched.select(np.arange(train_count))
            campaigns += self._scan_groups(train, layout, groups, setting, campaigns)[0]
        if stitched is not windows:  # The spans index the stitched frames.
            campaigns = [replace(campaign, spans=None) for campaign in campaigns]

        reasons = [layout.skeleton.unknown_limbs_reason]
        reasons += [
            f"{describe_group(group.name) if group else 'the limbs'} cannot be examined without a predicted "
            f"bone longer than {self.features.min_bone_length_mm:g} mm both inside and outside the group"
            for group in unexamined
            if group or layout.skeleton.anchors
        ]
        frame_count = np.count_nonzero(stitched.get_coverage_mask())
        if frame_count < (min_frame_count := self.min_window_lengths * layout.length):
            reasons.append(f"the data has {frame_count:,} frames; expected at least {min_frame_count:,}")
        return Findings(campaigns, "; ".join(filter(None, reasons)) or None)

    def _scan_groups(
        self,
        windows: Windows,
        layout: Layout,
        groups: list[JointGroup],
        setting: Setting,
        previous: list[Campaign],
    ) -> tuple[list[Campaign], list[JointGroup | None]]:
        """Campaigns other than `previous`, and the groups that have no features. None denotes the limbs."""
        order = torch.from_numpy(setting.random().permutation(len(windows)))
        campaigns, unexamined = list[Campaign](), list[JointGroup | None]()
        first_features: WindowFeatures | None = None
        # The limbs come first and each group has separate features, so it cannot affect them in this pass.
        for group in (None, *groups):
            if group and first_features and group.name in first_features.group_slices:
                continue
            if features := WindowFeatures.from_windows(windows, layout, self.features, group):
                campaigns += self._detect_campaigns(features, order, previous + campaigns)
                first_features = first_features or features
            else:
                unexamined.append(group)
        # Stretched windows are reported without a group only after every group was tried.
        if first_features:
            is_flagged = _build_flagged_mask(previous + campaigns, windows)
            campaigns += detect_bone_stretch(first_features, is_flagged, self.bone_stretch)
        return campaigns, unexamined

    def _detect_campaigns(
        self, features: WindowFeatures, order: Tensor, previous: list[Campaign]
    ) -> list[Campaign]:
        """The campaigns with a trigger in a group of `features`, other than those in `previous`."""
        windows = features.windows
        gestures = detect_repeated_gestures(features, order, self.query_count, self.repeated_gestures)
        # An episode can match again, in an overlapping group or in the scan of the training windows.
        is_flagged = _build_flagged_mask(previous, windows)
        campaigns = [campaign for campaign in gestures if _has_unflagged_span(campaign, windows, is_flagged)]
        is_flagged = _build_flagged_mask(previous + campaigns, windows)
        queries = order[~is_flagged[order]][: self.query_count]
        campaigns += detect_shared_targets(features, queries, is_flagged, self.shared_targets)
        is_flagged = _build_flagged_mask(previous + campaigns, windows)
        stretched = detect_bone_stretch(features, is_flagged, self.bone_stretch)
        return campaigns + [campaign for campaign in stretched if campaign.limb]
