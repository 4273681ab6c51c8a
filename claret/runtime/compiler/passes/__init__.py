"""The passes. `pipeline.py` puts them in order."""
