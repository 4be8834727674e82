"""A baseline repair: fine-tuning with sharpness-aware steps."""

from badhmp.defences.repair.fine_tuning import FineTuning

DEFENCE = FineTuning(sharpness=2.0)
