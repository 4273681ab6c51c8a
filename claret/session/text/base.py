"""What a language model and a text encoder share: their folder, training and adapters."""

import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from claret.errors import InputError
from claret.runtime.model.editing import Editor
from claret.runtime.model.files import FilePath
from claret.runtime.model.model import Model, load
from claret.runtime.model.payloads import Fetched
from claret.runtime.model.weights import Role
from claret.session.core import adapters
from claret.session.core.session import Session
from claret.session.text.examples import Texts
from claret.session.text.folder import Folder
from claret.session.text.tokenizer import Tokenizer
from claret.session.training import lora
from claret.session.training.callbacks import Callback, Progress, ProgressBar
from claret.session.training.history import History
from claret.session.training.lora_layers import Finder
from claret.session.training.lora_merging import merge
from claret.session.training.losses import Loss
from claret.session.training.metrics import Metric
from claret.session.training.optimizers import AdamW, Optimizer
from claret.session.training.schedules import CosineLR
from claret.session.training.session import TrainSession

CLIP_NORM = 1.0

_LORA_RATE, _FULL_RATE, _HEAD_RATE = 2e-4, 5e-5, 2e-3
_PACKED_FAMILIES = ("phi3",)  # whose PyTorch models have one layer for Q, K and V, and one for the gate and up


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


def _is_quantized(model: Model) -> bool:
    return any(re.search("NBits|Integer|Quantize|Bnb4", op.op_type) for op in model.structure.ops)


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


class TextModel(ABC):
    def __init__(self, folder: Folder, model: Model, adapter: FilePath | None, options: dict[str, Any]) -> None:
        self.folder, self.tokenizer, self._options = folder, Tokenizer(folder), options
        self._lock = threading.RLock()  # held by whatever uses or changes the sessions
        self._model, self._sessions, self._trained = model, list[Session](), list[str]()
        self._swapped: dict[str, Any] = {}  # what the sessions have in place of the model's own values
        if adapter is not None:
            self.load_adapter(adapter)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.folder.file}>"

    @property
    def model(self) -> Model:
        """With its current weights, and any adapters beside them."""
        return load(self._model, self._swapped)

    def load_adapter(self, path: FilePath | None) -> None:
        """Use the adapter in PEFT's folder, or with None use none. One for the same layers compiles nothing."""
        with self._lock:
            if path is None:
                values = {x.up: np.zeros(self._model.weights[x.up].shape) for x in adapters.adapters_of(self._model)}
            else:
                folder = Path(path) if os.path.isdir(path) else Path(path).parent
                if not os.path.exists(path):
                    raise InputError(f"there is no adapter at {os.fspath(path)}")
                model = self._with_room_for(adapters.PeftAdapter.read(folder))
                values = adapters.read_weights(folder, model)
                load(model, values)  # so that an error comes before any change
                if model is not self._model:
                    self._adopt(load(model, self._swapped))
            for session in self._sessions:
                session.update_weights({name: x for name, x in values.items() if name in session.core.model.weights})
            self._swapped |= values

    def save(self, folder: FilePath) -> None:
        """Write a folder like the one that was read, with the adapters merged wherever the weights are floats."""
        with self._lock:
            model = self.model
            if lora.adapter_names(model):
                names = (name for name, weight in model.weights.items() if weight.role is not Role.CONSTANT)
                model = merge(model, Fetched.by(model.values, names))[0]
            self._write(folder, model)

    def save_adapter(self, folder: FilePath) -> None:
        """Write the adapters as PEFT's folder."""
        if not (names := lora.adapter_names(model := self.model)):
            raise InputError("the model has no adapters; train it with `lora=`")
        weights = {name: model.values(name) for name in (*names, *self._trained)}
        adapters.write_peft(folder, weights, model, self.folder.setting("model_type", "type") in _PACKED_FAMILIES)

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
            self._adopt(trainer.model)
            self._trained = trainer.trainable

    @abstractmethod
    def _write(self, folder: FilePath, model: Model) -> None: ...

    def _adopt(self, model: Model) -> None:
        self.close()
        self._model, self._swapped = model, {}

    def _open(self, *models: tuple[Model, dict[str, str] | None]) -> None:
        """Each with its state."""
        with ExitStack() as opened:
            self._sessions = [
                opened.enter_context(Session(model, state=state, **self._options)) for model, state in models
            ]
            opened.pop_all()

    def _with_room_for(self, peft: adapters.PeftAdapter) -> Model:
        editor, ranks = Editor(self._model), dict[str, int]()
        for x in adapters.adapters_of(self._model):
            ranks[x.module] = max(ranks.get(x.module, 0), self._model.weights[x.up].shape[0])
        modules = (part.module for layer in lora.layers_of(editor, Finder(editor.model)) for part in layer.parts)
        if not (wanted := [module for module in dict.fromkeys(modules) if peft.layer_for(module)]):
            raise InputError(
                f"the adapter is for other layers than the model has, such as {next(iter(peft.layers), '')!r}"
            )
        if all(ranks.get(module, 0) >= peft.rank for module in wanted):
            return self._model
        return lora.adapt(self._without_adapters(), lora.LoRA(wanted, peft.rank), np.random.default_rng(0))

    def _without_adapters(self) -> Model:
        editor, found = Editor(self._model), adapters.adapters_of(self._model)
        finder = Finder(editor.model)
        for x in {x.base: x for x in found}.values():
            editor.replace(finder.end_of(x), "Identity", [finder.makers[x.base].proto.output[0]])
        self._swapped = {name: x for name, x in self._swapped.items() if name not in lora.adapter_names(self._model)}
        return editor.finish().with_metadata(adapters.recorded([])) if found else self._model

    def _fit(
        self, task: Task, epochs: int | None, batch_size: int | None, lr: float | None, options: dict[str, Any]
    ) -> History:
        """`options` are those of TrainSession, and some of its `fit`."""
        max_steps, given, shows = (options.pop(name, None) for name in ("max_steps", "callbacks", "progress"))
        callbacks: list[Callback] = [CosineLR()] if given is None else list(given)
        rate = 0 if lr is None and options.get("optimizer") else lr
        with self._lock, self._open_trainer(task, options, rate) as trainer:
            callbacks += [TokenProgress(task.data)] if shows else []
            size = batch_size or task.batch_size
            history = trainer.fit(
                task.data, None, epochs, size, task.held_out, task.metrics, callbacks, max_steps=max_steps
            )
            self.adopt(trainer)
        return history

    def _open_trainer(self, task: Task, options: dict[str, Any], rate: float | None) -> TrainSession:
        self.close()
        return TrainSession(task.model, **task.completed(self._options | options, rate))
