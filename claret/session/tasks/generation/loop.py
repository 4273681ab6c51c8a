"""The decoding loop: runs a decoder token by token, until each answer of a batch has ended."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from claret.errors import ClaretError
from claret.geometry import Array
from claret.session.core.likeliest import MOST_TOKENS
from claret.session.core.session import Session
from claret.session.tasks.generation.decoder import ENCODER_MASK, ENCODER_STATES, Decoder
from claret.session.tasks.generation.detokenizer import Detokenizer
from claret.session.tasks.generation.logits_processing import LogitsProcessor
from claret.session.tasks.generation.reply import TokenLogprob
from claret.session.tasks.generation.settings import GenerationSettings
from claret.session.tasks.text.padding import mask_of, pad_rows

_TIMED_STEPS = 100


@dataclass
class Usage:
    """The tokens and the speed of the last call that generated."""

    prompt_tokens: int = 0
    cached_tokens: int = 0  # those of the prompt that the caches still held
    new_tokens: int = 0
    prompt_seconds: float = 0.0  # until the first new token
    tokens_per_second: float = 0.0  # from the time that most later tokens took


@dataclass
class Runtime:
    """The open sessions of a language model."""

    interface: Decoder
    decoder: Session
    encoder: Session | None
    cached: list[int] = field(default_factory=list)  # the tokens in the decoder's caches, if those hold one row

    def rewind(self, prompt: Sequence[int]) -> int:
        """Keep in the caches what they share with this prompt, and say how many tokens that is."""
        count = self.interface.count_reusable(self.cached, prompt)
        is_whole = count == len(self.cached)
        self.cached = []
        state = self.decoder._inference.recurrent
        return count if count and state and (is_whole or state.truncate(count)) else 0


class Growing(Protocol):
    """What the loop needs of an answer."""

    prompt: list[int]
    tokens: list[int]
    has_ended: bool

    def extend(self, logits: Array) -> int: ...


class Answer:
    """One prompt's answer, as it grows.

    Args:
        prompt: The user's tokens.
        tokens: What the decoder starts from: the prompt again, or an encoder-decoder's start token.
        ends: The tokens that end the answer.
        context: The tokens whose text the answer continues.
        reuses_caches: Whether the prompt goes on with a chat, whose start the caches may hold.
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
        reuses_caches: bool = False,
    ) -> None:
        self.prompt = prompt
        self.tokens = list(tokens)
        self.reuses_caches = reuses_caches
        self.new: list[int] = []  # without the end token
        self.finish_reason = ""
        self.has_ended = False
        self.logprobs: list[TokenLogprob] | None = None if settings.logprobs is None else []
        self._ends = ends
        self._context = context
        self._detokenizer = detokenizer
        self._settings = settings
        self._limit = min(context_length, len(tokens) + settings.count_new_tokens(len(tokens)))
        self._processor = LogitsProcessor(settings, prompt, len(tokens), self._limit, ends)
        self._random = settings.sampling.new_random()

    @property
    def text(self) -> str:
        return self._detokenizer.text(self._context, self.new, self.has_ended)

    @property
    def has_one_token_left(self) -> bool:
        return len(self.tokens) + 1 >= self._limit

    def count_candidates(self) -> int | None:
        """How many of the largest logits `extend` needs, or None for all."""
        return self._processor.count_candidates() if self.logprobs is None else None

    def extend(self, logits: Array) -> int:
        """Choose the next token."""
        scores = self._processor.process(logits, self.tokens)
        token = self._settings.sampling.pick(scores, self._random)
        self.tokens.append(token)
        if token not in self._ends:
            self.new.append(token)
        if self.logprobs is not None:
            self.logprobs.append(self._logprob_of(token, logits))
        if (
            token in self._ends
            or self._detokenizer.has_stop(self._context, self.new)
            or self._detokenizer.completes_any(self.tokens, self._settings.stop_strings)
        ):
            self.finish_reason = "stop"
        elif len(self.tokens) >= self._limit:
            self.finish_reason = "length"
        self.has_ended = bool(self.finish_reason)
        return token

    def _logprob_of(self, token: int, logits: Array) -> TokenLogprob:
        shifted = np.nan_to_num(logits.astype(np.float32)).astype(float)
        shifted -= shifted.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        count = min(self._settings.logprobs or 0, len(logprobs))
        likeliest = sorted(np.argpartition(-logprobs, count - 1)[:count].tolist(), key=lambda x: (-logprobs[x], x))
        top = [TokenLogprob(self._detokenizer.token_text(x), x, float(logprobs[x])) for x in likeliest]
        return TokenLogprob(self._detokenizer.token_text(token), token, float(logprobs[token]), top)


def decode(
    answers: Sequence[Growing],
    open_runtime: Callable[[], Runtime],
    usage: Usage,
    encoded: Mapping[str, Array] | None = None,
    reuses_caches: bool = False,
) -> Iterator[None]:
    """Give each answer one more token at each step. No other call may run the decoder until the last.

    Args:
        encoded: The decoder's inputs from its encoder. By default the encoder runs on the prompts.
        reuses_caches: Whether a single answer starts from what the caches hold of its prompt.
    """
    began = time.perf_counter()
    runtime = open_runtime()
    interface = runtime.interface
    if encoded is None:
        encoded = _encode(runtime.encoder, [answer.prompt for answer in answers]) if runtime.encoder else {}
    starts = [answer.tokens for answer in answers]
    ids = pad_rows(starts, 0, interface.pads_on_the_left)
    mask = mask_of(starts, interface.pads_on_the_left)
    last = [-1 if interface.pads_on_the_left or len(x) == ids.shape[1] else len(x) - 1 for x in starts]
    likeliest = _count_likeliest(answers)
    seconds = deque[float](maxlen=_TIMED_STEPS)
    session = None
    while running := [row for row, answer in enumerate(answers) if not answer.has_ended]:
        is_first = session is None
        # A model that was closed between two steps has lost its caches.
        previous = session
        runtime = open_runtime()
        session = runtime.decoder
        cached = 0
        if session is previous and interface.caches and not interface.outgrows_caches(mask):
            cached = ids.shape[1] - 1
        elif is_first and reuses_caches and len(answers) == 1:
            cached = runtime.rewind(answers[0].tokens)
            usage.cached_tokens += cached
        runtime.cached = []  # until the run has succeeded
        inputs = interface.inputs(ids[:, cached:], mask, **encoded)
        last_of = "logits" if max(last) < 0 else ""
        if not cached:
            session.reset_state()
            if is_first and not all(isinstance(x, Answer) and x.has_one_token_left for x in answers):
                following = interface.inputs(ids[:, -1:], np.pad(mask, ((0, 0), (0, 1)), constant_values=1), **encoded)
                session._inference.plan_ahead([(inputs, last_of), (following, "logits")], likeliest)
        logits = session._inference.run(inputs, last_of=last_of, likeliest=likeliest)["logits"]
        if len(answers) == 1:
            runtime.cached = answers[0].tokens.copy()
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


def _count_likeliest(answers: Sequence[Growing]) -> int:
    """How many tokens a GPU is to find, or 0 for all logits. Each number needs plans of its own, so there are two."""
    counts = (answer.count_candidates() if isinstance(answer, Answer) else None for answer in answers)
    most = max((count or MOST_TOKENS + 1 for count in counts), default=1)
    return 1 if most == 1 else MOST_TOKENS if most <= MOST_TOKENS else 0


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
