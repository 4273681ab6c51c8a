"""Generating text: the decoder, its loop and its settings."""
