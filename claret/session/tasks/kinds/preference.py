"""Preference: a language model learns by DPO to prefer chosen answers to rejected ones."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from claret.errors import InputError, warn
from claret.geometry import Array
from claret.session.data.row import Row, name_key
from claret.session.data.spool import Spool
from claret.session.tasks.generation.decoder import Decoder
from claret.session.tasks.kinds.completion import Completion
from claret.session.tasks.kinds.task import Training
from claret.session.tasks.memory import check_fits
from claret.session.tasks.progress import track
from claret.session.tasks.reference import Reference
from claret.session.tasks.text.examples import IGNORED, Example, Texts
from claret.session.tasks.text.padding import mask_of, pad_rows
from claret.session.tasks.text.preference_rows import SIDES, Pair, pairs_of
from claret.session.training.callbacks.base import Callback
from claret.session.training.callbacks.monitors import Checkpoint
from claret.session.training.distributed import ProcessGroup
from claret.session.training.evaluator import Evaluator, Run
from claret.session.training.losses.preference import DPO, LOGPROBS
from claret.session.training.losses.standard import Loss
from claret.session.training.metrics.per_sample import Metric
from claret.session.training.session import TrainSession

_LONGEST_ROW = 1024  # tokens, by default, as in TRL
_TIE = 1e-3  # in nats; less is rounding


@dataclass
class _RankedRight(Metric):
    """The share of pairs whose chosen answer scores higher. A tie counts half."""

    name: str
    is_relative: bool  # whether a score is the gain over the reference
    output: str | None = LOGPROBS

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        chosen, rejected = np.split(output - labels if self.is_relative else output, 2)
        return float(np.where(abs(chosen - rejected) < _TIE, 0.5, chosen > rejected).sum()), len(chosen)


class _Recorder(Metric):
    name = output = LOGPROBS

    def __init__(self) -> None:
        self.logprobs: list[Array] = []

    def measure(self, output: Array, labels: Array) -> tuple[float, int]:
        self.logprobs.append(np.stack(np.split(output, 2), 1))
        return 0.0, 1


class Preference(Completion):
    NAME = "preference"
    NEEDS = "a language model, and rows with `chosen` and `rejected`"
    RATES: ClassVar = {"lora": 5e-5, "full": 1e-6}

    _all: Texts  # the training pairs, and then those that are held out
    _reference: Reference

    def is_suitable(self) -> bool:
        if not super().is_suitable() or self.is_asked:
            return super().is_suitable()
        if not self.data.is_labelled or self.options.text:
            return False
        return set(SIDES) <= set(map(name_key, self.data.rows[0].names))

    def prepare(self, loss: Loss | None) -> Training:
        options = self.options
        if loss is not None and not isinstance(loss, DPO):
            raise InputError(f"rows with `chosen` and `rejected` train by DPO, not by {type(loss).__name__}")
        if options.label or options.text:
            raise InputError(
                "preferences are in `prompt`, `chosen` and `rejected`; name others as in --column chosen=good"
            )
        if options.lora_dropout:
            raise InputError("DPO trains without dropout, so leave out --lora-dropout")
        decoder = self._check_model()
        limit = min(self.pipeline.context_length, options.max_length or _LONGEST_ROW)
        if loss is None:
            packs_tokens = self.pipeline.start_id is None and limit <= (decoder.short_length or limit)
            loss = DPO(DPO.beta if options.beta is None else options.beta, packs_tokens, output="logits")
        pairs = self._read_pairs(self.data.rows, limit)
        count = len(pairs)
        if self.data.held_out_rows:
            pairs = Spool(itertools.chain(pairs, self._read_pairs(self.data.held_out_rows, limit)))
        self._reference = Reference(pairs)
        self._all = _make_samples(pairs, decoder, loss, self._reference)
        data, held_out = (replace(self._all, rows=rows) for rows in np.split(self._all.rows, [count]))
        metrics = [_RankedRight("accuracy", True), _RankedRight("likelihood_accuracy", False)]
        return Training(self.pipeline.model, data, held_out if len(held_out) else None, loss, metrics)

    def begin_training(
        self, trainer: TrainSession, training: Training, saved: Mapping[str, Any] | None, ranks: ProcessGroup | None
    ) -> Sequence[Callback]:
        """Before its first step the session is the model as it came, with its weights rounded as they will be."""
        options = self.options
        used = training.data.rows[trainer._rows_ahead(training.data, options.batch_size or 1, options.max_steps)]
        rows = np.union1d(used, training.held_out.rows) if training.held_out else np.sort(used)
        if saved is not None:
            self._reference.restore(saved.get(Reference.__name__, {}))
            self._reference.check_scored(rows)
        else:
            # A run that asks for checkpoints may be taken further, and by then its reference is gone.
            saves = options.checkpoint or any(isinstance(x, Checkpoint) for x in options.callbacks or ())
            rows = self._all.rows if saves else rows
            self._score_reference(rows, lambda batches, metric: trainer.evaluate(batches, metrics=[metric]), ranks)
        return [self._reference]

    def prepare_evaluation(self, loss: Loss | None) -> Training:
        training = self.prepare(loss)
        rows = (training.held_out or training.data).rows
        if self.pipeline.base_model is training.model:
            warn("without --adapter the model is its own reference, so only likelihood_accuracy says how good it is")
        self.pipeline.close()

        def recall(run: Run, arrays: Mapping[str, Array]) -> dict[str, Any]:
            """The tuned model gets the same batches."""
            return self.data.partial_batches.run(run, {**arrays, "is reference": np.array(True)})

        with Evaluator(self.pipeline.base_model, training.loss, **self.data.session_options) as base:
            check_fits(base)
            self._score_reference(
                rows, lambda batches, metric: base.evaluate(batches, [metric], 1, recall=recall), None
            )
        return training

    def derive_figures(self, figures: Mapping[str, float]) -> dict[str, float]:
        return {}

    def _read_pairs(self, rows: Sequence[Row], limit: int) -> Sequence[Pair]:
        generator = self.pipeline
        with contextlib.closing(track(rows, len(rows), "tokenizing", self.options.progress)) as tracked:
            return pairs_of(tracked, generator.tokenizer, generator.end_ids[-1], generator.start_id, limit)

    def _score_reference(
        self, places: Array, evaluate: Callable[[Any, Metric], object], ranks: ProcessGroup | None
    ) -> None:
        """The longest pairs come first, so that a lack of memory shows at once. Ranks share the batches."""
        samples = replace(self._all, rows=places)
        self._reference.logprobs[places] = 0  # the pass computes a loss too
        size = max((self.options.batch_size or 1) // (ranks.size if ranks else 1), 1)
        order = np.argsort(-samples.lengths(), kind="stable")
        batches = np.split(order, range(size, len(order), size))
        mine = batches[ranks.rank :: ranks.size] if ranks else batches
        is_shown = self.options.progress and not (ranks and ranks.rank)
        recorder = _Recorder()
        with (
            ranks.together() if ranks else contextlib.nullcontext(),
            contextlib.closing(track(mine, len(mine), "scoring the reference", is_shown)) as tracked,
        ):
            evaluate(map(samples.take, tracked), recorder)
        scored = list(zip(mine, recorder.logprobs, strict=True))
        for rows, logprobs in itertools.chain(*ranks.gather_objects(scored)) if ranks else scored:
            self._reference.logprobs[samples.rows[rows]] = logprobs


def _make_samples(pairs: Sequence[Pair], decoder: Decoder, loss: DPO, reference: Reference) -> Texts:
    def examples_at(places: Array) -> list[Example]:
        taken = [pairs[at] for at in places]
        return [*(pair.chosen for pair in taken), *(pair.rejected for pair in taken)]

    def inputs_at(places: Array) -> dict[str, Array]:
        examples = examples_at(places)
        return decoder.training_inputs([x.ids[:-1] for x in examples], [x.source for x in examples])

    def labels_at(places: Array) -> Any:
        examples = examples_at(places)
        ids = [x.ids[:-1] for x in examples]
        targets = pad_rows([x.labels[1:] for x in examples], IGNORED)
        return loss.make_labels(pad_rows(ids, 0), mask_of(ids), targets, reference.logprobs[places].T.ravel())

    counts = np.fromiter((sum(len(x.ids) - 1 + len(x.source) for x in (y.chosen, y.rejected)) for y in pairs), int)
    return Texts(inputs_at, np.arange(len(pairs)), token_counts=counts, labels_at=labels_at)
