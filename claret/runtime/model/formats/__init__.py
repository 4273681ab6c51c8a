"""Each file format, read into and written from a skeleton with its payloads."""
