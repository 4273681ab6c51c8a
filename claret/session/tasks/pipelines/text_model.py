"""What a language model and a text encoder share: their folder, training and adapters.

A model that only answers starts from the cache, so what training and saving need is imported at its use.
"""

from __future__ import annotations

import json
import re
import threading
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, ClassVar

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.declarations import Role
from claret.runtime.model.files import FilePath
from claret.runtime.model.formats.gguf.container import has_gguf_suffix
from claret.runtime.model.model import Model
from claret.runtime.model.payloads import Fetched
from claret.session.core.session import Session
from claret.session.tasks.memory import check_fits
from claret.session.tasks.options import TrainOptions
from claret.session.tasks.pipelines.pipeline import Pipeline
from claret.session.tasks.text.folder import Folder

if TYPE_CHECKING:
    from claret.runtime.model.formats.peft_folder import PeftAdapter
    from claret.session.training.session import TrainSession

_HEAD_RATE = 2e-3
# In a saved model's metadata: the weights that differ from the PyTorch model's beside the adapters that it still has.
# It is null once adapters and weights no longer lead back to that model.
_TRAINED = "claret.trained"
_LAST_LAYER = re.compile(r"(^|\.)(classifier|score)(\.out_proj)?\.(bias|weight)$")


def _adapter_names(model: Model) -> list[str]:
    from claret.session.training.lora import adapter_names

    return adapter_names(model)


def _class_count(adapter: PeftAdapter) -> int:
    """By the last layer of the classifier that an adapter holds; 0 if it has none."""
    found = {name: value for name, value in adapter.tensors.items() if _LAST_LAYER.search(name)}
    return len(found[min(found)]) if found else 0  # a bias comes first, and has no layout


class TextModel(Pipeline):
    """A model with a tokenizer, which is read from a folder and written as one."""

    DEFAULTS: ClassVar = {
        "output": "tuned",
        "optimizer": "adamw",
        "schedule": "cosine",
        "batch_size": 16,
        "clip_norm": 1.0,
        "restore_batch_norm": False,
    }

    _head_metadata: Sequence[str] = ()  # the keys of the metadata that describe a head, and so travel with it

    def __init__(self, folder: Folder, model: Model, adapter: FilePath | None, options: dict[str, Any]) -> None:
        from claret.session.tasks.text.tokenizer import Tokenizer  # only text models need its libraries

        self.folder = folder
        self.tokenizer = Tokenizer(folder)
        self._options = options
        self._lock = threading.RLock()  # held by whatever uses or changes the sessions
        self._model = model
        self._origin = model.extras.origin  # with the adapters that have been saved, which need its file
        self._sessions: list[Session] = []
        self._served = model  # what the sessions were opened on; they may have taken other weights since
        trained = json.loads(model.metadata.get(_TRAINED, "[]"))
        self._is_own_base = trained is None or (_TRAINED in model.metadata and not _adapter_names(model))
        self._trained: list[str] = [] if self._is_own_base else trained  # what an adapter must hold whole
        self._base = model, self._trained  # the two as they are without an adapter
        if adapter is not None:
            self.load_adapter(adapter)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.folder.file}>"

    @property
    def head_rate(self) -> float:
        return _HEAD_RATE

    @property
    def base_model(self) -> Model:
        """The model without the adapter that has been loaded or trained."""
        return self._base[0]

    def load_adapter(self, path: FilePath | None) -> None:
        """Use the adapter in PEFT's folder or in a `.gguf` file, or with None use none.

        Nothing remains of the last one, not even its head. One for the same layers compiles nothing.
        """
        from claret.runtime.model.transforms.lora.files import read_adapter
        from claret.runtime.model.transforms.lora.loading import updates_for, without_adapters

        with self._lock:
            model, trained = self._base
            if path is not None:
                model, replaced = self._with_adapter(without_adapters(model), read_adapter(path, model))
                trained = [*trained, *replaced]
            updates = updates_for(self._served, self._model, model) if self._sessions else None
            if updates is None:
                self.close()
            else:
                self._update_sessions(updates)
            self._model = model
            self._trained = trained

    def save(self, folder: FilePath) -> None:
        """Write a folder like the one that was read, or a `.gguf` file, with the adapters merged where they can be."""
        from claret.runtime.model.transforms.lora.merging import merge
        from claret.session.tasks.pipelines import gguf_output

        with self._lock:
            self._origin.check_unneeded(folder)
            model = self._model
            trained = self._trained
            if has_gguf_suffix(folder):
                gguf_output.write(model, folder, tokenizer=self.tokenizer)
                return
            if self.folder.checkpoint:  # its writer merges them, and rounds the sums with care
                self._write(folder, model)
                return
            if has_adapters := bool(_adapter_names(model)):
                names = (name for name, weight in model.weights.items() if weight.role is not Role.CONSTANT)
                model, merged = merge(model, Fetched.by(model.values, names))
                trained = list(dict.fromkeys([*trained, *merged]))
            if has_adapters or trained:
                leads_back = _adapter_names(model) and not self._is_own_base
                model = model.with_metadata({_TRAINED: json.dumps(trained if leads_back else None)})
            self._write(folder, model)

    def save_adapter(self, folder: FilePath, base: FilePath | None = None) -> None:
        """Write the adapters as PEFT's folder, with every other weight that has been trained or loaded.

        A name that ends in `.gguf` gives llama.cpp's LoRA file.

        Args:
            base: The PyTorch model's folder or its name on the hub, for `AutoPeftModel`. By default it is the one that
                this model's folder holds or names.
        """
        from claret.runtime.model.transforms.lora import to_peft
        from claret.session.architectures import gguf_weights
        from claret.session.tasks.pipelines.origin import origin_of
        from claret.session.training import saving

        with self._lock:
            if not _adapter_names(self._model):
                raise InputError("the model has no adapters; train it with `lora=`")
            needed = list(filter(None, [self._origin.path]))
            saving.check_spares(self._origin, folder, needed)
            if has_gguf_suffix(folder):
                gguf_weights.write_adapter(folder, self._model, self._trained)
                self._origin = self._origin.with_file(folder, needed)
                return
            model = self._for_adapter(self._model)
            base = base or (self.folder.root.absolute() if self._is_own_base else None)
            labels = {key: model.metadata[key] for key in self._head_metadata if key in model.metadata}
            to_peft.write(folder, model, set(self._trained), origin_of(self.folder, model, base), labels)
            self._origin = self._origin.with_file(folder, needed)

    def close(self) -> None:
        """Release the device's memory. The next use takes it again."""
        with self._lock:
            while self._sessions:
                self._sessions.pop().close()

    def check_options(self, options: TrainOptions) -> None:
        from claret.session.tasks.pipelines import text_options

        text_options.check(options, self._model, self.folder, self.tokenizer)

    def choose_options(self, options: TrainOptions, prefers_lora: bool) -> dict[str, Any]:
        from claret.session.tasks.pipelines import text_options

        return text_options.choose(options, self._model, prefers_lora)

    def adopt(self, trainer: TrainSession) -> None:
        """Go on with the weights that a session has trained."""
        from claret.runtime.model.transforms import ties

        with self._lock:
            adapters = _adapter_names(trainer._core.model)
            names = [name for name in trainer.trainable if name not in adapters]
            names += [tie.copy for tie in ties.ties_in(trainer._core.model) if tie.original in names]
            self.close()
            self._model = trainer.model
            self._trained = list(dict.fromkeys([*self._trained, *names]))
            if not adapters:
                self._base = self._model, self._trained

    @abstractmethod
    def _write(self, folder: FilePath, model: Model) -> None: ...

    def _with_head_for(self, model: Model, count: int, adapter: PeftAdapter) -> Model:
        """The model with room for an adapter's classifier, which has `count` outputs."""
        return model

    def _for_adapter(self, model: Model) -> Model:
        """The model as an adapter's file shall hold it."""
        return model

    def _with_adapter(self, model: Model, adapter: PeftAdapter) -> tuple[Model, list[str]]:
        from claret.runtime.model.transforms.lora.loading import with_adapter
        from claret.session.tasks.pipelines.origin import family_of

        if count := _class_count(adapter):
            model = self._with_head_for(model, count, adapter)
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
        """Open a session on each model, with its state."""
        with ExitStack() as opened:
            sessions = [opened.enter_context(Session(model, state=state, **self._options)) for model, state in models]
            for session in sessions:
                check_fits(session)
            self._sessions = sessions
            opened.pop_all()
        self._served = self._model

    def _options_for_fit(self, keywords: dict[str, Any]) -> TrainOptions:
        """`fit` is quiet, learns from all rows, and takes the keywords of TrainSession beside those of TrainOptions."""
        given: dict[str, Any] = {"validation_share": 0, "progress": False} | self._options
        given |= {"freeze" if name == "frozen" else name: x for name, x in keywords.items() if x is not None}
        own = {name: given.pop(name) for name in list(given) if name in TrainOptions.__dataclass_fields__}
        return TrainOptions(**own | {"session": given | own.get("session", {})})
