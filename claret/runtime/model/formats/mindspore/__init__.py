"""Reads MindSpore Lite's .ms files, of the format MSL2."""
