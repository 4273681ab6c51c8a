"""The rewrite rules that onnxscript lacks. Its matcher leaves alone a tensor with other readers, or an output."""

from typing import Any

import onnx_ir
from onnxscript.rewriter import RewriteRule

_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "LeakyRelu")


def _constant(value: Any) -> Any:
    tensor = onnx_ir.convenience.get_const_tensor(value) if value is not None else None
    return None if tensor is None else tensor.numpy()


def _axes(node: Any) -> list[int] | None:
    """An attribute before opset 13, and an input since."""
    if "axes" in node.attributes:
        return list(node.attributes["axes"].value)
    axes = _constant(node.inputs[1]) if len(node.inputs) > 1 else None
    return None if axes is None else axes.ravel().tolist()


def _any(op: Any, op_type: str, x: Any, name: str) -> Any:
    return getattr(op, op_type)(x, _allow_other_inputs=True, _outputs=[name])


def _is_inference(_: Any, dropped: Any, **__: Any) -> bool:
    node = dropped.producer()
    mode = node.inputs[2] if len(node.inputs) > 2 else None
    is_off = mode is None or (_constant(mode) is not None and not _constant(mode).any())
    return is_off and not any(mask.uses() or mask.is_graph_output() for mask in node.outputs[1:])


DROPOUT = [
    RewriteRule(lambda op, x: _any(op, "Dropout", x, "dropped"), lambda op, x, **_: op.Identity(x), _is_inference)
]


def _undoes(_: Any, first: Any, second: Any, **__: Any) -> bool:
    inner, outer = _axes(first.producer()), _axes(second.producer())
    return inner is not None and outer is not None and sorted(inner) == sorted(outer)


SQUEEZE_UNSQUEEZE = [
    RewriteRule(
        lambda op, x: _any(op, "Unsqueeze", _any(op, "Squeeze", x, "first"), "second"),
        lambda op, x, **_: op.Identity(x),
        _undoes,
    ),
    RewriteRule(
        lambda op, x: _any(op, "Squeeze", _any(op, "Unsqueeze", x, "first"), "second"),
        lambda op, x, **_: op.Identity(x),
        _undoes,
    ),
]

UNSQUEEZE_RESHAPE = [
    RewriteRule(
        lambda op, x, shape: op.Reshape(_any(op, "Unsqueeze", x, "expanded"), shape),
        lambda op, x, shape, **_: op.Reshape(x, shape),
        lambda _, shape, **__: _constant(shape) is not None and bool(_constant(shape).all()),  # a 0 names an axis
    )
]


def _only_flattens(_: Any, table: Any, indices: Any, flat: Any, picked: Any, result: Any, **__: Any) -> bool:
    """Whether the last Reshape gives the indices' shape back."""
    if table.shape is None or indices.shape is None or result.shape is None:
        return False
    axis = picked.producer().attributes.get_int("axis", 0) % len(table.shape)
    wanted = [*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]]
    found = list(result.shape)
    dynamic = [at for at, extent in enumerate(wanted) if not isinstance(extent, int)]
    # With the other axes equal, one dynamic axis is equal too.
    return len(wanted) == len(found) and all(
        x == y and (x is not None) for at, (x, y) in enumerate(zip(wanted, found, strict=True)) if [at] != dynamic
    )


RESHAPE_GATHER_RESHAPE = [
    RewriteRule(
        lambda op, table, indices, flat, shape: op.Reshape(
            op.Gather(table, op.Reshape(indices, flat), _outputs=["picked"]), shape, _outputs=["result"]
        ),
        lambda op, table, indices, picked, **_: op.Gather(table, indices, **picked.producer().attributes),
        _only_flattens,
    )
]


def _is_float_gemm(_: Any, matmul: Any, **__: Any) -> bool:
    node = matmul.producer()
    has_matrices = node.op_type == "Gemm" or all(x.shape is not None and len(x.shape) == 2 for x in node.inputs)
    return has_matrices and matmul.dtype == onnx_ir.DataType.FLOAT


def _fused_gemm(op: Any, matmul: Any, result: Any, **_: Any) -> Any:
    node = matmul.producer()
    activation = result.producer()
    slope = (
        {"activation_alpha": activation.attributes.get_float("alpha", 0.01)}
        if activation.op_type == "LeakyRelu"
        else {}
    )
    return op.FusedGemm(
        *node.inputs, **node.attributes, activation=activation.op_type, **slope, _domain="com.microsoft", _version=1
    )


def _fusion_rule(matmul: str, activation: str) -> Any:
    return RewriteRule(
        lambda op, x: _any(op, activation, _any(op, matmul, x, "matmul"), "result"), _fused_gemm, _is_float_gemm
    )


MATMUL_ACTIVATION = [_fusion_rule(matmul, activation) for matmul in ("Gemm", "MatMul") for activation in _ACTIVATIONS]
