"""A text encoder's graph, inputs and settings."""
