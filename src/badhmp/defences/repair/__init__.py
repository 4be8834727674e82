"""Removing a backdoor from a model."""
