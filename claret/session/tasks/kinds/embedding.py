"""Embedding: an encoder gives each text a vector, and learns from pairs that belong together."""

from collections.abc import Sequence
from dataclasses import replace

from claret.errors import InputError
from claret.session.data.loss_fields import as_number
from claret.session.data.row import Row, name_key
from claret.session.data.rows import text_fields
from claret.session.tasks.kinds.task import Answers, Task, Training
from claret.session.tasks.options import as_list
from claret.session.tasks.pipelines.encoder import Encoder
from claret.session.tasks.text.examples import Texts
from claret.session.training.losses.standard import Contrastive, Loss
from claret.session.training.metrics.agreement import Retrieval

USUAL_LABELS = "label", "labels", "score"


class Embedding(Task):
    NAME = "embedding"
    NEEDS = "a text encoder without a head"

    pipeline: Encoder

    def is_suitable(self) -> bool:
        """Training on pairs needs its loss, since the second text of a row could be a label too."""
        if not isinstance(self.pipeline, Encoder):
            return False
        if not self.data.is_labelled:
            return not self.pipeline.has_head
        if self.options.loss is None:
            return self.is_asked or (self.data.is_evaluated and not (self.pipeline.has_head or self._has_labels()))
        return isinstance(self.options.loss, Loss) and not self.options.loss.needs_labels

    def prepare(self, loss: Loss | None) -> Training:
        encoder = self.pipeline
        encoder.check_embeds()
        names = as_list(self.options.prompt_name)
        fields = text_fields(self.data.rows[0], as_list(self.options.text), 2, as_list(self.options.label))
        if len(fields) != 2 or len(names) > 2:
            raise InputError(f"contrastive training takes two texts, each with one prompt at most, not {fields}")
        prompts = [encoder.settings.prompt(name) for name in names] or [encoder.settings.prompt(None)]
        model = encoder.graph.with_modules(encoder.model)

        def encode(rows: Sequence[Row]) -> Texts:
            _check_related(rows, [*as_list(self.options.label), *USUAL_LABELS], fields)
            sides = [([fields[0]], prompts[0]), ([fields[1]], prompts[-1])]
            return encoder.encode(model, rows, sides, self.options.max_length, self.options.progress)

        held_out = encode(self.data.held_out_rows) if self.data.held_out_rows else None
        return Training(model, encode(self.data.rows), held_out, loss or Contrastive())

    def prepare_evaluation(self, loss: Loss | None) -> Training:
        return replace(self.prepare(loss), metrics=[Retrieval("accuracy"), Retrieval("mrr")])

    def answer(self) -> Answers:
        return Answers(self.pipeline.run(self.data))

    def _has_labels(self) -> bool:
        return bool(self.options.label) or any(map(self.data.rows[0].has, USUAL_LABELS))


def _check_related(rows: Sequence[Row], labels: Sequence[str], texts: Sequence[str]) -> None:
    names = [name for name in labels if name_key(name) not in map(name_key, texts)]
    for row in rows:
        if name := next((name for name in names if as_number(row.get(name)) <= 0), None):
            raise row.problem(
                f"has {row.get(name)!r} as its `{name}`, but the contrastive loss takes every pair as a match; leave "
                f"such rows out, or if that is the number of a class, pass --ignore-column {name}"
            )
