"""Finds out what a file does not state: the roles of its tensors, its ties and its layers."""
