"""The table of types that a weight can be held in. Whatever its type, a weight reads as float32.

The quantized types are ggml's, byte for byte, so kernels read a mapped GGUF file in place. The `gguf` package converts
them on the host, and cl_kernels/codegen/ggml.cl loads them by the layouts that are given here.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from claret.errors import InputError, ModelError
from claret.geometry import BFLOAT16, FLOAT16, FLOAT32, Array, DType, Shape

_UINT8: DType = np.dtype(np.uint8)
_CHUNK = 1 << 16  # values that are converted at once, so that the temporaries stay in cache


class Field(NamedTuple):
    """Where a block keeps some bits of each value.

    From `offset` on, `run` values fill the low bits of as many bytes, and the next runs fill the bits above those.
    """

    offset: int = 0
    bits: int = 0
    run: int = 1


_NO_BITS = Field()


@dataclass(frozen=True)
class StorageType:
    """A quantized value q stands for (q - zero) * scale + offset. Blocks lie along a matrix's rows.

    Attributes:
        dtype: Of the array that holds it.
        low: The low bits of q. Eight bits are signed, and are read as 128 more.
        high: The bits above those.
        scale_at: The byte at which a block has its float16 scale.
        offset_at: Likewise for the offset, if it has one.
        sub_size: How many values share a scale and an offset.
        sub_scales: How a K-quant packs the integers that multiply its scale and offset, for each `sub_size` values.
    """

    name: str
    dtype: DType
    block_size: int
    block_bytes: int
    low: Field = _NO_BITS
    high: Field = _NO_BITS
    zero: int = 0
    scale_at: int = 0
    offset_at: int | None = None
    sub_size: int = 32
    sub_scales: Literal["NONE", "NIBBLES", "SIX_BITS", "SIX_BIT_PAIRS", "BYTES"] = "NONE"

    @property
    def is_quantized(self) -> bool:
        return self.block_size > 1

    @property
    def bits(self) -> int:
        return self.low.bits + self.high.bits or 8 * self.block_bytes

    @property
    def gguf_name(self) -> str:
        return {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}.get(self.name, self.name)

    @property
    def can_encode(self) -> bool:
        """The `gguf` package has no quantizer for the K-quants."""
        return self.sub_scales == "NONE"

    def raw_shape(self, shape: Shape) -> Shape:
        """The shape of the array that holds so many values."""
        if not self.is_quantized:
            return shape
        if len(shape) != 2 or shape[1] % self.block_size:
            raise ModelError(f"{self.name} holds rows of whole blocks of {self.block_size}, not {list(shape)}")
        return shape[0], shape[1] // self.block_size * self.block_bytes

    def encode(self, values: Array) -> "Array | Quantized":
        """The nearest values of this type."""
        if not self.is_quantized:
            return values.astype(self.dtype, copy=False)
        if not self.can_encode:
            raise InputError(f"claret reads {self.name}, but cannot quantize to it")
        from gguf import GGMLQuantizationType, quants

        kind = GGMLQuantizationType[self.name]
        raw = np.empty(self.raw_shape(values.shape), _UINT8)
        _convert_rows(values, raw, lambda rows: quants.quantize(rows.astype(FLOAT32), kind))
        return Quantized(self, raw)

    def decode(self, raw: Array) -> Array:
        """The values of whole blocks, as a vector of float32."""
        from gguf import GGMLQuantizationType, quants

        kind = GGMLQuantizationType[self.name]
        blocks = raw.reshape(-1, self.block_bytes)
        values = np.empty((len(blocks), self.block_size), FLOAT32)
        _convert_rows(blocks, values, lambda rows: quants.dequantize(rows, kind))
        return values.ravel()


def _convert_rows(source: Array, target: Array, convert: Callable[[Array], Array]) -> None:
    step = max(1, _CHUNK // max(1, source.shape[1], target.shape[1]))
    for start in range(0, len(source), step):
        rows = source[start : start + step]
        target[start : start + step] = convert(rows.reshape(1, -1)).reshape(len(rows), -1)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix in a quantized type. `np.asarray` gives its float32 values.

    Attributes:
        raw: The bytes of each row's blocks; or of each column's, if it `is_transposed`.
    """

    storage: StorageType
    raw: Array
    is_transposed: bool = False

    dtype = FLOAT32
    ndim = 2

    def __post_init__(self) -> None:
        if self.raw.dtype != _UINT8 or self.raw.ndim != 2 or self.raw.shape[1] % self.storage.block_bytes:
            raise ModelError(f"{self.raw.dtype}{list(self.raw.shape)} is not rows of {self.storage.name} blocks")

    @property
    def shape(self) -> Shape:
        shape = len(self.raw), self.raw.shape[1] // self.storage.block_bytes * self.storage.block_size
        return shape[::-1] if self.is_transposed else shape

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def T(self) -> Self:
        return replace(self, is_transposed=not self.is_transposed)

    def is_finite(self) -> bool:
        """Whether the blocks' scales and offsets are, and so all values."""
        halves = self.raw.reshape(-1, self.storage.block_bytes).view(FLOAT16)
        places = (self.storage.scale_at, self.storage.offset_at)
        return all(np.isfinite(halves[:, at // 2]).all() for at in places if at is not None)

    def __getitem__(self, rows: Any) -> "Quantized | Array":
        """Some rows, by a slice or by their indices. They stay quantized unless the blocks cross them."""
        return np.asarray(self)[rows] if self.is_transposed else replace(self, raw=self.raw[rows])

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        values = self.storage.decode(self.raw)
        matrix = values.reshape(self.shape[::-1]).T if self.is_transposed else values.reshape(self.shape)
        return np.ascontiguousarray(matrix, dtype)


_ROWS = [
    StorageType("float32", FLOAT32, 1, 4),
    StorageType("float16", FLOAT16, 1, 2),
    StorageType("bfloat16", BFLOAT16, 1, 2),
    StorageType("Q8_0", _UINT8, 32, 34, Field(2, 8, 32), zero=128),
    StorageType("Q5_0", _UINT8, 32, 22, Field(6, 4, 16), Field(2, 1, 1), zero=16),
    StorageType("Q5_1", _UINT8, 32, 24, Field(8, 4, 16), Field(4, 1, 1), offset_at=2),
    StorageType("Q4_0", _UINT8, 32, 18, Field(2, 4, 16), zero=8),
    StorageType("Q4_1", _UINT8, 32, 20, Field(4, 4, 16), offset_at=2),
    StorageType("Q6_K", _UINT8, 256, 210, Field(0, 4, 64), Field(128, 2, 32), zero=32, scale_at=208, sub_size=16,
                sub_scales="BYTES"),
    StorageType("Q5_K", _UINT8, 256, 176, Field(48, 4, 32), Field(16, 1, 32), offset_at=2, sub_scales="SIX_BIT_PAIRS"),
    StorageType("Q4_K", _UINT8, 256, 144, Field(16, 4, 32), offset_at=2, sub_scales="SIX_BIT_PAIRS"),
    StorageType("Q3_K", _UINT8, 256, 110, Field(32, 2, 32), Field(0, 1, 32), zero=4, scale_at=108, sub_size=16,
                sub_scales="SIX_BITS"),
    StorageType("Q2_K", _UINT8, 256, 84, Field(16, 2, 32), scale_at=80, offset_at=82, sub_size=16,
                sub_scales="NIBBLES"),
]  # fmt: skip
STORAGE_TYPES = {row.name: row for row in _ROWS}

_OTHER_NAMES = {"int8": "Q8_0", "int4": "Q4_0", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def storage_type(name: str) -> StorageType:
    """A type by any of its names, in any letter case."""
    names = {name.lower(): name for name in STORAGE_TYPES} | _OTHER_NAMES
    if not isinstance(name, str) or name.lower() not in names:
        choices = ["int4", "int8", *(row.name for row in _ROWS if row.can_encode)]
        raise InputError(f"weights must be one of {', '.join(map(repr, choices))}, but is {name!r}")
    return STORAGE_TYPES[names[name.lower()]]
