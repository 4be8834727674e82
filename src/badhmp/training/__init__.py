"""The one training loop, its recipes, evaluation and checkpoints."""
