"""Writes a graph as text, a node on each line. It adds no guard, so printing never changes a plan."""

from typing import Any

import numpy as np

from claret.runtime.ir.graph import Graph
from claret.runtime.ir.node import Node
from claret.symbolic import current, hint, is_symbolic

_MOST_ELEMENTS = 8  # of a constant that is shown


def format_graph(graph: Graph) -> str:
    """Nodes are numbered from 0, so that equal graphs give equal text."""
    names = {node: f"%{at}" for at, node in enumerate(graph.nodes())}
    lines = [_format_node(node, names) for node in names]
    lines += [f"check {names[check.failed]}" for check in graph.checks]
    lines += [f"update {name!r} = {names[node]}" for update in graph.updates for name, node in update.items()]
    lines += [f"output {name!r} = {names[node]}" for name, node in graph.outputs.items()]
    return "\n".join(lines)


def _format_node(node: Node, names: dict[Node, str]) -> str:
    extents = ", ".join(f"~{hint(extent)}" if is_symbolic(extent) else str(extent) for extent in node.shape)
    arguments = [names[source] for source in node.inputs]
    arguments += [f"{key}={format_value(value)}" for key, value in node.attrs.items() if key != "shape"]
    parts = [
        f"{names[node]}: {node.dtype}[{extents}] = {node.op.name}({', '.join(arguments)})",
        f" as {node.stored_as}" if node.stored_as else "",
        " recomputed" if node.recomputed else "",
        " on device" if node.on_device else "",
        f"  # {node.origin}" if node.origin else "",
    ]
    return "".join(parts)


def format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if 0 < value.size <= _MOST_ELEMENTS else "..."
    if callable(value):
        return "..."
    return repr(current(value))
