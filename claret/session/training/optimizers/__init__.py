"""Optimizers, and their groups of weights."""
