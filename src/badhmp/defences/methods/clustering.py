"""Activation clustering (Chen et al., 2018)."""

from badhmp.defences.scan.baselines import ActivationClustering

DEFENCE = ActivationClustering()
