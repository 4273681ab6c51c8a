"""What int8, bfloat16 and float16 gain over float32: python benchmarks/narrow_types.py

harness.py has the method. Needs claret, torch and onnxruntime.
"""

import shutil
import tempfile
import warnings
from functools import partial
from pathlib import Path

import harness
import numpy as np
from race import calls, open_claret, open_onnxruntime, prepare

import claret


def open_in_precision(folder, training, precision):
    if not training:
        session = claret.Session(folder / "model.onnx", "opencl", precision=precision)
        return lambda x, _: session.run(x)["y"], session.weights
    optimizer = claret.optim.AdamW(1e-5)
    trainer = claret.TrainSession(folder / "model.onnx", optimizer=optimizer, device="opencl", precision=precision)
    return trainer.step, trainer.weights


def report(title, narrow, wide):
    print(f"{title:48} {harness.describe(*harness.race({'narrow': narrow, 'wide': wide}).values())}", flush=True)


def main(wide, narrow):
    from workloads import WORKLOADS

    prepare(WORKLOADS["infer-resnet18"], wide)
    model, x = claret.load(wide / "model.onnx"), np.load(shutil.copy(wide / "data.npz", narrow))["x"][0]
    claret.quantize(model, claret.calibrate(model, [{"x": x}], "cpu")).save(narrow / "model.onnx")
    for name, open_engine in ("claret", open_claret), ("onnxruntime", open_onnxruntime):
        engines = (partial(calls, open_engine, folder, None, "opencl", False) for folder in (narrow, wide))
        report(f"ResNet-18 from `quantize`, in {name}", *engines)
    for name, training, half in ("infer-encoder", False, "float16"), ("train-encoder", True, "mixed"):
        prepare(WORKLOADS[name], wide)
        engine = partial(calls, open_in_precision, wide, training)
        for precision in half, "bfloat16":
            report(f"{name}, {precision}", partial(engine, precision), partial(engine, "float32"))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        main(Path(first), Path(second))
