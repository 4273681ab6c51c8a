"""The tasks, each in a file of its own. `table.py` lists them."""
