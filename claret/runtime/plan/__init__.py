"""Compiles a graph to a flat list of steps over planned memory, and replays it."""
