"""Collects the ONNX graph for some of an .ms file's nodes."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from claret.geometry import FLOAT16, FLOAT32, Array
from claret.runtime.model.formats.mindspore.tables import File, Node
from claret.runtime.model.names import FreshNames

OPSET = 17
TO_NCHW, TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


class Writer:
    """Stored tensors keep the file's names and layouts. float16 becomes float32."""

    def __init__(self, file: File, trained: set[int] | None) -> None:
        """`trained` are the tensors that become initializers; by default every float tensor that is not a scalar."""
        self.file = file
        self.nodes = list[onnx.NodeProto]()
        self.initializers = list[onnx.TensorProto]()
        self.names: dict[int, str] = {}
        self.current: Node | None = None
        self.unique = FreshNames().take
        self._trained = trained
        self._transposes: dict[str, tuple[str, list[int]]] = {}

    def name_of(self, index: int) -> str:
        if index not in self.names:
            tensor = self.file.tensors[index]
            values = self.values_of(index)
            is_weight = values.dtype.kind == "f" and (values.size > 1 or "bias" in tensor.name)
            if is_weight if self._trained is None else index in self._trained:
                self.names[index] = self.unique(tensor.name or f"tensor{index}")
                self.initializers.append(numpy_helper.from_array(values, self.names[index]))
            else:
                self.names[index] = self.constant(values, values.dtype)
        return self.names[index]

    def values_of(self, index: int) -> Array:
        if (values := self.file.tensors[index].values) is None:
            raise ValueError(
                f"the tensor {self.file.tensors[index].name or index!r} has no values where they are needed"
            )
        return values.astype(FLOAT32) if values.dtype == FLOAT16 else values

    def ints(self, index: int) -> list[int]:
        return [int(value) for value in self.values_of(index).ravel()]

    def is_stored(self, index: int) -> bool:
        return index not in self.file.makers and self.file.tensors[index].values is not None

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> Any:
        """The name of its output, or with `outputs=` a list of that many."""
        outputs = attributes.pop("outputs", 1)
        stem = self.current.name.rpartition("/")[2] if self.current and self.current.name else op_type
        results = [self.unique(f"{stem}:{op_type}") for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, results, results[0], **attributes))
        return results[0] if outputs == 1 else results

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.int64) -> str:
        return str(self.node("Constant", value=numpy_helper.from_array(np.asarray(value, dtype))))

    def real(self, value: float) -> str:
        return self.constant(value, FLOAT32)

    def longs(self, index: int) -> str:
        """A shape, axes or indices, which ONNX wants as int64."""
        if self.is_stored(index):
            return self.constant(self.values_of(index))
        return str(self.node("Cast", self.name_of(index), to=onnx.TensorProto.INT64))

    def vector(self, index: int) -> str:
        return self.constant(self.ints(index)) if self.is_stored(index) else self.longs(index)

    def transpose(self, x: str, order: list[int]) -> str:
        """Two in a row become one, or none."""
        if x in self._transposes:
            x, first = self._transposes[x]
            order = [first[axis] for axis in order]
        if order == sorted(order):
            return x
        self._transposes[result := str(self.node("Transpose", x, perm=order))] = x, order
        return result
