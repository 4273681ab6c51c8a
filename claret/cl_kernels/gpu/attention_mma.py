"""Attention and its gradients on matrix units. The scores stay in registers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from claret.cl_kernels.backend import Backend, Recorder, Tensor
from claret.cl_kernels.codegen.builder import KernelBuilder
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import attention, maps
from claret.cl_kernels.common.attention import Results
from claret.cl_kernels.gpu.gemm import operand_check
from claret.cl_kernels.gpu.intrinsics import AttentionUnit, MatrixUnit
from claret.geometry import BFLOAT16, FLOAT16, FLOAT32, OperandType, ceil_div
from claret.symbolic import all_divisible, same

_PIECE = 8  # elements that load at once
_FACTORS = (0, 1, 2, 8)  # among the operands: the queries, keys and values, and the gradient
_GROUP_SIZE = 128
_FEWEST_WARPS = 4
# Of a lane's 256 registers, those for sums, own operands and the pieces of tiles. More make the compilers spill.
_REGISTERS = {"NVIDIA": 208, "AMD": 200, "INTEL": 200}
_STATISTICS_BYTES = 16  # for each query of a round
# The other rows of a round, and the own operands that wait in local memory; the best first.
_LONG_ROUNDS = ((64, 0), (32, 0), (32, 1), (32, 2))
_SHORT_ROUNDS = ((16, 0), (16, 1), (16, 2))


class _Work(NamedTuple):
    """What one kernel holds."""

    results: int
    own_operands: int  # each gives a matrix of the scores' shape
    tiles: int
    tiles_with_ldmatrix: int = 2


_ONE_PRODUCT = _Work(1, 1, 2)  # attention itself, or its gradient by the values
_THROUGH_SOFTMAX = _Work(1, 2, 3)  # its gradient by the queries or by the keys
_KEYS_AND_VALUES = _Work(2, 2, 4)


class _Tiling(NamedTuple):
    warps: int
    round: int
    parked: int


def matrix_unit(backend: Backend, operands: Sequence[Tensor], precision: OperandType) -> MatrixUnit | None:
    """None unless the kernels for attention and for its gradients all suit the device and these heads."""
    if precision not in ("float16", "bfloat16") or any(x.shape[3] % _PIECE for x in operands[:3]):
        return None
    found = backend.usable_intrinsic(
        AttentionUnit,
        lambda x: x.operands == precision and bool(_tiling(backend, x.unit, operands, _THROUGH_SOFTMAX)),
    )
    return found.unit if found else None


def forward(recorder: Recorder, results: Results, operands: Sequence[View], attrs: Mapping[str, Any]) -> None:
    operands = _loadable(recorder, operands, attrs["operands"])
    kernel, grid = _start(recorder, "gpu/attention_mma.cl", operands, attrs, _ONE_PRODUCT, owns_keys=False)
    attention.define_results(kernel, results, operands)
    kernel.define(CHECK_OPERANDS=operand_check(kernel, *attrs["overflow"]) if "overflow" in attrs else "")
    kernel.launch(*grid)


def gradient(recorder: Recorder, results: Results, operands: Sequence[View], attrs: Mapping[str, Any]) -> None:
    """Each kernel makes the scores again, since one alone would need float atomics."""
    template = "gpu/attention_gradient_mma.cl"
    operands = _loadable(recorder, operands, attrs["operands"])
    if 0 in results:
        kernel, grid = _start(recorder, template, operands, attrs, _THROUGH_SOFTMAX, owns_keys=False)
        attention.define_query_gradient(kernel, results, operands)
        kernel.define(FOR_SCORES=True, FOR_VALUES=False)
        kernel.launch(*grid)
    unit = matrix_unit(recorder.backend, operands, attrs["operands"])
    assert unit
    together = bool(_tiling(recorder.backend, unit, operands, _KEYS_AND_VALUES))
    for wanted in attention.key_launches(results, together):
        work = {(1,): _THROUGH_SOFTMAX, (2,): _ONE_PRODUCT, (1, 2): _KEYS_AND_VALUES}[wanted]
        kernel, grid = _start(recorder, template, operands, attrs, work, owns_keys=True)
        kernel.define(FOR_SCORES=1 in wanted, FOR_VALUES=2 in wanted)
        with attention.key_gradients(recorder, kernel, results, operands, attention.heads_per_key(operands), wanted):
            kernel.launch(*grid)


def _start(
    recorder: Recorder, template: str, operands: Sequence[View], attrs: Mapping[str, Any], work: _Work, owns_keys: bool
) -> tuple[KernelBuilder, tuple[int, int]]:
    """The kernel, with its groups and their size."""
    unit = matrix_unit(recorder.backend, operands, attrs["operands"])
    assert unit
    tiling = _tiling(recorder.backend, unit, operands, work)
    assert tiling
    batch, heads, queries, _ = operands[0].shape
    kernel = attention.start(recorder, template, operands, attrs)
    kernel.define(**unit.macros, PIECE=_PIECE, CHUNK=_chunk(unit), FEATURES=_features(unit, operands))
    kernel.define(WARPS=tiling.warps, ROUND=tiling.round, PARKED=tiling.parked, OWNS_KEYS=owns_keys)
    kernel.sizes(query_count=queries)
    blocks = ceil_div(operands[1].shape[2] if owns_keys else queries, tiling.warps * _own_side(unit))
    return kernel, (batch * heads * blocks, tiling.warps * unit.lanes)


def _tiling(backend: Backend, unit: MatrixUnit, operands: Sequence[Tensor], work: _Work) -> _Tiling | None:
    """The best that fits the registers and the local memory. For two results, two launches beat short rounds."""
    features = _features(unit, operands)
    side = _own_side(unit)
    most_warps = max(_FEWEST_WARPS, _GROUP_SIZE // unit.lanes)
    rounds = _LONG_ROUNDS + (_SHORT_ROUNDS if work.results == 1 and _chunk(unit) == 16 else ())
    tiles = work.tiles_with_ldmatrix if unit.has_ldmatrix else work.tiles

    def fits(tiling: _Tiling) -> bool:
        held = work.own_operands - tiling.parked
        own = held * features * unit.copies // 2
        scores = work.own_operands * tiling.round + tiling.round // 2  # and their rounded copy
        words = (work.results * features + scores + own) * side // unit.lanes
        loading = tiling.round * features // (tiling.warps * unit.lanes)
        parked = tiling.parked * tiling.warps * side * features
        memory = 2 * (parked + tiles * _tile_size(tiling.round, features)) + _STATISTICS_BYTES * tiling.round
        has_room = memory <= backend.target.local_memory and tiling.warps * unit.lanes <= backend.group_size
        return held >= 0 and words + loading <= _REGISTERS[unit.vendor] and has_room

    choices = (_Tiling(warps, *each) for warps in (most_warps, most_warps // 2) for each in rounds)
    return next(filter(fits, choices), None)


def _tile_size(rows: int, features: int) -> int:
    """In elements, with the most padding that fragments.cl adds."""
    return rows * features + max(16 * rows, 2 * features)


def _own_side(unit: MatrixUnit) -> int:
    return unit.shape[0] if unit.vendor == "NVIDIA" else unit.shape[1]


def _chunk(unit: MatrixUnit) -> int:
    """ldmatrix loads four words at once."""
    return 32 if unit.shape[2] == 8 else 16


def _features(unit: MatrixUnit, operands: Sequence[Tensor]) -> int:
    return _chunk(unit) * ceil_div(max(int(x.shape[3]) for x in operands[:3]), _chunk(unit))


def _loadable(recorder: Recorder, operands: Sequence[View], precision: OperandType) -> list[View]:
    """The factors lie in aligned pieces, of floats or of the unit's type."""
    narrow = FLOAT16 if precision == "float16" else BFLOAT16

    def in_pieces(view: View) -> View:
        has_type = view.storage.stored_dtype in (FLOAT32, narrow)
        starts = (stride for extent, stride in zip(view.shape[:3], view.strides, strict=False) if not same(extent, 1))
        if has_type and same(view.strides[3], 1) and all_divisible(_PIECE, view.offset, *starts):
            return view
        stored_as = narrow if view.storage.stored_dtype == narrow else None
        maps.copy(recorder, view, copy := View.fresh(view.shape, FLOAT32, stored_as=stored_as))
        return copy

    floats = attention.in_floats(recorder, operands, unless=_FACTORS)
    return [in_pieces(x) if at in _FACTORS else x for at, x in enumerate(floats)]
