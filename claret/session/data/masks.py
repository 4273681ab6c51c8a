"""Reads masks. What their pixels mean shows only in the whole set, so all are surveyed once before any is used."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from claret.errors import InputError
from claret.geometry import Array
from claret.session.data.image_files import ImageFile, Watch, check_image, open_image, unwatched, upright_size
from claret.session.training.fit.prefetch import prefetch

WHITE = 255
WIDE_WHITE = 65535

_COLOUR = 1 << 32  # sets a colour apart from every number
_MOST_COLOURS = 256
_LEAST_BLACK_AND_WHITE = 0.8  # of the pixels of masks with soft edges
_SOFT_MARGIN = 32  # of greys that count as black or white for that share
_FEWEST_SOFT_GREYS = 6
_MOST_BLENDED = 0.01  # of the pixels, for a colour that only edges have
_UPRIGHT = 1


def colour(red: Any, green: Any, blue: Any) -> Any:
    return _COLOUR | red << 16 | green << 8 | blue


def channels_of(value: int) -> tuple[int, int, int]:
    return value >> 16 & 255, value >> 8 & 255, value & 255


def is_colour(value: int) -> bool:
    return value >= _COLOUR


def is_grey(value: int) -> bool:
    return len(set(channels_of(value))) == 1


def describe_value(value: int) -> str:
    return f"#{value - _COLOUR:06x}" if is_colour(value) else str(value)


BLACK = colour(0, 0, 0)


@dataclass(frozen=True)
class Pair:
    image: ImageFile
    mask: ImageFile


@dataclass(frozen=True)
class Survey:
    """What a set of masks holds, and how to read one.

    Attributes:
        values: The numbers or the colours, each with the first mask that has it.
        colours: The colour that each value shows, if it has one.
        are_indices: Whether the numbers count classes for certain, as a palette's do.
        reads_colours: Whether a palette's colours count, rather than its indices.
        threshold: For black and white masks with other greys: the least one that is white.
        orientations: For each mask, the EXIF orientation that it takes over from its image.
        sizes: Each image's height and width.
    """

    values: dict[int, str]
    colours: dict[int, int] = field(default_factory=dict)
    are_indices: bool = False
    reads_colours: bool = False
    threshold: int | None = None
    orientations: Sequence[int] = ()
    sizes: Sequence[tuple[int, int]] = ()

    @property
    def has_colours(self) -> bool:
        return is_colour(max(self.values))

    @property
    def is_black_and_white(self) -> bool:
        return self.values.keys() | {0} == {0, WHITE}

    def read(self, pair: Pair, at: int) -> Array:
        """The values of the mask at this place in the set, upright."""
        with open_image(pair.mask) as file:
            image = _upright(file, self.orientations[at])
            values = _colours_of(image) if self.reads_colours or _is_true_colour(image) else np.asarray(image, np.int64)
        if not self.has_colours:
            values = np.where(values >= _COLOUR, values & 255, values)
        return values if self.threshold is None else (values >= self.threshold) * WHITE


@dataclass(frozen=True)
class _Contents:
    """One mask's. A grey counts as a number."""

    counts: dict[int, int]
    palette: dict[int, int]
    solid: set[int]  # the colours that fill a square of four pixels
    is_lossy: bool
    size: tuple[int, int]  # of the upright image
    orientation: int  # of the image, if the mask has none of its own
    is_turned: bool | None  # whether the mask lies as the image is stored; None if the sides do not tell


def survey_masks(pairs: Sequence[Pair], watch: Watch = unwatched) -> Survey:
    """It raises InputError for an image or a mask that is damaged, and for a pair whose sides differ."""
    counts = Counter[int]()
    sources: dict[int, str] = {}  # by value, but for the indices of palettes
    entries: dict[tuple[int, int], str] = {}  # by a palette's index and colour
    solid = set[int]()
    lossy = None
    layouts = []
    for pair, contents in zip(pairs, watch(prefetch(_inspect, pairs), len(pairs)), strict=True):
        counts.update(contents.counts)
        solid |= contents.solid
        for entry in contents.palette.items():
            entries.setdefault(entry, str(pair.mask))
        for value in () if contents.palette else contents.counts:
            sources.setdefault(value, str(pair.mask))
        lossy = lossy or (str(pair.mask) if contents.is_lossy else None)
        layouts.append((contents.size, contents.orientation, contents.is_turned))

    survey = _with_soft_edges(_join(sources, entries), counts, lossy)
    if survey.has_colours:
        _check_not_blended(survey, counts, solid)
    are_turned = {is_turned for *_, is_turned in layouts} - {None} == {True}
    orientations = [x if is_turned or (is_turned is None and are_turned) else _UPRIGHT for _, x, is_turned in layouts]
    return replace(survey, orientations=orientations, sizes=[size for size, *_ in layouts])


def _join(sources: dict[int, str], entries: dict[tuple[int, int], str]) -> Survey:
    """A palette's indices are classes, unless a program has numbered each file's colours anew to save space."""
    palette = dict(entries.keys())
    is_black_and_white = len(entries) == 2 and set(palette.values()) == {BLACK, colour(WHITE, WHITE, WHITE)}
    reads_colours = len(palette) < len(entries) or is_black_and_white or any(map(is_colour, sources))
    values = sources | {shown if reads_colours else index: file for (index, shown), file in reversed(entries.items())}
    if any(is_colour(x) and not is_grey(x) for x in values):
        values = {x if is_colour(x) else colour(x, x, x): file for x, file in values.items()}
        return Survey(dict(sorted(values.items())), {x: x for x in values}, reads_colours=True)
    values = {x & 255 if is_colour(x) else x: file for x, file in values.items()}
    colours = {x: colour(x, x, x) for x in values if 0 <= x <= WHITE} | ({} if reads_colours else palette)
    are_indices = not reads_colours and any(shown != colour(x, x, x) for x, shown in palette.items())
    return Survey(dict(sorted(values.items())), colours, are_indices, reads_colours)


def _with_soft_edges(survey: Survey, counts: Counter[int], lossy: str | None) -> Survey:
    """JPEG and smooth resizing leave greys between black and white, which are no classes."""
    values = survey.values
    top = max(values)
    is_wide = values.keys() | {0} == {0, WIDE_WHITE}
    ends = sum(count for x, count in counts.items() if x < _SOFT_MARGIN or WHITE - _SOFT_MARGIN < x <= WHITE)
    has_ends = WHITE - _SOFT_MARGIN < top <= WHITE and ends >= _LEAST_BLACK_AND_WHITE * counts.total()
    # Many classes beside a void of 255, as ADE20K has, stop well short of white.
    has_ramp = sum(0 < x < WHITE for x in values) >= _FEWEST_SOFT_GREYS
    has_ramp = has_ramp and any(WHITE - _SOFT_MARGIN < x < WHITE for x in values)
    if is_wide or (has_ends and (lossy or has_ramp) and not survey.are_indices):
        ends_only = {0: values[min(values)], WHITE: values[top]}
        threshold = (WIDE_WHITE if is_wide else WHITE) // 2 + 1
        return replace(survey, values=ends_only, colours={x: colour(x, x, x) for x in ends_only}, threshold=threshold)
    if lossy:
        raise InputError(f"the mask {lossy} is a JPEG file, which blurs classes into others; save the masks as PNG")
    return survey


def _check_not_blended(survey: Survey, counts: Counter[int], solid: set[int]) -> None:
    rare = _MOST_BLENDED * counts.total()
    blended = [x for x in survey.values if 0 < counts[x] < rare and x not in solid]
    if len(blended) > 2 or len(survey.values) > _MOST_COLOURS:
        example = (blended or list(survey.values))[-1]
        raise InputError(
            f"the masks have {len(survey.values):,} colours, such as {describe_value(example)} in "
            f"{survey.values[example]}, as if their edges were smoothed; save them with one colour for each class"
        )


def _inspect(pair: Pair) -> _Contents:
    stored, orientation = check_image(pair.image)
    size = upright_size(stored, orientation)
    with open_image(pair.mask) as file:
        is_lossy = file.format in ("JPEG", "MPO")
        has_own = file.getexif().get(ExifTags.Base.Orientation, _UPRIGHT) != _UPRIGHT
        mask = _upright(file, _UPRIGHT)
    sides = mask.height, mask.width
    fits_upright = _have_one_shape(sides, size)
    fits_stored = _have_one_shape(sides, stored) and not has_own
    if not (fits_upright or fits_stored):
        raise InputError(
            f"the mask {pair.mask} has {mask.width} x {mask.height} pixels, but its image {pair.image} has "
            f"{size[1]} x {size[0]}"
        )
    is_turned = None if fits_upright == fits_stored or has_own else fits_stored
    counts, solid = _count_values(mask, pair)
    colours = _palette_of(mask) if mask.mode == "P" else None
    palette = {} if colours is None else {index: int(colours[index]) for index in counts}
    return _Contents(counts, palette, solid, is_lossy, size, _UPRIGHT if has_own else orientation, is_turned)


def _count_values(mask: Image.Image, pair: Pair) -> tuple[dict[int, int], set[int]]:
    if mask.mode in ("L", "P"):
        return {value: count for value, count in enumerate(mask.histogram()) if count}, set()
    values = _colours_of(mask) if _is_true_colour(mask) else np.asarray(mask)
    found, counts = (x.tolist() for x in np.unique(values, return_counts=True))
    if not _is_true_colour(mask):
        if strays := [x for x in found if x % 1 != 0 or x >= _COLOUR]:
            raise InputError(f"the mask {pair.mask} has the value {strays[0]:g}, which is no number of a class")
        return dict(zip(map(int, found), counts, strict=True)), set()
    if all(map(is_grey, found)):
        return {x & 255: count for x, count in zip(found, counts, strict=True)}, set()
    if len(found) > _MOST_COLOURS:
        raise InputError(f"the mask {pair.mask} has {len(found):,} colours, but needs just one for each class")
    corner = values[:-1, :-1]
    is_solid = (corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[1:, 1:])
    return dict(zip(found, counts, strict=True)), set(np.unique(corner[is_solid]).tolist())


def _upright(file: Image.Image, orientation: int) -> Image.Image:
    if orientation != _UPRIGHT:
        file.load()
        file.getexif()[ExifTags.Base.Orientation] = orientation
    image = ImageOps.exif_transpose(file)
    return image.convert("L") if image.mode == "1" else image


def _is_true_colour(image: Image.Image) -> bool:
    return len(image.getbands()) > 1


def _colours_of(image: Image.Image) -> Array:
    """What is transparent is black."""
    if image.mode == "P":
        return np.asarray(_palette_of(image)[np.asarray(image)])
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA"), np.int64), 2, 0)
    return np.asarray(np.where(alpha, colour(red, green, blue), BLACK))


def _palette_of(image: Image.Image) -> Array:
    channels = np.zeros(3 * 256, np.int64)
    given = image.getpalette() or []
    channels[: len(given)] = given
    return np.asarray(colour(*channels.reshape(-1, 3).T))


def _have_one_shape(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Whether one is the other at another scale, to within a pixel of the smaller."""
    (height, width), (big_height, big_width) = sorted([first, second])
    return abs(height * big_width - width * big_height) <= max(big_height, big_width)
