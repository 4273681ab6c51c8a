"""Completion: a language model learns and writes answers."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from claret.errors import InputError, ModelError
from claret.geometry import Array
from claret.session.data.row import Row
from claret.session.data.rows import text_fields
from claret.session.tasks.generation.decoder import Decoder
from claret.session.tasks.kinds.replies import answer_chats
from claret.session.tasks.kinds.task import Answers, Task, Training
from claret.session.tasks.options import as_list
from claret.session.tasks.pipelines.generator import Generator
from claret.session.tasks.progress import track
from claret.session.tasks.text.chats import Chat, chat_of
from claret.session.tasks.text.examples import IGNORED, Texts, examples_of
from claret.session.tasks.text.padding import pad_rows
from claret.session.tasks.text.row_forms import as_plain_text, has_listed_prompt, standardize
from claret.session.training.losses.standard import CrossEntropy, Loss

_LONGEST_ROW = 2048  # tokens, by default
_CONTEXT_FIELDS = "system", "system_prompt", "tools", "functions", "documents", "chat_template_kwargs"


class Completion(Task):
    NAME = "completion"
    NEEDS = "a language model"
    DEFAULTS: ClassVar = {"batch_size": 4}
    PREFERS_LORA = True
    GIVES_ARRAYS = False
    GENERATES = True

    pipeline: Generator

    def is_suitable(self) -> bool:
        return isinstance(self.pipeline, Generator)

    def prepare(self, loss: Loss | None) -> Training:
        generator = self.pipeline
        on_logits = make_token_loss(loss)
        if self.options.label or len(as_list(self.options.text)) > 1:
            raise InputError("a language model learns from `messages`, `prompt` and `completion`, or one --text")
        decoder = self._check_model()
        data = self._encode(self.data.rows, decoder)
        held_out = self._encode(self.data.held_out_rows, decoder) if self.data.held_out_rows else None
        return Training(generator.model, data, held_out, on_logits)

    def answer(self) -> Answers:
        return answer_chats(self.pipeline, [self._read_prompt(row) for row in self.data.rows], self.data)

    def derive_figures(self, figures: Mapping[str, float]) -> dict[str, float]:
        with np.errstate(over="ignore"):
            return {"perplexity": float(np.exp(figures["loss"]))}

    def _check_model(self) -> Decoder:
        """The model's interface, if it can be trained."""
        generator = self.pipeline
        if not generator.end_ids:
            raise ModelError(f"{generator.folder.root} names no end token, so an answer's end could not be learnt")
        decoder = Decoder(generator.model, generator.folder)
        if decoder.scores_only_last:
            raise ModelError(
                f"{generator.folder.file} gives the logits of its last token only, and training needs those of every "
                "token; export it again, without the builder's prune_lm_head"
            )
        return decoder

    def _encode(self, rows: Sequence[Row], decoder: Decoder) -> Texts:
        generator = self.pipeline
        limit = min(generator.context_length, self.options.max_length or _LONGEST_ROW)
        with contextlib.closing(track(rows, len(rows), "tokenizing", self.options.progress)) as tracked:
            chosen = (as_plain_text(row, self.options.text[0]) for row in tracked) if self.options.text else tracked
            found = examples_of(chosen, generator.tokenizer, generator.end_ids[-1], generator.start_id, limit)
        sizes = np.fromiter(((len(x.ids) - 1 + len(x.source), x.row) for x in found), (int, 2), len(found))

        def inputs_at(places: Array) -> dict[str, Array]:
            examples = [found[x] for x in places]
            return decoder.training_inputs([x.ids[:-1] for x in examples], [x.source for x in examples])

        return Texts(
            inputs_at,
            np.arange(len(found)),
            token_counts=sizes[:, 0],
            labels_at=lambda at: pad_rows([found[x].labels[1:] for x in at], IGNORED),
            groups=sizes[:, 1],
        )

    def _read_prompt(self, row: Row) -> Chat:
        """The chat that training would read. Its last message is the row's own answer, or a placeholder."""
        row = row if self.options.text else standardize(row, needs_answer=False)
        named = as_list(self.options.text) or next(([x] for x in ("messages", "prompt") if row.has(x)), [])
        name, *others = text_fields(row, named, 1, ["label", *_CONTEXT_FIELDS])
        if others:
            raise InputError(f"this model takes one text a row, not {[name, *others]}")
        fields = {x: row.get(x) for x in _CONTEXT_FIELDS} | {"completion": "-"}
        prompt = row.get(name) if isinstance(row.get(name), list) else row.text(name)
        is_chat = name == "messages" or (name == "prompt" and has_listed_prompt(row))
        try:
            chat = chat_of(Row(row.place, fields | {"messages" if is_chat else "prompt": prompt}))
        except InputError as error:
            raise error if str(error).startswith(row.place) else row.problem(f"cannot be used: {error}") from None
        assert chat
        if len(chat.messages) < 2:
            raise row.problem("has no message to answer")
        return chat


def make_token_loss(loss: Loss | None) -> Loss:
    """The cross-entropy of each next token, with the settings of the user's own."""
    if loss and type(loss) is not CrossEntropy:
        raise InputError("this model trains with --loss cross-entropy")
    return replace(loss if isinstance(loss, CrossEntropy) else CrossEntropy(), axis=-1, output="logits")
