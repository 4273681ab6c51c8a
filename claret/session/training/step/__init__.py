"""One training step: its graph, its update and its hooks."""
