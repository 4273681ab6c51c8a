"""Finds audio files, and reads them in blocks, as one channel at a given rate."""

import io
import itertools
import math
import numbers
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from claret.errors import InputError, missing_extra
from claret.geometry import Array

# libsndfile reads these, and FFmpeg the others.
_PLAIN_SUFFIXES = ".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf", ".sph", ".w64"
_FFMPEG_SUFFIXES = ".m4a", ".m4b", ".aac", ".mp4", ".mov", ".3gp", ".webm", ".mka", ".mkv", ".wma", ".amr"
# FFmpeg's names for those. Its other formats include playlists, which would make it open further files and hosts.
_FFMPEG_FORMATS = "mov,aac,matroska,asf,amr,mp3,ogg,wav,flac"
# How MP4, Matroska, ASF, AMR and AAC begin. A browser's recording is often called .wav, and a row's bytes nothing.
_FFMPEG_START = re.compile(rb"....ftyp|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75|#!AMR|\xff[\xf0\xf1\xf8\xf9]", re.DOTALL)
_BLOCK = 1 << 16  # samples of each channel
_RATES = range(1000, 1_000_000)
_RUN_UP = 2  # seconds to decode before an excerpt, since a frame of MP3 or Opus builds on those before it

SLACK = 0.1  # seconds by which times may be off, through rounding or a codec's padding

Blocks = Iterator[tuple[Array, int]]  # each of shape (time, channel), with its rate


@dataclass(frozen=True)
class Waveform:
    """Audio in memory: floats from -1 to 1, of shape (time,) or (time, channel)."""

    samples: Array
    rate: int

    def __post_init__(self) -> None:
        samples = self.samples
        has_shape = samples.ndim == 1 or (samples.ndim == 2 and not 0 < len(samples) < samples.shape[1])
        if samples.dtype.kind != "f" or not has_shape:
            raise InputError(
                "samples must be floats from -1 to 1, of shape (time,) or (time, channel), but are "
                f"{samples.dtype}{list(samples.shape)}"
            )
        if not isinstance(self.rate, numbers.Integral):
            raise InputError(f"an array of samples needs its sampling_rate, such as 16000, but it is {self.rate!r}")

    def __str__(self) -> str:
        return "the array of samples"


@dataclass(frozen=True)
class Embedded:
    """The contents of an audio file, as a row of data holds them."""

    name: str
    contents: bytes

    def __str__(self) -> str:
        return self.name


File = Path | Embedded


@dataclass(frozen=True)
class Excerpt:
    """A part of a file, in seconds. An infinite `end` is the file's own."""

    file: File
    start: float
    end: float

    def __str__(self) -> str:
        return f"{self.file} from {self.start:g} s" + (f" to {self.end:g} s" if self.end < math.inf else "")


Audio = File | Excerpt | Waveform


def has_audio_suffix(path: Path) -> bool:
    return path.suffix.lower() in (*_PLAIN_SUFFIXES, *_FFMPEG_SUFFIXES)


def read_blocks(audio: Audio, rate: int) -> Iterator[Array]:
    """The mean of the channels, in float32 at this rate. Only a block is in memory at a time."""
    import soxr

    for own_rate, blocks in itertools.groupby(_decode(audio), key=lambda block: block[1]):
        resampler = None if own_rate == rate else soxr.ResampleStream(own_rate, rate, 1)
        for block, _ in blocks:
            samples = block.mean(axis=1, dtype=np.float32)
            yield resampler.resample_chunk(samples) if resampler else samples
        if resampler:
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def measure_seconds(audio: Audio, most: float = math.inf) -> float:
    """The length, or some length past `most`. It decodes the audio, since a header may be wrong or a file damaged."""
    seconds = 0.0
    for block, rate in _decode(audio):
        seconds += len(block) / rate
        if seconds > most:
            break
    return seconds


def _decode(audio: Audio) -> Blocks:
    if isinstance(audio, Waveform):
        blocks = _split(audio)
    else:
        blocks = _cut(audio) if isinstance(audio, Excerpt) else _read_file(audio)
    for block, rate in blocks:
        if rate not in _RATES:
            raise InputError(f"{audio} has {rate:,} samples a second, which is no rate of audio")
        if not np.isfinite(block).all():
            raise InputError(f"{audio} has samples that are NaN or infinite")
        yield block, rate


def _split(waveform: Waveform) -> Blocks:
    samples = waveform.samples if waveform.samples.ndim == 2 else waveform.samples[:, None]
    return ((samples[at : at + _BLOCK], int(waveform.rate)) for at in range(0, len(samples), _BLOCK))


def _cut(excerpt: Excerpt) -> Blocks:
    length, reached = excerpt.end - excerpt.start, 0.0
    for block, rate in _read_file(excerpt.file, excerpt.start):
        if (left := (length - reached) * rate) <= len(block):
            yield block[: round(left)], rate
            return
        reached += len(block) / rate
        yield block, rate
    if not reached or reached + SLACK < length < math.inf:
        raise InputError(
            f"{excerpt} goes past the file's end, at {measure_seconds(excerpt.file):g} s; times are in seconds, and "
            "--ignore-column hides those that are not for this file"
        )


def _skip(blocks: Blocks, seconds: float) -> Blocks:
    for block, rate in blocks:
        if (count := round(min(seconds * rate, len(block)))) < len(block):
            yield block[count:], rate
            yield from blocks
            return
        seconds = max(seconds - len(block) / rate, 0)


def _read_file(path: File, seconds: float = 0) -> Blocks:
    """From this time on."""
    try:
        with path.open("rb") if isinstance(path, Path) else io.BytesIO(path.contents) as file:
            if not (start := file.read(8)):
                raise InputError(f"cannot read the audio {path}: the file is empty")
            file.seek(0)
            needs_ffmpeg = _FFMPEG_START.match(start) or str(path).lower().endswith(_FFMPEG_SUFFIXES)
            yield from (
                _skip(_with_ffmpeg(file, path), seconds) if needs_ffmpeg else _with_libsndfile(file, path, seconds)
            )
    except OSError as error:
        raise InputError(f"cannot read the audio {path}: {error.strerror or error}") from error


def _with_libsndfile(file: Any, path: File, seconds: float) -> Blocks:
    import soundfile

    try:
        with soundfile.SoundFile(file) as sound:
            if seconds > _RUN_UP and sound.seekable():
                if (first := (seconds - _RUN_UP) * sound.samplerate) >= sound.frames:
                    return
                seconds -= sound.seek(int(first)) / sound.samplerate
            sound.seekable = lambda: False  # or it seeks after each block, which garbles an MP3's next frames
            reads = (sound.read(_BLOCK, "float32", always_2d=True) for _ in itertools.count())
            yield from _skip(((block, sound.samplerate) for block in itertools.takewhile(len, reads)), seconds)
    except soundfile.LibsndfileError as error:
        raise InputError(f"cannot read the audio {path}: {error.error_string}") from error


def _with_ffmpeg(file: Any, path: File) -> Blocks:
    try:
        import av
    except ImportError as error:
        raise missing_extra("audio", f"reading {path}") from error
    try:
        with av.open(file, "r", options={"format_whitelist": _FFMPEG_FORMATS}, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InputError(f"{path} has no sound track")
            to_floats = av.AudioResampler("fltp")
            for decoded in container.decode(audio=0):
                yield from ((frame.to_ndarray().T, frame.rate) for frame in to_floats.resample(decoded))
    except (av.FFmpegError, ValueError) as error:
        raise InputError(f"cannot read the audio {path}: {getattr(error, 'strerror', error)}") from error
