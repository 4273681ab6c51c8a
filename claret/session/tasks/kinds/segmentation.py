"""Segmentation: a network gives each pixel of an image a class."""

import base64
import functools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.payloads import Fetched
from claret.session.data import loading
from claret.session.data.class_files import find_class_file, read_classes
from claret.session.data.dataset import Dataset
from claret.session.data.image_files import ImageFile, check_image, upright_size
from claret.session.data.image_set import ImageSet, LazyList
from claret.session.data.images import Preparation
from claret.session.data.mask_dataset import MaskDataset, translate
from claret.session.data.mask_legend import Legend, legend_of, segments
from claret.session.data.masks import WHITE, Pair, Survey, survey_masks
from claret.session.data.spool import Spool
from claret.session.tasks import overlays
from claret.session.tasks.job_data import describe_skipped
from claret.session.tasks.kinds.task import Answers, Task, Training
from claret.session.tasks.labels.mask_classes import choose_legend
from claret.session.tasks.labels.reading import IGNORED
from claret.session.tasks.partial_answers import CHECKSUM
from claret.session.tasks.pipelines.network import Network
from claret.session.tasks.pipelines.segmenter import Segmenter
from claret.session.tasks.progress import track
from claret.session.tasks.run_settings import hash_contents
from claret.session.training.fit.batches import CLASSES, IMAGE, MASKS
from claret.session.training.losses import standard as losses
from claret.session.training.losses.pixelwise import Pixelwise
from claret.session.training.metrics.pixels import IoU, PixelAccuracy, classify_pixels

_MOST_CLASSES_SHOWN = 5


class Segmentation(Task):
    NAME = "segmentation"
    NEEDS = "a network for images, and a folder with images/ and masks/ or an .npz of masks; or, to run, images"
    DEFAULTS: ClassVar = {"batch_size": 8}
    GIVES_FILES = "id2label.json", "masks", "overlays"

    pipeline: Network

    def is_suitable(self) -> bool:
        if not isinstance(self.pipeline, Network):
            return False
        if not self.data.is_labelled:
            return (self.is_asked or segments(self.pipeline.model)) and bool(self.data.images)
        if self.data.images:
            return bool(self.data.images.masks)
        return self._array_masks(self.data.samples) is not None

    def prepare(self, loss: losses.Loss | None) -> Training:
        loss = loss.loss if isinstance(loss, Pixelwise) else loss
        if losses.predicts(loss) == "number":
            raise InputError("masks hold classes, so --loss must be cross-entropy, or bce-with-logits for one channel")
        return self._prepare_files(self.data.images, loss) if self.data.images else self._prepare_arrays(loss)

    def answer(self) -> Answers:
        found = self.data.images
        assert found
        segmenter = Segmenter(self.pipeline, self.options)
        head = segmenter.find_head()
        if not head.channels:
            raise InputError("the model has no head for masks; train it first")
        legend = legend_of(self.pipeline.model, head.channels)
        sizes = [upright_size(*check_image(file, decodes=False)) for file in found.images]
        masks, shares = self._segment(segmenter, sizes, legend)

        @functools.cache
        def logits() -> Array:
            if len(set(map(segmenter.size_for, sizes))) > 1:
                raise InputError("the images have several sizes, so their outputs make no array; give --image-size")
            return np.stack(list(segmenter.run(found.images, segmenter.preparations_for(sizes))))

        return Answers(
            outputs=Fetched({head.output: logits}),
            columns={"classes": shares},
            lines=map(_describe, shares),
            rows=[row.fields for row in found.rows],
            names=found.names,
            files=_draw(found.images, masks, segmenter.preparation, legend),
            notes=describe_skipped(found),
        )

    def _segment(
        self, segmenter: Segmenter, sizes: Sequence[tuple[int, int]], legend: Legend
    ) -> tuple[Sequence[bytes], list[dict[str, float]]]:
        """Each image's mask as a PNG file, and its classes' shares. Those of a run that was stopped are taken over."""
        found = self.data.images
        assert found
        head = segmenter.find_head()
        partial = self.data.partial_answers
        rows = [{"file": name} for name in found.names]
        for row, image in zip(rows, found.images, strict=True) if partial.path else ():
            row[CHECKSUM] = hash_contents(image if isinstance(image, Path) else image.contents)
        earlier = partial.restore(rows, ["classes", "mask"])
        places = [at for at in range(len(rows)) if at not in earlier]
        images = LazyList(len(places), lambda at: found.images[places[at]])
        scores = segmenter.run(images, segmenter.preparations_for([sizes[at] for at in places]))

        def segment(at: int) -> dict[str, Any]:
            if not np.isfinite(each := next(scores)).all():
                raise InputError(f"the model's scores for {found.names[at]} are NaN or infinite")
            mask = classify_pixels(each, sizes[at], head.axis, 0.5 if head.ends_in_sigmoid else 0)
            png = overlays.encode_mask(mask, legend.classes)
            result = {"classes": _shares_of(mask, legend), "mask": base64.b64encode(png).decode()}
            partial.add([(rows[at], result)])
            return result

        masks = Spool[bytes]()
        shares = []
        for at in track(range(len(rows)), len(rows), "segmenting", self.options.progress):
            result = earlier.pop(at, None) or segment(at)
            masks.append(base64.b64decode(result["mask"]))
            shares.append(result["classes"])
        return masks, shares

    def _prepare_files(self, first: ImageSet, loss: losses.Loss | None) -> Training:
        """Both splits are surveyed together, so that a value means the same class in each."""
        held_out = self.data.held_out_images
        if (held_out or self.options.validation_data) and not (held_out and held_out.masks):
            raise InputError(f"{self.options.validation_data or 'the validation split'} has no images with masks")
        count = len(first.images)

        def pair_at(at: int) -> Pair:
            part, place = (held_out, at - count) if held_out and at >= count else (first, at)
            return Pair(part.images[place], part.masks[place])

        names = [*first.names, *(held_out.names if held_out else ())]
        pairs = LazyList(len(names), pair_at)
        segmenter = Segmenter(self.pipeline, self.options)
        head = segmenter.find_head()
        survey = survey_masks(pairs, self.data.watch_images)
        if self.data.is_evaluated:
            preparations = segmenter.preparations_for(survey.sizes)
            if any(x != preparations[0] for x in preparations):
                self.options.batch_size = 1
        else:
            preparations = [segmenter.preparation_for_all(survey.sizes[:count])] * len(pairs)
        class_file = find_class_file(first.folders)
        self.data.check_spared(class_file)
        result, legend = self._fit_model(segmenter, survey, class_file, loss, prefers_one_channel=head.channels == 1)

        augmentation = self.data.augmentation
        images = LazyList(len(pairs), lambda at: pairs[at].image)
        plain = loading.image_dataset(images, names, result.model, preparations.__getitem__, augmentation)
        assert isinstance(result.loss, Pixelwise)
        everything = MaskDataset(
            **vars(plain),
            pairs=pairs,
            survey=survey,
            size_of=lambda row: preparations[row].resized_sides(*survey.sizes[row]),
            to_classes=functools.partial(translate, classes=legend.outputs_for(survey), void=result.loss.ignore_index),
            augmentation=augmentation,
        )
        everything.metadata = {IMAGE: json.dumps(asdict(preparations[0]))}
        data, rest = (replace(everything, rows=rows) for rows in np.split(everything.rows, [count]))
        notes = [*result.notes, f"images are resized whole, to {preparations[0].width} x {preparations[0].height}"]
        model = result.model.with_metadata(everything.metadata)
        return replace(result, model=model, data=data, held_out=rest if held_out else None, notes=notes)

    def _prepare_arrays(self, loss: losses.Loss | None) -> Training:
        parts = [x for x in (self.data.samples, self.data.held_out_samples) if x is not None]
        masks = [x for x in map(self._array_masks, parts) if x is not None]
        if len(masks) < len(parts):
            raise InputError(
                "the labels of the validation data are no masks of whole numbers, as those for training are"
            )
        values = np.unique(np.concatenate([np.unique(x) for x in masks])).astype(int).tolist()
        survey = Survey(dict.fromkeys(values, f"in {self.data.source}"), are_indices=True)
        segmenter = Segmenter(self.pipeline, self.options, self.data)
        has_channel = np.asarray(parts[0].labels).ndim > masks[0].ndim
        result, legend = self._fit_model(
            segmenter, survey, None, loss, has_channel or segmenter.find_head().channels == 1
        )
        assert isinstance(result.loss, Pixelwise)
        void = result.loss.ignore_index
        data, *held_out = (
            replace(part, labels=np.stack([translate(mask, legend.outputs_for(survey), void) for mask in own]))
            for part, own in zip(parts, masks, strict=True)
        )
        model = result.model.with_metadata(data.metadata)
        return replace(result, model=model, data=data, held_out=held_out[0] if held_out else None)

    def _array_masks(self, samples: Dataset) -> Array | None:
        """The labels without their axis of one channel, if they are masks for the model's output."""
        labels = samples.labels
        loss = self.options.loss
        assert not isinstance(loss, str)
        if labels is None or labels.ndim < 3 or labels.dtype.kind not in "biuf":
            return None
        shape = self.pipeline.output_shape(self.data)
        if len(shape) < 4 or (loss and loss.predicts not in ("class", "binary")) or (labels % 1).any():
            return None
        if labels.ndim == len(shape) and 1 in (labels.shape[1], labels.shape[-1]):
            labels = labels[:, 0] if labels.shape[1] == 1 else labels[..., 0]
        if labels.ndim != len(shape) - 1:
            return None
        head = Segmenter(self.pipeline, self.options, self.data).find_head()
        are_numbers = head.channels == 1 and not (loss or self.is_asked) and not np.isin(labels, (0, 1, WHITE)).all()
        return None if are_numbers or not head.channels else labels

    def _fit_model(
        self, segmenter: Segmenter, survey: Survey, class_file: Path | None, loss: losses.Loss | None,
        prefers_one_channel: bool,
    ) -> tuple[Training, Legend]:  # fmt: skip
        """All but the data."""
        model = self.pipeline.model
        head = segmenter.find_head()
        if not head.channels and self.data.is_evaluated:
            raise InputError("the model has no head for masks; train it first")
        own = legend_of(model, head.channels)
        if isinstance(loss, losses.NLL) and loss.ignore_index == WHITE and survey.is_black_and_white:
            own = replace(own, void=[*own.void, WHITE])
        listed = read_classes(class_file, self.options.encoding) if class_file else []
        asks = self.data if head.channels else replace(self.data, options=replace(self.options, replace_head=True))
        legend, is_new = choose_legend(survey, listed, class_file, own, asks)
        is_binary = losses.predicts(loss) == "binary" or (not loss and prefers_one_channel)
        channels = head.channels if not is_new else 1 if is_binary and len(legend) == 2 else len(legend)
        if loss and loss.predicts and (channels == 1) != (loss.predicts == "binary"):
            suited = "bce-with-logits" if channels == 1 else "cross-entropy"
            advice = ", or --replace-head" if len(legend) == 2 else ""
            raise InputError(f"an output of {channels} channel(s) needs --loss {suited}{advice}")
        loss = loss or (losses.CrossEntropy() if channels > 1 else losses.BCEWithLogits())
        fresh = list[str]()
        notes = _describe_reading(survey, legend, class_file)
        if is_new:
            model, fresh = segmenter.with_head(channels, loss)
            if dropped := [
                x.name for x in self.pipeline.model.outputs if x.name not in (y.name for y in model.outputs)
            ]:
                notes.append(f"left out the output(s) {', '.join(dropped)}, which belong to the old head")
        if type(loss) is losses.BCEWithLogits and loss.pos_weight is None and head.ends_in_sigmoid:
            loss = losses.BinaryCrossEntropy(loss.weight, reduction=loss.reduction)
        void = WHITE if len(legend) <= WHITE else IGNORED
        whole = Pixelwise(loss, axis=head.axis, ignore_index=void, reduction=loss.reduction, output=segmenter.output)
        model = model.with_metadata({CLASSES: json.dumps(legend.names), MASKS: legend.to_json()})
        nothing = Dataset(dict, np.arange(0))
        return Training(model, nothing, None, whole, [IoU(), PixelAccuracy()], fresh, notes, legend.names), legend


def _describe_reading(survey: Survey, legend: Legend, class_file: Path | None) -> list[str]:
    notes = [f"read the classes in {class_file}"] if class_file else []
    outputs = legend.outputs_for(survey)
    if survey.is_black_and_white and WHITE in outputs:
        notes.append(f"the masks are black and white, so {WHITE} counts as {outputs[WHITE]}")
    elif WHITE in survey.values and WHITE not in outputs:
        notes.append(f"pixels with the label {WHITE} do not count")
    if 0 in survey.values and 0 not in outputs:
        notes.append(
            "pixels with the label 0 do not count, as the model's settings say; name 0 in classes.txt to learn it"
        )
    return notes


def _shares_of(mask: Array, legend: Legend) -> dict[str, float]:
    """Each class's share of the pixels, from the largest."""
    counts = np.bincount(mask.ravel())
    shares: dict[str, float] = {}
    for at in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]:
        name = legend.classes[at].name
        shares[name] = round(shares.get(name, 0) + float(counts[at] / mask.size), 6)
    return shares


def _describe(shares: dict[str, float]) -> str:
    shown = [f"{name} ({share:.1%})" for name, share in shares.items()]
    return ", ".join(shown[:_MOST_CLASSES_SHOWN]) + (", ..." if shown[_MOST_CLASSES_SHOWN:] else "")


def _draw(
    images: Sequence[ImageFile], masks: Sequence[bytes], preparation: Preparation, legend: Legend
) -> Iterator[tuple[str, bytes]]:
    """The files of the output folder. It can be read again as a set of masks, with its classes."""
    unresized = replace(preparation, height=None, width=None, resize="none", channels=3)
    yield "id2label.json", json.dumps(dict(enumerate(legend.names)), ensure_ascii=False, indent=1).encode()
    for stem, image, mask in zip(_output_stems(images), images, masks, strict=True):
        yield f"masks/{stem}.png", mask
        overlay = overlays.encode_overlay(unresized.read(image), overlays.decode_mask(mask), legend.classes)
        yield f"overlays/{stem}.jpg", overlay


def _output_stems(images: Sequence[ImageFile]) -> list[str]:
    """Their paths below the folder that they share. Suffixes stay where they must, and embedded images get numbers."""
    paths = [Path(os.path.abspath(x)) for x in images if isinstance(x, Path)]
    if len(paths) == len(images):
        root = os.path.commonpath([x.parent for x in paths])
        places = [x.relative_to(root) for x in paths]
        for stems in [x.with_suffix("").as_posix() for x in places], [x.as_posix() for x in places]:
            if len({stem.casefold() for stem in stems}) == len(stems):
                return stems
    return [f"{at:0{len(str(len(images)))}}" for at in range(1, len(images) + 1)]
