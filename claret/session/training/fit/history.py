"""The figures of each epoch."""

import csv
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from claret.errors import ClaretError, InputError
from claret.runtime.model.files import FilePath, replacing
from claret.runtime.model.formats.text_files import as_cell


class History(dict[str, list[float]]):
    """One value for each epoch, under "loss", each metric's name, and those names with "val_" in front.

    Attributes:
        before: From `claret.train` and a text model's `fit`: the held-out figures before the first step.
        after: Those of the weights that were kept.

    Example:
        >>> history = trainer.fit(x, labels, epochs=2, validation=(x, labels))
        >>> list(history)
        ['loss', 'val_loss']
    """

    before: Mapping[str, float] = MappingProxyType({})
    after: Mapping[str, float] = MappingProxyType({})

    def __repr__(self) -> str:
        rows = [["epoch", *self], *([str(at), *(f"{x:.4g}" for x in row)] for at, row in self._rows())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows) if self else "History()"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Or IPython would show it as a dict."""
        printer.text(repr(self))

    def _rows(self) -> Iterator[tuple[int, tuple[float, ...]]]:
        return enumerate(zip(*self.values(), strict=False), 1)

    def to_csv(self, path: FilePath) -> None:
        """Write a row for each epoch."""
        writer = csv.writer(text := io.StringIO())
        writer.writerow(["epoch", *map(as_cell, self)])
        writer.writerows((epoch, *values) for epoch, values in self._rows())
        with replacing(path) as file:
            file.write(text.getvalue().encode())

    def plot(self, path: FilePath | None = None) -> Any:
        """A matplotlib figure with a panel for the loss and each metric. With a path, it is also saved."""
        names = [name for name in self if not (name.startswith("val_") and name[4:] in self)] or ["loss"]
        figure = new_figure(path)
        figure.set_size_inches(4.5 * len(names), 3.5)
        for name, panel in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
            for label, key in ("training", name), ("validation", f"val_{name}"):
                if key in self:
                    panel.plot(range(1, len(self[key]) + 1), self[key], marker=".", label=label)
            panel.set_title(name, parse_math=False)
            panel.set_xlabel("epoch")
            panel.locator_params(axis="x", integer=True)
            if f"val_{name}" in self:
                panel.legend()
        if path is not None:
            with replacing(path) as file:
                figure.savefig(file, format=Path(path).suffix[1:].lower())
        return figure


def new_figure(path: FilePath | None) -> Any:
    """Fails if a plot could not be saved under this name."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ClaretError("plots need matplotlib: run `pip install matplotlib`") from error
    figure = Figure(layout="constrained")
    if path is not None and Path(path).suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise InputError(f"cannot tell an image format from the name {path}: end it in .png, .svg or .pdf")
    return figure
