"""Data sets for `fit` and `evaluate`, read as the command line reads them."""

from claret.session.data.readers import ImageFolder, Table

__all__ = ["ImageFolder", "Table"]
