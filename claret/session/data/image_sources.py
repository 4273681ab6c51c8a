"""Finds the images of one split, in any layout: folders of classes, folders of images and masks, or a table."""

import math
from pathlib import Path, PurePath

import numpy as np

from claret.errors import InputError, warn
from claret.geometry import Array
from claret.runtime.model.model import Model
from claret.session.data import image_files
from claret.session.data.image_input import takes_images
from claret.session.data.image_set import ImageSet
from claret.session.data.image_tables import ImageTables, find_image_tables
from claret.session.data.mask_folders import MaskFolder, find_mask_folders, role_of
from claret.session.data.row import Columns
from claret.session.data.splits import find_class_folder, split_in, split_kind


class ImageSource:
    """A file or a folder, which is true if it holds or lists images.

    Args:
        label: The columns of labels, if the user names them.
    """

    def __init__(
        self, path: Path, model: Model, labelled: bool, label: str | None, columns: Columns, encoding: str | None
    ) -> None:
        self._path = path
        self._labelled = labelled
        self._label = label
        self._mask_folders = find_mask_folders(path)
        self._tables: ImageTables | None = None
        if not self._mask_folders and takes_images(model):
            tables = find_image_tables(path, encoding, columns, labelled, bool(label))
            self._tables = tables if tables and not _holds_pixels(tables, model) else None

    def __bool__(self) -> bool:
        if self._mask_folders or self._tables:
            return True
        return image_files.holds_images(self._path) if self._path.is_dir() else image_files.has_image_suffix(self._path)

    @property
    def table_files(self) -> list[Path]:
        """Those that list the images, of all splits."""
        return [file for files in self._tables.files.values() for file in files] if self._tables else []

    def read(self, *kinds: str) -> ImageSet | None:
        """The first of these splits that there is, with labels if they are needed. Data without splits is "train"."""
        if self._mask_folders and not self._labelled:
            return next(filter(None, map(self._list_unmasked, kinds)), None)
        if self._mask_folders:
            by_kind = {kind or "train": folder for kind, folder in self._mask_folders.items()}
            kind = next((kind for kind in kinds if kind in by_kind), None)
            return self._read_mask_folder(by_kind[kind], kind) if kind else None
        if tables := self._tables:
            return next(filter(None, (tables.read_split(kind, self._labelled, self._label) for kind in kinds)), None)
        if not self._labelled:
            folders = image_files.folders_with_images(self._path) if self._path.is_dir() else []
            named = [(kind, x) for kind in kinds for x in folders if split_kind(x.name) == kind]
            return _list_files(named[0][1], named[0][0]) if named else None
        if not (folder := find_class_folder(self._path, kinds)):
            return None
        return _read_classes(folder, None if folder == self._path else split_kind(folder.name))

    def read_any(self, *kinds: str) -> ImageSet:
        """As `read`, but data that has only another split gives that. Images to answer are taken from all splits."""
        if not self._labelled and not (self._tables and self._tables.are_embedded):
            if self._tables:
                return self._tables.read_all()
            return self._list_unmasked(None) or _list_files(self._path, None)
        if found := self.read(*dict.fromkeys([*kinds, "validation", "test"])):
            return found
        raise InputError(f"{self._path} lists images, but no labels for them")

    def _list_unmasked(self, kind: str | None) -> ImageSet | None:
        """The images beside folders of masks. A test split often has no masks of its own."""
        if not self._mask_folders:
            return None
        places = (file.relative_to(self._path) for file in image_files.find_images(self._path)[0])
        images = (x for x in places if role_of(PurePath(*x.parent.parts[:2])) != "masks")
        files = [self._path / x for x in images if kind in (None, split_in(x.parent))]
        return ImageSet(files, list(map(str, files)), kind) if files else None

    def _read_mask_folder(self, folder: MaskFolder, kind: str) -> ImageSet:
        split = None if list(self._mask_folders) == [None] else kind
        images, masks = folder.pair_up()
        whole = self._path.resolve()
        above = [whole.parent] if split_in(PurePath(whole.name)) else []
        folders = [folder.masks, folder.masks.parent, folder.images, self._path, *above]
        return ImageSet(images, list(map(str, images)), split, masks=masks, folders=folders)


def _holds_pixels(tables: ImageTables, model: Model) -> bool:
    """Whether the columns are the input itself, as in a table of digits or of sequences that has an ID."""
    extents = (model.inputs[0].shape or ())[1:]
    sizes = [extent for extent in extents if isinstance(extent, int)]
    if tables.names_files:
        return False
    return len(extents) < 3 or (len(sizes) == len(extents) and len(tables.first.fields) >= math.prod(sizes))


def _list_files(path: Path, split: str | None) -> ImageSet:
    files, skipped = image_files.find_images(path) if path.is_dir() else ([path], 0)
    if not files:
        raise InputError(f"{path} holds no images")
    labels = _folder_labels([file.relative_to(path).parts[:-1] for file in files])
    return ImageSet(files, list(map(str, files)), split, labels, skipped)


def _read_classes(folder: Path, split: str | None) -> ImageSet:
    everything, skipped = image_files.find_images(folder) if folder.is_dir() else ([], 0)
    if not (files := [file for file in everything if file.parent != folder]):
        raise InputError(f"{folder} holds no images in sub-folders, one for each class")
    labels = np.array([file.relative_to(folder).parts[0] for file in files])
    _warn_of_empty_classes(folder, set(labels.tolist()))
    return ImageSet(files, list(map(str, files)), split, labels, skipped + len(everything) - len(files))


def _folder_labels(folders: list[tuple[str, ...]]) -> Array | None:
    """Each image's class, from the folders above it; None unless all have one."""
    if all(names and split_kind(names[0]) for names in folders):
        folders = [names[1:] for names in folders]
    return np.array([names[0] for names in folders]) if all(folders) else None


def _warn_of_empty_classes(folder: Path, classes: set[str]) -> None:
    """A link whose target is gone may have been a class too."""
    folders = (x.name for x in folder.iterdir() if x.is_dir() or not x.exists())
    if empty := sorted(name for name in folders if name not in classes and not image_files.is_hidden(name)):
        warn(f"these folders in {folder} hold no image that Pillow can read, so they are no classes: {empty}")
