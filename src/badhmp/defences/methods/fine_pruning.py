"""A baseline repair: pruning followed by fine-tuning."""

from badhmp.defences.repair.fine_pruning import FinePruning

DEFENCE = FinePruning()
