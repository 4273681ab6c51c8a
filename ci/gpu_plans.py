"""The plans whose kernels ci/cross-compile looks at. They are made for any back end, and no kernel is built or run."""

import contextlib
import functools
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import claret
from claret.runtime import ir
from claret.runtime.ir.attention import attention
from claret.runtime.model.formats.gguf import container
from claret.runtime.opencl.allocator import Allocator
from claret.runtime.opencl.programs import ProgramCache
from claret.runtime.opencl.runtime import BoundCalls, Runtime
from claret.storage import STORAGE_TYPES
from tests.kernels.cases import CASES, PADS, channels_last, window
from tests.support import gguf_models, graphs

_SQUARES = [(4096, 4096)] * 2
_IMAGES = [(64, 56, 56, 256), (256, 256, 3, 3)]
_LLAMA = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
_LLAMA |= {"num_hidden_layers": 1, "max_position_embeddings": 1024}
_PROMPT_LENGTH = 128
_HOT_CASES = "matmul", "conv", "softmax", "log_softmax", "normalize", "reduce", "max-pool", "sum-pool", "scatter"
_HOT_CASES += "gather", "attention"

_scratch = tempfile.TemporaryDirectory()


def _strided_conv(x, w):
    """A convolution with a stride, so that Winograd's method does not take its place."""
    return ir.conv(channels_last(x), w, window((3, 3), (2, 2), pads=PADS), 1)


def _two_convs(x, w):
    return ir.conv(_strided_conv(x, w), w, window((3, 3), pads=PADS), 1)


def _matmul_of_results(a, b):
    """In reduced precision, the last one has narrow operands."""
    return ir.matmul(ir.matmul(a, b), ir.matmul(b, a))


def _causal_attention(query, key, value):
    return attention(query, key, value, 0.125, end=ir.positions(query.shape[2], 2, 4) + 1).values


def _attention_layer(x, weight):
    """Matmuls stand around it, so that in reduced precision it reads and writes narrow tensors."""
    heads = (ir.matmul(x, weight * scale) for scale in (1, 2, 3))
    return ir.matmul(_causal_attention(*heads), weight)


@contextlib.contextmanager
def _recording(backend):
    """Sessions get this back end. Their launches go into a list and nowhere else, so all results are zeros."""
    launches = []
    open_runtime = Runtime.__init__
    allocate = Allocator.allocate

    def with_backend(runtime, device, _):
        open_runtime(runtime, device, backend)
        runtime.backend = backend  # a back end that is set keeps the plans out of the cache

    def allocate_zeros(allocator, nbytes):
        buffer = allocate(allocator, nbytes)
        with allocator.map_buffer(buffer, np.dtype(np.uint8), buffer.nbytes, write=True) as mapping:
            mapping.fill(0)
        return buffer

    def bind(_, calls, *__):
        return BoundCalls(calls, [(mock.Mock(), (0,), (0,)) for _ in calls])

    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.multiple(Runtime, __init__=with_backend, bind=bind, enqueue=mock.Mock(), commit=mock.Mock()),
        mock.patch.object(Allocator, "allocate", allocate_zeros),
        mock.patch.object(ProgramCache, "build", lambda _, __, new: launches.extend(new)),
    ):
        yield launches


def _layer(build, shapes, precision, backend, backward=False, only_last=False):
    arrays = [np.broadcast_to(np.float32(0), shape) for shape in shapes]
    engine = graphs.open_engine("gpu", **vars(backend.target))
    launches = graphs.planned(engine, build, arrays, backward, (1,) if shapes is _IMAGES else (), precision)
    return [launch for launch in launches if launch.flops][-1:] if only_last else launches


def _case(case, backend):
    engine = graphs.open_engine("gpu", **vars(backend.target))
    return graphs.planned(engine, case.build, next(case.inputs()), case.backward)


def _adamw_step(backend):
    y = x = claret.nn.Input("x", (None, 8))
    for _ in range(4):
        y = claret.nn.Dense(8)(y)
    with _recording(backend) as launches:
        trainer = claret.TrainSession(claret.nn.build(x, y), optimizer=claret.optim.AdamW(), kernels="gpu")
        trainer.step(np.zeros((4, 8), np.float32), [0, 1, 2, 0])
    return launches


@functools.cache
def _checkpoint():
    return gguf_models.write_checkpoint(Path(_scratch.name, "llama"), **_LLAMA)


@functools.cache
def _gguf_file(storage_name):
    """Its matrices are all zeros, which any type can hold."""
    path = Path(_scratch.name, f"{storage_name}.gguf")
    if storage_name == "float32":
        return gguf_models.convert(_checkpoint(), path)
    original = container.read(_gguf_file("float32"))
    entries = {}
    for name, tensor in original.tensors.items():
        storage = STORAGE_TYPES[storage_name if len(tensor.shape) == 2 else "float32"]
        zeros = functools.partial(np.zeros, storage.raw_shape(tensor.shape), storage.dtype)
        entries[name] = container.Entry(tensor.shape, storage, zeros)
    container.write(path, original.metadata, entries)
    return path


@functools.cache
def _generation(storage_name, precision, backend):
    """The launches of a prompt, and those that the tokens after it add."""
    file = _gguf_file(storage_name)
    with _recording(backend) as launches:
        model = claret.text.LanguageModel(file, device="opencl", kernels="gpu", precision=precision)
        model.generate(" x" * (_PROMPT_LENGTH // 2), chat=False, max_new_tokens=1)
        count = len(launches)
        model.generate(" y" * (_PROMPT_LENGTH // 2), chat=False, max_new_tokens=3)
    return {"prompt": launches[:count], "token": launches[count:]}


def _decoder(part, storage_name, precision, backend):
    return _generation(storage_name, precision, backend)[part]


@functools.cache
def _onnx_file():
    return gguf_models.convert(_checkpoint(), Path(_scratch.name, "int4.onnx"), "int4")


def _onnx_decoder(length, precision, backend):
    file = _onnx_file()
    with _recording(backend) as launches, claret.Session(file, "opencl", kernels="gpu", precision=precision) as session:
        session.run(gguf_models.inputs_for([5] * length))
    return launches


def _qlora_step(precision, backend):
    file = _gguf_file("Q4_0")
    with _recording(backend) as launches:
        model = claret.text.LanguageModel(file, device="opencl", kernels="gpu")
        rows = [{"text": " x" * (_PROMPT_LENGTH // 2)}] * 4
        model.fit(rows, max_steps=1, progress=False, precision=precision)
    return launches


def _plans():
    layers = {
        "matmul float32": (ir.matmul, _SQUARES, "float32"),
        "matmul tf32": (ir.matmul, _SQUARES, "tf32"),
        "matmul float16": (_matmul_of_results, _SQUARES, "float16"),
        "matmul bfloat16": (_matmul_of_results, _SQUARES, "bfloat16"),
        "matmul of floats float16": (ir.matmul, _SQUARES, "float16"),
        "convolution float32": (_strided_conv, _IMAGES, "float32"),
        "convolution float16": (_two_convs, _IMAGES, "float16"),
    }
    for title, layer in layers.items():
        yield title, functools.partial(_layer, *layer, only_last=True)
        yield f"{title} backward", functools.partial(_layer, *layer, backward=True)
    for head in 64, 128:
        for precision in "float32", "float16", "bfloat16":
            layer = _attention_layer, [(8, 12, 512, head), (head, head)], precision
            if precision == "float32":
                layer = _causal_attention, [(8, 12, 512, head)] * 3, precision
            yield f"attention {head} {precision}", functools.partial(_layer, *layer)
            yield f"attention {head} {precision} backward", functools.partial(_layer, *layer, backward=True)
    for precision in "float32", "float16":
        for name in STORAGE_TYPES:
            for part in "token", "prompt":
                yield f"{part} {name} {precision}", functools.partial(_decoder, part, name, precision)
        yield f"token MatMulNBits {precision}", functools.partial(_onnx_decoder, 1, precision)
        yield f"prompt MatMulNBits {precision}", functools.partial(_onnx_decoder, _PROMPT_LENGTH, precision)
    for precision in "float32", "mixed":
        yield f"step QLoRA {precision}", functools.partial(_qlora_step, precision)
    yield "step AdamW", _adamw_step
    for case in CASES:
        if case.name.startswith(_HOT_CASES):
            yield f"case {case.name}", functools.partial(_case, case)


PLANS = dict(_plans())  # each takes a back end, and gives launches
