"""`claret run` and `claret bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import claret
from claret.errors import ClaretError, InputError
from claret.session.cli import options
from claret.session.cli.options import (
    DeviceName,
    Encoding,
    IgnoredColumns,
    ImageSize,
    Kernels,
    Label,
    Mean,
    ModelPath,
    PinOptions,
    Precision,
    SampleFile,
    SampleShapes,
    Std,
)

_TABLE_ROWS = 15

TraceFile = Annotated[Path | None, typer.Option(help="Write a Chrome trace to this JSON file.")]
UseBinaries = Annotated[bool, typer.Option("--use-binaries", help="Trust and run the kernels in a .claret file.")]


def run(
    model: ModelPath,
    input: Annotated[
        Path, typer.Option(help="An .npz with an array for each input; an .npy, CSV file, image or folder.")
    ],
    output: Annotated[
        Path | None, typer.Option(help="The .npz or .npy to write the outputs to; for texts, a .csv.")
    ] = None,
    device: DeviceName = None,
    precision: Precision = "float32",
    pin: PinOptions = None,
    trace: TraceFile = None,
    dump: Annotated[
        Path | None, typer.Option(help="A folder for every node's tensors, or a JSON file of settings.")
    ] = None,
    use_binaries: UseBinaries = False,
    label: Label = None,
    image_size: ImageSize = None,
    mean: Mean = None,
    std: Std = None,
    ignore_column: IgnoredColumns = None,
    encoding: Encoding = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Samples for each run. Default: 32 to 1,024.")] = None,
    text: options.TextColumns = None,
    adapter: options.Adapter = None,
) -> None:
    """Run a model on data from a file."""
    import contextlib

    from claret.runtime.model.files import check_outputs, check_writable
    from claret.session.cli import reports
    from claret.session.core.batches import joined
    from claret.session.data import arrays, loading
    from claret.session.data.rows import read_rows
    from claret.session.serving import batching
    from claret.session.tasks.opening import is_text_job, open_text_model
    from claret.session.training.fit.prefetch import prefetched

    for path in filter(None, (output, trace)):
        check_writable(path)
    check_outputs([output, trace], [model, input, dump])
    if text or is_text_job(model, input):
        from claret.session.cli.text_answers import answer_rows

        if trace or dump:
            raise InputError("--trace and --dump take a model's input arrays, not texts")
        rows = read_rows(input, encoding)
        with open_text_model(model, adapter, device=device, precision=precision, pin=options.pins(pin)) as text_model:
            answer_rows(text_model, rows, text or [], output, batch_size)
        return
    if adapter:
        raise InputError("--adapter is for text models; export any other with its adapters merged")
    loaded = claret.load(model)
    check_outputs([output, trace], loaded.extras.origin.files)
    statistics = options.numbers(mean), options.numbers(std)
    reading = loading.Reading(label, None, image_size, *statistics, ignore_column or (), encoding)
    data, classes = (
        loading.read_dataset(input, loaded, reading, labelled=False),
        loading.stored(loaded, loading.CLASSES),
    )
    settings = dump and (dump if dump.suffix.lower() == ".json" else claret.Dump(dump))
    more: dict[str, Any] = {"pin": options.pins(pin), "dump": settings, "use_binaries": use_binaries}
    with (
        claret.Session(loaded, device, precision=precision, **more) as session,
        session.trace(trace) if trace else contextlib.nullcontext(),
    ):
        if data.names:
            size = batch_size or batching.SMALLEST_BATCH
            batches = prefetched(data.inputs_at, (slice(at, at + size) for at in range(0, len(data), size)))
            outputs = joined(map(session.run, batches))
        elif dump:  # which should hold one run, and no trial
            outputs = session.run(data.inputs_at(slice(None)))
        else:
            outputs = batching.run_in_batches(session, data.inputs_at(slice(None)), batch_size)
    reports.print_skipped(data.skipped)
    named = (
        (classes or data.names)
        and (output is None or data.names)
        and reports.print_classes(outputs, classes, data.names)
    )
    if not named:
        reports.print_outputs(outputs, with_values=output is None)
    if output is not None:
        arrays.write_arrays(output, outputs)
        print(f"wrote {output}")


def bench(
    model: ModelPath,
    input: SampleFile = None,
    shape: SampleShapes = None,
    training: Annotated[
        bool, typer.Option("--training", "--train", help="Time training steps, with MSE and Adam.")
    ] = False,
    warmup: Annotated[int, typer.Option(min=0)] = 3,
    runs: Annotated[int, typer.Option(min=1)] = 20,
    device: DeviceName = None,
    kernels: Kernels = None,
    precision: Precision = "float32",
    expected: Annotated[Path | None, typer.Option(help="An .npz of the outputs that --input should give.")] = None,
    threshold: Annotated[float, typer.Option(min=0, help="The largest error, as a share of the largest value.")] = 1e-3,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Write the figures to this file; - prints only them.")
    ] = None,
    trace: TraceFile = None,
    use_binaries: UseBinaries = False,
    encoding: Encoding = None,
) -> None:
    """Time a model's runs or training steps, as a whole and node by node."""
    import numpy as np

    from claret.runtime.model.files import check_outputs, check_writable, replacing
    from claret.session.cli import data, reports
    from claret.session.debugging import benchmark

    for path in filter(None, (json_file, trace)):
        check_writable(path)
    if expected and not input:
        raise InputError("--expected needs the --input that gives those outputs")
    loaded = claret.load(model)
    check_outputs([json_file, trace], [input, expected, *loaded.extras.origin.files])
    inputs = data.read_or_make_inputs(input, shape, loaded, encoding)
    settings: dict[str, Any] = {
        "device": device,
        "kernels": kernels,
        "precision": precision,
        "use_binaries": use_binaries,
    }
    serving: dict[str, Any] = settings | ({"device": "cpu", "precision": "float32"} if training else {})
    with claret.Session(loaded, **serving) as server:
        outputs = server.run(inputs) if training or expected else {}
        errors = _errors(outputs, expected) if expected else {}
    with (
        claret.TrainSession(loaded, claret.losses.MSE(), separate_merged=False, **settings)
        if training
        else claret.Session(loaded, **settings) as session
    ):
        labels = np.zeros(np.shape(next(iter(outputs.values()), ())), np.float32)

        def work() -> object:
            return session.step(inputs, labels) if isinstance(session, claret.TrainSession) else session.run(inputs)

        result = benchmark.measure(session, work, warmup, runs)
        if trace:
            with session.trace(trace):
                work()
    figures = json.dumps(asdict(result) | {"errors": errors}, indent=1)
    if str(json_file) == "-":
        print(figures)
    else:
        print(f"{result.device}: first {result.first_ms:.1f} ms, then {runs} {'steps' if training else 'runs'}")
        print(
            f"min {result.min_ms:.3f} ms, median {result.median_ms:.3f} ms, p95 {result.p95_ms:.3f} ms, "
            f"{result.gflops:.1f} GFLOP/s"
        )
        print(
            f"peak memory: {result.peak_device_bytes / 1e6:.1f} MB on the device, "
            f"{result.peak_process_bytes / 1e6:.0f} MB in the process"
        )
        for title, rows in ("By op type", result.by_op), ("By node", result.by_node):
            cells = [
                (f"{x.ms:9.3f} ms", f"{x.gflops:7.1f} GFLOP/s" * bool(x.gflops), x.op, x.name * (x.name != x.op))
                for x in rows
            ]
            reports.print_table(title, cells[:_TABLE_ROWS])
        for name, error in errors.items():
            print(f"{name!r} is off by {error:.2g}")
        if json_file:
            with replacing(json_file) as file:
                file.write(figures.encode())
    if wrong := [name for name, error in errors.items() if not error <= threshold]:
        raise ClaretError(
            f"the output {wrong[0]!r} is off by {errors[wrong[0]]:.2g}, more than the threshold {threshold:g}"
        )


def _errors(outputs: dict[str, Any], path: Path) -> dict[str, float]:
    import numpy as np

    from claret.session.data.arrays import read_arrays

    wanted = read_arrays(path)
    wanted = dict(zip(outputs, wanted.values(), strict=True)) if len(wanted) == len(outputs) == 1 else wanted
    for name, want in wanted.items():
        if name not in outputs or np.shape(outputs[name]) != want.shape:
            raise InputError(f"{path} expects {name!r} of shape {list(want.shape)}, which the model does not give")
    return {
        name: float(
            np.abs(np.subtract(outputs[name], want, dtype=float)).max(initial=0) / (np.abs(want).max(initial=0) or 1)
        )
        for name, want in wanted.items()
    }
