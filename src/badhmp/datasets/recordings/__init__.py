"""Converts recordings to a dataset."""
