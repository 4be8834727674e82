"""The default scanner: motion of a joint group that recurs on dissimilar bodies."""

from badhmp.defences.scan.campaigns import CampaignScan

DEFENCE = CampaignScan()
