"""ImageSet: the images of one split, with their labels. None is opened until it is used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from claret.geometry import Array
from claret.session.data.image_files import ImageFile
from claret.session.data.row import Row

_Item = TypeVar("_Item")


class LazyList(Sequence[_Item]):
    """Items that are made at each use, from their places."""

    def __init__(self, count: int, make: Callable[[int], _Item]) -> None:
        self._places = range(count)
        self._make = make

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        at = self._places[index]
        return list(map(self._make, at)) if isinstance(at, range) else self._make(at)


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images, with what labels them: the names of their folders, their masks, or a table's rows.

    Attributes:
        split: Its kind, if the data has splits.
        skipped: How many files are no images of a class.
        folders: Where a file may name the masks' classes.
        rows: With its name in place of each embedded image.
        label_columns: Those of the rows.
    """

    images: Sequence[ImageFile]
    names: Sequence[str]
    split: str | None = None
    labels: Array | None = None
    skipped: int = 0
    masks: Sequence[ImageFile] = ()
    folders: Sequence[Path] = ()
    rows: Sequence[Row] = ()
    label_columns: Sequence[str] = ()
