"""Attention on a GPU in float32: one kernel forward, and one each for the gradients by the queries and by the keys."""

from collections.abc import Mapping, Sequence
from typing import Any

from claret.cl_kernels.backend import Backend, Recorder, Tensor
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import attention
from claret.cl_kernels.common.attention import Results
from claret.geometry import ceil_div
from claret.symbolic import is_symbolic

_SIDE, _GROUP_SIZE, _LOCAL_BYTES = 64, 128, 29 * 1024  # as attention_tiles.cl has them
_LARGEST_HEAD = 128  # the sums must fit the registers
_FEWEST_QUERIES = 4  # decoding has too few for a tile, and too few tiles for the device


def suits(backend: Backend, operands: Sequence[Tensor]) -> bool:
    fits = backend.group_size >= _GROUP_SIZE and backend.target.local_memory >= _LOCAL_BYTES
    queries = operands[0].shape[2]
    return (
        fits and attention.can_compile(operands, _LARGEST_HEAD) and (is_symbolic(queries) or queries >= _FEWEST_QUERIES)
    )


def partials_size(operands: Sequence[Tensor]) -> int:
    """The gradient by the keys or the values has a part for each query head."""
    query, key, value = operands[:3]
    return query.shape[0] * query.shape[1] * key.shape[2] * max(key.shape[3], value.shape[3])


def forward(recorder: Recorder, results: Results, operands: Sequence[View], attrs: Mapping[str, Any]) -> None:
    batch, heads, queries, _ = operands[0].shape
    kernel = attention.start(recorder, "gpu/attention.cl", attention.in_floats(recorder, operands), attrs)
    attention.define_results(kernel, results, operands)
    kernel.define(OWNS_KEYS=False)
    kernel.sizes(query_count=queries)
    kernel.launch(batch * heads * ceil_div(queries, _SIDE), _GROUP_SIZE)


def gradient(recorder: Recorder, results: Results, operands: Sequence[View], attrs: Mapping[str, Any]) -> None:
    """Both kernels make the scores again, since one alone would need float atomics."""
    batch, heads, queries, _ = operands[0].shape
    operands = attention.in_floats(recorder, operands)
    for owns_keys in sorted({at > 0 for at in results}):
        kernel = attention.start(recorder, "gpu/attention_gradient.cl", operands, attrs)
        kernel.define(OWNS_KEYS=owns_keys)
        kernel.sizes(query_count=queries)
        if owns_keys:
            with attention.key_gradients(recorder, kernel, results, operands, attention.heads_per_key(operands)):
                kernel.launch(batch * heads * ceil_div(operands[1].shape[2], _SIDE), _GROUP_SIZE)
        else:
            attention.define_query_gradient(kernel, results, operands)
            kernel.launch(batch * heads * ceil_div(queries, _SIDE), _GROUP_SIZE)
