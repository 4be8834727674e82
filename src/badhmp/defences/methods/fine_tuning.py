"""The paper's defence."""

from badhmp.defences.repair.fine_tuning import FineTuning

DEFENCE = FineTuning()
