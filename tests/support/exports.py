"""Small models in the forms that PyTorch's two exporters write."""

import re

import numpy as np
from onnx import helper

from tests.support.models import model


def traced(text, opset=20, **weights):
    """As the older exporter writes it. "onnx_MatMul_1" stands for "onnx::MatMul_1"."""
    proto = model(text, opset, **weights)
    proto.producer_name = "pytorch"
    for tensor in proto.graph.initializer:
        tensor.name = tensor.name.replace("onnx_", "onnx::")
    for node in proto.graph.node:
        for names in node.input, node.output:
            names[:] = [name.replace("onnx_", "onnx::").replace("__", ".") for name in names]
    return proto


def dynamo(text, parameters="", buffers="", folded=None, calls=None, opset=20, **weights):
    """With the record of the dynamo exporter: `folded` by tensor, and `calls` such as "fc: linear(%x)" by output."""
    proto, lines = traced(text, opset, **weights), []
    for kind, names in ("PARAMETER", parameters), ("BUFFER", buffers):
        lines += [f"{kind[0].lower()}_{name.replace('.', '_')}: {kind} target='{name}'" for name in names.split()]
    proto.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value="\n".join(lines))
    for tensor in proto.graph.initializer:
        if sources := (folded or {}).get(tensor.name):
            described = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            described.metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value=repr(sources.split()))
            proto.graph.value_info.append(described)
    for node in proto.graph.node:
        node.name = f"node_{node.output[0]}"
        if call := (calls or {}).get(node.output[0]):
            module, function, arguments = re.fullmatch(r"(?:(\S+): )?(\w+)\((.*)\)", call).groups("")
            target = f"%{node.output[0]} : [num_users=1] = call_function[target=torch.ops.aten.{function}.default]"
            text = f"{target}(args = ({arguments}), kwargs = {{}})"
            node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=text)
            node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", module, function]))
    return proto


def without_record(proto):
    """As an optimizer leaves it."""
    for holder in proto.graph, *proto.graph.node, *proto.graph.value_info:
        del holder.metadata_props[:]
    return proto


def sinusoids(length, width):
    angles = np.arange(length)[:, None] * 1e4 ** (-np.arange(0, width, 2) / width)
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(length, width).astype(np.float32)
