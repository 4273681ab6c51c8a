"""Finds the images of a folder that is published for segmentation, and the mask of each."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from claret.errors import InputError
from claret.runtime.model.formats.text_files import name_key
from claret.session.data.image_files import find_images, has_image_suffix, holds_images, is_hidden
from claret.session.data.splits import split_in, split_kind, words_in

IMAGE_WORDS = {"image", "images", "img", "imgs"}
MASK_WORDS = {
    "mask", "masks", "label", "labels", "annotation", "annotations", "ann", "seg", "segmentation", "segmentations",
    "gt", "groundtruth", "ground", "truth", "trimap", "trimaps",
}  # fmt: skip
# They tell an image from its mask in the names of well-known data sets, such as CamVid's x_L.png.
_AFFIXES = IMAGE_WORDS | MASK_WORDS | {"l", "m", "sat", "rgb", "lab", "ids"}


@dataclass(frozen=True)
class MaskFolder:
    """The two folders of one split."""

    images: Path
    masks: Path

    def pair_up(self) -> tuple[list[Path], list[Path]]:
        """The images, and the mask of each. It has the same name, but for the suffix, case and words like "mask"."""
        images = find_images(self.images)[0]
        masks = find_images(self.masks)[0]
        found: dict[Path, Path] = {}
        for key in _path_key, _stem_key, _bare_key:
            taken = set(found.values())
            open_images = _group([x for x in images if x not in found], self.images, key)
            open_masks = _group([x for x in masks if x not in taken], self.masks, key)
            for name in (name for name in open_images if name in open_masks):
                for alike in open_images[name], open_masks[name]:
                    if len(alike) > 1:
                        raise InputError(f"{alike[0]} and {alike[1]} have one name, but each image needs one mask")
                found[open_images[name][0]] = open_masks[name][0]
        _check_none_left([x for x in images if x not in found], f"mask of its name in {self.masks}")
        _check_none_left(sorted(set(masks) - set(found.values())), f"image of its name in {self.images}")
        return images, [found[image] for image in images]


def find_mask_folders(root: Path) -> dict[str | None, MaskFolder]:
    """By split: images/ and masks/, within train/, above it, or as train_images/. Empty for any other data."""
    folders = defaultdict[tuple[str | None, str | None], list[Path]](list)
    for folder in _named_folders(root, depth=2) if root.is_dir() else ():
        place = folder.relative_to(root)
        folders[split_in(place), role_of(place)].append(folder)
    found = {}
    for (split, role), named in folders.items():
        if role != "masks" or not (masks := list(filter(holds_images, named))):
            continue
        images = folders.get((split, "images")) or folders.get((split, None), [])
        if images := [x for x in images if x not in masks[0].parents and holds_images(x)]:
            found[split] = MaskFolder(_only(images, "images"), _only(masks, "masks"))
    whole = found.get(None)
    if whole and any(split and whole.masks in x.masks.parents for split, x in found.items()):
        del found[None]
    return found


def _named_folders(folder: Path, depth: int) -> Iterator[Path]:
    """Those whose names say only what they hold, and for which split."""
    for child in sorted(folder.iterdir()) if depth else ():
        words = words_in(child.name)
        is_named = words and all(word in IMAGE_WORDS | MASK_WORDS or split_kind(word) for word in words)
        if is_named and not is_hidden(child.name) and child.is_dir():
            yield child
            yield from _named_folders(child, depth - 1)


def role_of(place: PurePath) -> str | None:
    """What the names of these folders say that they hold: "images", "masks", or neither."""
    words = set(words_in(str(place)))
    return "masks" if words & MASK_WORDS else "images" if words & IMAGE_WORDS else None


def _only(folders: Sequence[Path], role: str) -> Path:
    outer = [x for x in folders if set(folders).isdisjoint(x.parents)]
    outer = [x for x in outer if role in map(name_key, x.parts[-2:])] or outer
    if len(outer) > 1:
        raise InputError(f"both {outer[0]} and {outer[1]} may hold the {role}; move one of them away")
    return outer[0]


def _group(files: Sequence[Path], root: Path, key: Callable[[Path], Hashable]) -> dict[Hashable, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[key(file.relative_to(root))].append(file)
    return groups


def _path_key(place: Path) -> Hashable:
    return name_key(str(place.parent)), _stem_key(place)


def _stem_key(place: Path) -> str:
    """A mask may keep its image's suffix, as x.jpg.png does."""
    stem = Path(place.stem)
    return name_key(stem.stem if has_image_suffix(stem) else place.stem)


def _bare_key(place: Path) -> Hashable:
    words = words_in(f"{place.parent}/{_stem_key(place)}")
    return tuple(word for word in words if word not in _AFFIXES)


def _check_none_left(files: Sequence[Path], lack: str) -> None:
    if files:
        others = f", and neither have {len(files) - 1:,} other file(s)" if files[1:] else ""
        raise InputError(f"{files[0]} has no {lack}{others}")
