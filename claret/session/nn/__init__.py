"""A small builder of models: `claret.nn`."""
