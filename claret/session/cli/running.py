"""`claret run` and `claret bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import claret
from claret.errors import ClaretError, InputError
from claret.session.cli.commands import Option
from claret.session.cli.options import (
    Adapter,
    DeviceName,
    Encoding,
    Kernels,
    ModelPath,
    PinOptions,
    Precision,
    SampleFile,
    SampleShapes,
    Weights,
    pins,
    with_options,
)
from claret.session.tasks.options import DataOptions, GenerationOptions

_TABLE_ROWS = 15

TraceFile = Annotated[Path | None, Option(help="Write a Chrome trace to this JSON file.")]
UseBinaries = Annotated[bool, Option("--use-binaries", help="Trust and run the kernels in a .claret file.")]


@with_options(GenerationOptions)
@with_options(DataOptions)
def run(
    model: ModelPath,
    input: Annotated[
        Path, Option(help="An .npz with an array for each input; an .npy, CSV file, image, audio file or folder.")
    ],
    output: Annotated[
        Path | None, Option(help="A .jsonl or .csv for the answers, an .npz for the outputs; for masks a folder.")
    ] = None,
    device: DeviceName = None,
    precision: Precision = "float32",
    pin: PinOptions = None,
    trace: TraceFile = None,
    dump: Annotated[Path | None, Option(help="A folder for every node's tensors, or a JSON file of settings.")] = None,
    use_binaries: UseBinaries = False,
    adapter: Adapter = None,
    weights: Weights = None,
    resume: Annotated[bool, Option("--resume", help="Go on with a run that was stopped.")] = False,
    **options: Any,
) -> None:
    """Run a model on data from a file."""
    from claret.runtime.model.files import check_writable
    from claret.session.cli.answers import print_answers
    from claret.session.tasks import answering

    if trace:
        check_writable(trace)
    dumps = dump and (dump if dump.suffix.lower() == ".json" else claret.Dump(dump))
    options |= {"device": device, "precision": precision, "pin": pins(pin), "use_binaries": use_binaries}
    options |= {"weights": weights}
    answers = answering.run(model, input, output, adapter=adapter, resume=resume, trace=trace, dump=dumps, **options)
    print_answers(answers, is_written=bool(output))
    if output:
        print(f"wrote {output}")


def bench(
    model: ModelPath,
    input: SampleFile = None,
    shape: SampleShapes = None,
    training: Annotated[bool, Option("--training", "--train", help="Time training steps, with MSE and Adam.")] = False,
    warmup: Annotated[int, Option(min=0)] = 3,
    runs: Annotated[int, Option(min=1)] = 20,
    device: DeviceName = None,
    kernels: Kernels = None,
    precision: Precision = "float32",
    expected: Annotated[Path | None, Option(help="An .npz of the outputs that --input should give.")] = None,
    threshold: Annotated[float, Option(min=0, help="The largest error, as a share of the largest value.")] = 1e-3,
    json_file: Annotated[
        Path | None, Option("--json", help="Write the figures to this file; - prints only them.")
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
                (
                    f"{x.ms:9.3f} ms",
                    f"{x.gflops:7.1f} GFLOP/s" if x.gflops else "",
                    x.op,
                    "" if x.name == x.op else x.name,
                )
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
