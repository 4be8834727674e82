"""The detectors that the `campaigns` scanner combines."""
