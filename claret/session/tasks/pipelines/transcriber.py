"""Transcriber: the pipeline of a speech model."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np

from claret.errors import InputError, ModelError
from claret.geometry import Array
from claret.runtime.model.files import FilePath
from claret.session.architectures.whisper import FRAMES_PER_POSITION
from claret.session.core.options import check_real, check_whole
from claret.session.data.audio_files import Audio, Waveform, measure_seconds
from claret.session.data.log_mel import LogMel, Spectrogram
from claret.session.tasks.generation.decoder import ENCODER_FEATURES, ENCODER_STATES
from claret.session.tasks.generation.loop import Usage, decode
from claret.session.tasks.generation.settings import combine_settings
from claret.session.tasks.pipelines.decoding_model import DecodingModel, read_model, takes_audio
from claret.session.tasks.progress import track
from claret.session.tasks.speech.config import THRESHOLDS, SpeechConfig
from claret.session.tasks.speech.decoding import Piece, Recording, Request, WindowAnswer, start_after_prompts
from claret.session.tasks.text.folder import Folder

BATCH_SIZE = 4

_FOR_TEXT_ONLY = "stop", "stop_strings", "logprobs"


@dataclass(frozen=True)
class Segment:
    """A part of a transcript, with its `start` and its `end` in seconds, and its `text`."""

    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    """What a recording says. It prints as its text.

    Attributes:
        text: Empty for silence.
        language: Its code, as it was given or detected. None if there was nothing to detect it in.
        segments: The text in parts. Without timestamps, a recording of up to 30 seconds is one part.
    """

    text: str
    language: str | None
    segments: Sequence[Segment]

    def __str__(self) -> str:
        return self.text


class Transcriber(DecodingModel):
    """Whisper, with its features and its generation settings."""

    def __init__(self, folder: FilePath, adapter: FilePath | None = None, **options: Any) -> None:
        place = Folder(folder)
        model = read_model(place)
        if not takes_audio(model):
            raise ModelError(f"{place.file} is no speech model: it has no input {ENCODER_FEATURES}")
        self.log_mel = _read_log_mel(place)
        super().__init__(place, model, adapter, options)
        self.config = SpeechConfig(place, self.tokenizer)

    @overload
    def transcribe(self, audio: FilePath | Array, **settings: Any) -> Transcript: ...
    @overload
    def transcribe(self, audio: Sequence[FilePath | Array], **settings: Any) -> list[Transcript]: ...

    def transcribe(
        self, audio: Any, *, language: str | None = None, sampling_rate: int | None = None,
        batch_size: int = BATCH_SIZE, progress: bool = False, **settings: Any,
    ) -> Transcript | list[Transcript]:  # fmt: skip
        """The transcript of a recording of any length, or a list of them for a list of recordings.

        Args:
            audio: A file, or an array of floats of shape (time,) or (time, channel).
            language: A code or a name, such as "de" or "German". By default the model detects it.
            sampling_rate: That of the arrays.
            batch_size: How many recordings run together.
            progress: Whether a terminal shows a bar.
            **settings: `task="translate"` for English text; `timestamps=True` for segments in a short recording too;
                `no_speech_threshold` and `logprob_threshold`, to leave out windows without speech; and those of
                `LanguageModel.generate` that choose tokens, such as `max_new_tokens`.

        Raises:
            InputError: A file cannot be read, or the model does not know the language.
        """
        is_one = not isinstance(audio, list | tuple)
        sources = [_as_audio(x, sampling_rate) for x in ([audio] if is_one else audio)]
        recordings = zip(sources, itertools.repeat(self.choose_language(language)))
        seconds = sum(map(measure_seconds, sources)) if progress else None
        done = dict(self.transcribe_each(recordings, batch_size, seconds, settings))
        return done[0] if is_one else [done[at] for at in range(len(done))]

    def transcribe_each(
        self, recordings: Iterable[tuple[Audio, str | None]], batch_size: int, seconds: float | None,
        settings: Mapping[str, Any],
    ) -> Iterator[tuple[int, Transcript]]:  # fmt: skip
        """Each recording's number and transcript, once it is done. A batch has one window from each of its recordings.

        Args:
            recordings: With the codes of their languages.
            seconds: Their length in all, for a progress bar.
        """
        check_whole("batch_size", batch_size, 1)
        request = self._read_request(settings)
        waiting = enumerate(Recording(Spectrogram(x, self.log_mel), language, request) for x, language in recordings)
        running: dict[int, Recording] = {}
        total = int(seconds or 0)
        ticks = track(range(total), total, "transcribing seconds", bool(seconds))
        heard = 0.0
        with self._lock, contextlib.closing(ticks):
            self.usage = Usage()
            size = 1 if self._open_runtime().interface.mixes_rows else batch_size
            next(ticks, None)  # it counts an item once the next is taken
            while running := running | dict(itertools.islice(waiting, size - len(running))):
                before = heard
                heard += self._advance([x for x in running.values() if not x.has_ended], request)
                for _ in itertools.islice(ticks, int(heard) - int(before)):
                    pass
                for at in [at for at, x in running.items() if x.has_ended]:
                    yield at, self._transcript_of(running.pop(at))

    def detect_language(self, audio: Audio) -> str:
        """The code of the likeliest language in the first window."""
        request = Request(self.config, combine_settings({}, {}), self.end_ids, self.context_length)
        answer = WindowAnswer(self.config.prompt(None, None, False), request, limit=2)
        with self._lock:
            self._decode_windows([answer], [Spectrogram(audio, self.log_mel).window(0)])
        return answer.language

    @functools.cached_property
    def time_ids(self) -> range:
        """The tokens that stand for times."""
        first = self.config.no_timestamps_id + 1
        return range(first, first + self.log_mel.window_frames // FRAMES_PER_POSITION + 1)

    def choose_language(self, name: str | None) -> str | None:
        """The code of this language, or else of the one that the model's settings name."""
        return self.config.default_language if name is None else self.config.check_language(name)

    @functools.cached_property
    def _published_settings(self) -> dict[str, Any]:
        return self.config.read()

    def _read_request(self, arguments: Mapping[str, Any]) -> Request:
        given = {name: value for name, value in arguments.items() if value is not None}
        if unfit := [name for name in _FOR_TEXT_ONLY if name in given]:
            raise InputError(f"{unfit[0]} is a setting of language models, not of transcribing")
        task = given.pop("task", None)
        timestamps = bool(given.pop("timestamps", self.config.entry("return_timestamps", bool)))
        no_speech, logprob = (given.pop(name, self.config.entry(name, int | float)) for name in THRESHOLDS)
        self.config.prompt(None, task, timestamps)  # refuses a task that the model lacks
        if no_speech is not None:
            check_real("no_speech_threshold", no_speech, at_most=1)
        if not isinstance(logprob, int | float | None):
            raise InputError(f"logprob_threshold must be a number, such as -1, but is {logprob!r:.80}")
        settings = combine_settings(self._published_settings, given)
        return Request(self.config, settings, self.end_ids, self.context_length, task, timestamps, no_speech, logprob)

    def _advance(self, recordings: Sequence[Recording], request: Request) -> float:
        """Decode a window of each, and give the seconds that they have moved on by."""
        if not recordings:
            return 0.0
        before = sum(self._seconds_at(x.position, x) for x in recordings)
        answers = [x.begin_window() for x in recordings]
        start_after_prompts(answers, request)
        self._decode_windows(answers, [x.spectrogram.window(x.position) for x in recordings])
        for recording, answer in zip(recordings, answers, strict=True):
            recording.end_window(answer)
        return sum(self._seconds_at(x.position, x) for x in recordings) - before

    def _decode_windows(self, answers: Sequence[WindowAnswer], windows: Sequence[Array]) -> None:
        encoder = self._open_runtime().encoder
        assert encoder
        states, *_ = encoder.run({ENCODER_FEATURES: np.stack(windows)}).values()
        for _ in decode(answers, self._open_runtime, self.usage, {ENCODER_STATES: states}):
            pass

    def _transcript_of(self, recording: Recording) -> Transcript:
        segments = [
            Segment(self._seconds_at(x.start, recording), self._seconds_at(x.end, recording), text)
            for x in recording.pieces
            if (text := self._text_of([x]))
        ]
        return Transcript(self._text_of(recording.pieces), recording.language, segments)

    def _seconds_at(self, frame: int, recording: Recording) -> float:
        return round(min(frame * self.log_mel.frame_seconds, recording.spectrogram.seconds), 2)

    def _text_of(self, pieces: Sequence[Piece]) -> str:
        tokens = [token for piece in pieces for token in piece.tokens if token not in self.time_ids]
        return self.tokenizer.decode(tokens).strip()


def _read_log_mel(folder: Folder) -> LogMel:
    """Newer releases of transformers keep the settings in the processor's file, which then counts first."""
    nested = folder.json("processor_config.json").get("feature_extractor")
    file = folder.root / ("processor_config.json" if isinstance(nested, dict) else "preprocessor_config.json")
    bands = folder.setting("num_mel_bins") or LogMel.feature_size
    settings = nested if isinstance(nested, dict) else folder.json(file.name)
    log_mel = LogMel.from_settings({"feature_size": bands, **settings}, file)
    frames = FRAMES_PER_POSITION * (folder.setting("max_source_positions") or 1500)
    if (log_mel.feature_size, log_mel.window_frames) != (bands, frames):
        raise ModelError(
            f"{file} makes {log_mel.feature_size} bands of {log_mel.window_frames:,} frames, but the model takes "
            f"{bands} of {frames:,}"
        )
    return log_mel


def _as_audio(source: Any, sampling_rate: Any) -> Audio:
    if isinstance(source, str | os.PathLike):
        return Path(source)
    if not hasattr(source, "__array__"):
        raise InputError(f"audio is a file or an array of samples, not a {type(source).__name__}")
    return Waveform(np.asarray(source), sampling_rate)
