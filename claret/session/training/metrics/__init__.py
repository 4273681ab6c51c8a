"""Metrics, computed on the host."""
