"""Serving many requests, and preparing a file for that."""
