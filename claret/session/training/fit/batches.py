"""Where batches come from: arrays, samples that are read on demand, or any iterable."""

import contextlib
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from claret.errors import InputError, suggest
from claret.geometry import Array, ceil_div
from claret.session.core.arrays import Interface, as_array, as_tensor, by_name
from claret.session.training.fit.prefetch import prefetch

# Keys of a model's metadata.
CLASSES, COLUMNS, IMAGE, MASKS = "claret.classes", "claret.columns", "claret.image", "claret.masks"
_FEWEST_SORTED = 8  # batches; fewer would hardly differ from epoch to epoch
_LENGTH_NOISE = 0.1


def _is_flag(x: Array) -> bool:
    """Whether an input is no sample but a flag, such as a merged decoder's use_cache_branch."""
    return x.shape == (1,) and x.dtype.kind == "b"


@dataclass(frozen=True)
class Batch:
    inputs: Any  # by name, if a Reader has made the batch
    labels: dict[str, Array]  # by the name of the output
    references: Array | None = None  # for the metrics, in place of the labels

    def __len__(self) -> int:
        return next((len(x) for x in (*self.labels.values(), *self.inputs.values()) if np.ndim(x)), 0)

    def take(self, rows: Array) -> "Batch":
        """A scalar input is not a sample, and goes whole into every batch."""

        def rows_of(arrays: Mapping[str, Array]) -> dict[str, Array]:
            return {name: x[rows] if x.ndim and not _is_flag(x) else x for name, x in arrays.items()}

        return Batch(rows_of(self.inputs), rows_of(self.labels))


class Samples(ABC):
    """A data set that is read batch by batch, such as files. `fit` and `evaluate` take one in place of arrays.

    Example:
        >>> class Rows(claret.Samples):
        ...     def __len__(self):
        ...         return len(x)
        ...
        ...     def take(self, rows):
        ...         return x[rows], labels[rows]
        >>> history = trainer.fit(Rows())
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Array) -> tuple[Any, Any]:
        """The inputs and the labels of these samples."""

    def references(self, rows: Array) -> Array | None:
        """What metrics compare these samples' outputs with, if not their labels: say, masks at their own sizes."""
        return None

    def is_thread_safe(self) -> bool:
        """Whether several threads may call `take` at once. Batches are then read ahead, beside the step."""
        return False

    def lengths(self) -> Array | None:
        """Each sample's, if they differ. Samples of like length then share a batch, which saves padding."""
        return None

    def for_epoch(self, epoch: int) -> "Samples":
        """What `fit` trains on in this epoch, counted from 1. Override it for augmentation that a run can resume."""
        return self

    def model_metadata(self) -> Mapping[str, str]:
        """What a model that is trained on these samples should record of them, such as the names of the classes."""
        return {}

    def for_model(self, metadata: Mapping[str, str]) -> "Samples":
        """These samples for a model that has been trained on others, whose `model_metadata` this is."""
        return self


@dataclass(frozen=True)
class Reader:
    """Makes batches of what a caller hands over."""

    model: Interface
    labelled: list[str]  # the outputs that need labels

    def labels(self, given: Any) -> dict[str, Array]:
        if not self.labelled and given is not None:
            raise InputError("this loss takes no labels; pass them among the model's inputs")
        if self.labelled and given is None:
            raise InputError("labels are missing")
        if isinstance(given, Mapping):
            if strays := [name for name in given if name not in self.labelled]:
                raise InputError(
                    f"there are labels for {strays[0]!r}, but no loss; {suggest(str(strays[0]), self.labelled)}"
                )
        elif len(self.labelled) > 1:
            raise InputError(f"labels must be a dict with the outputs {self.labelled}, but is {type(given).__name__}")
        else:
            given = dict.fromkeys(self.labelled, given)
        if missing := [name for name in self.labelled if name not in given]:
            raise InputError(f"the labels for the output {missing[0]!r} are missing")
        return {name: as_array(given[name], "labels") for name in self.labelled}

    def batch(self, inputs: Any, labels: Any) -> Batch:
        tensors = {spec.name: as_tensor(spec, x) for spec, x in by_name(self.model, inputs).items() if x is not None}
        batch = Batch(tensors, self.labels(labels))
        for array in batch.labels.values():
            if not array.ndim or not len(array) or len(array) != len(batch):
                wanted = len(batch) or "at least one"
                raise InputError(f"labels must hold {wanted} sample(s), but have the shape {list(array.shape)}")
        for name, array in tensors.items():
            if array.ndim and len(array) != len(batch) and not _is_flag(array):
                raise InputError(f"the input {name!r} has {len(array)} samples, but there are {len(batch)} labels")
        return batch

    def item(self, item: Any) -> Batch:
        """(inputs, labels), each input and then the labels, or a dict with "labels"."""
        names = [spec.name for spec in self.model.inputs]
        if isinstance(item, Mapping) and self.labelled:
            return self.batch(
                {name: x for name, x in item.items() if name != "labels" or name in names}, item.get("labels")
            )
        parts = [*item] if isinstance(item, tuple | list) else [item]
        labels = parts.pop() if len(parts) > 1 and (self.labelled or parts[-1] is None) else None
        if len(parts) not in (1, len(names)) or (self.labelled and labels is None):
            raise InputError(
                "each batch must be (inputs, labels), or a dict with 'labels'; for arrays, pass `labels` too"
            )
        return self.batch(parts[0] if len(parts) == 1 else dict(zip(names, parts, strict=True)), labels)


class Source:
    """A data set as batches.

    Attributes:
        smallest: The fewest samples that a last batch may have before it joins the one before.
    """

    def __init__(
        self, reader: Reader, inputs: Any, labels: Any, batch_size: int, share: tuple[int, int] = (0, 1)
    ) -> None:
        self.smallest = 1
        self._reader = reader
        self._batch_size = batch_size
        self._share = share
        self._data: Any = inputs
        is_arrays = labels is not None or isinstance(inputs, Mapping) or hasattr(inputs, "__array__")
        if is_arrays and not isinstance(inputs, Samples):
            self._data = reader.batch(inputs, labels)
        elif not isinstance(inputs, Samples | Iterable):
            raise InputError(f"the data must be arrays or an iterable of batches, but is {type(inputs).__name__}")
        self._indexed = isinstance(self._data, Batch | Samples)
        if self._indexed and not len(self._data):
            raise InputError("the data holds no samples")

    @property
    def steps(self) -> int | None:
        """The number of batches in an epoch, if the data says."""
        if self._indexed:
            return len(self._starts(len(self._data))) + 1
        with contextlib.suppress(TypeError):  # an iterator, or a DataLoader over a stream
            return len(self._data)
        return None

    def first_batch_size(self) -> int:
        """This rank's part of a first batch. An iterator loses nothing by it."""
        if self._indexed:
            return len(self._mine(np.arange(min(self._batch_size, len(self._data)))))
        items = list(itertools.islice(self._data, 1))
        if not self.lasts:
            self._data = itertools.chain(items, self._data)
        return sum(len(self._part_of(item) or ()) for item in items)

    @property
    def lasts(self) -> bool:
        """Whether it can be read more than once."""
        return not isinstance(self._data, Iterator)

    def first(self) -> Batch | None:
        return self._take(self._data, np.arange(1)) if self._indexed else None

    def sample(self, count: int) -> Iterator[Batch | None]:
        """This rank's part of the first batches of a fixed shuffle, with about `count` samples on all ranks."""
        yield from itertools.islice(self.epoch(np.random.default_rng(0)), ceil_div(count, self._batch_size))

    def epoch(
        self, random: np.random.Generator | None = None, done: int = 0, number: int | None = None
    ) -> Iterator[Batch | None]:
        """This rank's part of each batch after the first `done`; None where there are too few samples to go round.

        Only an epoch of training has a `number`.
        """
        if not self._indexed:
            return map(self._part_of, itertools.islice(self._data, done, None))
        data = self._data.for_epoch(number) if number and isinstance(self._data, Samples) else self._data
        read = prefetch if isinstance(data, Samples) and data.is_thread_safe() else map
        return read(functools.partial(self._take, data), map(self._mine, self.draw_batches(data, random)[done:]))

    def draw_batches(self, data: Batch | Samples, random: np.random.Generator | None) -> list[Array]:
        """The rows of each batch of an epoch, for all ranks together."""
        order = random.permutation(len(data)) if random else np.arange(len(data))
        lengths = data.lengths() if isinstance(data, Samples) else None
        return self._cut(order) if lengths is None else self._by_length(order, lengths, random)

    def _by_length(self, order: Array, lengths: Array, random: np.random.Generator | None) -> list[Array]:
        """Batches of like length. Noise on the lengths gives each epoch other batches.

        The last batch stays a random one, lest the longest samples always make a step of their own.
        """
        if not random:
            return self._cut(np.argsort(lengths, kind="stable"))
        starts = self._starts(len(order))
        if len(starts) >= _FEWEST_SORTED:
            full = order[: starts[-1]]
            full[:] = full[np.argsort(lengths[full] * random.uniform(1, 1 + _LENGTH_NOISE, len(full)))]
        batches = self._cut(order)
        return [batches[at] for at in random.permutation(len(batches))]

    def _cut(self, order: Array) -> list[Array]:
        return np.split(order, self._starts(len(order)))

    def _starts(self, count: int) -> range:
        """Where the batches after the first begin."""
        margin = self.smallest - 1 if self._batch_size >= self.smallest else 0
        return range(self._batch_size, count - margin, self._batch_size)

    def _mine(self, rows: Array) -> Array:
        rank, size = self._share
        return np.array_split(rows, size)[rank]

    def _take(self, data: Batch | Samples, rows: Array) -> Batch | None:
        if not len(rows):
            return None
        if isinstance(data, Batch):
            return data.take(rows)
        return replace(self._reader.batch(*data.take(rows)), references=data.references(rows))

    def _part_of(self, item: Any) -> Batch | None:
        batch = self._reader.item(item)
        return batch.take(rows) if len(rows := self._mine(np.arange(len(batch)))) else None
