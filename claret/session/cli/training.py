"""`claret train`: its options. training_job.py does the work."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from claret.session.cli import options
from claret.session.cli.options import DeviceName, Encoding, IgnoredColumns, ImageSize, Label, Mean, ModelPath, Std


class LossName(StrEnum):
    CrossEntropy = "cross-entropy"
    NLL = "nll"
    BinaryCrossEntropy = "binary-cross-entropy"
    BCEWithLogits = "bce-with-logits"
    MSE = "mse"
    L1 = "l1"
    SmoothL1 = "smooth-l1"
    Contrastive = "contrastive"


class OptimizerName(StrEnum):
    SGD = "sgd"
    Adam = "adam"
    AdamW = "adamw"


class ScheduleName(StrEnum):
    constant = "constant"
    cosine = "cosine"
    linear = "linear"


def train(
    model: ModelPath,
    data: Annotated[
        Path,
        typer.Option(help="An .npz with each input and `labels`, a CSV or JSONL file, or a folder of images by class."),
    ],
    output: Annotated[
        Path | None, typer.Option(help="The file to write, or a text model's folder. Default: tuned.onnx, or tuned.")
    ] = None,
    loss: Annotated[
        LossName | None, typer.Option(help="Default: cross-entropy, or for a text encoder what its labels call for.")
    ] = None,
    optimizer: OptimizerName = OptimizerName.Adam,
    lr: Annotated[
        float | None, typer.Option(help="The learning rate. Default: 0.001, or less for networks that need it.")
    ] = None,
    schedule: Annotated[
        ScheduleName | None, typer.Option(help="How the rate falls to zero. Default: constant; for text, cosine.")
    ] = None,
    warmup_steps: Annotated[int, typer.Option(min=0, help="Batches over which the rate rises at first.")] = 0,
    patience: Annotated[
        int | None, typer.Option(min=1, help="Stop after so many epochs with no lower loss, and keep the best one.")
    ] = None,
    restore_batch_norm: Annotated[
        bool | None,
        typer.Option(help="Train with the BatchNorm layers that export folded away. Default: in deep networks."),
    ] = None,
    augment: Annotated[
        bool, typer.Option("--augment", help="Crop images at random, and vary their brightness and contrast.")
    ] = False,
    flip: Annotated[bool, typer.Option("--flip", help="Mirror half of the images, at random.")] = False,
    momentum: Annotated[float | None, typer.Option(help="For sgd.")] = None,
    weight_decay: Annotated[float | None, typer.Option(help="Default: 0.01 for adamw, else 0.")] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="Default: 3, or as many as --max-steps needs.")] = None,
    max_steps: Annotated[int | None, typer.Option(min=1, help="End after so many batches.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Default: 32; 16 for an encoder, 4 for a decoder.")
    ] = None,
    max_length: Annotated[int | None, typer.Option(min=3, help="Where a row of text is cut, in tokens.")] = None,
    text: options.TextColumns = None,
    accumulate: Annotated[int, typer.Option(min=1, help="Batches for each update.")] = 1,
    clip_norm: Annotated[float | None, typer.Option(help="The largest global norm of the gradients.")] = None,
    recompute: Annotated[bool, typer.Option("--recompute", help="Save memory: compute activations twice.")] = False,
    precision: Annotated[str, typer.Option(help="float32, tf32, bfloat16 or mixed.")] = "float32",
    freeze: Annotated[list[str] | None, typer.Option(help="A pattern over the names of weights that stay.")] = None,
    trainable: Annotated[list[str] | None, typer.Option(help="A pattern over those that train. Default: all.")] = None,
    lora: Annotated[
        list[str] | None, typer.Option(help="A pattern over the weights or nodes that get adapters.")
    ] = None,
    lora_rank: Annotated[int, typer.Option(min=1)] = 8,
    lora_alpha: Annotated[float | None, typer.Option(help="Default: the rank.")] = None,
    lora_dropout: Annotated[float, typer.Option(min=0)] = 0.0,
    adapter: Annotated[
        Path | None, typer.Option(help="Also write the adapters: a file, or for text PEFT's folder.")
    ] = None,
    replace_head: Annotated[
        bool | None, typer.Option(help="If the data has another number of classes. Default: ask.")
    ] = None,
    separate_merged: Annotated[
        bool | None, typer.Option(help="Whether weights that the exporter merged, being equal, train separately.")
    ] = None,
    tie_weights: Annotated[
        bool | None, typer.Option(help="Whether a weight that the exporter stored twice trains as one.")
    ] = None,
    validation_share: Annotated[
        float, typer.Option(min=0, max=0.9, help="Held out, and evaluated after each epoch.")
    ] = 0.1,
    validation_data: Annotated[Path | None, typer.Option(help="Evaluate this instead, and hold nothing out.")] = None,
    history: Annotated[Path | None, typer.Option(help="Write each epoch's figures to this CSV file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw them in this image file.")] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="Save this .claret file after each epoch.")] = None,
    resume: Annotated[
        Path | None, typer.Option(help="Go on from this checkpoint, with its loss and optimizer.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Fixes shuffling, Dropout and the held-out share. Default: 0.")
    ] = None,
    device: DeviceName = None,
    label: Label = None,
    labels: Annotated[Path | None, typer.Option(help="An .npy of labels, for --data in an .npy.")] = None,
    image_size: ImageSize = None,
    mean: Mean = None,
    std: Std = None,
    ignore_column: IgnoredColumns = None,
    encoding: Encoding = None,
) -> None:
    """Fine-tune a model on labelled data, and write it as a plain ONNX file. Ctrl-C or SIGTERM saves a checkpoint."""
    import claret
    from claret.errors import InputError
    from claret.session.cli.training_job import Files, Job, Settings
    from claret.session.data.loading import Reading
    from claret.session.tasks.opening import is_text_job

    if momentum is not None and optimizer is not OptimizerName.SGD:
        raise InputError(f"--momentum is for --optimizer sgd, not {optimizer}")
    is_text = bool(text) or is_text_job(model, data)
    if not is_text and (max_length or loss is LossName.Contrastive):
        raise InputError("--max-length and --loss contrastive are for a model with a tokenizer, and a file of texts")
    if is_text and not lora and (adapter or (lora_rank, lora_alpha, lora_dropout) != (8, None, 0)) and not resume:
        lora = ["all-linear"]
    if adapter and not (lora or resume):
        raise InputError("--adapter needs --lora")
    if not is_text:
        loss = loss or LossName.CrossEntropy
    given = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
    session = {
        "loss": getattr(claret.losses, loss.name)() if loss else None,
        "optimizer": getattr(claret.optim, optimizer.name)(**{key: x for key, x in given.items() if x is not None}),
        "lora": claret.LoRA(lora, lora_rank, lora_alpha, lora_dropout) if lora else None,
        "trainable": trainable or None,
        "frozen": freeze or None,
        "accumulate": accumulate,
        "clip_norm": clip_norm,
        "recompute": recompute,
        "precision": precision,
        "separate_merged": separate_merged,
        "tie_weights": tie_weights,
    }
    output = output or Path("tuned" if is_text else "tuned.onnx")
    files = Files(model, data, validation_data, resume, output, adapter, history, plot, checkpoint)
    statistics = options.numbers(mean), options.numbers(std)
    reading = Reading(label, labels, image_size, *statistics, ignore_column or (), encoding)
    settings = Settings(
        epochs=epochs,
        batch_size=batch_size or (0 if is_text else 32),
        max_steps=max_steps,
        validation_share=validation_share,
        schedule=schedule or ("cosine" if is_text else "constant"),
        warmup_steps=warmup_steps,
        patience=patience,
        augment=augment,
        flip=flip,
        seed=seed,
        lr=lr,
        restore_batch_norm=restore_batch_norm,
        replace_head=replace_head,
    )
    if is_text:
        from claret.session.cli.text_job import TextJob

        TextJob(files, reading, settings, session, device, text or [], max_length).run()
    else:
        Job(files, reading, settings, session, device).run()
