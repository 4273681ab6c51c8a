"""Decodes a recording window by window. The model's own timestamps say where the next window starts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from claret.geometry import Array
from claret.session.architectures.whisper import FRAMES_PER_POSITION
from claret.session.data.log_mel import Spectrogram
from claret.session.tasks.generation.logits_processing import LogitsProcessor
from claret.session.tasks.generation.settings import GenerationSettings
from claret.session.tasks.speech.config import SpeechConfig


@dataclass(frozen=True)
class Request:
    """The checked arguments of a call that transcribes."""

    config: SpeechConfig
    settings: GenerationSettings
    ends: Sequence[int]
    context_length: int
    task: str | None = None
    timestamps: bool = False
    no_speech_threshold: float | None = None
    logprob_threshold: float | None = None

    def limit_for(self, prompt_length: int) -> int:
        """The most tokens of a window. In Whisper, max_length does not count the prompt."""
        settings = self.settings
        new = settings.max_new_tokens or settings.max_length or self.context_length
        return min(self.context_length, prompt_length + new)


class WindowAnswer:
    """The tokens of one window, as they grow.

    Until the prompt is complete, each step appends its next token. So the language is detected on the way, with the
    same encoder's states and the same caches.
    """

    def __init__(self, prompt: Sequence[int | None], request: Request, limit: int | None = None) -> None:
        self.wanted = prompt
        self.tokens = [request.config.start_id]
        self.prompt = self.tokens.copy()
        self.has_ended = False
        self._request = request
        self._limit = limit or request.limit_for(len(prompt))
        self._first_time = request.config.no_timestamps_id + 1
        self._has_timestamps = prompt[-1] != request.config.no_timestamps_id
        self._processor = LogitsProcessor(request.settings, self.prompt, len(prompt), self._limit, request.ends)
        self._random = request.settings.sampling.new_random()
        self._no_speech = 0.0
        self._logprobs: list[float] = []

    @property
    def new(self) -> list[int]:
        """The tokens after the prompt, without the end token."""
        return [token for token in self.tokens[len(self.wanted) :] if token not in self._request.ends]

    @property
    def language(self) -> str:
        known = self._request.config.language_ids
        return next((code for code, token in known.items() if token == self.tokens[1]), "en")

    @property
    def lacks_speech(self) -> bool:
        """Whether the model hears none, and is not sure of its text either."""
        most, least = self._request.no_speech_threshold, self._request.logprob_threshold
        is_unsure = least is None or sum(self._logprobs) < least * len(self._logprobs)
        return most is not None and self._no_speech > most and is_unsure

    def extend(self, logits: Array) -> int:
        """Choose the next token."""
        request = self._request
        place = len(self.tokens)
        if place == 1 and request.no_speech_threshold is not None:
            self._no_speech = np.exp(logits[request.config.no_timestamps_id - 1] - _log_sum_exp(logits))
        if place >= len(self.wanted):
            token = self._pick(logits)
        elif (given := self.wanted[place]) is not None:
            token = given
        else:
            token = max(sorted(request.config.language_ids.values()), key=logits.__getitem__)
        self.tokens.append(token)
        self.has_ended = token in request.ends or len(self.tokens) >= self._limit
        return token

    def _pick(self, logits: Array) -> int:
        scores = self._processor.process(logits, self.tokens)
        if self._has_timestamps:
            self._keep_times_in_order(scores)
        token = self._request.settings.sampling.pick(scores, self._random)
        if self._request.logprob_threshold is not None:
            self._logprobs.append(scores[token] - _log_sum_exp(scores))
        return token

    def _keep_times_in_order(self, scores: Array) -> None:
        """Each piece of text stands between two times, and no time is earlier than the one before it."""
        first_time = self._first_time
        others, times = scores[:first_time], scores[first_time:]
        others[-1] = -np.inf  # <|notimestamps|>
        new = self.new
        if not new:
            others[:] = -np.inf
            if (latest := self._request.config.entry("max_initial_timestamp_index", int)) is not None:
                times[latest + 1 :] = -np.inf
        elif new[-1] < first_time:
            times[: max(new) - first_time + 1] = -np.inf
        elif len(new) == 1 or new[-2] >= first_time:  # a piece has begun
            times[:] = -np.inf
        else:  # a piece has ended: the next one begins, or the window ends
            others[: self._request.ends[0]] = -np.inf
            times[: new[-1] - first_time] = -np.inf
        if _log_sum_exp(times) > others.max():
            others[:] = -np.inf


@dataclass(frozen=True)
class Piece:
    """Tokens, with the frames of the recording at which they start and end."""

    start: int
    end: int
    tokens: list[int]


class Recording:
    """One recording on its way through the model.

    Attributes:
        position: The frame at which the next window starts.
    """

    def __init__(self, spectrogram: Spectrogram, language: str | None, request: Request) -> None:
        self.spectrogram = spectrogram
        self.language = language
        self.pieces: list[Piece] = []
        self.position = 0
        self._request = request
        self._skip_silence()

    @property
    def has_ended(self) -> bool:
        return self.position >= self.spectrogram.frames

    def begin_window(self) -> WindowAnswer:
        request = self._request
        has_timestamps = request.timestamps or self.spectrogram.is_long
        return WindowAnswer(request.config.prompt(self.language, request.task, has_timestamps), request)

    def end_window(self, answer: WindowAnswer) -> None:
        """Keep the pieces that are complete. The next window hears the rest again."""
        end = min(self.position + self.spectrogram.window_frames, self.spectrogram.frames)
        if not answer.lacks_speech:
            self.language = self.language or answer.language
            end = self._add_pieces(answer.new, end)
        self.position = end
        self._skip_silence()

    def _add_pieces(self, tokens: list[int], window_end: int) -> int:
        first_time = self._request.config.no_timestamps_id + 1

        def frame_of(token: int) -> int:
            return self.position + max(0, token - first_time) * FRAMES_PER_POSITION

        is_time = [token >= first_time for token in tokens]
        cuts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
        if not cuts:
            last = max(tokens, default=0)
            self.pieces.append(Piece(self.position, frame_of(last) if last > first_time else window_end, tokens))
            return window_end
        is_complete = is_time[-2:] == [False, True]
        for start, end in itertools.pairwise([0, *cuts, len(tokens)] if is_complete else [0, *cuts]):
            self.pieces.append(Piece(frame_of(tokens[start]), frame_of(tokens[end - 1]), tokens[start:end]))
        return window_end if is_complete or self.pieces[-1].end == self.position else self.pieces[-1].end

    def _skip_silence(self) -> None:
        """Whisper makes up words for a window of digital silence."""
        while not self.has_ended and self.spectrogram.is_silent(self.position):
            self.position += self.spectrogram.window_frames


def start_after_prompts(answers: Sequence[WindowAnswer], request: Request) -> None:
    """Let the first run take the whole prompts, if they are known, equally long, and nothing reads their logits."""
    prompts = [[token for token in answer.wanted if token is not None] for answer in answers]
    lengths = {len(x) for x in (*prompts, *(answer.wanted for answer in answers))}
    if len(lengths) == 1 and request.no_speech_threshold is None:
        for answer, prompt in zip(answers, prompts, strict=True):
            answer.tokens = prompt


def _log_sum_exp(scores: Array) -> float:
    largest = scores.max(initial=-np.inf)
    return float(largest + np.log(np.exp(scores - largest).sum()) if largest > -np.inf else largest)
