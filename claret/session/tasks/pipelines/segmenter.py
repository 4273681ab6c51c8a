"""A network as segmentation sees it: the size of its images, and the output that has a score for each pixel."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from claret.errors import ClaretError, InputError
from claret.geometry import Array, Shape
from claret.runtime.model.model import Model
from claret.session.architectures import new_head
from claret.session.data import loading
from claret.session.data.image_files import ImageFile
from claret.session.data.image_settings import choose_whole_preparation
from claret.session.data.images import Preparation
from claret.session.serving import batching
from claret.session.tasks.job_data import JobData
from claret.session.tasks.options import TrainOptions
from claret.session.tasks.pipelines.network import Network
from claret.session.training.fit.prefetch import prefetch
from claret.session.training.losses.standard import Loss

_CLASS_ENDING = "ForSemanticSegmentation"
# In pixels, where no setting gives a size.
_LONGEST_IN_TRAINING = 512
_LONGEST = 2048
_TRIAL_SIDES = 64, 96
_LARGEST_STEP = 32


@dataclass(frozen=True)
class PixelHead:
    """The output that scores the pixels.

    Attributes:
        channels: 0 for a backbone, which has no head yet.
        axis: That of the channels, 1 or -1.
    """

    output: str
    channels: int
    axis: int = 1
    ends_in_sigmoid: bool = False


class Segmenter:
    """With `arrays`, the inputs are those of that data, and need no preparation."""

    def __init__(self, network: Network, options: TrainOptions, arrays: JobData | None = None) -> None:
        self._network = network
        self._options = options
        self._arrays = arrays
        self._head: PixelHead | None = None

    @property
    def output(self) -> str:
        return self._network.output.name

    @functools.cached_property
    def preparation(self) -> Preparation:
        """It has no size where that depends on the image."""
        options = self._options
        loading.check_one_input(self._network.model)
        return choose_whole_preparation(self._network.model, options.image_size, options.mean, options.std)

    def size_for(self, size: tuple[int, int], longest: int = _LONGEST) -> tuple[int, int]:
        """That of the model's input, for an image of this height and width."""
        if self.preparation.resize != "none":
            return self.preparation.resized_sides(*size)
        scale = min(1, longest / max(size))
        height, width = (max(1, round(side * scale / self._step)) * self._step for side in size)
        return height, width

    def preparations_for(self, sizes: Sequence[tuple[int, int]]) -> list[Preparation]:
        by_size = {size: self._stretch_to(self.size_for(size)) for size in set(sizes)}
        return [by_size[size] for size in sizes]

    def preparation_for_all(self, sizes: Sequence[tuple[int, int]]) -> Preparation:
        """A batch needs one size, which is that of a middling image."""
        height, width = np.median(sizes, 0).astype(int).tolist()
        return self._stretch_to(self.size_for((height, width), _LONGEST_IN_TRAINING))

    def find_head(self) -> PixelHead:
        self._head = self._head or self._find_head()
        return self._head

    def with_head(self, channels: int, loss: Loss) -> tuple[Model, list[str]]:
        """The model with a new last layer, and that layer's weights."""
        seed = self._options.seed or 0
        if old := self.find_head().channels:
            return self._network.with_channels(old, channels, loss, seed, drops_auxiliary=True)
        return self._network.with_pixel_head(_CLASS_ENDING, channels, seed)

    def run(self, files: Sequence[ImageFile], preparations: Sequence[Preparation]) -> Iterator[Array]:
        """Each image's scores. Neighbours of one size share a batch."""
        size = self._options.batch_size or batching.SMALLEST_BATCH
        runs = (list(run) for _, run in itertools.groupby(range(len(files)), preparations.__getitem__))
        batches = (run[at : at + size] for run in runs for at in range(0, len(run), size))
        images = loading.image_dataset(files, (), self._network.model, preparations.__getitem__)
        for outputs in self._network.run_batches(prefetch(images.inputs_at, batches)):
            yield from outputs[self.output]

    def _stretch_to(self, size: tuple[int, int]) -> Preparation:
        return replace(self.preparation, height=size[0], width=size[1], resize="stretch", resize_to=None)

    def _find_head(self) -> PixelHead:
        network = self._network
        architecture = new_head.class_with_head(network.model, _CLASS_ENDING)
        if architecture and architecture != new_head.class_name(network.model):
            return PixelHead(self.output, 0)
        sides, shape = self._find_shapes()
        is_sigmoid = network.ending == "Sigmoid"
        if len(shape) == len(sides) + 1 and not network.gives_features and min(shape[1:]) > 1:
            return PixelHead(self.output, 1, ends_in_sigmoid=is_sigmoid)
        if len(shape) != len(sides) + 2 or sum(extent > 1 for extent in shape[1:]) < 2:
            if self._arrays:
                return PixelHead(self.output, 0)
            raise InputError(
                f"the model's output {self.output!r} has the shape {list(shape)}, with no scores for each pixel; "
                "masks need a segmentation model"
            )
        axes = (-1, 1) if not self._arrays and self.preparation.layout == "NHWC" else (1, -1)
        axis = min(axes, key=lambda axis: _distortion(shape[2:] if axis == 1 else shape[1:-1], sides))
        return PixelHead(self.output, 0 if network.gives_features else shape[axis], axis, is_sigmoid)

    def _find_shapes(self) -> tuple[Shape, Shape]:
        """The sides of a sample, and the output's shape for it."""
        network = self._network
        if self._arrays:
            shape = network.output_shape(self._arrays)
            sides = np.asarray(self._arrays.samples.labels).shape[1:]
            if len(sides) == len(shape) - 1:
                sides = sides[1:] if sides[0] == 1 else sides[:-1]
            return sides, shape
        declared = network.output.shape or ()
        fixed = [extent for extent in declared[1:] if isinstance(extent, int)]
        preparation = self.preparation
        if preparation.height and preparation.width and len(fixed) == len(declared) - 1:
            return (preparation.height, preparation.width), (1, *fixed)
        own = dict(zip(preparation.layout, network.model.inputs[0].shape or (), strict=False))
        if not any(isinstance(own.get(axis), int) for axis in "HW") and (small := self._try(_TRIAL_SIDES)):
            return _TRIAL_SIDES, small
        size = self.size_for(_TRIAL_SIDES)
        return size, np.shape(network.try_inputs(self._blank(size)))

    @functools.cached_property
    def _step(self) -> int:
        """What the sides must be a multiple of, as in a U-Net."""
        steps = (2**power for power in range(int(math.log2(_LARGEST_STEP))))
        return next((step for step in steps if self._try((_TRIAL_SIDES[0] + step,) * 2)), _LARGEST_STEP)

    def _try(self, size: Shape) -> Shape | None:
        try:
            return tuple(np.shape(self._network.try_inputs(self._blank(size))))
        except ClaretError:
            return None

    def _blank(self, size: Shape) -> dict[str, Array]:
        extents = {"N": 1, "C": self.preparation.channels, "H": size[0], "W": size[1]}
        spec = self._network.model.inputs[0]
        return {spec.name: np.zeros([extents[axis] for axis in self.preparation.layout], spec.dtype)}


def _distortion(output: Shape, sides: Shape) -> float:
    """How unevenly these axes of an output are scaled from an image's sides. Less scaling settles a tie."""
    scales = np.log(np.divide(output, sides))
    return round(float(np.ptp(scales)), 6) + 1e-7 * float(abs(scales).max() > 1e-9)
