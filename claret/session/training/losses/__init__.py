"""Losses, and how labels line up with outputs."""
