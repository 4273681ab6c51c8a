"""Report: the figures of an evaluation, and their tables."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

BY_CLASS = "classes"

_MOST_CLASSES_SHOWN = 50


class Report(dict[str, Any]):
    """The figures of `claret.evaluate`, as its JSON file holds them. It prints as a table.

    It has the `task`, the number of `samples`, the `loss` and the task's metrics. Where there are classes, `classes`
    has the figures of each.

    Example:
        >>> report = claret.evaluate("model.onnx", "data.npz")
        >>> list(report)
        ['task', 'samples', 'loss', 'accuracy', 'f1', 'classes']
    """

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Or IPython would show it as a dict."""
        printer.text(repr(self))

    def lines(self) -> Iterator[str]:
        """The lines of its tables."""
        yield from align([name, format_figure(name, x)] for name, x in self.items() if name != BY_CLASS)
        if not (classes := self.get(BY_CLASS)):
            return
        shown = list(classes.items())[:_MOST_CLASSES_SHOWN]
        rows = [[label, *(format_figure(name, x) for name, x in own.items())] for label, own in shown]
        yield ""
        yield from align([["class", *shown[0][1]], *rows])
        if len(shown) < len(classes):
            yield f"and {len(classes) - len(shown):,} more, which --output writes"


def compare(before: Mapping[str, float], after: Mapping[str, float], has_new_head: bool) -> Iterator[str]:
    """The lines of a table of the held-out figures before and after training."""
    rows = [
        [name, format_figure(name, before.get(name, math.nan)), format_figure(name, x)] for name, x in after.items()
    ]
    return align([["held out", "before (new head)" if has_new_head else "before", "after"], *rows])


def format_figure(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return f"{value:,}" if isinstance(value, int) else str(value)
    if math.isnan(value):
        return "-"
    return f"{value:.1%}" if name.endswith("accuracy") else f"{value:,.0f}" if 1e3 <= value < 1e15 else f"{value:#.4g}"


def align(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """The first column stands to the left, and the others to the right."""
    table = list(rows)
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    for name, *cells in table:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, others)])
