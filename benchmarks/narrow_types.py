"""What int8, bfloat16 and float16 gain over float32: python benchmarks/narrow_types.py

The two sessions of a row take turns, and a time is the tenth percentile of a session's calls.
Needs claret, torch and onnxruntime.
"""

import os
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
from race import prepare
from workloads import WORKLOADS

import claret

TURNS, CALLS_IN_A_TURN = 10, 4
PAUSE = 0.05  # seconds, in which onnxruntime's threads stop spinning


def in_claret(model, x, precision="float32"):
    session = claret.Session(model, "opencl", precision=precision)
    return lambda: session.run(x)


def in_onnxruntime(model, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    session = onnxruntime.InferenceSession(model.to_bytes(), options)
    return lambda: session.run(None, {"x": x})


def training_step(model, x, labels, precision):
    trainer = claret.TrainSession(model, optimizer=claret.optim.AdamW(1e-5), device="opencl", precision=precision)
    return lambda: trainer.step(x, labels)


def prepared(name):
    with tempfile.TemporaryDirectory() as folder:
        prepare(WORKLOADS[name], Path(folder))
        data = np.load(Path(folder, "data.npz"))
        return claret.load(Path(folder, "model.onnx").read_bytes()), data["x"][0], data["labels"][0]


def report(title, *calls):
    times = [[] for _ in calls]
    for _ in range(TURNS):
        for call, seconds in zip(calls, times, strict=True):
            time.sleep(PAUSE)
            seconds += timeit.repeat(call, number=1, repeat=CALLS_IN_A_TURN)
    wide, narrow = np.percentile(times, 10, axis=1) * 1e3
    print(f"{title:48} {narrow / wide:.2f}x ({narrow:.1f} / {wide:.1f} ms)", flush=True)


def main():
    warnings.simplefilter("ignore")
    model, x, _ = prepared("infer-resnet18")
    small = claret.quantize(model, claret.calibrate(model, [{"x": x}], "cpu"))
    for name, run in ("claret", in_claret), ("onnxruntime", in_onnxruntime):
        report(f"ResNet-18 from `quantize`, in {name}", run(model, x), run(small, x))
    model, x, _ = prepared("infer-encoder")
    for precision in "float16", "bfloat16":
        report(f"encoder inference, {precision}", in_claret(model, x), in_claret(model, x, precision))
    step = prepared("train-encoder")
    for precision in "mixed", "bfloat16":
        report(f"encoder step, {precision}", training_step(*step, "float32"), training_step(*step, precision))


if __name__ == "__main__":
    main()
