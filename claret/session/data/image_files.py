"""Finds and opens image files."""

import functools
import io
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from PIL import ExifTags, Image, UnidentifiedImageError

from claret.errors import InputError

# Pillow only identifies these, or hands them to another program.
_NOT_DECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
# Their first bytes identify them beyond doubt, so they are found under any name.
_COMMON = ["PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF"]
_OPEN_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
_TURNS_SIDES = range(5, 9)  # EXIF's orientations


@dataclass(frozen=True)
class EmbeddedImage:
    """An image file that a table's cell holds."""

    place: str
    contents: bytes = field(repr=False)
    suffix = ""

    def __str__(self) -> str:
        return self.place

    def open(self, mode: str) -> BinaryIO:
        return io.BytesIO(self.contents)


ImageFile = Path | EmbeddedImage
Watch = Callable[[Iterable[Any], int], Iterable[Any]]  # shows the progress through so many items


def unwatched(items: Iterable[Any], count: int) -> Iterable[Any]:
    return items


def has_image_suffix(path: PurePath) -> bool:
    return path.suffix.lower() in _formats_by_suffix()


def find_images(folder: Path) -> tuple[list[Path], int]:
    """The images at any depth and through links, in a fixed order; and how many other files there are."""
    files = list(_walk(folder))
    images = sorted(filter(_is_image, files))
    return images, len(files) - len(images)


def folders_with_images(folder: Path) -> list[Path]:
    """The sub-folders that hold an image at any depth."""
    _, names, _ = next(os.walk(folder, onerror=_raise_unreadable))
    return [folder / x for x in sorted(names) if not is_hidden(x) and holds_images(folder / x)]


def holds_images(folder: Path) -> bool:
    return any(map(_is_image, _walk(folder)))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


@contextmanager
def open_image(path: ImageFile) -> Iterator[Any]:
    """Reads only the image's header. Its format need not be the one that its name says."""
    named = _formats_by_suffix().get(path.suffix.lower())
    formats = [*_COMMON, *filter(None, [named]), *{"AVIF"}.intersection(Image.OPEN)]
    try:
        # Given a name, Pillow maps an uncompressed TIFF, and then scrambles one that is turned.
        with path.open("rb") as file, Image.open(file, formats=formats) as image:
            yield image
    except UnidentifiedImageError as error:
        raise InputError(
            f"cannot read the image {path}: Pillow does not know its format or its pixels' type"
        ) from error
    except _OPEN_ERRORS as error:
        raise InputError(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from error


def check_image(path: ImageFile, decodes: bool = True) -> tuple[tuple[int, int], int]:
    """Its height and width as it is stored, and its EXIF orientation. Only decoding shows that a file is cut short."""
    with open_image(path) as image:
        width, height = image.size
        if image.format == "TIFF":  # which Pillow turns as it loads it
            image.load()
            width, height = image.size
        elif decodes:
            image.draft(None, (1, 1))
            image.load()
        return (height, width), image.getexif().get(ExifTags.Base.Orientation, 1)


def upright_size(stored: tuple[int, int], orientation: int) -> tuple[int, int]:
    return (stored[1], stored[0]) if orientation in _TURNS_SIDES else stored


@functools.cache
def _formats_by_suffix() -> dict[str, str]:
    """Pillow's formats, with those of any plugin that the user has registered, such as for HEIC."""
    known = Image.registered_extensions().items()
    formats = {suffix: "JPEG" if name == "MPO" else name for suffix, name in known}
    return {suffix: name for suffix, name in formats.items() if name in Image.OPEN and name not in _NOT_DECODED}


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, onerror=_raise_unreadable, followlinks=True):
        here = Path(parent)
        above = {x.resolve() for x in (here, *here.parents)}  # a link to one of these would never end
        folders[:] = [name for name in folders if not is_hidden(name) and (here / name).resolve() not in above]
        yield from (here / name for name in names)


def _is_image(path: Path) -> bool:
    if is_hidden(path.name):
        return False
    if has_image_suffix(path):
        return True
    if not path.is_file():
        return False
    try:
        Image.open(path, formats=_COMMON).close()
    except _OPEN_ERRORS:
        return False
    return True


def _raise_unreadable(error: OSError) -> None:
    raise InputError(f"cannot read {error.filename}: {error.strerror}")
