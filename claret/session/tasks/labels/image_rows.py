"""The labels of images that a table lists."""

import functools
from collections.abc import Sequence

from claret.session.data.classes import class_key
from claret.session.data.row import Row
from claret.session.tasks.labels.reading import RowLabels, split_cell


class ImageLabels(RowLabels):
    """They are written as those of texts are, and mean what those of a network's table do."""

    are_arrays = True

    def __init__(self, rows: Sequence[Row], columns: Sequence[str]) -> None:
        super().__init__(rows, columns)
        self.are_indices = self.table is not None

    @functools.cached_property
    def word_list(self) -> str | None:
        """A cell like "haze road", if the cells seem to be several labels with spaces between them, as on Kaggle."""
        cells = dict.fromkeys(class_key(row[0]) for row in self.items if row and not self.are_lists)
        if any(len(split_cell(cell)) > 1 for cell in cells):
            return None
        words = {word for cell in cells for word in cell.split()}
        are_combined = len(words) < len(cells) or all(word.isdigit() for word in words)
        return next((x for x in cells if " " in x and (are_combined or set(x.split()) <= cells.keys())), None)

    def sets(self, known: Sequence[str] = ()) -> list[list[str]]:
        rows = super().sets(known)
        if self.are_lists or not (known or self.word_list):
            return rows
        keys = set(map(class_key, known))
        return [row[0].split() if len(row) == 1 and class_key(row[0]) not in keys else row for row in rows]
