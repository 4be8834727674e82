"""The graph network that LTD and HRI share. Activations are `(nodes, batch, width)` throughout."""
