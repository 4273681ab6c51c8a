"""Families of networks, written in `nn` with the names that their checkpoints have."""
