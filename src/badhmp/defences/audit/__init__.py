"""Finding a backdoor in a model."""
