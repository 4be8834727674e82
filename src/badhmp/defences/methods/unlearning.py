"""The default repair."""

from badhmp.defences.repair.unlearning import Unlearning

DEFENCE = Unlearning()
