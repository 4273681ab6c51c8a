"""Attention on a CPU, in blocks that stay in cache."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from claret.cl_kernels.backend import Recorder, Tensor
from claret.cl_kernels.codegen.builder import KernelBuilder
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import attention
from claret.cl_kernels.common.attention import Results
from claret.geometry import ceil_div
from claret.symbolic import derive, is_symbolic, same

_LARGEST_HEAD = 512
_LARGEST_SOURCE = 256  # where the keys are the values too, the queries are few, and GEMMs are faster from here on
_USUAL_HEAD = 64  # a smaller one gains nothing from a larger group
_MOST_PARTS = 16


class _Blocking(NamedTuple):
    sums: int  # vectors in registers
    vectors: int  # of queries in a column
    group_floats: int  # the gradient holds five such arrays, which should stay in the second cache


# Sixteen lanes come with twice the registers, and with twice the second cache.
_WIDE, _NARROW = _Blocking(24, 3, 24576), _Blocking(12, 2, 12288)


def suits(operands: Sequence[Tensor]) -> bool:
    """A single query would leave all lanes but one idle."""
    query, key, value = operands[:3]
    largest = _LARGEST_SOURCE if key is value else _LARGEST_HEAD
    return attention.can_compile(operands, largest) and not same(query.shape[1] // key.shape[1] * query.shape[2], 1)


def forward(recorder: Recorder, results: Results, operands: Sequence[View], attrs: Mapping[str, Any]) -> None:
    kernel, heads, groups = _start(recorder, "cpu/attention.cl", operands, attrs)
    attention.define_results(kernel, results, operands)
    kernel.launch(heads * groups)


def gradient(recorder: Recorder, results: Results, operands: Sequence[View], attrs: Mapping[str, Any]) -> None:
    kernel, heads, groups = _start(recorder, "cpu/attention_gradient.cl", operands, attrs)
    attention.define_query_gradient(kernel, results, operands)
    cores = recorder.target.compute_units
    parts = 1 if same(operands[1].shape[1] % cores, 0) else derive(_parts_for, heads, groups, cores)
    kernel.sizes(parts=parts)
    # As sizes, so that a first layer with frozen keys shares the other layers' kernel.
    kernel.sizes(wants_queries=int(0 in results), wants_keys=int(1 in results), wants_values=int(2 in results))
    with attention.key_gradients(recorder, kernel, results, operands, parts):
        kernel.launch(heads * parts)


def _parts_for(heads: int, groups: int, cores: int) -> int:
    """The fewest that give each core about as many work-items."""
    choices = range(1, min(groups, _MOST_PARTS) + 1)
    return min(choices, key=lambda parts: ceil_div(heads * parts, cores) * (1 / parts + 0.02))


def _group_for(rows: int, heads: int, block: int, most: int, cores: int) -> int:
    """Even groups of whole columns, and smaller ones where cores would be idle."""
    groups = max(ceil_div(rows, most), ceil_div(cores, heads))
    return block * ceil_div(rows, groups * block)


def _start(
    recorder: Recorder, template: str, operands: Sequence[View], attrs: Mapping[str, Any]
) -> tuple[KernelBuilder, int, int]:
    """An attention kernel, the heads of keys in the whole batch, and the groups for each."""
    query, key, value = operands[:3]
    kernel = attention.start(recorder, template, attention.in_floats(recorder, operands), attrs)
    rows = attention.heads_per_key(operands) * query.shape[2]
    heads = query.shape[0] * key.shape[1]
    blocking = _WIDE if kernel.width == 16 else _NARROW
    vectors = blocking.vectors if is_symbolic(rows) else min(max(ceil_div(rows, kernel.width), 1), blocking.vectors)
    block = vectors * kernel.width
    most = max(blocking.group_floats // max(query.shape[3], int(value.shape[3]), _USUAL_HEAD) // block, 2) * block
    kernel.define(SUMS=blocking.sums, VECTORS=vectors, MAX_GROUP=most)
    group = derive(_group_for, rows, heads, block, most, recorder.target.compute_units)
    kernel.sizes(row_count=rows, group=group)
    return kernel, heads, ceil_div(rows, group)
