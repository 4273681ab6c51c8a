"""The ops of ai.onnx.ml that work on Python dicts. A map is a tensor of rank 0 that holds one."""

import functools
from collections.abc import Sequence

import numpy as np

from claret.cpu_kernels import movement
from claret.geometry import FLOAT32, INT64, OBJECT, Array
from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import lowers

_REASON = "it works on Python objects"


@lowers("ai.onnx.ml.ZipMap", route="numpy", gradient=False)
def zip_map(
    _: Context, x: Node, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Node:
    labels = classlabels_strings or classlabels_int64s
    rows = ir.merge_axes(x, 0, -1)
    if rows.shape[1] != len(labels):
        raise ir.ShapeError(f"{len(labels)} labels do not fit {list(x.shape)}")
    return ir.host_call(functools.partial(movement.to_dicts, tuple(labels)), [rows], rows.shape[:1], OBJECT, _REASON)


@lowers("ai.onnx.ml.DictVectorizer", route="numpy", gradient=False)
def dict_vectorizer(
    context: Context, entries: Node, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> list[Node]:
    def vector(box: Array) -> list[Array]:
        dtype = box.item().dtype
        absent = "" if dtype == OBJECT else 0
        return [np.array([[box.item().get(key, absent) for key in string_vocabulary or int64_vocabulary]], dtype)]

    return ir.host_results(vector, [entries], context.value, _REASON)


@lowers("ai.onnx.ml.CastMap", route="numpy", gradient=False)
def cast_map(
    context: Context, entries: Node, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> list[Node]:
    convert, dtype = {"TO_FLOAT": (float, FLOAT32), "TO_INT64": (int, INT64), "TO_STRING": (str, OBJECT)}[cast_to]

    def row(box: Array) -> list[Array]:
        keys = sorted(box.item()) if map_form == "DENSE" else range(max_map)
        return [np.array([[convert(box.item().get(key, 0)) for key in keys]], dtype)]

    return ir.host_results(row, [entries], context.value, _REASON)


@lowers("ai.onnx.ml.CategoryMapper", route="numpy", gradient=False)
def category_mapper(
    _: Context,
    x: Node,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Node:
    to_numbers = x.dtype == OBJECT
    pairs = zip(cats_strings, cats_int64s, strict=True) if to_numbers else zip(cats_int64s, cats_strings, strict=True)
    table: dict[object, object] = dict(pairs)
    default, dtype = (default_int64, INT64) if to_numbers else (default_string, OBJECT)
    return ir.host_call(np.vectorize(lambda key: table.get(key, default), [dtype]), [x], x.shape, dtype, _REASON)
