"""Attention on a CPU, in blocks that stay in cache."""

from collections.abc import Mapping, Sequence
from typing import Any

from claret.cl_kernels.backend import Recorder, Tensor
from claret.cl_kernels.codegen.builder import KernelBuilder
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import maps
from claret.geometry import FLOAT32, ceil_div
from claret.symbolic import is_symbolic, same

_LARGEST_HEAD = 512


def suits(operands: Sequence[Tensor]) -> bool:
    """A single query would leave all lanes but one idle."""
    query, key, value = operands[:3]
    fixed = query.shape[1], query.shape[3]  # a cache may give the others as named axes, which a guard then fixes
    if (
        query.dtype != FLOAT32
        or is_symbolic(fixed)
        or 0 in query.shape + value.shape
        or max(fixed[1], value.shape[3]) > _LARGEST_HEAD
    ):
        return False
    return not same(query.shape[1] // key.shape[1] * query.shape[2], 1)


def forward(
    recorder: Recorder, results: Mapping[int, View], operands: Sequence[View], attrs: Mapping[str, Any]
) -> None:
    query, key, value = operands[:3]
    rows = query.shape[1] // int(key.shape[1]) * query.shape[2]
    vectors = 1 if not is_symbolic(rows) and rows <= recorder.backend.vector_width else 2
    kernel = _start(recorder, "cpu/attention.cl", operands, attrs["scale"], rows, vectors)
    for at, (name, size) in enumerate({"OUT": value.shape[3], "PEAK": 1, "TOTAL": 1}.items()):
        _define(kernel, name, results.get(at) or View.fresh((*query.shape[:3], size), FLOAT32), write=True)
    kernel.define(ZERO_IF_BLIND=attrs["zero_if_blind"])
    kernel.launch(query.shape[0] * key.shape[1] * ceil_div(rows, vectors * kernel.width))


def gradient(
    recorder: Recorder, results: Mapping[int, View], operands: Sequence[View], attrs: Mapping[str, Any]
) -> None:
    query = operands[0]
    kernel = _start(recorder, "cpu/attention_gradient.cl", operands, attrs["scale"], query.shape[2], vectors=2)
    for name, view in zip(("PEAK", "TOTAL", "G", "OFFSET"), operands[6:], strict=True):
        _define(kernel, name, _as_floats(recorder, view))
    for at, (name, x) in enumerate(zip(("BY_Q", "BY_K", "BY_V"), operands, strict=False)):
        _define(kernel, name, results.get(at) or View.fresh((*query.shape[:2], *x.shape[2:]), FLOAT32), write=True)
    kernel.launch(query.shape[0] * query.shape[1])


def _start(
    recorder: Recorder, template: str, operands: Sequence[View], scale: float, rows: int, vectors: int
) -> KernelBuilder:
    query, key, value, first, end, bias = operands[:6]
    kernel, sharing = recorder.kernel(template), query.shape[1] // int(key.shape[1])
    for name, view in zip("QKV", operands, strict=False):
        _define(kernel, name, _as_floats(recorder, view))
    for name, view in ("FIRST", first), ("END_KEY", end):
        kernel.define_macro(name, kernel.load_one(view, kernel.address(view, {0: "batch", 2: "place"}).position))
    has_bias = bias.storage.value is None or bool(bias.storage.value.any())
    if has_bias:
        _define(kernel, "BIAS", bias := _as_floats(recorder, bias, contiguous=False))
        kernel.define(BIAS_KEY="1" if same(bias.strides[3], 1) else kernel.size(bias.strides[3]))
    by_key = not bias.strides[2] and (sharing == 1 or not bias.strides[1])
    kernel.define(HAS_BIAS=has_bias, BIAS_IS_BY_KEY=by_key, SCALE=kernel.real(scale), SHARING=sharing)
    kernel.define(HEAD_SIZE=query.shape[3], VALUE_SIZE=int(value.shape[3]), VECTORS=vectors)
    kernel.define(TILE=8 if kernel.width == 16 or vectors == 1 else 4)
    kernel.sizes(row_count=rows, key_count=key.shape[2], shared_heads=key.shape[1])
    return kernel


def _define(kernel: KernelBuilder, name: str, view: View, write: bool = False) -> None:
    kernel.define_macro(f"{name}_data", kernel.pointer(view.storage, write))
    places = zip(("start", "batch", "head", "row"), (view.offset, *view.strides), strict=False)
    kernel.sizes(**{f"{name}_{place}": value for place, value in places})


def _as_floats(recorder: Recorder, view: View, contiguous: bool = True) -> View:
    """In float32 memory, and by default with contiguous features."""
    if not view.storage.stored_as and (not contiguous or same(view.strides[3], 1) or same(view.shape[3], 1)):
        return view
    source = view if contiguous else view.without_repeats()
    maps.copy(recorder, source, copy := View.fresh(source.shape, FLOAT32))
    return copy.broadcast(view.shape)
