"""The optimized code, timed against plain PyTorch and NumPy. Run `python -m benchmarks --help`."""
