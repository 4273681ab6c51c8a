"""Attention with one query, split along the keys so that a long context fills the device."""

from collections.abc import Mapping, Sequence
from typing import Any

from claret.cl_kernels.backend import Backend, Recorder, Tensor
from claret.cl_kernels.codegen.body import Apply, Body, Expr, Reduce, Store, load
from claret.cl_kernels.codegen.builder import COLUMN, Indices
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import attention, reductions
from claret.cl_kernels.gpu.builder import WIDTH
from claret.cl_kernels.gpu.decoding import Decoding
from claret.geometry import FLOAT32, ceil_div
from claret.symbolic import largest, same, smallest

KERNEL_PREFIX = "gpu_attention_row_"

_GROUP_SIZE, _SEATS = 128, 16  # as attention_row.cl has them; a part has at most one key for each work-item
_LARGEST_HEAD = 256
_FEWEST_KEYS = 32  # in a part, unless there are hardly any
_GROUPS_TO_FILL_A_UNIT = 4


def suits(backend: Backend, operands: Sequence[Tensor]) -> bool:
    query, _, value = operands[:3]
    if not (same(query.shape[2], 1) and attention.can_compile(operands, _LARGEST_HEAD)):
        return False
    has_vectors = query.shape[3] % WIDTH == 0 and value.shape[3] % WIDTH == 0
    fits = backend.group_size >= _GROUP_SIZE and backend.target.local_memory >= _scratch_bytes(operands)
    return has_vectors and fits and bool(backend.usable_intrinsic(Decoding))


def forward(recorder: Recorder, results: attention.Results, operands: Sequence[View], attrs: Mapping[str, Any]) -> None:
    query, key, value, first, end, bias = operands
    batch, heads, _, head_size = query.shape
    keys = key.shape[2]
    value_size = int(value.shape[3])
    teams = heads // _heads_of_a_group(operands)
    to_fill = ceil_div(_GROUPS_TO_FILL_A_UNIT * recorder.target.compute_units, batch * teams)
    parts = largest(2, ceil_div(keys, _GROUP_SIZE), smallest(ceil_div(keys, _FEWEST_KEYS), to_fill))
    tops, totals, sums = (View.fresh((batch, heads, size, parts), FLOAT32) for size in (1, 1, value_size))

    kernel = recorder.kernel("gpu/attention_row.cl")
    kernel.has_fixed_alignment = True

    def one(view: View, indices: Indices) -> str:
        return kernel.load_one(view, kernel.address(view, indices).position)

    of_head = {0: "batch", 1: "head"}
    of_key = {0: "batch", 1: "shared", 2: "key", 3: COLUMN}
    kernel.define(QUERY=kernel.load(query, kernel.address(query, of_head | {3: COLUMN})))
    kernel.define(KEY=kernel.load(key, kernel.address(key, of_key)))
    kernel.define(VALUE=kernel.load(value, kernel.address(value, of_key)))
    kernel.define(FIRST=one(first, {0: "batch"}), END_KEY=one(end, {0: "batch"}), BIAS=one(bias, of_head | {3: "key"}))
    kernel.define(SCALE=kernel.real(attrs["scale"]), BIAS_MASKS=attrs["bias_masks"])
    kernel.define(SOFTCAP=kernel.real(attrs["softcap"]), HAS_SOFTCAP=bool(attrs["softcap"]))
    of_part = of_head | {3: "part"}
    kernel.define(STORE_SUM=kernel.store(sums, kernel.address(sums, of_part | {2: COLUMN}), "sum"))
    with kernel.at_width(1):
        kernel.define(STORE_MAX=kernel.store(tops, kernel.address(tops, of_part), "top"))
        kernel.define(STORE_TOTAL=kernel.store(totals, kernel.address(totals, of_part), "total"))
    kernel.define(HEADS=heads // teams, SHARING=attention.heads_per_key(operands))
    kernel.define(HEAD_VECTORS=head_size // WIDTH, VALUE_VECTORS=value_size // WIDTH)
    kernel.define(SCRATCH_BYTES=_scratch_bytes(operands))
    kernel.sizes(key_count=keys, part_count=parts, teams=teams)
    kernel.launch(batch * teams * parts, _GROUP_SIZE)
    _combine(recorder, results, tops, totals, sums, "0" if attrs["zero_if_fully_masked"] else "NAN")


def _heads_of_a_group(operands: Sequence[Tensor]) -> int:
    sharing = attention.heads_per_key(operands)
    return max(count for count in range(1, _GROUP_SIZE // _SEATS + 1) if sharing % count == 0)


def _scratch_bytes(operands: Sequence[Tensor]) -> int:
    """Each head has its query, a vector and a weight for each work-item, and two floats for each seat."""
    return 4 * _heads_of_a_group(operands) * (operands[0].shape[3] + (WIDTH + 1) * _GROUP_SIZE + 2 * _SEATS)


def _combine(recorder: Recorder, results: attention.Results, tops: View, totals: View, sums: View, fill: str) -> None:
    """Weighs the parts by their largest scores. `fill` is the result of a fully masked query."""

    def over_parts(leader: View) -> tuple[Expr, Expr, Expr]:
        top = load(tops.broadcast(leader.shape))
        row_max = Reduce(FLOAT32, "max", operands=(top,))
        weight = Apply(FLOAT32, "WIDE(exp_)({0} - ({1} == -INFINITY ? ({T})0 : {1}))", operands=(top, row_max))
        terms = (
            Apply(FLOAT32, "{0} * {1}", operands=(weight, load(x.broadcast(leader.shape)))) for x in (totals, leader)
        )
        total, weighted = (Reduce(FLOAT32, "sum", operands=(term,)) for term in terms)
        return Apply(FLOAT32, f"{{1}} == 0 ? ({{T}}){fill} : {{0}} / {{1}}", operands=(weighted, total)), row_max, total

    for leader, positions in (sums, {0}), (totals, {1, 2}):
        values = over_parts(leader)
        places = {
            at: results[at].permute((0, 1, 3, 2)).broadcast(leader.shape) for at in sorted(positions & {*results})
        }
        if places:
            body = Body(tuple(Store(values[at], place, per_result=True) for at, place in places.items()))
            reductions.reduce(recorder, body, leader, (3,))
