"""`claret convert` and `claret quantize`."""

from pathlib import Path
from typing import Annotated, Any

import claret
from claret.errors import InputError
from claret.session.cli.commands import Argument, Option
from claret.session.cli.options import (
    DeviceName,
    Encoding,
    ModelPath,
    OpenCLName,
    SampleFile,
    SampleShapes,
    with_options,
)
from claret.session.tasks.options import DataOptions, TrainOptions

_BATCH = 32


def convert(
    source: Annotated[
        Path, Argument(metavar="IN", help="An .onnx, .claret, .gguf or .ms file, a folder, or hf://OWNER/REPO.")
    ],
    target: Annotated[
        Path, Argument(metavar="OUT", help="The .onnx, .claret, .gguf or .safetensors file, or a folder.")
    ],
    format: Annotated[
        str | None, Option(help="For a checkpoint: onnx, transformers or gguf. Default: by OUT's suffix.")
    ] = None,
    optimize: Annotated[bool, Option(help="Tidy the graph, keeping its inputs, outputs and weights.")] = True,
    fold_batch_norm: Annotated[bool, Option("--fold-batch-norm", help="This ends those layers' training.")] = False,
    fuse_activations: Annotated[bool, Option("--fuse-activations", help="Write onnxruntime's FusedGemm.")] = False,
    outputs: Annotated[list[str] | None, Option("--keep", help="Keep only what this tensor needs.")] = None,
    weights: Annotated[str | None, Option(help="Store them as float32, float16, int8 or int4.")] = None,
    compile: Annotated[bool, Option("--compile", help="Store this device's kernels in the .claret file.")] = False,
    input: SampleFile = None,
    shape: SampleShapes = None,
    device: OpenCLName = "opencl",
    encoding: Encoding = None,
) -> None:
    """Convert a model to another format, and print what changed."""
    from claret.runtime.model import files, payloads
    from claret.runtime.model.transforms.editor import Editor
    from claret.runtime.model.transforms.weight_storage import with_storage
    from claret.session.architectures.saving import is_pretrained
    from claret.session.cli import data
    from claret.session.core import exporting
    from claret.session.tasks.pipelines.network import published_metadata

    format = files.format_for(target, format, (*files.FORMATS, "safetensors", "gguf", files.FOLDER_FORMAT))
    if format in (files.FOLDER_FORMAT, "gguf") or (format == "onnx" and target.suffix.lower() != ".onnx"):
        from claret.session.cli.checkpoints import convert_checkpoint

        if outputs or compile or fold_batch_norm or fuse_activations:
            raise InputError("--keep, --compile, --fold-batch-norm and --fuse-activations are for .onnx and .claret")
        convert_checkpoint(source, target, format, weights and weights.lower())
        return
    files.check_writable(target)
    if compile and format != "claret":
        raise InputError(f"--compile needs a .claret file to write, not {target}")
    if (fold_batch_norm or fuse_activations) and not optimize:
        raise InputError("--fold-batch-norm and --fuse-activations are optimizations, so leave out --no-optimize")
    original = claret.load(source)
    size = _size_of(source)
    _check_target(original, source, target, is_lossy=bool(outputs or weights or fold_batch_norm))
    model = original.cut(outputs) if outputs else Editor(original).finish(prune=False)
    if is_pretrained(original):  # its graph is tidy
        optimize = fold_batch_norm or fuse_activations
    model, changes = claret.optimize(model, fold_batch_norm, fuse_activations) if optimize else (model, {})
    if format == "safetensors":
        names = (name for name, weight in model.weights.items() if weight.role.name != "CONSTANT")
        exporting.export(model, payloads.Fetched.by(model.values, names), target, format, None, weights)
    else:
        model = with_storage(model, weights.lower()) if weights else model
        model = model.with_metadata(published_metadata(original, with_head=not outputs))
        if compile:
            from claret.session.serving.precompiling import with_binaries

            model = with_binaries(model, data.read_or_make_inputs(input, shape, model, encoding), device)
        model.save(target, format)
    for change, count in changes.items():
        print(f"{count:6,} {change}")
    if original.extras.training:
        print("the training state was left out")
    nodes = f"{len(original.structure.ops):,} -> {len(model.structure.ops):,} nodes"
    print(f"wrote {target}: {nodes}, {size:,} -> {target.stat().st_size:,} bytes{', with kernels' if compile else ''}")


@with_options(DataOptions, without=["text", "batch_size"])
def quantize(
    model: ModelPath,
    output: Annotated[Path, Option(help="The file to write.")] = Path("quantized.onnx"),
    data: Annotated[Path | None, Option(help="Sample data, as for `train`. Labels are optional.")] = None,
    profile: Annotated[Path | None, Option(help="A profile to read or, with --data, to write.")] = None,
    schema: Annotated[str, Option(help="symmetric, asymmetric or power-of-two.")] = "symmetric",
    ranges: Annotated[str, Option(help="min-max, percentile or kl.")] = "min-max",
    percentile: float = 99.99,
    keep_float: Annotated[list[str] | None, Option(help="A pattern over node names and op types.")] = None,
    weight_bits: Annotated[int, Option(help="7; 8 where the runtime's kernels cannot overflow; or 4.")] = 7,
    weights: Annotated[str, Option(help="int8, or int4, which needs no sample data.")] = "int8",
    weights_only: Annotated[bool, Option("--weights-only", help="Leave activations as floats.")] = False,
    samples: Annotated[int, Option(min=1, help="How many to calibrate on.")] = 1024,
    device: DeviceName = None,
    **options: Any,
) -> None:
    """Quantize a model to int8 or int4, and print what that saves and costs."""
    import numpy as np

    from claret.runtime.model import files
    from claret.runtime.model.transforms.weight_storage import with_storage
    from claret.session.cli import reports
    from claret.session.core.options import check_choice
    from claret.session.data import classes, loading
    from claret.session.quantization import report
    from claret.session.tasks.job_data import reading_for
    from claret.session.tasks.pipelines.network import published_metadata

    files.format_for(output, None)
    files.check_writable(output)
    original = claret.load(model)
    size = _size_of(model)
    _check_target(original, model, output, is_lossy=True)
    files.check_outputs([output], [data])
    files.check_outputs([profile], [data, output, *original.extras.origin.files])
    reading = reading_for(TrainOptions(**options))
    dataset = None if data is None else loading.read_dataset(data, original, reading, labelled=bool(reading.label))
    if check_choice("--weights", weights, ("int8", "int4")) == "int4" or weight_bits == 4:
        result = claret.quantize(original, keep_float=keep_float or (), weight_bits=4)
    elif weights_only:
        result = with_storage(original, "int8")
    else:
        found: claret.Profile | Path | None = profile
        if dataset is not None:
            rows = np.random.default_rng(0).permutation(len(dataset))[:samples]
            found = claret.calibrate(
                original, (dataset.take(rows[at : at + _BATCH])[0] for at in range(0, len(rows), _BATCH)), device
            )
            if profile:
                found.save(profile)
        result = claret.quantize(original, found, schema, ranges, percentile, keep_float or (), weight_bits)
    result.with_metadata(published_metadata(original)).save(output)
    print(f"wrote {output}: {size:,} -> {output.stat().st_size:,} bytes ({output.stat().st_size / size:.1%})")
    if not dataset:
        return
    known = classes.known_classes(original)
    names = classes.order_classes(dataset.class_names(), known, classes.output_count(original))
    if known and names != known:
        print("the data has classes that the model does not know, so accuracy is not measured")
        dataset.labels = None
    dataset = dataset.number_labels(names)
    batches = np.split(np.arange(len(dataset)), range(_BATCH, len(dataset), _BATCH))
    error, accuracies = report.compare_outputs(original, result, map(dataset.take, batches), device)
    if accuracies:
        print(f"accuracy: {accuracies[0]:.2%} -> {accuracies[1]:.2%}")
    print(f"output error: {error:.2%} of the output's norm")
    errors = sorted(
        report.layer_errors(original, result, dataset.take(batches[0])[0]).items(), key=lambda item: -item[1]
    )
    reports.print_table("The layers that lose most (see --keep-float)", [(f"{x:.2%}", node) for node, x in errors[:5]])


def _check_target(original: "claret.Model", source: Path, target: Path, is_lossy: bool) -> None:
    from claret.runtime.model.files import is_same_file

    original.extras.origin.check_unneeded(target)
    if original.extras.training and is_same_file(source, target):
        raise InputError(f"{source} is a checkpoint, and converting it in place would lose its training state")
    if is_lossy and is_same_file(source, target):
        raise InputError(
            f"cannot write {target}: the original could not be made again from the result; choose another name"
        )


def _size_of(model: Path) -> int:
    """The file's size with its shards, or with its external data where that is named after it."""
    from claret.runtime.model.sources import locate, read_pretrained

    path = locate(model)
    if checkpoint := read_pretrained(path):
        return sum(x.stat().st_size for x in checkpoint.shards or [path])
    return sum(
        x.stat().st_size
        for x in path.parent.iterdir()
        if x.name in (path.name, f"{path.name}.data", f"{path.name}_data")
    )
