"""The decoding loop: runs a decoder token by token, until each answer of a batch has ended."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from claret.errors import ClaretError
from claret.geometry import Array
from claret.session.core.session import Session
from claret.session.tasks.generation.decoder import ENCODER_MASK, ENCODER_STATES, Decoder
from claret.session.tasks.generation.detokenizer import Detokenizer
from claret.session.tasks.generation.logits_processing import LogitsProcessor
from claret.session.tasks.generation.settings import GenerationSettings
from claret.session.tasks.text.examples import mask_of, pad_rows

_TIMED_STEPS = 100


@dataclass
class Usage:
    """The tokens and the speed of the last call that generated."""

    prompt_tokens: int = 0
    new_tokens: int = 0
    prompt_seconds: float = 0.0  # until the first new token
    tokens_per_second: float = 0.0  # from the time that most later tokens took


@dataclass(frozen=True)
class Runtime:
    """The open sessions of a language model."""

    interface: Decoder
    decoder: Session
    encoder: Session | None


class Answer:
    """One prompt's answer, as it grows.

    Args:
        prompt: The user's tokens.
        tokens: What the decoder starts from: the prompt again, or an encoder-decoder's start token.
        ends: The tokens that end the answer.
        context: The tokens whose text the answer continues.
    """

    def __init__(
        self,
        prompt: list[int],
        tokens: list[int],
        ends: Sequence[int],
        context: list[int],
        detokenizer: Detokenizer,
        settings: GenerationSettings,
        context_length: int,
    ) -> None:
        self.prompt = prompt
        self.tokens = list(tokens)
        self.has_ended = False
        self._ends = ends
        self._context = context
        self._detokenizer = detokenizer
        self._settings = settings
        self._new: list[int] = []  # without the end token
        self._limit = min(context_length, len(tokens) + settings.count_new_tokens(len(tokens)))
        self._processor = LogitsProcessor(settings, prompt, len(tokens), self._limit, ends)
        self._random = np.random.default_rng(settings.sampling.seed)

    @property
    def text(self) -> str:
        return self._detokenizer.text(self._context, self._new, self.has_ended)

    def extend(self, logits: Array) -> int:
        """Choose the next token."""
        scores = self._processor.process(logits, self.tokens)
        token = self._settings.sampling.pick(scores, self._random)
        self.tokens.append(token)
        if token not in self._ends:
            self._new.append(token)
        self.has_ended = (
            token in self._ends
            or len(self.tokens) >= self._limit
            or self._detokenizer.has_stop(self._context, self._new)
            or self._detokenizer.completes_any(self.tokens, self._settings.stop_strings)
        )
        return token


def decode(answers: Sequence[Answer], open_runtime: Callable[[], Runtime], usage: Usage) -> Iterator[None]:
    """Give each answer one more token at each step. No other call may run the decoder until the last."""
    began = time.perf_counter()
    runtime = open_runtime()
    interface = runtime.interface
    encoded = _encode(runtime.encoder, [answer.prompt for answer in answers]) if runtime.encoder else {}
    starts = [answer.tokens for answer in answers]
    ids = pad_rows(starts, 0, interface.pads_on_the_left)
    mask = mask_of(starts, interface.pads_on_the_left)
    last = [-1 if interface.pads_on_the_left or len(x) == ids.shape[1] else len(x) - 1 for x in starts]
    seconds = deque[float](maxlen=_TIMED_STEPS)
    session = None
    while running := [row for row, answer in enumerate(answers) if not answer.has_ended]:
        is_first = session is None
        # A model that was closed between two steps has lost its caches.
        previous = session
        session = open_runtime().decoder
        has_caches = session is previous and bool(interface.caches) and not interface.outgrows_caches(mask)
        if not has_caches:
            session.reset_state()
        inputs = interface.inputs(ids[:, -1:] if has_caches else ids, mask, **encoded)
        logits = session._core.run(inputs, last_of="logits" if max(last) < 0 else "")["logits"]
        logits = logits.reshape(len(answers), -1, logits.shape[-1])
        if logits.shape[1] == 1 and max(last) >= 0:
            # The graph scores only its last position, which is padding in the shorter rows.
            interface.takes_batches = False
            for answer in answers:
                yield from decode([answer], open_runtime, usage)
            return
        usage.new_tokens += len(running)
        if is_first:
            usage.prompt_tokens += sum(len(answer.prompt) for answer in answers)
            usage.prompt_seconds += time.perf_counter() - began
        else:
            seconds.append(time.perf_counter() - began)
            usage.tokens_per_second = len(running) / statistics.median(seconds)
        tokens = np.zeros((len(answers), 1), np.int64)
        for row in running:
            tokens[row] = answers[row].extend(logits[row, last[row]])
        ids = np.hstack([ids, tokens])
        # A row that has ended is masked, so that its positions stay within the context.
        mask = np.hstack([mask, [[int(not answer.has_ended)] for answer in answers]])
        last = [-1] * len(answers)
        yield
        began = time.perf_counter()


def _encode(encoder: Session, prompts: list[list[int]]) -> dict[str, Array]:
    mask = mask_of(prompts)
    states, *_ = encoder.run({"input_ids": pad_rows(prompts, 0), "attention_mask": mask}).values()
    return {ENCODER_STATES: states, ENCODER_MASK: mask}


class Stream:
    """An answer that its reader makes step by step. Whoever needs the model next makes the rest of it."""

    def __init__(self, steps: Iterator[None]) -> None:
        self._steps = steps
        self.is_open = True
        self.error: Exception | None = None  # kept for the stream's own reader

    def advance(self) -> None:
        try:
            next(self._steps)
        except StopIteration:
            self.is_open = False
        except Exception as error:
            self.error = error
        except BaseException:
            self.error = ClaretError("the stream was interrupted, so it cannot go on")
            raise

    def finish(self) -> None:
        while self.is_open:
            self.advance()
