"""The user's model: its file, its inputs and outputs, and its named weights."""
