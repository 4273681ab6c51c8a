"""Saves a TrainSession so that it goes on to the same bits, and opens one from a file."""

import base64
import contextlib
import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np

from claret.errors import InputError, ModelError
from claret.geometry import Array, DType
from claret.runtime.ir.leaves import StateKey
from claret.runtime.model.extras import Extras, TrainingState
from claret.runtime.model.model import Model, ModelSource, contents_of, load
from claret.runtime.model.payloads import Fetched
from claret.runtime.model.tensors import working_dtype
from claret.session.core.core import SessionCore
from claret.session.training.callbacks.base import KEPT_WEIGHTS
from claret.session.training.losses import composed as composed_losses
from claret.session.training.losses import pixelwise, preference
from claret.session.training.losses import standard as losses
from claret.session.training.optimizers import standard as optimizers
from claret.session.training.step.learner import Learner
from claret.session.training.step.scaling import LossScale
from claret.session.training.step.updates import ACCUMULATED, MISSED, TOTAL

_KINDS: dict[str, Any] = {
    name: kind
    for module in (losses, composed_losses, pixelwise, preference, optimizers)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, losses.Loss | optimizers.Optimizer) and not name.startswith("_")
}
_EXACT = "exact"  # the float32 value of a weight that the file stores in a narrower type


def capture(
    core: SessionCore, learner: Learner, loss: losses.Loss, options: dict[str, Any], progress: dict[str, Any]
) -> Model:
    """The checkpoint reads its tensors from the session, so it must be written before the session goes on."""
    snapshot = core.snapshot()
    model = snapshot.model
    values = snapshot.values
    store = core.engine.store
    keys = (key for key in store.slots if isinstance(key, StateKey) and key.detail is None)
    narrow = {
        name: x.dtype for name, x in model.weights.items() if name in values and x.dtype != working_dtype(x.dtype)
    }
    rounded = (name for name, dtype in narrow.items() if not _fits(values[name], dtype))
    tensors = Fetched({_tensor_name(key): functools.partial(store.copy_of, key) for key in keys})
    tensors |= Fetched({f"{_EXACT}/{name}": functools.partial(values.__getitem__, name) for name in rounded})
    options = options | {"accumulate": learner.accumulate, "clip_norm": learner.clip_norm, "precision": core.precision}
    options |= {"recompute": True} if learner.recompute else {}
    progress = progress | {
        "draws": learner.draws,
        "pending": learner.pending,
        "dropout_key": learner.dropout_key,
        "loss_scale": learner.scale and dataclasses.asdict(learner.scale),
    }
    state = TrainingState(_describe(loss), _describe(learner.optimizer), options, progress, tensors)
    return Model(model.skeleton, model.payloads, extras=Extras(_store_kept_weights(state, values)))


def _fits(values: Array, dtype: DType) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(dtype).astype(values.dtype), values)


def _store_kept_weights(state: TrainingState, current: Mapping[str, Array]) -> TrainingState:
    """Callbacks' states keep only their names. Those that differ from the current weights join the tensors."""
    kept: dict[str, Array] = {}

    def store(prefix: str, weights: Mapping[str, Array]) -> list[str]:
        kept.update({prefix + name: x for name, x in weights.items() if not np.array_equal(x, current[name])})
        return list(weights)

    progress = _map_kept_weights(state.progress, store)
    tensors = ChainMap(kept, state.tensors)  # type: ignore[arg-type]
    return dataclasses.replace(state, progress=progress, tensors=tensors)


def _fetch_kept_weights(state: TrainingState, model: Model) -> TrainingState:
    """Undoes `_store_kept_weights`."""

    def value_of(prefix: str, name: str) -> Array:
        stored = next((key for key in (prefix + name, f"{_EXACT}/{name}") if key in state.tensors), None)
        return state.tensors[stored] if stored else model.values(name)

    with validating({}):
        progress = _map_kept_weights(state.progress, lambda prefix, names: {x: value_of(prefix, x) for x in names})
    others = (name for name in state.tensors if not name.startswith(KEPT_WEIGHTS))
    return dataclasses.replace(state, progress=progress, tensors=Fetched.by(state.tensors.__getitem__, others))


def _map_kept_weights(progress: Mapping[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    """`change` gets the prefix of a callback's tensors, and its entry."""
    if not (position := progress.get("fit")):
        return dict(progress)
    callbacks = [
        [kind, own | {KEPT_WEIGHTS: change(f"{KEPT_WEIGHTS}{at}/", own[KEPT_WEIGHTS])} if KEPT_WEIGHTS in own else own]
        for at, (kind, own) in enumerate(position["callbacks"])
    ]
    return {**progress, "fit": position | {"callbacks": callbacks}}


@contextlib.contextmanager
def validating(given: Mapping[str, Any]) -> Iterator[None]:
    """Blames the file for a malformed value, unless it may be one of the `given` options."""
    try:
        yield
    except (KeyError, TypeError, ValueError) as error:
        if given.keys() - {"device"} and isinstance(error, TypeError):
            raise
        raise ModelError(f"the file's training state is not valid: {error!r}") from error


def session_options(state: TrainingState, given: dict[str, Any]) -> dict[str, Any]:
    made = {name: _make(getattr(state, name), name) for name in ("loss", "optimizer") if name not in given}
    return state.options | made | {"separate_merged": False, "tie_weights": False} | given


def restore_progress(learner: Learner, progress: Mapping[str, Any], given: Container[str]) -> None:
    learner.draws = progress.get("draws", 0)
    learner.pending = progress.get("pending", 0)
    learner.dropout_key = progress.get("dropout_key", learner.dropout_key)
    if "optimizer" not in given:
        _undo_schedule(learner.optimizer, progress.get("fit") or {})
    if learner.scale and progress.get("loss_scale") and "loss_scale" not in given:
        learner.scale = LossScale(**progress["loss_scale"])


def restore_tensors(core: SessionCore, learner: Learner, state: TrainingState) -> None:
    keeps_moments = type(learner.optimizer).__name__ == state.optimizer["kind"]
    with core.using() as engine:
        for name, value in state.tensors.items():
            kind, _, weight = name.partition("/")
            slot = engine.store.slots.get(weight)
            if weight and (slot is None or value.shape != (() if kind == MISSED else slot.shape)):
                raise ModelError(f"the file's training state has {name!r}, which fits no weight")
            if kind == _EXACT:
                core.update_weights({weight: value})
            elif keeps_moments or kind.startswith(ACCUMULATED):
                engine.store.assign({StateKey(kind, weight): np.array(value)})
        if learner.pending and TOTAL not in engine.store:  # version 0.1 counted all batches alike
            engine.store.assign({TOTAL: np.array(learner.pending, np.float32)})


def _tensor_name(key: StateKey) -> str:
    return f"{key.kind}/{key.weight}" if key.weight else key.kind


def callback_states(checkpoint: Model) -> dict[str, Any]:
    """What the callbacks of its run have saved, by the names of their classes."""
    position = checkpoint.extras.training and checkpoint.extras.training.progress.get("fit")
    with validating({}):
        return dict(position["callbacks"]) if position else {}


def first_draw(random: np.random.Generator) -> int:
    """The key of a run's Dropout masks."""
    return int(random.integers(2**31))


def seed_of(checkpoint: Model, guess: int) -> int | None:
    """The seed that its run began with. Version 0.1 did not save it, but its first draw can confirm a guess."""
    if not (state := checkpoint.extras.training) or "dropout_key" not in state.progress:
        return guess
    seeds = (seed for seed in (state.options.get("seed"), guess) if isinstance(seed, int) and seed >= 0)
    return next((x for x in seeds if first_draw(np.random.default_rng(x)) == state.progress["dropout_key"]), None)


def _undo_schedule(optimizer: optimizers.Optimizer, position: Mapping[str, Any]) -> None:
    """A checkpoint from inside a run holds the scheduled rate, which may be next to nothing."""
    for _, state in position.get("callbacks", ()):
        if state.keys() == {"base"}:
            optimizer.lr = state["base"]


def read(source: ModelSource, loss_names: Any) -> tuple[Model, TrainingState]:
    if not isinstance(source, Model) and not hasattr(source, "graph"):
        contents, name, _ = contents_of(source)
        if contents[4:8] == b"MSL2":
            from claret.runtime.model.formats.mindspore.training import read_training

            network, state = read_training(contents[:], name, loss_names)
            model = load(network)
            return Model(model.skeleton, model.payloads, extras=Extras(mindspore=(contents[:], loss_names))), state
    if loss_names is not None:
        raise InputError("loss_names is for MindSpore Lite files")
    if not (state_found := (model := load(source)).extras.training):
        raise ModelError(
            "the file holds a model but no training state; open it with TrainSession(model, loss, optimizer)"
        )
    return model, _fetch_kept_weights(state_found, model)


def _describe(item: Any) -> Any:
    """The item as JSON can hold it. What that cannot, such as a function, has to be passed to `load` again."""
    if isinstance(item, losses.Loss | optimizers.Optimizer):
        if _KINDS.get(name := type(item).__name__) is not type(item):
            return {"kind": name, "unsaved": True}
        assert dataclasses.is_dataclass(item)
        return {"kind": name, "settings": {x.name: _describe(getattr(item, x.name)) for x in dataclasses.fields(item)}}
    if isinstance(item, Model):
        return {"onnx": base64.b64encode(item.to_bytes()).decode()}
    if isinstance(item, Mapping):
        return {"entries": {key: _describe(value) for key, value in item.items()}}
    if callable(item):
        return {"kind": "function", "unsaved": True}
    return item if item is None or isinstance(item, str) else np.asarray(item).tolist()


def _make(described: Any, argument: str) -> Any:
    if not isinstance(described, dict):
        return described
    if "onnx" in described:
        return load(base64.b64decode(described["onnx"]))
    if "entries" in described:
        return {key: _make(value, argument) for key, value in described["entries"].items()}
    if described.get("unsaved"):
        raise InputError(
            f"the saved {argument} has a {described['kind']} of your own, which a file cannot hold; pass `{argument}=`"
        )
    settings = {key: _make(value, argument) for key, value in described["settings"].items()}
    return _KINDS[described["kind"]](**settings | ({"betas": tuple(settings["betas"])} if "betas" in settings else {}))
