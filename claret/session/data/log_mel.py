"""Whisper's log-mel features, as transformers' WhisperFeatureExtractor makes them, for recordings of any length."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from claret.errors import InputError, ModelError
from claret.geometry import Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats.settings import SettingsKeys
from claret.session.core.options import check_whole
from claret.session.data.audio_files import Audio, read_blocks

_HIGHEST_FREQUENCY = 8000
_LEAST_POWER = 1e-10
_RANGE = 8  # powers of ten under a recording's peak
_SILENT_LEVEL = -7  # just above that of noise in the last bit of 16
_LONGEST_WINDOW = 1 << 24  # samples
_BLOCK = 1 << 14  # samples, whose spectra stay in cache


@dataclass(frozen=True)
class LogMel:
    """The settings of preprocessor_config.json."""

    feature_size: int = 80
    sampling_rate: int = 16000
    hop_length: int = 160
    chunk_length: int = 30  # seconds
    n_fft: int = 400

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], file: FilePath) -> Self:
        names = [field.name for field in fields(cls)]
        keys = SettingsKeys(
            names,
            # transformers computes the first three again.
            ["mel_filters", "n_samples", "nb_max_frames", "processor_class", "return_attention_mask"],
            {"feature_extractor_type": ["WhisperFeatureExtractor"], "padding_side": ["right"]}
            | {"padding_value": [0], "dither": [0], "do_normalize": [False]},
        )
        keys.check(settings, file)
        try:
            found = cls(**{x: check_whole(x, settings[x], 1) for x in names if settings.get(x) is not None})
        except InputError as error:
            raise ModelError(f"in {file}, {error}") from None
        if not found.hop_length <= found.n_fft < found.window_samples <= _LONGEST_WINDOW:
            raise ModelError(f"in {file}, hop_length, n_fft and chunk_length do not fit each other")
        return found

    @property
    def window_samples(self) -> int:
        return self.chunk_length * self.sampling_rate

    @property
    def window_frames(self) -> int:
        return self.window_samples // self.hop_length

    @property
    def frame_seconds(self) -> float:
        return self.hop_length / self.sampling_rate

    def levels(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """The logarithm of each band's power, in blocks of shape (frame, band). A short recording gets zeros."""
        missing = (self.window_samples - self.n_fft % 2) // self.hop_length
        for frames in self._frames(self._with_zeros(blocks)):
            missing -= len(frames)
            yield self._measure(frames)
        if missing > 0:
            yield np.full((missing, self.feature_size), np.log10(_LEAST_POWER), np.float32)

    def _with_zeros(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """The samples in short blocks. The zeros that fill a window end once a frame would hold nothing else."""
        missing = self.window_samples
        for block in blocks:
            missing -= len(block)
            yield from (block[at : at + _BLOCK] for at in range(0, len(block), _BLOCK))
        yield np.zeros(min(max(missing, 0), 2 * self.n_fft), np.float32)

    def _frames(self, blocks: Iterator[Array]) -> Iterator[Array]:
        margin = self.n_fft // 2  # each end is mirrored, so that a frame is centred on its time
        pending = next(blocks)
        while len(pending) <= self.n_fft:
            pending = np.concatenate([pending, next(blocks)])
        pending = np.pad(pending, (margin, 0), "reflect")
        for block in blocks:
            pending = np.concatenate([pending, block])
            frames = self._cut_frames(pending)[:-1]  # the last frame of all is dropped, and this may be it
            yield frames
            pending = pending[len(frames) * self.hop_length :]
        yield self._cut_frames(np.pad(pending, (0, margin), "reflect"))[:-1]

    def _cut_frames(self, samples: Array) -> Array:
        return sliding_window_view(samples, self.n_fft)[:: self.hop_length]

    def _measure(self, frames: Array) -> Array:
        squares = np.abs(np.fft.rfft(frames * self._hann_window).astype(np.complex64)) ** 2
        # Not a matmul: numpy's BLAS would leave its threads spinning beside the device's.
        bins, weights, starts = self._filters
        power = np.add.reduceat(squares[:, bins] * weights, starts, axis=1)
        return np.log10(np.maximum(power, np.float32(_LEAST_POWER)))

    @functools.cached_property
    def _hann_window(self) -> Array:
        """In float64, which numpy's FFT would otherwise convert to, slowly."""
        return np.hanning(self.n_fft + 1)[:-1]

    @functools.cached_property
    def _filters(self) -> tuple[Array, Array, Array]:
        """Triangles of equal area on Slaney's mel scale: their bins and weights in a row, and where each starts."""
        step = np.log(6.4) / 27  # above 1,000 Hz, which is 15 mels; below, the scale is linear
        mels = np.linspace(0, 15 + np.log(_HIGHEST_FREQUENCY / 1000) / step, self.feature_size + 2)
        edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))[:, None]
        low, middle, high = edges[:-2], edges[1:-1], edges[2:]
        hertz = np.linspace(0, self.sampling_rate // 2, self.n_fft // 2 + 1)
        triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
        # A band that is too narrow to hold a bin keeps one, of no weight.
        bands, bins = np.nonzero((triangles > 0) | (hertz == 0))
        weights = (triangles * 2 / (high - low))[bands, bins].astype(np.float32)
        return bins, weights, np.flatnonzero(bins == 0)


class Spectrogram:
    """A recording's features, one window at a time. A long recording is read twice, first for its peak.

    Attributes:
        frames: How many it has, with those that fill up a short recording.
        seconds: Its own length.
        is_long: Whether it has more than one window.
    """

    def __init__(self, audio: Audio, settings: LogMel) -> None:
        self._audio = audio
        self._settings = settings
        self.window_frames = settings.window_frames
        self.frames = 0
        self.seconds = 0.0
        self._peak = -np.inf
        kept = []
        for levels in settings.levels(self._read_samples()):
            self.frames += len(levels)
            self._peak = max(self._peak, levels.max(initial=-np.inf))
            if self.frames <= settings.window_frames:
                kept.append(levels)
        self.is_long = self.frames > settings.window_frames
        self._blocks = settings.levels(read_blocks(audio, settings.sampling_rate)) if self.is_long else iter([])
        self._held = np.zeros((0, settings.feature_size), np.float32) if self.is_long else np.concatenate(kept)
        self._first = 0  # the frame that `_held` starts at

    def is_silent(self, start: int) -> bool:
        return bool(self._levels_from(start).max(initial=-np.inf) < _SILENT_LEVEL)

    def window(self, start: int) -> Array:
        """The features from this frame on, of shape (band, frame). No window may start before an earlier one."""
        levels = self._levels_from(start)
        features = np.zeros((self._settings.feature_size, self._settings.window_frames), np.float32)
        heard = np.maximum(levels.T, self._peak - _RANGE, out=features[:, : len(levels)])
        heard += 4
        heard /= 4
        return features

    def _levels_from(self, start: int) -> Array:
        count = self._settings.window_frames
        while self._first + len(self._held) < start + count and (block := next(self._blocks, None)) is not None:
            self._held = np.concatenate([self._held, block])
        self._held = self._held[start - self._first :]
        self._first = start
        return self._held[:count]

    def _read_samples(self) -> Iterator[Array]:
        for block in read_blocks(self._audio, self._settings.sampling_rate):
            self.seconds += len(block) / self._settings.sampling_rate
            yield block
