"""Generator: the pipeline of a language model."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

from claret.errors import InputError, ModelError
from claret.geometry import Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats.gguf.container import is_gguf
from claret.runtime.opencl import devices
from claret.session.core.options import check_whole
from claret.session.tasks.generation.decoder import ENCODER_IDS
from claret.session.tasks.generation.detokenizer import Detokenizer
from claret.session.tasks.generation.loop import Answer, Stream, Usage, decode
from claret.session.tasks.generation.reply import Reply
from claret.session.tasks.generation.settings import GenerationSettings, combine_settings
from claret.session.tasks.pipelines.decoding_model import DecodingModel, read_model, takes_audio
from claret.session.tasks.text.chat_template import Messages
from claret.session.tasks.text.folder import Folder
from claret.session.tasks.text.messages import check_messages, check_tools


@dataclass(frozen=True)
class Request:
    """The checked arguments of a call that generates."""

    settings: GenerationSettings
    detokenizer: Detokenizer
    chat: bool
    tools: list[Any]
    switches: Mapping[str, Any]  # further variables of the chat template


class Generator(DecodingModel):
    """A decoder or an encoder-decoder, with its caches and its generation settings."""

    def __init__(self, folder: FilePath, adapter: FilePath | None = None, **options: Any) -> None:
        place = Folder(folder)
        devices.start_self_test(options.get("device"))
        model = read_model(place)
        if takes_audio(model):
            raise ModelError(f"{folder} transcribes audio; use `claret run MODEL --input FILE`, or claret.speech")
        self._has_encoder = any(spec.name == ENCODER_IDS for spec in model.inputs)
        self._stream: Stream | None = None  # whose answer the caches hold
        super().__init__(place, model, adapter, options)

    @overload
    def generate(self, prompt: str | Messages, **settings: Any) -> str: ...
    @overload
    def generate(self, prompt: Sequence[str] | Sequence[Messages], **settings: Any) -> list[str]: ...

    def generate(self, prompt: Any, *, batch_size: int = 8, chat: bool = True, **settings: Any) -> str | list[str]:
        """The answer to a prompt, or a list of them for a list of prompts. Each is what it would be alone.

        Args:
            prompt: A user's message, or a list of `{"role": ..., "content": ...}`.
            batch_size: How many prompts run together.
            chat: False continues a text as it is, without the model's chat template.
            **settings: `max_new_tokens`; `stop`, strings that end the answer; `repetition_penalty`; and `temperature`,
                `top_k`, `top_p`, `min_p` and `seed`. With none of those four, or a temperature of 0, the likeliest
                token is taken. The model's generation_config.json gives the defaults; without it, an answer has up to
                256 tokens. `tools` and `chat_template_kwargs` go to the chat template.

        Raises:
            InputError: A prompt is empty, or longer than the model's context.
            ModelError: The model's generation settings ask for something that claret does not support.
        """
        request = self.read_request(chat, settings)
        answers = [self.begin_answer(x, request) for x in ([prompt] if _is_one(prompt) else prompt)]
        self.complete(answers, batch_size)
        return answers[0].text if _is_one(prompt) else [answer.text for answer in answers]

    @overload
    def respond(self, prompt: str | Messages, **settings: Any) -> Reply: ...
    @overload
    def respond(self, prompt: Sequence[str] | Sequence[Messages], **settings: Any) -> list[Reply]: ...

    def respond(self, prompt: Any, *, batch_size: int = 8, chat: bool = True, **settings: Any) -> Reply | list[Reply]:
        """`generate`, but each answer is a `Reply`, which has its tool calls and says why it has ended.

        `logprobs=N` adds the log-probability of each new token, and of the N likeliest at its place.
        """
        request = self.read_request(chat, settings)
        prompts = [prompt] if _is_one(prompt) else prompt
        answers = [self.begin_answer(x, request) for x in prompts]
        self.complete(answers, batch_size)
        turns = (0 if isinstance(x, str) else len(x) for x in prompts)
        replies = [self.reply_of(answer, request, turn) for answer, turn in zip(answers, turns, strict=True)]
        return replies[0] if _is_one(prompt) else replies

    def stream(self, prompt: str | Messages, *, chat: bool = True, **settings: Any) -> Iterator[str]:
        """The answer to one prompt, piece by piece. It takes the settings of `generate`.

        Another call that needs the model first completes this answer, whose rest then waits to be read.
        """
        return self.read_stream(self.begin_answer(prompt, self.read_request(chat, settings)))

    @property
    def defaults(self) -> Mapping[str, Any]:
        return {**self.DEFAULTS, "output": "tuned.gguf"} if is_gguf(self.folder.file) else self.DEFAULTS

    def load_adapter(self, path: FilePath | None) -> None:
        """Use PEFT's folder or a `.gguf` adapter, or with None none. One for the same layers compiles nothing."""
        with self._take_turn():
            super().load_adapter(path)

    @functools.cached_property
    def _published_settings(self) -> dict[str, Any]:
        return self._config.read()

    @functools.cached_property
    def start_id(self) -> int | None:
        return self._config.start_id if self._has_encoder else None

    @contextlib.contextmanager
    def _take_turn(self) -> Iterator[None]:
        """An open stream is completed first, so that all of its answer comes from its own caches and weights."""
        with self._lock:
            if self._stream:
                self._stream.finish()
                self._stream = None
            yield

    def read_stream(self, answer: Answer) -> Iterator[str]:
        usage = Usage()
        stream = Stream(decode([answer], self._open_runtime, usage, reuses_caches=answer.reuses_caches))
        with self._take_turn():
            self.usage = usage
            self._stream = stream
        shown = 0
        is_open = True
        try:
            while is_open:
                with self._lock:
                    stream.advance()
                    is_open = stream.is_open
                    piece = answer.text[shown:]
                if piece:
                    shown += len(piece)
                    yield piece
        finally:
            stream.is_open = False  # the garbage collector may come here, so this takes no lock
        if stream.error:
            raise stream.error

    def read_request(self, chat: bool, arguments: Mapping[str, Any]) -> Request:
        """Check the arguments of a call."""
        given = dict(arguments)
        switches = given.pop("chat_template_kwargs", None) or {}
        if not isinstance(switches, Mapping):
            raise InputError(f"chat_template_kwargs must be a dict, but is {switches!r:.80}")
        tools = check_tools(given.pop("tools", None) or switches.get("tools") or [])
        settings = combine_settings(self._published_settings, given)
        return Request(settings, Detokenizer(self.tokenizer, settings.stop), chat, tools, switches)

    def begin_answer(self, prompt: str | Messages, request: Request) -> Answer:
        ids = self.encode_prompt(prompt, request)
        # A decoder needs a place for the answer's first token.
        longest = self.context_length if self._has_encoder else self.context_length - 1
        if not 0 < len(ids) <= longest:
            raise InputError(
                f"a prompt must have from 1 to {longest:,} tokens, but one has {'more' if ids else 'none'}"
            )
        is_chat = self._is_chat(prompt, request)
        first = ids if self.start_id is None else [self.start_id]
        ends = [*self.end_ids, *self.tokenizer.turn_end_ids] if is_chat else self.end_ids
        context = [] if is_chat or self._has_encoder else request.detokenizer.context_of(ids)
        # Any other prompt is read whole, so that its result does not depend on earlier calls even in its rounding.
        goes_on = not isinstance(prompt, str) and any(x["role"] == "assistant" for x in check_messages(prompt))
        return Answer(ids, first, ends, context, request.detokenizer, request.settings, self.context_length, goes_on)

    def encode_prompt(self, prompt: str | Messages, request: Request) -> list[int]:
        """A prompt's tokens; of one that is far too long, only more than the context holds."""
        if self._is_chat(prompt, request):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else check_messages(prompt)
            text = self.tokenizer.require_template().render(messages, True, request.tools, request.switches)
            return self.tokenizer.text_ids(text, self.context_length, special=False)
        if request.tools or request.switches:
            raise InputError("tools and chat_template_kwargs need a chat template, but the prompt is plain text")
        return self.tokenizer.text_ids(str(prompt), self.context_length)

    def reply_of(self, answer: Answer, request: Request, turn: int = 0) -> Reply:
        """`turn` tells its calls' ids from those of the chat's other answers."""
        if request.tools and answer.finish_reason:
            from claret.session.tasks.text.tool_calls import split_calls

            written = self.tokenizer.decode(answer.new, keeps_special=True)
            before, calls = split_calls(self.tokenizer.require_template(), written, request.tools)
            if calls:
                text = self.tokenizer.decode(self.tokenizer.encode(before, special=False).ids)
                # Mistral's templates want ids of nine letters or digits.
                named = [{"id": f"c{turn % 10**5:05}{at:03}", **call} for at, call in enumerate(calls)]
                reason = "tool_calls" if answer.finish_reason == "stop" else answer.finish_reason
                return Reply(text, reason, named, answer.logprobs)
        return Reply(answer.text, answer.finish_reason or "interrupted", [], answer.logprobs)

    def _is_chat(self, prompt: str | Messages, request: Request) -> bool:
        return not isinstance(prompt, str) or bool(request.chat and self.tokenizer.template)

    def complete(
        self, answers: Sequence[Answer], batch_size: int, on_batch: Callable[[list[Answer]], object] = lambda _: None
    ) -> None:
        """Make the answers, in batches of similar prompts' lengths."""
        check_whole("batch_size", batch_size, 1)
        waiting = sorted(answers, key=lambda answer: len(answer.prompt))
        reuses_caches = len(answers) == 1 and answers[0].reuses_caches
        with self._take_turn():
            self.usage = Usage()
            while waiting:
                size = batch_size if self._open_runtime().interface.takes_batches else 1
                for _ in decode(waiting[:size], self._open_runtime, self.usage, reuses_caches=reuses_caches):
                    pass
                on_batch(waiting[:size])
                del waiting[:size]

    def _update_sessions(self, values: dict[str, Array]) -> None:
        self._runtime.cached = []
        super()._update_sessions(values)


def _is_one(prompt: Any) -> bool:
    return isinstance(prompt, str) or (len(prompt) > 0 and isinstance(prompt[0], Mapping))
