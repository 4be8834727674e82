"""Spectral signatures (Tran et al., 2018)."""

from badhmp.defences.scan.baselines import SpectralSignatures

DEFENCE = SpectralSignatures()
