"""LanguageModel: generates text, and learns from it."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from claret.errors import InputError, ModelError, suggest
from claret.geometry import Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.model import Model, load
from claret.session.core.options import check_whole
from claret.session.text import joining
from claret.session.text.base import Task, TextModel
from claret.session.text.decoder import ENCODER_MASK, ENCODER_STATES, Decoder
from claret.session.text.examples import IGNORED, Texts, checked_messages, examples_of, mask_of, padded
from claret.session.text.folder import Folder
from claret.session.text.rows import Data, Row, read_rows
from claret.session.text.sampling import Sampling
from claret.session.text.tokenizer import Messages
from claret.session.training.history import History
from claret.session.training.losses import CrossEntropy

_LONGEST_ROW = 2048  # tokens, by default
_BATCH_SIZE = 4


@dataclass
class Usage:
    """Of the last call that generated."""

    prompt_tokens: int = 0
    new_tokens: int = 0
    prompt_seconds: float = 0.0  # until the first new token
    tokens_per_second: float = 0.0  # from the time that most later tokens took


class LanguageModel(TextModel):
    """A decoder or an encoder-decoder, as onnxruntime-genai, optimum or transformers.js writes it.

    Args:
        folder: A folder, one of its ONNX files, or `hf://OWNER/REPO/PATH`.
        adapter: A folder that PEFT or `save_adapter` wrote.
        **options: Those of `Session`, such as `device` and `precision`.

    Raises:
        ModelError: The folder lacks a file, or the graph has an input that is unknown.

    Example:
        >>> chat = claret.text.LanguageModel("smollm2")  # doctest: +SKIP
        >>> chat.generate("What is the capital of France?")  # doctest: +SKIP
        'The capital of France is Paris.'
    """

    def __init__(self, folder: FilePath, adapter: FilePath | None = None, **options: Any) -> None:
        place = Folder(folder)
        model = load(place.file)
        self._start: int | None = None
        if any(spec.name == ENCODER_STATES for spec in model.inputs):
            if place.encoder_file == place.file or not place.encoder_file.is_file():
                raise ModelError(f"{place.file} needs an encoder, but there is no encoder_model.onnx beside it")
            model = joining.joined(load(place.encoder_file), model)
            self._start = place.setting("decoder_start_token_id", "pad_token_id") or 0
        Decoder(model, place)
        super().__init__(place, model, adapter, options)
        ends = [*np.ravel(place.setting("eos_token_id")).tolist(), self.tokenizer.id_of("eos_token")]
        self._ends, self.usage = [end for end in ends if end is not None], Usage()
        self.context_length: int = place.setting("context_length", "max_position_embeddings", "n_positions") or 2**31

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
            **settings: `max_new_tokens` (256); `stop`, strings that end the answer; and `temperature`, `top_k`, `top_p`
                and `seed`. With none of those three, or a temperature of 0, the likeliest token is taken.

        Raises:
            InputError: A prompt is empty, or longer than the model's context.
        """
        is_one = isinstance(prompt, str) or (len(prompt) > 0 and isinstance(prompt[0], Mapping))
        prompts, sampling = [self._tokens(x, chat) for x in ([prompt] if is_one else prompt)], _sampling(settings)
        size = check_whole("batch_size", batch_size, 1) if self._decoder().takes_batches else 1
        answers, order = [""] * len(prompts), sorted(range(len(prompts)), key=lambda at: len(prompts[at]))
        self.usage = Usage()
        for rows in (order[at : at + size] for at in range(0, len(order), size)):
            for row, text in self._continued([prompts[at] for at in rows], sampling):
                answers[rows[row]] = text
        return answers[0] if is_one else answers

    def stream(self, prompt: str | Messages, *, chat: bool = True, **settings: Any) -> Iterator[str]:
        """The answer to one prompt, piece by piece. It takes the settings of `generate`."""
        tokens, sampling, self.usage = self._tokens(prompt, chat), _sampling(settings), Usage()

        def pieces() -> Iterator[str]:
            shown = 0
            for _, text in self._continued([tokens], sampling):
                if len(text) > shown:
                    yield text[shown:]
                    shown = len(text)

        return pieces()

    def fit(
        self,
        data: Data,
        epochs: int | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        validation: Data | None = None,
        max_length: int | None = None,
        **options: Any,
    ) -> History:
        """Learn the answers of rows with `messages`, `prompt` and `completion`, or all of rows with `text`.

        By default LoRA adapters on all layers train for 3 epochs, on batches of 4, with AdamW at a rate that falls from
        2e-4. `trainable="*"` trains the weights themselves, from 5e-5.

        Args:
            data: A JSONL or CSV file, or a list of dicts.
            validation: The same, to be evaluated after each epoch.
            max_length: Where a row is cut, in tokens. By default 2,048.
            **options: Those of `TrainSession`, such as `lora`; and `max_steps`, `callbacks` and `progress`.

        Raises:
            InputError: A row is malformed. The message gives its line.
        """
        rows = read_rows(data), None if validation is None else read_rows(validation)
        return self._fit(self.task(*rows, max_length), epochs, batch_size, lr, options)

    def task(self, rows: list[Row], held_out: list[Row] | None, max_length: int | None) -> Task:
        """What `fit` gives its TrainSession."""
        if not self._ends:
            raise ModelError(f"{self.folder.root} names no end token, so an answer's end could not be learnt")
        limit = min(self.context_length, check_whole("max_length", max_length or _LONGEST_ROW, 1))
        model = self.model
        decoder = Decoder(model, self.folder)

        def samples(rows: list[Row]) -> Texts:
            found = examples_of(rows, self.tokenizer, self._ends[-1], self._start, limit)
            return Texts(
                lambda at: decoder.training_inputs([found[x].ids[:-1] for x in at], [found[x].source for x in at]),
                np.arange(len(found)),
                token_counts=np.array([len(x.ids) - 1 + len(x.source) for x in found]),
                labels_at=lambda at: padded([found[x].labels[1:] for x in at], IGNORED),
            )

        loss = CrossEntropy(axis=-1, output="logits")
        return Task(model, loss, samples(rows), samples(held_out) if held_out else None, _BATCH_SIZE, prefers_lora=True)

    def _write(self, folder: FilePath, model: Model) -> None:
        encoder, decoder = joining.parted(model)
        self.folder.write(
            folder, {self.folder.file: decoder} | ({self.folder.encoder_file: encoder} if encoder else {})
        )

    def _decoder(self) -> Decoder:
        if not self._sessions:
            encoder, decoder = joining.parted(self.model)
            self._interface = Decoder(decoder, self.folder)
            self._open((decoder, self._interface.caches), *[(encoder, None)] if encoder else [])
        return self._interface

    def _tokens(self, prompt: str | Messages, chat: bool) -> list[int]:
        if isinstance(prompt, str) and not (chat and self.tokenizer.template):
            ids = self.tokenizer.encode(prompt).ids
        else:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else checked_messages(prompt)
            ids = self.tokenizer.encode(self.tokenizer.render(messages, opens_answer=True), special=False).ids
        if not 0 < len(ids) < self.context_length:
            raise InputError(
                f"a prompt must have from 1 to {self.context_length - 1:,} tokens, but one has {len(ids):,}"
            )
        return list(ids)

    def _continued(self, prompts: list[list[int]], sampling: Sampling) -> Iterator[tuple[int, str]]:
        """After each token: its row, and that row's text so far."""
        began, decoder, more = time.perf_counter(), self._decoder(), dict[str, Any]()
        self.usage.prompt_tokens += sum(map(len, prompts))
        self._sessions[0].reset_state()
        if self._start is not None:
            more[ENCODER_MASK] = mask_of(prompts)
            given = {"input_ids": padded(prompts, 0), "attention_mask": more[ENCODER_MASK]}
            more[ENCODER_STATES] = next(iter(self._sessions[1].run(given).values()))
            prompts = [[self._start]] * len(prompts)
        on_the_left, count = decoder.pads_on_the_left, len(prompts)
        ids, mask = padded(prompts, 0, on_the_left), mask_of(prompts, on_the_left)
        last: Array = np.array([-1 if on_the_left else len(prompt) - 1 for prompt in prompts])
        randoms = [np.random.default_rng(sampling.seed) for _ in prompts]
        answers, times = {row: list[int]() for row in range(count)}, list[float]()
        self._turn = turn = object()
        while answers:
            if self._turn is not turn:
                raise InputError("another call has generated since this stream's last piece, so it cannot go on")
            logits = self._sessions[0].run(decoder.inputs(ids, mask, **more))["logits"][np.arange(count), last]
            times.append(time.perf_counter() - began)
            self._note(times, len(answers))
            tokens = np.zeros((count, 1), np.int64)
            for row, answer in list(answers.items()):
                tokens[row] = token = sampling.pick(logits[row], randoms[row])
                answer += [token] * (token not in self._ends)
                is_full = len(answer) >= min(sampling.max_new_tokens, self.context_length - len(prompts[row]))
                text, has_ended = sampling.settled(self._text(prompts[row], answer), is_full or token in self._ends)
                if has_ended:
                    del answers[row]
                yield row, text
            # A row that has ended is masked, so that its positions stay within the context.
            mask = np.hstack([mask, [[int(row in answers)] for row in range(count)]])
            ids, last = tokens if decoder.caches else np.hstack([ids, tokens]), np.full(count, -1)
            began = time.perf_counter()

    def _text(self, prompt: list[int], answer: list[int]) -> str:
        """Some tokenizers drop a text's first space, which a continuation needs."""
        before = self.tokenizer.decode(prompt[-1:]) if not self.tokenizer.template else ""
        whole = self.tokenizer.decode([*prompt[-1:], *answer]) if before else ""
        return whole[len(before) :] if before and whole.startswith(before) else self.tokenizer.decode(answer)

    def _note(self, times: list[float], rows: int) -> None:
        self.usage.new_tokens += rows
        if len(times) == 1:
            self.usage.prompt_seconds += times[0]
        else:
            self.usage.tokens_per_second = rows / float(np.median(times[1:][-100:]))


def _sampling(settings: dict[str, Any]) -> Sampling:
    if strays := [name for name in settings if name not in Sampling.__annotations__]:
        raise InputError(f"there is no setting {strays[0]!r}; {suggest(strays[0], Sampling.__annotations__)}")
    return Sampling(**settings)
