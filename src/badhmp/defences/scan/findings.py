"""The result types of a scan."""

from dataclasses import dataclass, field

import numpy as np

from badhmp.datasets.windows import Indices, Windows
from badhmp.defences.setting import get_verdict
from badhmp.motion.skeleton import LIMBS


def describe_group(spec: str) -> str:
    """A noun phrase for `Campaign.reason`."""
    return f"the {spec.replace('_', ' ')}" if spec in LIMBS else f"the joint group {spec!r}"


@dataclass(frozen=True, eq=False)
class Campaign:
    """Windows that share a trigger and a target."""

    limb: str | None
    """The limb or joint group specification of the trigger, or None if it is unknown."""
    members: Indices
    example: int
    """A member in which the trigger ends and the target begins near the last observed frame."""
    reason: str
    spans: Indices | None = None
    """The first and last frame of each episode, if the campaign is in takes."""


@dataclass(frozen=True)
class Findings:
    campaigns: list[Campaign] = field(default_factory=list)
    untested: str | None = None
    """Reason that the scan is inconclusive, or None if all checks ran."""

    @property
    def verdict(self) -> str:
        return get_verdict(self.campaigns, self.untested)

    @property
    def flagged(self) -> Indices:
        members = [campaign.members for campaign in self.campaigns]
        return np.unique(np.concatenate([np.empty(0, np.int64), *members]))

    def get_spans(self, windows: Windows) -> Indices:
        """The `spans` of each campaign, or the frame ranges of its members if it has none."""
        window_spans = windows.starts[:, None] + [0, windows.length - 1]
        campaign_spans = [
            window_spans[campaign.members] if campaign.spans is None else campaign.spans
            for campaign in self.campaigns
        ]
        return np.concatenate([window_spans[:0], *campaign_spans])
