"""Edits of a model's graph and weights."""
