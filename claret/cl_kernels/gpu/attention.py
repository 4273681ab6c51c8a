"""Attention on a GPU: one kernel forward, and others for the gradients by the queries and by the keys and values.

These are the kernels in float32. `attention_mma` has those for matrix units.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from claret.cl_kernels.backend import Backend, Recorder, Tensor
from claret.cl_kernels.codegen.builder import KernelBuilder
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import attention
from claret.cl_kernels.common.attention import Results
from claret.cl_kernels.gpu import attention_mma
from claret.geometry import OperandType, ceil_div
from claret.symbolic import is_symbolic

_SIDE, _DOWN = 64, 16  # a group's own rows, and the work-items that share them out, as attention_tiles.cl has them
_LOCAL_BYTES = {8: 29 * 1024, 16: 32 * 1024}  # by the work-items across
_LARGEST_HEAD = 128  # the sums must fit the registers
_FEWEST_QUERIES = 4  # decoding has too few for a tile, and too few tiles for the device
_MOST_SUMS_ON_INTEL = 32  # for each work-item, which has 128 registers there


def suits(backend: Backend, operands: Sequence[Tensor], precision: OperandType) -> bool:
    """Where matrix units take matmuls but not this attention, it is faster as matmuls."""
    if not _fits_float32(backend, operands):
        return False
    return is_on_units(backend, operands, precision) or not backend.multiplies_in(precision)


def is_on_units(backend: Backend, operands: Sequence[Tensor], precision: OperandType) -> bool:
    """The kernels in float32 must serve too, in case that an operand overflows."""
    return _fits_float32(backend, operands) and bool(attention_mma.matrix_unit(backend, operands, precision))


def partials_size(operands: Sequence[Tensor]) -> int:
    """The gradient by the keys or the values has a part for each query head."""
    query, key, value = operands[:3]
    return query.shape[0] * query.shape[1] * key.shape[2] * max(key.shape[3], value.shape[3])


def forward(recorder: Recorder, results: Results, operands: Sequence[View], attrs: Mapping[str, Any]) -> None:
    if "operands" in attrs:
        attention_mma.forward(recorder, results, operands, attrs)
        return
    kernel, grid = _start(recorder, "gpu/attention.cl", attention.in_floats(recorder, operands), attrs, owns_keys=False)
    attention.define_results(kernel, results, operands)
    kernel.launch(*grid)


def gradient(recorder: Recorder, results: Results, operands: Sequence[View], attrs: Mapping[str, Any]) -> None:
    """Each kernel makes the scores again, since one alone would need float atomics."""
    if "operands" in attrs:
        attention_mma.gradient(recorder, results, operands, attrs)
        return
    template = "gpu/attention_gradient.cl"
    operands = attention.in_floats(recorder, operands)
    if 0 in results:
        kernel, grid = _start(recorder, template, operands, attrs, owns_keys=False)
        attention.define_query_gradient(kernel, results, operands)
        kernel.define(FOR_SCORES=True, FOR_VALUES=False)
        kernel.launch(*grid)
    sums = 4 * (operands[1].shape[3] + operands[2].shape[3]) // _across(recorder.backend, operands)
    together = not _is_intel(recorder.backend) or sums <= _MOST_SUMS_ON_INTEL
    for wanted in attention.key_launches(results, together):
        kernel, grid = _start(recorder, template, operands, attrs, owns_keys=True)
        kernel.define(FOR_SCORES=1 in wanted, FOR_VALUES=2 in wanted)
        with attention.key_gradients(recorder, kernel, results, operands, attention.heads_per_key(operands), wanted):
            kernel.launch(*grid)


def _start(
    recorder: Recorder, template: str, operands: Sequence[View], attrs: Mapping[str, Any], owns_keys: bool
) -> tuple[KernelBuilder, tuple[int, int]]:
    """The kernel, with its groups and their size."""
    batch, heads, queries, _ = operands[0].shape
    across = _across(recorder.backend, operands)
    kernel = attention.start(recorder, template, operands, attrs)
    kernel.define(OWNS_KEYS=owns_keys, ACROSS=across)
    kernel.sizes(query_count=queries)
    return kernel, (batch * heads * ceil_div(operands[1].shape[2] if owns_keys else queries, _SIDE), _DOWN * across)


def _fits_float32(backend: Backend, operands: Sequence[Tensor]) -> bool:
    queries = operands[0].shape[2]
    if not _has_room(backend, 8) or not attention.can_compile(operands, _LARGEST_HEAD):
        return False
    return is_symbolic(queries) or queries >= _FEWEST_QUERIES


def _across(backend: Backend, operands: Sequence[Tensor]) -> int:
    """With 16 a work-item has half as many sums, but loads more for each product."""
    return 16 if _is_intel(backend) and _has_room(backend, 16) else 8


def _has_room(backend: Backend, across: int) -> bool:
    return backend.group_size >= _DOWN * across and backend.target.local_memory >= _LOCAL_BYTES[across]


def _is_intel(backend: Backend) -> bool:
    return "intel" in backend.target.vendor.lower() and backend.target.type == "gpu"
