"""What a language model and a text encoder share: their folder, training and adapters."""

import fnmatch
import json
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

from claret.errors import InputError, NonFiniteError, warn
from claret.geometry import Array
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats import peft_folder
from claret.runtime.model.formats.peft_folder import PeftAdapter
from claret.runtime.model.model import Model
from claret.runtime.model.payloads import Fetched
from claret.runtime.model.transforms import ties
from claret.runtime.model.transforms.lora import to_peft
from claret.runtime.model.transforms.lora.loading import updates_for, with_adapter, without_adapters
from claret.runtime.model.transforms.lora.merging import merge
from claret.runtime.model.weights import Role
from claret.session.core.session import Session
from claret.session.tasks.origin import family_of, origin_of
from claret.session.tasks.text.examples import Texts
from claret.session.tasks.text.folder import Folder
from claret.session.tasks.text.tokenizer import Tokenizer
from claret.session.training import lora
from claret.session.training.callbacks.base import Callback, Progress, ProgressBar
from claret.session.training.callbacks.schedules import CosineLR
from claret.session.training.fit.history import History
from claret.session.training.fit.interrupts import finishing
from claret.session.training.losses.standard import Loss
from claret.session.training.metrics.per_sample import Metric
from claret.session.training.optimizers.standard import AdamW, Optimizer
from claret.session.training.session import TrainSession

CLIP_NORM = 1.0

_LORA_RATE, _FULL_RATE, _HEAD_RATE = 2e-4, 5e-5, 2e-3
# In a saved model's metadata: the weights that differ from the PyTorch model's beside the adapters that it still has.
# It is null once adapters and weights no longer lead back to that model.
_TRAINED = "claret.trained"
_LAST_LAYER = re.compile(r"(^|\.)(classifier|score)(\.out_proj)?\.(bias|weight)$")


@dataclass(frozen=True)
class Task:
    """What is to be learnt, with the defaults that suit it."""

    model: Model
    loss: Loss
    data: Texts
    held_out: Texts | None
    batch_size: int
    prefers_lora: bool
    metrics: Sequence[Metric] = ()
    fresh: Sequence[str] = field(default_factory=list)  # the weights of a new head

    def completed(self, options: dict[str, Any], rate: float | None) -> dict[str, Any]:
        """A TrainSession's options, with defaults for those that are missing or None."""
        defaults: dict[str, Any] = {"optimizer": AdamW(), "clip_norm": CLIP_NORM}
        options = defaults | {name: x for name, x in options.items() if x is not None}
        adapted = lora.adapter_names(self.model)
        is_chosen = adapted or "lora" in options or "trainable" in options
        if not is_chosen and (self.prefers_lora or _is_quantized(self.model)):
            options["lora"] = lora.LoRA(lora.ALL_LINEAR)
        elif not adapted and "lora" not in options and (fixed := self._quantized_choices(options)):
            options["lora"] = lora.LoRA(fixed)
            warn(f"{len(fixed)} of the layers that `trainable` names are quantized, so LoRA adapters train beside them")
        optimizer: Optimizer = options["optimizer"]
        has_adapters = bool(adapted) or "lora" in options
        if rate != 0:
            optimizer.lr = rate or (_LORA_RATE if has_adapters else _FULL_RATE)
        if self.fresh and rate is None:
            optimizer.groups = {name: {"lr": _HEAD_RATE} for name in self.fresh}
        if self.fresh and (has_adapters or "trainable" in options):
            given = options.get("trainable", ())
            options["trainable"] = [*([given] if isinstance(given, str) else given), *self.fresh]
        return options | {"loss": self.loss}

    def _quantized_choices(self, options: dict[str, Any]) -> list[str]:
        """The nodes of the quantized layers that `trainable` asks for and `frozen` does not."""

        def is_among(names: list[str], patterns: Sequence[str] | str) -> bool:
            return any(fnmatch.filter(names, x) for x in ([patterns] if isinstance(patterns, str) else patterns))

        chosen = []
        for layer in lora.quantized_layers(self.model) if "trainable" in options else ():
            names = [layer.weight, *(f"{part.module}.weight" for part in layer.parts)]
            if is_among(names, options["trainable"]) and not is_among(names, options.get("frozen", ())):
                chosen.append(layer.op.name)
        return chosen


def _is_quantized(model: Model) -> bool:
    return any(re.search("NBits|Integer|Quantize|Bnb4", op.op_type) for op in model.structure.ops)


def _class_count(adapter: PeftAdapter) -> int:
    """By the last layer of the classifier that an adapter holds; 0 if it has none."""
    found = {name: value for name, value in adapter.tensors.items() if _LAST_LAYER.search(name)}
    return len(found[min(found)]) if found else 0  # a bias comes first, and has no layout


class TokenProgress(ProgressBar):
    """It also shows the tokens per second, without padding."""

    def __init__(self, data: Texts) -> None:
        super().__init__()
        self._tokens, self._first_step = int(data.lengths().sum()), 0

    def on_epoch_begin(self, progress: Progress) -> None:
        super().on_epoch_begin(progress)
        self._first_step = progress.step

    def figures(self, progress: Progress, seconds: float) -> str:
        done = self._tokens * (progress.step - self._first_step) / (progress.steps or 1)
        return f"{super().figures(progress, seconds)}  {done / seconds:,.0f} tokens/s"


class _StepWatch(Callback):
    has_stepped = False

    def on_step_end(self, progress: Progress) -> None:
        self.has_stepped = True


class TextModel(ABC):
    _head_metadata: Sequence[str] = ()  # the keys of the metadata that describe a head, and so travel with it

    def __init__(self, folder: Folder, model: Model, adapter: FilePath | None, options: dict[str, Any]) -> None:
        self.folder, self.tokenizer, self._options = folder, Tokenizer(folder), options
        self._lock = threading.RLock()  # held by whatever uses or changes the sessions
        self._model, self._sessions = model, list[Session]()
        self._served = model  # what the sessions were opened on; they may have taken other weights since
        trained = json.loads(model.metadata.get(_TRAINED, "[]"))
        self._is_own_base = trained is None or (_TRAINED in model.metadata and not lora.adapter_names(model))
        self._trained: list[str] = [] if self._is_own_base else trained  # what an adapter must hold whole
        self._base = model, self._trained  # the two as they are without an adapter
        if adapter is not None:
            self.load_adapter(adapter)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.folder.file}>"

    @property
    def model(self) -> Model:
        """With its current weights, and any adapters beside them."""
        return self._model

    def load_adapter(self, path: FilePath | None) -> None:
        """Use the adapter in PEFT's folder, or with None use none. Nothing remains of the last one, not even its head.

        One for the same layers compiles nothing.
        """
        with self._lock:
            model, trained = self._base
            if path is not None:
                model, replaced = self._with_adapter(without_adapters(model), peft_folder.read(path))
                trained = [*trained, *replaced]
            updates = updates_for(self._served, self._model, model) if self._sessions else None
            if updates is None:
                self.close()
            else:
                self._update_sessions(updates)
            self._model, self._trained = model, trained

    def save(self, folder: FilePath) -> None:
        """Write a folder like the one that was read, with the adapters merged wherever the weights are floats."""
        with self._lock:
            model, trained = self._model, self._trained
            if has_adapters := bool(lora.adapter_names(model)):
                names = (name for name, weight in model.weights.items() if weight.role is not Role.CONSTANT)
                model, merged = merge(model, Fetched.by(model.values, names))
                trained = list(dict.fromkeys([*trained, *merged]))
            if has_adapters or trained:
                leads_back = lora.adapter_names(model) and not self._is_own_base
                model = model.with_metadata({_TRAINED: json.dumps(trained if leads_back else None)})
            self._write(folder, model)

    def save_adapter(self, folder: FilePath, base: FilePath | None = None) -> None:
        """Write the adapters as PEFT's folder, with every other weight that has been trained or loaded.

        Args:
            base: The PyTorch model's folder or its name on the hub, for `AutoPeftModel`. By default it is the one that
                this model's folder holds or names.
        """
        with self._lock:
            if not lora.adapter_names(self._model):
                raise InputError("the model has no adapters; train it with `lora=`")
            model = self._for_adapter(self._model)
            base = base or (self.folder.root.absolute() if self._is_own_base else None)
            labels = {key: model.metadata[key] for key in self._head_metadata if key in model.metadata}
            to_peft.write(folder, model, set(self._trained), origin_of(self.folder, model, base), labels)

    def close(self) -> None:
        """Release the device's memory. The next use takes it again."""
        with self._lock:
            while self._sessions:
                self._sessions.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def adopt(self, trainer: TrainSession) -> None:
        """Go on with the weights that a session has trained for one of this model's tasks."""
        with self._lock:
            model, adapters = trainer.model, lora.adapter_names(trainer._core.model)
            names = [name for name in trainer.trainable if name not in adapters]
            names += [tie.copy for tie in ties.ties_in(trainer._core.model) if tie.original in names]
            self.close()
            self._model, self._trained = model, list(dict.fromkeys([*self._trained, *names]))
            if not adapters:
                self._base = self._model, self._trained

    @abstractmethod
    def _write(self, folder: FilePath, model: Model) -> None: ...

    def _with_head_for(self, model: Model, count: int, metadata: Mapping[str, str]) -> Model:
        """The model with room for an adapter's classifier, which has `count` outputs and this metadata."""
        return model

    def _for_adapter(self, model: Model) -> Model:
        """The model as an adapter's file shall hold it."""
        return model

    def _with_adapter(self, model: Model, adapter: PeftAdapter) -> tuple[Model, list[str]]:
        if count := _class_count(adapter):
            model = self._with_head_for(model, count, adapter.metadata)
        labels = {key: adapter.metadata[key] for key in self._head_metadata if key in adapter.metadata}
        return with_adapter(model.with_metadata(labels) if labels else model, adapter, family_of(self.folder))

    def _update_sessions(self, values: dict[str, Array]) -> None:
        try:
            for session in self._sessions:
                session.update_weights({name: x for name, x in values.items() if name in session._core.weights.names})
        except BaseException:  # one session may have the new weights, and another the old
            self.close()
            raise

    def _open(self, *models: tuple[Model, dict[str, str] | None]) -> None:
        """Each with its state."""
        with ExitStack() as opened:
            self._sessions = [
                opened.enter_context(Session(model, state=state, **self._options)) for model, state in models
            ]
            opened.pop_all()
        self._served = self._model

    def _fit(
        self, task: Task, epochs: int | None, batch_size: int | None, lr: float | None, options: dict[str, Any]
    ) -> History:
        """`options` are those of TrainSession, and some of its `fit`."""
        max_steps, given, shows = (options.pop(name, None) for name in ("max_steps", "callbacks", "progress"))
        callbacks: list[Callback] = [watch := _StepWatch(), *([CosineLR()] if given is None else given)]
        rate = 0 if lr is None and options.get("optimizer") else lr
        with self._lock, self._open_trainer(task, options, rate) as trainer:
            callbacks += [TokenProgress(task.data)] if shows else []
            size = batch_size or task.batch_size
            try:
                history = trainer.fit(
                    task.data, None, epochs, size, task.held_out, task.metrics, callbacks, max_steps=max_steps
                )
            except BaseException as error:
                if watch.has_stepped and not isinstance(error, NonFiniteError):  # a diverged model is not worth keeping
                    with finishing():
                        self.adopt(trainer)
                raise
            with finishing():
                self.adopt(trainer)
        return history

    def _open_trainer(self, task: Task, options: dict[str, Any], rate: float | None) -> TrainSession:
        self.close()
        return TrainSession(task.model, **task.completed(self._options | options, rate))
