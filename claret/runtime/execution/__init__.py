"""Runs compiled plans: binding, replay, state and shared buffers."""
