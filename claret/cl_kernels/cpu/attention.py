"""Attention on a CPU, in blocks that stay in cache."""

from collections.abc import Mapping, Sequence
from typing import Any

from claret.cl_kernels.backend import Recorder, Tensor
from claret.cl_kernels.codegen.body import storing_root
from claret.cl_kernels.codegen.builder import KernelBuilder
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import maps, reductions
from claret.geometry import FLOAT32, ceil_div
from claret.symbolic import derived, is_symbolic, same

_LARGEST_HEAD = 512
_LARGEST_GROUP = 192  # queries
_GROUP_FLOATS = 12288  # the gradient holds five such arrays, which should stay in the second cache
_MOST_PARTS = 16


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
    kernel, groups = _start(recorder, "cpu/attention.cl", operands, attrs["scale"])
    for at, (name, size) in enumerate({"OUT": value.shape[3], "PEAK": 1, "TOTAL": 1}.items()):
        _define(kernel, name, results.get(at) or View.fresh((*query.shape[:3], size), FLOAT32), write=True)
    kernel.define(ZERO_IF_BLIND=attrs["zero_if_blind"])
    kernel.launch(query.shape[0] * key.shape[1] * groups)


def gradient(
    recorder: Recorder, results: Mapping[int, View], operands: Sequence[View], attrs: Mapping[str, Any]
) -> None:
    query, key, value = operands[:3]
    kernel, groups = _start(recorder, "cpu/attention_gradient.cl", operands, attrs["scale"])
    for name, view in zip(("PEAK", "TOTAL", "G", "OFFSET"), operands[6:], strict=True):
        _define(kernel, name, _as_floats(recorder, view))
    _define(kernel, "BY_Q", results.get(0) or View.fresh(query.shape, FLOAT32), write=True)
    heads, cores = query.shape[0] * key.shape[1], recorder.target.compute_units
    parts = 1 if same(key.shape[1] % cores, 0) else derived(_parts_for, heads, groups, cores)
    unfinished = []
    for at, name, x in (1, "BY_K", key), (2, "BY_V", value):
        partials = View.fresh((parts, *x.shape), FLOAT32)
        is_final = same(parts, 1) and at in results
        _define(kernel, name, results[at] if is_final else reductions.first_part(partials), write=True)
        kernel.sizes(**{f"{name}_part": partials.strides[0]})
        unfinished += [(storing_root(results[at]), partials)] if at in results and not is_final else []
    kernel.sizes(parts=parts)
    kernel.launch(heads * parts)
    for body, partials in unfinished:
        reductions.finish(recorder, body, dict.fromkeys(body.roots(), partials))


def _parts_for(heads: int, groups: int, cores: int) -> int:
    """The fewest that give each core about as many work-items."""
    choices = range(1, min(groups, _MOST_PARTS) + 1)
    return min(choices, key=lambda parts: ceil_div(heads * parts, cores) * (1 / parts + 0.02))


def _group_for(rows: int, heads: int, block: int, most: int, cores: int) -> int:
    """Even groups of whole columns, and smaller ones where cores would be idle."""
    groups = max(ceil_div(rows, most), ceil_div(cores, heads))
    return block * ceil_div(rows, groups * block)


def _start(recorder: Recorder, template: str, operands: Sequence[View], scale: float) -> tuple[KernelBuilder, int]:
    """With the number of groups for each head of keys."""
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
    rows, depths = sharing * query.shape[2], (query.shape[3], int(value.shape[3]))
    vectors = 1 if not is_symbolic(rows) and rows <= kernel.width else 2
    kernel.define(HEAD_SIZE=depths[0], VALUE_SIZE=depths[1], VECTORS=vectors, TILE=8 if kernel.width == 16 else 6)
    most = min(max(_GROUP_FLOATS // max(depths) // 32 * 32, 32), _LARGEST_GROUP)
    kernel.define(MAX_GROUP=most)
    heads, block = query.shape[0] * key.shape[1], vectors * kernel.width
    group = derived(_group_for, rows, heads, block, most, recorder.target.compute_units)
    kernel.sizes(row_count=rows, group=group, key_count=key.shape[2], shared_heads=key.shape[1])
    return kernel, ceil_div(rows, group)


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
