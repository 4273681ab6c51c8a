"""Memory, start-up, precision and scaling: python benchmarks/serving.py [NAME ...]

Each part has a process of its own. It needs onnxruntime and torch.
"""

import codecs
import contextlib
import gc
import importlib
import io
import itertools
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import harness
import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import claret
from claret import nn
from claret.session.core.samples import sample_inputs

MINILM = "Xenova/all-MiniLM-L6-v2"


def resident_mb():
    gc.collect()
    return harness.megabytes("VmRSS")


def milliseconds(work, runs=30):
    return harness.measure(lambda: itertools.repeat(work, harness.WARM_UP + runs)).seconds * 1e3


def minilm(name="model"):
    return hf_hub_download(MINILM, f"onnx/{name}.onnx")


def workers(count=None):
    if count is None:
        # The first process fills the kernel cache, so that no compiler's memory is counted.
        _, one, four = (harness.in_new_process(workers, count) for count in (1, 1, 4))
        return f"MiniLM: {one:.0f} MB with one worker and {four:.0f} MB with four ({four / one:.2f}x)"
    with claret.Runner(minilm(), count) as runner:
        inputs = {spec.name: np.ones((1, 128), np.int64) for spec in runner._sessions[0].inputs}
        for future in [runner.submit(inputs) for _ in range(40)]:
            future.result()
        return resident_mb()


def start(path=None):
    if path:
        open_session, x, began = claret.Session, np.zeros((1, 3, 224, 224), np.float32), time.perf_counter()
        (session := open_session(path)).run(x)
        return f"{time.perf_counter() - began:.2f} s and {session._core.engine.runtime.programs.builds} compiles"
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        importlib.import_module("race").prepare(
            importlib.import_module("workloads").WORKLOADS["infer-resnet18"], Path(folder)
        )
        with mock.patch.dict(os.environ, CLARET_CACHE_DIR=folder):
            cold, warm = (harness.in_new_process(start, Path(folder, "model.onnx")) for _ in range(2))
    with claret.Session(model := claret.load(minilm())) as session:
        for length in range(4, 57):
            if length == 7:
                builds = session._core.engine.runtime.programs.builds
            session.run(sample_inputs(model, {"sequence_length": (length,)}))
        more = session._core.engine.runtime.programs.builds - builds
    return f"ResNet-18: {cold} at first, then {warm}; 50 new lengths: {more} compiles"


def leaks():
    x = nn.Input("x", (None, 512))
    model, inputs, sizes = nn.build(x, nn.Dense(512)(nn.relu(nn.Dense(512)(x)))), np.ones((4, 512), np.float32), []
    for count in 20, 200:
        for _ in range(count):
            with claret.Session(model) as session:
                session.run(inputs)
        sizes.append(resident_mb())
    with claret.Runner(model) as runner:
        for count in 500, 10_000:
            for _ in range(count):
                runner.run(inputs)
            sizes.append(resident_mb())
    return f"{sizes[1] - sizes[0]:+.1f} MB over 200 sessions, and {sizes[3] - sizes[2]:+.1f} MB over 10,000 requests"


def precision():
    """The sentences are the Zen of Python's to calibrate on, and the Apache licence's to measure."""
    import onnxruntime
    from tokenizers import Tokenizer

    with contextlib.redirect_stdout(io.StringIO()):
        zen = codecs.decode(importlib.import_module("this").s, "rot13").splitlines()[2:]
    licence = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split()).split(". ")
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding()

    def encoded(sentences):
        fields, items = (
            {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"},
            tokenizer.encode_batch(sentences),
        )
        return {name: np.array([getattr(item, field) for item in items]) for name, field in fields.items()}

    def embedded(states):
        pooled = (states * test["attention_mask"][..., None]).sum(1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    model, test, lines = claret.load(minilm()), encoded([text for text in licence if 40 < len(text) < 400]), []
    variants = {
        "float32": (model, "float32"),
        "float16": (model, "float16"),
        "int8 weights": (claret.Session(model, "cpu").export(weights="int8"), "float32"),
        "int8, asymmetric": (
            claret.quantize(model, claret.calibrate(model, [encoded(zen)], "cpu"), "asymmetric"),
            "float32",
        ),
        "published int8": (minilm("model_quantized"), "float32"),
    }
    for name, (source, storage) in variants.items():
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.x64quantprecision", "1")  # or its sums saturate on AVX2
        peer = onnxruntime.InferenceSession(source if name.startswith("published") else minilm(), options)
        want = embedded(peer.run(None, test)[0])
        del peer
        with claret.Session(source, fallback=False, precision=storage) as session:
            one = sample_inputs(model, {"sequence_length": (128,)})
            speed, memory = milliseconds(lambda session=session, one=one: session.run(one)), session.memory().live / 1e6
            cosine = (embedded(session.run(test)["last_hidden_state"]) * want).sum(1)
        lines.append(
            f"MiniLM, {name}: {speed:.1f} ms, {memory:.0f} MB, cosine {cosine.mean():.5f} (least {cosine.min():.5f})"
        )
    return "\n".join(lines)


def scaling():
    def chain(count):
        text = " ".join(f"t{at + 1} = {('Add', 'Mul', 'MatMul')[at % 3]}(t{at}, w)" for at in range(count))
        return onnx.parser.parse_model(
            f'<ir_version: 9, opset_import: ["": 17]> g (float[2, 2] t0) => (float[2, 2] t{count})'
            f"<float[2, 2] w = {{1, 0, 0, 1}}> {{ {text} }}"
        )

    planning = [
        milliseconds(lambda proto=proto: claret.Session(proto).run(np.eye(2)), 1) / 1e3
        for proto in map(chain, (1000, 10_000))
    ]
    x = nn.Input("x", (None, 256))
    big = nn.build(
        x, nn.Sequential(*(layer for _ in range(22) for layer in (nn.Dense(2176), nn.LayerNorm(), nn.gelu)))(x)
    )
    with tempfile.TemporaryDirectory() as folder:
        big.save(path := Path(folder, "big.claret"))
        opening = f"{path.stat().st_size / 1e6:.0f} MB opens in {milliseconds(lambda: claret.load(path), 5):.0f} ms"
    return f"planning: {planning[0]:.2f} s for 1,000 nodes and {planning[1]:.2f} s for 10,000; {opening}"


PARTS = {part.__name__: part for part in (workers, start, leaks, precision, scaling)}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print(harness.in_new_process(PARTS[part]), flush=True)
