"""Keeps the bytes of large tensors outside the protobuf, which copies on every read and ends at 2 GiB.

What is left is the model's skeleton. A payload's key is a hash of its bytes, so equal weights are recognised wherever
they come from. A payload may be in a narrower storage type than its tensor, which then declares that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from claret.errors import InputError, ModelError, suggest
from claret.geometry import Array, DType
from claret.runtime.model.declarations import declare_source_storage, declare_storage, declared_storage
from claret.runtime.model.mapping import check_readable, release_pages
from claret.runtime.model.tensors import dtype_of, stored_array, working_dtype
from claret.storage import STORAGE_TYPES, Quantized

if TYPE_CHECKING:
    import onnx
    from onnx import TensorProto

_SMALLEST = 256  # elements; shape inference must be able to read shapes and axes
_MARK = "claret-payload"
_VALUE_FIELDS = ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data")


@dataclass(frozen=True)
class Deferred:
    """Bytes that are fetched at each use and never kept, so that a file can be written one tensor at a time."""

    size: int
    fetch: Callable[[], Array]

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return self.fetch()


Payloads = Mapping[str, Array | Deferred]  # read-only bytes, laid out as ONNX's raw_data or as a storage type


class Fetched(Mapping[Any, Array]):
    """Arrays that are made at each use."""

    def __init__(self, makers: Mapping[Any, Callable[[], Array]]) -> None:
        self._makers = makers

    def __getitem__(self, key: Any) -> Array:
        return self._makers[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._makers

    def __iter__(self) -> Iterator[Any]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __or__(self, other: Fetched) -> Fetched:
        return Fetched({**self._makers, **other._makers})

    @staticmethod
    def by(make: Callable[[str], Array], names: Iterable[str]) -> Fetched:
        return Fetched({name: functools.partial(make, name) for name in names})


def content_key(array: Array) -> str:
    return xxhash.xxh3_128_hexdigest(bytes_of(array).data)


def bytes_of(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def fetch_bytes(payload: Array | Deferred) -> Array:
    """A payload's bytes, for reading now."""
    check_readable(payload)
    return np.asarray(payload)


def key_of(tensor: TensorProto) -> str | None:
    entries = tensor.external_data
    return entries[0].value if entries and entries[0].key == _MARK else None


def graphs_in(holder: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """The graph itself, and its subgraphs at any depth."""
    yield holder
    for node in holder.node:
        yield from subgraphs_of(node)


def subgraphs_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from graphs_in(attribute.g)


def tensors_in(proto: onnx.ModelProto) -> Iterator[TensorProto]:
    """The initializers and the values of Constant nodes."""
    for graph in (graph for top in (proto.graph, *proto.functions) for graph in graphs_in(top)):
        yield from getattr(graph, "initializer", ())
        for node in graph.node:
            if node.op_type == "Constant":
                yield from (item.t for item in node.attribute if item.name == "value" and item.HasField("t"))


def values_of(tensor: TensorProto, payloads: Payloads) -> Array:
    """A tensor's values, in their working type. The array may be the payload itself, so it must not change."""
    stored = stored_values_of(tensor, payloads)
    values = np.asarray(stored, working_dtype(dtype_of(tensor.data_type)))
    if values is not stored:
        release_pages(raw_of(stored))
    return values


def stored_values_of(tensor: TensorProto, payloads: Payloads) -> Array | Quantized:
    """The same in the type that they are held in."""
    if (key := key_of(tensor)) is None:
        return stored_array(tensor)
    raw = fetch_bytes(payloads[key])
    if _is_packed(tensor):
        return stored_array(type(tensor)(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw.tobytes()))
    check_size(tensor, raw.size)
    storage, is_transposed = declared_storage(tensor)
    if storage and storage.is_quantized:
        return Quantized(storage, raw.reshape(tensor.dims[is_transposed], -1), is_transposed)
    return raw.view(storage.dtype if storage else dtype_of(tensor.data_type)).reshape(tuple(tensor.dims))


def raw_of(values: Array | Quantized) -> Array:
    return values.raw if isinstance(values, Quantized) else values


def payload_size(tensor: TensorProto) -> int:
    """The bytes that a tensor's payload must have, unless its elements are narrower than a byte."""
    storage, is_transposed = declared_storage(tensor)
    if not storage:
        return math.prod(tensor.dims) * dtype_of(tensor.data_type).itemsize
    return math.prod(storage.raw_shape(tuple(tensor.dims)[:: -1 if is_transposed else 1])) * storage.dtype.itemsize


def check_size(tensor: TensorProto, nbytes: int) -> None:
    if min(tensor.dims, default=0) < 0 or (nbytes != payload_size(tensor) and not _is_packed(tensor)):
        raise ModelError(f"the tensor {tensor.name!r} of shape {list(tensor.dims)} is damaged: it has {nbytes:,} bytes")


def overwrite(tensor: TensorProto, values: Array, payloads: dict[str, Array]) -> None:
    """Give a tensor new values, keeping its name, type and documentation."""
    with np.errstate(over="ignore"):
        stored = values.astype(dtype_of(tensor.data_type), copy=False)
    if stored is not values and (np.isfinite(values) != np.isfinite(stored.astype(values.dtype))).any():
        raise ModelError(
            f"the weight {tensor.name!r} has outgrown {stored.dtype}, the type that the model stores it in"
        )
    fill(tensor, stored, payloads)


def fill(tensor: TensorProto, values: Array, payloads: dict[str, Array]) -> None:
    """Give a tensor these values, with their type and shape."""
    from onnx import helper, numpy_helper

    tensor.data_type = helper.np_dtype_to_tensor_dtype(values.dtype)
    tensor.dims[:] = values.shape
    raw = np.frombuffer(numpy_helper.from_array(values).raw_data, np.uint8) if _is_packed(tensor) else bytes_of(values)
    set_bytes(tensor, raw, payloads)
    release_pages(values)


def fill_narrow(tensor: TensorProto, values: Array | Quantized, payloads: dict[str, Array]) -> None:
    """Give a tensor values in any storage type, and keep its own type. A matrix stays as narrow as it is."""
    if values.ndim != 2 or values.size < _SMALLEST or raw_of(values).dtype == dtype_of(tensor.data_type):
        overwrite(tensor, np.asarray(values, working_dtype(dtype_of(tensor.data_type))), payloads)
    else:
        tensor.dims[:] = values.shape
        _clear_values(tensor)
        if isinstance(values, Quantized):
            declare_storage(tensor, values.storage, values.is_transposed)
        else:
            declare_storage(tensor, STORAGE_TYPES[values.dtype.name])
        _add_payload(tensor, bytes_of(raw_of(values)), payloads)
    release_pages(raw_of(values))


def in_own_types(skeleton: onnx.ModelProto, payloads: Payloads) -> tuple[onnx.ModelProto, Payloads]:
    """The model as ONNX can say it. Narrow payloads are widened one at a time, as they are fetched."""
    result = copy_proto(skeleton)
    widened = used_by(skeleton, payloads)

    def widen(tensor: TensorProto) -> Array:
        return bytes_of(values_of(tensor, payloads).astype(dtype_of(tensor.data_type), copy=False))

    for narrow, tensor in zip(tensors_in(skeleton), tensors_in(result), strict=True):
        declare_source_storage(tensor, None)
        storage, is_transposed = declared_storage(narrow)
        if storage and (key := key_of(narrow)):
            _clear_values(tensor)
            mark(tensor, key := f"{key} {storage.name} {is_transposed} {tensor.data_type} {tensor.dims[0]}")
            widened[key] = Deferred(payload_size(tensor), functools.partial(widen, narrow))
    return result, widened


def supply(proto: onnx.ModelProto, weights: Mapping[str, Any], payloads: dict[str, Array]) -> None:
    """Gives initializers copies of the caller's values."""
    tensors = (
        {x.name: x for graph in graphs_in(proto.graph) for x in getattr(graph, "initializer", ())} if weights else {}
    )
    for name, value in weights.items():
        if name not in tensors:
            raise InputError(f"the model has no initializer {name!r}; {suggest(str(name), tensors)}")
        array = np.array(value)
        dtype = dtype_of((tensor := tensors[name]).data_type)
        fits = ("float" in dtype.name and array.dtype.kind in "fiuV") or np.can_cast(array.dtype, dtype)
        if array.shape != tuple(tensor.dims) or not fits:
            raise InputError(f"{name!r} must be {dtype}{list(tensor.dims)}, but is {array.dtype}{list(array.shape)}")
        overwrite(tensor, array, payloads)


def as_deferred(tensor: TensorProto, made: Mapping[str, Array], fetch: Callable[[], Array]) -> dict[str, Deferred]:
    """In place of the payload that was just `made` for a tensor, one that fetches the same values again."""
    name = tensor.name
    dtype = dtype_of(tensor.data_type)

    def again(key: str) -> Array:
        raw = bytes_of(fetch().astype(dtype, copy=False))
        if content_key(raw) != key:
            raise ModelError(f"the weight {name!r} changed while it was being saved")
        raw.flags.writeable = False
        return raw

    return {key: Deferred(raw.size, functools.partial(again, key)) for key, raw in made.items()}


def defer(tensor: TensorProto, fetch: Callable[[], Array]) -> dict[str, Deferred]:
    """Overwrite a tensor, with a payload that fetches the values again. They must not change meanwhile."""
    made: dict[str, Array] = {}
    overwrite(tensor, fetch(), made)
    return as_deferred(tensor, made, fetch)


def set_bytes(tensor: TensorProto, raw: Array, payloads: dict[str, Array]) -> None:
    _clear_values(tensor)
    if math.prod(tensor.dims) < _SMALLEST:
        tensor.raw_data = raw.tobytes()
    else:
        _add_payload(tensor, raw, payloads)


def _clear_values(tensor: TensorProto) -> None:
    for field in (*_VALUE_FIELDS, "external_data", "data_location"):
        tensor.ClearField(field)
    declare_storage(tensor, None)


def _add_payload(tensor: TensorProto, raw: Array, payloads: dict[str, Array]) -> None:
    check_size(tensor, raw.size)
    raw = raw.view()
    raw.flags.writeable = False
    payloads.setdefault(key := content_key(raw), raw)
    mark(tensor, key)


def mark(tensor: TensorProto, key: str) -> None:
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key=_MARK, value=key)


def split(proto: onnx.ModelProto, payloads: dict[str, Array]) -> onnx.ModelProto:
    """Move a proto's large tensors into `payloads`. The result is a copy, since a proto never gives memory back."""
    from onnx import numpy_helper

    for tensor in tensors_in(proto):
        if math.prod(tensor.dims) >= _SMALLEST and tensor.data_type != tensor.STRING and not tensor.external_data:
            raw = tensor.raw_data or numpy_helper.from_array(stored_array(tensor)).raw_data
            set_bytes(tensor, np.frombuffer(raw, np.uint8), payloads)
    return copy_proto(proto)


def join(skeleton: onnx.ModelProto, payloads: Payloads) -> onnx.ModelProto:
    proto, payloads = in_own_types(skeleton, payloads)
    for tensor in tensors_in(proto):
        if key := key_of(tensor):
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = fetch_bytes(payloads[key]).tobytes()
    return proto


def used_by(skeleton: onnx.ModelProto, payloads: Payloads) -> dict[str, Array | Deferred]:
    return {key: payloads[key] for tensor in tensors_in(skeleton) if (key := key_of(tensor))}


def copy_proto(proto: onnx.ModelProto) -> onnx.ModelProto:
    copy = type(proto)()
    copy.CopyFrom(proto)
    return copy


def _is_packed(tensor: TensorProto) -> bool:
    """Whether its elements are narrower than a byte."""
    return dtype_of(tensor.data_type).name.removeprefix("u").startswith(("int4", "int2", "float4", "float6"))
