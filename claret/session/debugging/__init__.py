"""Comparing devices, tuning and timing."""
