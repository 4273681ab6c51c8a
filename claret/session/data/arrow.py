"""Conversions to and from Arrow. pyarrow's own import pandas wherever it is installed, which takes 0.3 s."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from claret.geometry import Array

Column: TypeAlias = pa.Array | pa.ChunkedArray


def from_texts(texts: Sequence[str]) -> pa.Array:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def to_numpy(column: Column) -> Array:
    """A column of numbers or booleans, as a read-only array."""
    if column.type == pa.bool_():
        return to_numpy(column.cast(pa.uint8())).view(np.bool_)
    return np.from_dlpack(column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column)
