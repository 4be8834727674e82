"""Catching a trigger in live input."""
