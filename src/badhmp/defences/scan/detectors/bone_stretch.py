"""Detects bone lengths that change between history and future. Three poisoned windows are enough."""

from dataclasses import dataclass

import torch
from torch import Tensor

from badhmp.defences.scan.findings import Campaign
from badhmp.defences.scan.window_features import WindowFeatures, subsample_evenly


@dataclass(frozen=True)
class BoneStretchParameters:
    min_stretch_mm: float = 15.0
    history_stretch_factor: float = 1.5
    """The threshold relative to the largest stretch in any history: tracking errors affect both equally."""
    min_member_count: int = 3
    sample_size: int = 32
    min_dissimilarity: float = 0.06
    max_trigger_variance_ratio: float = 0.06
    """The trigger's group varies less than this among the members, relative to the dataset."""


def detect_bone_stretch(
    features: WindowFeatures, is_flagged: Tensor, parameters: BoneStretchParameters
) -> list[Campaign]:
    """At most one campaign, among the windows for which `is_flagged` is false."""
    future_stretch, history_stretch = features.stretch.T
    baseline = parameters.history_stretch_factor * float(history_stretch.max())
    members = ((future_stretch > max(parameters.min_stretch_mm, baseline)) & ~is_flagged).nonzero()[:, 0]
    if len(members) < parameters.min_member_count:
        return []
    sample, all_bones = subsample_evenly(members, parameters.sample_size), torch.arange(len(features.joints))
    if features.compute_dissimilarity(sample[None], all_bones) < parameters.min_dissimilarity:
        return []
    histories = features.bone_features[sample, :, : features.history_bin_count]
    variances = histories.var(0).mean((1, 2)) - features.noise_variance
    ratios = {
        name: float(variances[bones].mean() / features.bone_variances[bones].mean())
        for name, bones in features.group_slices.items()
    }
    candidates = [name for name, ratio in ratios.items() if ratio < parameters.max_trigger_variance_ratio]
    group_name = min(candidates, key=ratios.__getitem__, default=None)
    reason = (
        f"In {len(members):,} dissimilar windows, bone lengths are constant in the history and change by "
        f"{future_stretch[members].median():.0f} mm or more in the future, which is physically impossible."
    )
    return [Campaign(group_name, members.numpy(), int(members[0]), reason)]
