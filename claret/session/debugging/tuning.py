"""Times each tile on a model's own GEMMs, and stores the winners for later sessions."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from claret.cl_kernels.backend import Tile
from claret.errors import DeviceError, InputError
from claret.geometry import Array
from claret.runtime.model.model import Model, ModelSource, load
from claret.runtime.opencl import cache
from claret.runtime.opencl.tuning import store_tiles
from claret.runtime.timeline import Timeline
from claret.session.core.arrays import Inputs
from claret.session.core.samples import sample_inputs
from claret.session.core.session import Session
from claret.session.training.losses.standard import MSE
from claret.session.training.session import TrainSession

_LEAST_GAIN = 0.03  # anything less may be noise
_TOLERANCE = 1e-2  # of the norm of all results; a wrong tile is far off, and a ReLU that tips is not
_ROUNDED_TOLERANCE = 0.1  # in the other precisions, where numpy rounds at other places


@dataclass(frozen=True)
class TunedShape:
    shape: str
    tile: Tile | None  # None where the default stays
    default_seconds: float
    seconds: float


@dataclass
class Tuning:
    """What `tune` found.

    Attributes:
        shapes: Each shape of matmul or convolution, with its times and its best tile.
        rejected: Tiles that failed or gave wrong results, with the reason.
    """

    shapes: list[TunedShape] = field(default_factory=list)
    rejected: dict[Tile, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Timing:
    seconds: float
    kernels: set[str]


def tune(
    model: ModelSource,
    inputs: Inputs | None = None,
    device: str = "opencl",
    kernels: str | None = None,
    training: bool = False,
    repeats: int = 9,
    precision: str = "float32",
) -> Tuning:
    """Time a few tiles on the model's matmuls and convolutions. Later sessions use the winners.

    Args:
        model: As for `Session`.
        inputs: Their shapes are the ones that are tuned. By default they are made up.
        device: The OpenCL device to tune for.
        kernels: As for `Session`.
        training: Whether to tune the gradients too.
        repeats: How often each tile is timed.
        precision: As for `Session`, or with `training` for `TrainSession`.

    Raises:
        DeviceError: There is no such device.

    Example:
        >>> tuning = claret.tune("model.onnx", x, repeats=1)
    """
    loaded = load(model)
    inputs = sample_inputs(loaded) if inputs is None else inputs
    work = _Workload(loaded, inputs, device, {"kernels": kernels, "precision": precision}, training, repeats)
    report = Tuning()
    timings: dict[Tile, dict[str, _Timing]] = {(): work.time(lambda _: None)}
    for tile in work.choices:
        try:
            timings[tile] = work.time(dict.fromkeys(timings[()], tile).get)
        except DeviceError as error:
            report.rejected[tile] = str(error)
    best = {key: _fastest(timings, key) for key in timings[()]}
    # A busy machine can make any tile look good once, so a winner has to win again.
    winners = work.time(best.get)
    defaults = work.time(lambda _: None)
    for key, tile in best.items():
        default = min(defaults[key].seconds, timings[()][key].seconds)
        seconds = max(winners[key].seconds, timings[tile][key].seconds)
        best[key] = tile if seconds < default * (1 - _LEAST_GAIN) else ()
        report.shapes.append(TunedShape(key, best[key] or None, default, seconds if best[key] else default))
    if best and not store_tiles(work.device, best):
        raise InputError(f"cannot write the tuning to {cache.folder()}; set CLARET_CACHE_DIR to a writable folder")
    return report


def _fastest(timings: Mapping[Tile, Mapping[str, _Timing]], key: str) -> Tile:
    """The fastest of the tiles that give other kernels than the default does."""
    others = (tile for tile, by_shape in timings.items() if by_shape[key].kernels != timings[()][key].kernels)
    return min(others, key=lambda tile: timings[tile][key].seconds, default=())


class _Workload:
    def __init__(
        self, model: Model, inputs: Inputs, device: str, options: Mapping[str, Any], training: bool, repeats: int
    ) -> None:
        self._model = model
        self._inputs = inputs
        self._training = training
        self._repeats = repeats
        self._request = device
        self._options = options
        with closing(self._open(device)) as session:
            if (runtime := session._core.engine.runtime) is None:
                raise InputError(f"there is nothing to tune: device {device!r} is numpy")
            self.device = runtime.device
            self.choices = runtime.backend.tile_choices(session._core.operands)
        with Session(model, "cpu") as host:
            self._labels = np.zeros(np.shape(next(iter(host.run(inputs).values()))))
        with closing(self._open("cpu")) as host:
            self._expected = self._results(host)

    def time(self, tuned: Callable[[str], Tile | None]) -> dict[str, _Timing]:
        """Each shape's timing with these tiles. The kernels that finish a GEMM's partial sums count with it."""
        with closing(self._open(self._request)) as session:
            runtime = session._core.engine.runtime
            assert runtime is not None
            runtime.backend = replace(runtime.backend, tuned=tuned, batches_launches=False)
            error = np.linalg.norm(self._results(session) - self._expected) / (np.linalg.norm(self._expected) or 1)
            if not error <= (_TOLERANCE if session.precision == "float32" else _ROUNDED_TOLERANCE):
                raise DeviceError(f"its results differ from numpy's by {error:.2g}; run `claret compare`")
            samples = defaultdict(list)
            for _ in range(self._repeats):
                session._core.engine.timeline = timeline = Timeline()
                self._results(session)
                for key, timing in _by_shape(timeline).items():
                    samples[key].append(timing)
        return {key: min(timings, key=lambda timing: timing.seconds) for key, timings in samples.items()}

    def _open(self, device: str) -> Session:
        if self._training:
            return TrainSession(self._model, MSE(), device=device, separate_merged=False, **self._options)
        return Session(self._model, device, **self._options)

    def _results(self, session: Session) -> Array:
        results = session.run(self._inputs)
        if isinstance(session, TrainSession):
            results |= session.gradients(self._inputs, self._labels)
        return np.concatenate([np.zeros(1), *_finite_floats(results)])


def _finite_floats(results: Mapping[str, object]) -> Iterator[Array]:
    for x in results.values():
        if isinstance(x, np.ndarray) and x.dtype.kind == "f":
            yield np.nan_to_num(x.ravel(), nan=1, posinf=2, neginf=-2)


def _by_shape(timeline: Timeline) -> dict[str, _Timing]:
    spans = defaultdict(list)
    for span in timeline.spans:
        if span.shape_key:
            spans[span.shape_key].append(span)
    return {key: _Timing(sum(x.duration for x in own) / 1e9, {x.name for x in own}) for key, own in spans.items()}
