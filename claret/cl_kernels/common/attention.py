"""What the attention kernels of all back ends share: their operands, and the gradients that they leave in parts.

Each operand X gets a pointer X_data, its elements' X_TYPE and X_BYTES, and the sizes X_start, X_batch, X_head and
X_row. Its features are contiguous.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from claret.cl_kernels.backend import Recorder, Tensor
from claret.cl_kernels.codegen.body import storing_root
from claret.cl_kernels.codegen.builder import KernelBuilder
from claret.cl_kernels.codegen.types import STORED_AS
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import maps, reductions
from claret.geometry import FLOAT32
from claret.symbolic import is_symbolic, same

Results = Mapping[int, View]  # those that are used, by their positions

_BY_KEYS = {1: "BY_K", 2: "BY_V"}


def can_compile(operands: Sequence[Tensor], largest_head: int) -> bool:
    query, _, value = operands[:3]
    fixed = query.shape[1], query.shape[3]  # a cache may give the others as named axes, which a guard then fixes
    is_plain = query.dtype == FLOAT32 and not is_symbolic(fixed) and 0 not in query.shape + value.shape
    return is_plain and max(query.shape[3], value.shape[3]) <= largest_head


def heads_per_key(operands: Sequence[Tensor]) -> int:
    """The query heads for each head of keys."""
    return operands[0].shape[1] // int(operands[1].shape[1])


def in_floats(recorder: Recorder, operands: Sequence[View], unless: Sequence[int] = ()) -> list[View]:
    """The bounds stay integers, and the bias may have any strides. `unless` has the positions of others that stay."""
    kept = (3, 4, *unless)
    return [x if at in kept else _as_floats(recorder, x, contiguous=at != 5) for at, x in enumerate(operands)]


def start(recorder: Recorder, template: str, operands: Sequence[View], attrs: Mapping[str, Any]) -> KernelBuilder:
    """`operands` are from `in_floats`. FIRST and END_KEY give the bounds of the query at (batch, place)."""
    query, key, value, first, end, bias, *arriving = operands
    kernel = recorder.kernel(template)
    if rate := attrs["dropout"]:
        _define(kernel, "RANDOM_KEY", arriving.pop())
        kernel.define(LEAST_DRAW=kernel.size(int(rate * 2**31)), KEPT_SCALE=kernel.real(1 / (1 - rate)))
    heads = heads_per_key(operands)
    for name, view in zip(
        ("Q", "K", "V", "ROW_MAX", "TOTAL", "G", "OFFSET"), (query, key, value, *arriving), strict=False
    ):
        _define(kernel, name, view)
    for name, view in ("FIRST", first), ("END_KEY", end):
        kernel.define_macro(name, kernel.load_one(view, kernel.address(view, {0: "batch", 2: "place"}).position))
    if has_bias := bias.storage.value is None or bool(bias.storage.value.any()):
        _define(kernel, "BIAS", bias)
        kernel.define(BIAS_KEY="1" if same(bias.strides[3], 1) else kernel.size(bias.strides[3]))
    kernel.define(HAS_BIAS=has_bias, BIAS_IS_BY_KEY=not bias.strides[2] and (heads == 1 or not bias.strides[1]))
    kernel.define(BIAS_MASKS=attrs["bias_masks"])
    kernel.define(SCALE=kernel.real(attrs["scale"]), ZERO_IF_FULLY_MASKED=attrs.get("zero_if_fully_masked", False))
    kernel.define(SHARING=heads, HEAD_SIZE=query.shape[3], VALUE_SIZE=int(value.shape[3]))
    kernel.sizes(key_count=key.shape[2], shared_heads=key.shape[1])
    return kernel


def define_results(kernel: KernelBuilder, results: Results, operands: Sequence[View]) -> None:
    query, _, value = operands[:3]
    for at, (name, size) in enumerate({"OUT": value.shape[3], "ROW_MAX": 1, "TOTAL": 1}.items()):
        _define(kernel, name, results.get(at) or View.fresh((*query.shape[:3], size), FLOAT32), write=True)


def define_query_gradient(kernel: KernelBuilder, results: Results, operands: Sequence[View]) -> None:
    _define(kernel, "BY_Q", results.get(0) or View.fresh(operands[0].shape, FLOAT32), write=True)


def key_launches(results: Results, together: bool) -> list[tuple[int, ...]]:
    """Which of the gradients by the keys (1) and by the values (2) each launch makes."""
    wanted = tuple(at for at in _BY_KEYS if at in results)
    return [wanted] if together and wanted else [(at,) for at in wanted]


@contextmanager
def key_gradients(
    recorder: Recorder, kernel: KernelBuilder, results: Results, operands: Sequence[View], parts: int,
    wanted: Sequence[int] = tuple(_BY_KEYS),
) -> Iterator[None]:  # fmt: skip
    """Defines BY_K and BY_V, with the stride X_part. The block launches the kernel, and then the parts are added."""
    unfinished = []
    for at in wanted:
        name = _BY_KEYS[at]
        partials = View.fresh((parts, *operands[at].shape), FLOAT32)
        is_final = same(parts, 1) and at in results
        _define(kernel, name, results[at] if is_final else reductions.first_part(partials), write=True)
        kernel.sizes(**{f"{name}_part": partials.strides[0]})
        if at in results and not is_final:
            unfinished.append((storing_root(results[at]), partials))
    yield
    for body, partials in unfinished:
        reductions.finish(recorder, body, dict.fromkeys(body.roots(), partials))


def _define(kernel: KernelBuilder, name: str, view: View, write: bool = False) -> None:
    kernel.define_macro(f"{name}_data", kernel.pointer(view.storage, write))
    element = view.storage.stored_dtype
    kernel.define_macro(f"{name}_TYPE", STORED_AS[element])
    kernel.define_macro(f"{name}_BYTES", element.itemsize)
    places = zip(("start", "batch", "head", "row"), (view.offset, *view.strides), strict=False)
    kernel.sizes(**{f"{name}_{place}": value for place, value in places})


def _as_floats(recorder: Recorder, view: View, contiguous: bool) -> View:
    if not view.storage.stored_as and (not contiguous or same(view.strides[3], 1) or same(view.shape[3], 1)):
        return view
    source = view if contiguous else view.without_repeats()
    maps.copy(recorder, source, copy := View.fresh(source.shape, FLOAT32))
    return copy.broadcast(view.shape)
