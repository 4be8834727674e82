"""Detects poisoned samples in a dataset."""
