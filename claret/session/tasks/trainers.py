"""Opens a job's TrainSession, with the choices that its options leave open."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from claret.errors import InputError
from claret.runtime.model.model import Model
from claret.session.tasks.encoders.graph import SCALE
from claret.session.tasks.kinds.task import Task, Training
from claret.session.tasks.options import OPTIMIZERS, TrainOptions, as_list
from claret.session.tasks.pipelines.network import Network
from claret.session.tasks.pipelines.scaling import OUTPUT_WEIGHTS
from claret.session.training.defaults import USUAL_RATE, Choice
from claret.session.training.distributed import ProcessGroup
from claret.session.training.lora import LoRA, adapter_names
from claret.session.training.losses.composed import Standardized
from claret.session.training.losses.standard import Loss
from claret.session.training.optimizers import standard as optimizers
from claret.session.training.session import TrainSession

# The options that a TrainSession takes under the same names.
_SESSION_OPTIONS = "accumulate", "clip_norm", "recompute", "precision", "weights", "separate_merged", "tie_weights"


def open_trainer(
    task: Task, training: Training, checkpoint: Model | None, ranks: ProcessGroup | None, say: Callable[[str], object]
) -> tuple[TrainSession, Choice]:
    """The session, and what it has chosen for the network. The user hears of all that no option has decided."""
    options = task.options
    shared: dict[str, Any] = {"device": options.device, "comm": options.comm, "seed": options.seed, **options.session}
    if checkpoint:
        return TrainSession.load(checkpoint, **shared), Choice()
    has_no_rate = options.lr is None and isinstance(options.optimizer, str)
    chosen = task.pipeline.choose_options(options, task.PREFERS_LORA)
    if "lr" in chosen:
        has_adapters = options.lora or "lora" in chosen or adapter_names(training.model)
        chosen["lr"] = task.RATES.get("lora" if has_adapters else "full", chosen["lr"])
    options = replace(options, **chosen)
    optimizer = _make_optimizer(options)
    if has_no_rate and training.fresh and (head_rate := task.pipeline.head_rate):
        optimizer.groups = {name: {"lr": head_rate} for name in training.fresh}
    trainable = options.trainable
    if training.fresh and (trainable is not None or options.lora or adapter_names(training.model)):
        trainable = [*as_list(trainable), *training.fresh]
    shared |= {name: value for name in _SESSION_OPTIONS if (value := getattr(options, name)) is not None}
    trainer = TrainSession(
        training.model, _standardize(training), optimizer, trainable, options.freeze, lora=_make_lora(options),
        restore_batch_norm=options.restore_batch_norm, **shared,
    )  # fmt: skip
    sets_rate = options.lr is None and isinstance(options.optimizer, str)
    choice = trainer._choose_defaults((options.batch_size or 1) // (ranks.size if ranks else 1), sets_rate)
    flags = []
    if isinstance(chosen.get("lora"), str):
        flags.append(f"--lora {chosen['lora']}")
    if options.restore_batch_norm is None and choice.restore_batch_norm:
        flags.append("--restore-batch-norm")
    if "lr" in chosen or (sets_rate and choice.lr != USUAL_RATE):
        flags.append(f"--lr {optimizer.lr:g}")
    if flags:
        own = "a network with large filters" if isinstance(task.pipeline, Network) else "a pretrained transformer"
        say(f"chose {' '.join(flags)}, for {own if chosen else choice.kind}")
    return trainer, choice


def _standardize(training: Training) -> Loss:
    """Through a scaled output, a squared error's gradient would grow with the square of the labels' spread."""
    loss = training.loss
    model = training.model
    if loss.predicts != "number" or type(loss).batch_terms is not Loss.batch_terms:
        return loss
    if OUTPUT_WEIGHTS[0] in model.weights:
        spread = model.values(OUTPUT_WEIGHTS[0])
    elif scale := json.loads(model.metadata.get(SCALE, "null")):
        spread = scale[0]
    else:
        return loss
    return Standardized(loss, spread, reduction=loss.reduction, output=loss.output)


def _make_optimizer(options: TrainOptions) -> optimizers.Optimizer:
    settings = {name: x for name in ("lr", "momentum", "weight_decay") if (x := getattr(options, name)) is not None}
    if isinstance(options.optimizer, str):
        optimizer: optimizers.Optimizer = getattr(optimizers, OPTIMIZERS[options.optimizer])(**settings)
        return optimizer
    if not isinstance(options.optimizer, optimizers.Optimizer):
        raise InputError(f"optimizer must be a name or an object from claret.optim, but is {options.optimizer!r}")
    vars(options.optimizer).update(settings)
    return options.optimizer


def _make_lora(options: TrainOptions) -> LoRA | None:
    if not options.lora:
        return None
    given = {name: x for name in ("rank", "alpha", "dropout") if (x := getattr(options, f"lora_{name}")) is not None}
    return replace(options.lora if isinstance(options.lora, LoRA) else LoRA(options.lora), **given)
