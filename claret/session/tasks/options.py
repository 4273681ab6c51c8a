"""The options of a job, for Python and for the command line. It imports nothing heavy, so that --help is quick."""

# ruff: noqa: RUF009
# `_option` gives a dataclass's field, not a shared value.

import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from claret.errors import InputError, suggest
from claret.session.core.options import check_choice, check_real, check_whole

if TYPE_CHECKING:
    from claret.session.training.callbacks.base import Callback
    from claret.session.training.lora import LoRA
    from claret.session.training.losses.standard import Loss
    from claret.session.training.optimizers.standard import Optimizer

OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}  # the classes of claret.optim
SESSION_OPTIONS = "device", "kernels", "fallback", "precision", "weights", "pin", "dump", "use_binaries"
_SCHEDULES = "constant", "cosine", "linear"

_File = str | os.PathLike[str] | None
_Names = Sequence[str] | str | None


def _option(kind: type, help: str, default: Any = None, least: int = 1, choices: Sequence[str] = ()) -> Any:
    """A field that the command line has too. `kind` is its type there, and `least` bounds an integer."""
    return field(default=default, metadata={"kind": kind, "help": help, "least": least, "choices": choices})


@dataclass(kw_only=True)
class GenerationOptions:
    """How a language model answers, in the commands `generate`, `chat` and `run`."""

    system: str | None = _option(str, "A system message to put first.")
    chat: bool = _option(bool, "Use the model's chat template, if it has one.", True)
    max_new_tokens: int | None = _option(int, "Default: the model's own limit, or 256.")
    repetition_penalty: float | None = _option(
        float, "Above 1, tokens that have come are less likely. Default: the model's, or 1."
    )
    temperature: float | None = _option(float, "Default: 0, the likeliest token each time.")
    top_k: int | None = _option(int, "Draw among so many of the likeliest tokens; 0 is no limit.")
    top_p: float | None = _option(float, "Draw among those that have this share.")
    min_p: float | None = _option(float, "Draw among those at least this likely, relative to the best.")
    seed: int | None = _option(int, "Makes the draws repeat.")
    stop: _Names = _option(list, "A string that ends the answer.")
    logprobs: int | None = _option(int, "Give each token's log-probability, and those of so many of the likeliest.")
    tools: Any = _option(str, "A JSON list of the tools that the model may call, or a file with one.")
    chat_template_kwargs: Any = _option(str, """The template's switches, such as '{"enable_thinking": false}'.""")

    def __post_init__(self) -> None:
        self.stop = self.stop or None
        self.tools = _parse_json("tools", self.tools)
        self.chat_template_kwargs = _parse_json("chat-template-kwargs", self.chat_template_kwargs)

    @property
    def settings(self) -> dict[str, Any]:
        """Those of `LanguageModel.respond`, which checks them."""
        return {name: value for name, value in vars(self).items() if name not in ("system", "chat")}

    @property
    def asks_for_details(self) -> bool:
        return bool(self.tools) or self.logprobs is not None


@dataclass(kw_only=True)
class DataOptions:
    """How a job reads its data."""

    task: str | None = _option(str, "Such as prediction, tagging or completion. Default: by the model and the data.")
    label: _Names = _option(str, "The column, or the array of an .npz, with the labels. Commas part several columns.")
    text: Sequence[str] = _option(list, "The column of text; give it twice for pairs.")
    column: Any = _option(list, "The column that a field of the rows is in, as prompt=question or prompt=title+body.")
    ignore_column: _Names = _option(list, "A column to leave out, such as an ID.")
    split: str | None = _option(str, "Of a folder of data files. Default: train for training; else test or validation.")
    encoding: str | None = _option(str, "Of a CSV file, such as cp1251. Default: Unicode, else cp1252.")
    image_size: int | None = _option(int, "For a model that takes images of any size. Default: its own, or 224.")
    mean: Any = _option(str, "Taken off pixels of 0 to 1, as 0.5 or 0.4,0.5,0.6. Default: the model's, or ImageNet's.")
    std: Any = _option(str, "What they are then divided by.")
    language: str | None = _option(str, "Of speech, such as en. Default: the model detects it.")
    batch_size: int | None = _option(int, "Samples in a batch. Default: by the model and the job.")

    def __post_init__(self) -> None:
        for option in fields(self):
            if (value := getattr(self, option.name)) is not None and option.metadata:
                setattr(self, option.name, _check_value(option.name, value, option.metadata))
        self.task = self.task and str(self.task).lower()
        if isinstance(self.column, Mapping):
            self.column = [f"{name}={'+'.join(as_list(sources))}" for name, sources in self.column.items()]
        self.mean = _parse_numbers("mean", self.mean)
        self.std = _parse_numbers("std", self.std)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """These options, with a default wherever one is None."""
        return replace(self, **{name: x for name, x in defaults.items() if getattr(self, name) is None})


@dataclass(kw_only=True)
class EvaluateOptions(DataOptions):
    """How a job reads its labels, and what it measures."""

    labels: _File = _option(Path, "An .npy of labels, for --data in an .npy.")
    tags: _Names = _option(str, "The names of words' tags that are numbers, in their order: O,B-PER,I-PER.")
    max_length: int | None = _option(int, "Where a row of text is cut, in tokens.")
    beta: float | None = _option(float, "For preferences: how near DPO keeps the model to its start. Default: 0.1.")
    loss: "str | Loss | None" = _option(str, "Such as cross-entropy, bce-with-logits or mse. Default: by the labels.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.loss, str):
            from claret.session.training.losses.standard import losses_by_name

            self.loss = check_choice("loss", self.loss, list(losses_by_name()))

    def make_loss(self) -> "Loss | None":
        """The loss as an object; None if it is left to the task."""
        from claret.session.training.losses.standard import Loss, losses_by_name

        loss = losses_by_name()[self.loss]() if isinstance(self.loss, str) else self.loss
        if loss is not None and not isinstance(loss, Loss):
            raise InputError(f"loss must be a name or an object from claret.losses, but is {loss!r}")
        return loss


@dataclass(kw_only=True)
class TrainOptions(EvaluateOptions):
    """The options of `claret.train`. Each option of the command `claret train` is a field, as `max_steps` is.

    None leaves a choice to claret. `loss`, `optimizer` and `lora` take objects as well as names. The arguments below
    are for Python alone.

    Args:
        callbacks: Objects from `claret.callbacks`. With them, the default schedule is constant.
        progress: Whether to print the job's choices and figures.
        prompt_name: For an embedder: the prompt for both texts of a pair, or one for each.
        comm: An mpi4py communicator. By default that of mpiexec, if it has started several ranks.
        session: Further arguments of `TrainSession`.

    Raises:
        InputError: A value is out of range, or no choice of its option.

    Example:
        >>> claret.TrainOptions(epochs=5, optimizer="AdamW").optimizer
        'adamw'
    """

    output: _File = _option(Path, "A file, or the folder of a checkpoint or text model. Default: tuned.onnx, or tuned.")
    validation_share: float = _option(float, "Held out, and evaluated after each epoch.", 0.1)
    validation_data: Any = _option(Path, "Evaluate this instead, and hold nothing out.")
    augment: bool = _option(bool, "Crop images at random, and vary their brightness and contrast.", False)
    flip: bool = _option(bool, "Mirror half of the images, at random.", False)
    replace_head: bool | None = _option(bool, "Give the model a new last layer for these labels. Default: ask.")
    scale: bool | None = _option(bool, "Standardize columns and targets inside the model. Default: raw ones.")

    optimizer: "str | Optimizer | None" = _option(str, "Default: adam; for text, adamw.", choices=list(OPTIMIZERS))
    lr: float | None = _option(float, "The learning rate. Default: 0.001, or less for networks that need it.")
    momentum: float | None = _option(float, "For sgd.")
    weight_decay: float | None = _option(float, "Default: 0.01 for adamw, else 0.")
    schedule: str | None = _option(
        str, "How the rate falls. Default: for text and checkpoints, cosine.", choices=_SCHEDULES
    )
    warmup_steps: int = _option(int, "Batches over which the rate rises at first.", 0, least=0)
    epochs: int | None = _option(int, "Default: 3, or as many as --max-steps needs.")
    max_steps: int | None = _option(int, "End after so many batches.")
    patience: int | None = _option(int, "Stop after so many epochs with no lower loss, and keep the best one.")
    accumulate: int = _option(int, "Batches for each update.", 1)
    clip_norm: float | None = _option(float, "The largest global norm of the gradients. Default: for text, 1.")

    trainable: Sequence[str] | None = _option(list, "A pattern over the names of weights that train. Default: all.")
    freeze: Sequence[str] | None = _option(list, "A pattern over those that stay.")
    lora: "_Names | LoRA" = _option(list, "A pattern over the weights or nodes that get adapters.")
    lora_rank: int | None = _option(int, "Default: 8.")
    lora_alpha: float | None = _option(float, "Default: the rank.")
    lora_dropout: float | None = _option(float, "Default: 0.")
    restore_batch_norm: bool | None = _option(
        bool, "Train with the BatchNorm layers that export folded away. Default: in deep networks."
    )
    separate_merged: bool | None = _option(bool, "Whether weights that the exporter merged, being equal, train apart.")
    tie_weights: bool | None = _option(bool, "Whether a weight that the exporter stored twice trains as one.")

    adapter: _File = _option(Path, "Also write the adapters: a file, or for text PEFT's folder or a .gguf file.")
    history: _File = _option(Path, "Write each epoch's figures to this CSV file.")
    plot: _File = _option(Path, "Draw them in this image file.")
    checkpoint: _File = _option(Path, "Save this .claret file after each epoch.")
    resume: _File = _option(Path, "Go on from this checkpoint, with its loss and optimizer.")
    seed: int | None = _option(int, "Fixes shuffling, Dropout and the held-out share. Default: 0.", least=0)
    precision: str | None = _option(str, "float32, tf32, bfloat16 or mixed. Default: float32.")
    weights: str | None = _option(
        str, "Hold the frozen weights as int4, int8, float16 or bfloat16. Default: as they came."
    )
    recompute: bool = _option(bool, "Save memory: compute activations twice.", False)

    device: str | None = None  # each command declares this one itself, since it may offer a driver
    callbacks: "Sequence[Callback] | None" = None
    progress: bool = True
    prompt_name: _Names = None
    comm: Any = None
    session: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_real("validation_share", self.validation_share, at_most=0.9)
        if self.momentum is not None and self.optimizer != "sgd":
            raise InputError("--momentum is for --optimizer sgd")


def split_keywords(kind: type[DataOptions], keywords: Mapping[str, Any], also: Sequence[str] = ()) -> TrainOptions:
    """The options of a job that does not train. Those for its sessions, and those in `also`, go into `session`."""
    own = [*(x.name for x in fields(kind)), "progress"]
    known = [*own, *SESSION_OPTIONS, *also]
    if strays := [name for name in keywords if name not in known]:
        raise InputError(f"there is no option {strays[0]!r}; {suggest(strays[0], known)}")
    session = {name: x for name, x in keywords.items() if name not in own and x is not None}
    given = {name: x for name, x in keywords.items() if name in own}
    return TrainOptions(**given, device=session.get("device"), session=session)


def as_list(names: _Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _check_value(name: str, value: Any, option: Mapping[str, Any]) -> Any:
    if option["kind"] is int:
        return check_whole(name, value, option["least"])
    if option["kind"] is float:
        return check_real(name, value)
    if isinstance(value, str) and option["choices"]:
        return check_choice(name, value, option["choices"])
    return [value] if isinstance(value, str) and option["kind"] is list else value


def _parse_json(name: str, given: Any) -> Any:
    """An option's JSON, or that of the file that it names."""
    if not isinstance(given, str | os.PathLike):
        return given
    import json

    from claret.runtime.model.formats.text_files import read_text

    is_inline = isinstance(given, str) and given.lstrip().startswith(("[", "{"))
    try:
        return json.loads(str(given) if is_inline else read_text(given))
    except (ValueError, RecursionError) as error:
        raise InputError(f"--{name} takes JSON, or a file of it: {error}") from None


def _parse_numbers(name: str, given: Any) -> list[float] | None:
    parts = given.split(",") if isinstance(given, str) else [given] if isinstance(given, numbers.Real) else given
    try:
        return None if parts is None else [float(part) for part in parts]
    except (TypeError, ValueError):
        raise InputError(f"--{name} takes numbers with commas between them, not {given!r}") from None
