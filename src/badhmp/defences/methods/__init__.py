"""One module for each defence, which bears its name and holds its `DEFENCE`."""
