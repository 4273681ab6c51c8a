"""The scheduler: puts each op on OpenCL or numpy, says why, and inserts the transfers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from claret.cl_kernels.backend import Backend
from claret.cl_kernels.codegen.types import ELEMENT_TYPES
from claret.cl_kernels.target import MAX_ELEMENTS
from claret.errors import DeviceError
from claret.geometry import OperandType
from claret.runtime.ir.caches import APPEND
from claret.runtime.ir.custom import CUSTOM
from claret.runtime.ir.graph import Graph, readers
from claret.runtime.ir.host import DOWNLOAD, UPLOAD
from claret.runtime.ir.indexing import ARGSORT, GATHER, SCATTER
from claret.runtime.ir.leaves import INPUT
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.node import Kind, Node
from claret.runtime.ir.quantized import DEQUANTIZE
from claret.runtime.ir.views import BROADCAST, CONCAT, before_views
from claret.runtime.ir.work import flops, has_inner_loop
from claret.runtime.plan import TOO_SMALL, DeviceNeededError, Placement
from claret.symbolic import steering_hint

# Rough costs in seconds. They only have to tell a cheap stretch of ops from a dear one.
_TRANSFER_LATENCY, _TRANSFER_PER_BYTE = 50e-6, 0.25e-9
_NUMPY_LATENCY = 2e-6
_NUMPY_PER_ELEMENT = 0.5e-9

# For a whole graph, in nanoseconds: what numpy takes to start each op, and what a device takes for a run and a launch.
_NUMPY_STARTS = {
    Kind.VIEW: 1000, Kind.ELEMENTWISE: 1500, Kind.REDUCTION: 4000, Kind.HOST: 0,
    MATMUL: 3000, CONCAT: 2000, ARGSORT: 4000, GATHER: 10_000,
}  # fmt: skip
_DEVICE_RUN, _DEVICE_LAUNCH = 80_000, 4000
_FLOPS_A_NANOSECOND = 16

Pins = Mapping[str, str]  # from a node's name or an op type to "opencl" or "cpu"


@dataclass(frozen=True)
class Policy:
    backend: Backend | None
    no_device: str = ""  # why there is no back end, if there is none
    fallback: bool = True
    pins: Pins = field(default_factory=dict)
    may_skip_device: bool = False  # whether a graph that is too small for it goes to numpy
    awaits_device: bool = False  # whether there is no back end only since no graph has been large enough for one

    def pin(self, node: Node) -> str | None:
        """A node's name counts before its type."""
        return self.pins.get(node.origin.node, self.pins.get(node.origin.op)) if node.origin else None


def place(graph: Graph, policy: Policy, placements: list[Placement]) -> Graph:
    """Fills in `placements`."""
    nodes = graph.nodes()
    users = readers(nodes)
    ops = [node for node in nodes if node.op.kind is not Kind.LEAF]
    requested = {node: "" for node in ops if "requested" in node.attrs}
    on_host = {x: reason for x in ops if x not in requested and (reason := _unsupported_reason(x, policy))}
    for node in {x for x in on_host if x.op is BROADCAST}.difference(graph.results()):
        if all(user.op.expand and user not in on_host for user in users[node]):  # attention never writes its mask out
            del on_host[node]
    if on_host and not policy.fallback:
        raise DeviceError(_refusal("fallback=False, but these would run on numpy", on_host))
    pins = {node: pin for node in ops if (pin := policy.pin(node))} if policy.pins else {}
    if stuck := {node: reason for node, reason in on_host.items() if pins.get(node) == "opencl"}:
        raise DeviceError(_refusal("these are pinned to OpenCL, but cannot run there", stuck))
    on_host |= {node: "it is pinned there" for node, pin in pins.items() if pin == "cpu"}
    if policy.awaits_device and not _is_too_small(graph, nodes):
        raise DeviceNeededError
    if policy.may_skip_device and _is_too_small(graph, nodes):
        on_host = {x: TOO_SMALL for x in ops if x not in requested} | on_host
    may_move = bool(on_host) and policy.fallback
    on_host |= requested
    for region in _regions(ops, on_host, users) if may_move else ():
        if pins.keys().isdisjoint(region) and (reason := _not_worth_moving(region, on_host, users)):
            on_host.update(dict.fromkeys(region, reason))

    records: dict[tuple[str, str, bool], Placement] = {}
    for node in ops:
        if origin := node.origin:
            reason = on_host.get(node, "it is pinned there" if node in pins else "the device has a kernel for it")
            record = Placement(origin.node, origin.op, "cpu" if node in on_host else "opencl", reason)
            records.setdefault((origin.node, origin.op, node in on_host), record)
    placements.extend(records.values())
    return _with_transfers(graph, nodes, set(ops).difference(on_host), users)


def has_fused_kernel(node: Node, policy: Policy, precision: OperandType) -> bool:
    backend = policy.backend
    return bool(
        backend
        and policy.pin(node) != "cpu"
        and (not node.attrs.get("softcap") or backend.caps_scores(node.inputs))
        and (not node.attrs.get("dropout") or backend.drops_in_attention)
        and backend.has_fused_kernel(node.op.name, node.inputs, precision)
        and not _unsupported_reason(node, policy)
    )


def _unsupported_reason(node: Node, policy: Policy) -> str:
    """Why the device cannot run a node; empty if it can."""
    if not (backend := policy.backend):
        return policy.no_device
    if node.op.kind is Kind.HOST:
        return str(node.attrs["reason"])
    if node.op is CUSTOM and not node.attrs["source"]:
        return "it was registered without an OpenCL kernel"
    for tensor in (node, *node.inputs):
        if tensor.dtype not in ELEMENT_TYPES:
            return f"the OpenCL kernels have no {'strings' if tensor.dtype.hasobject else tensor.dtype}"
        writes_out = node.op is CUSTOM or (node.op is SCATTER and tensor is node.inputs[1])  # see their launchers
        stored = tensor.inputs[0] if tensor.op is BROADCAST and not writes_out else tensor
        nbytes = 0 if before_views(tensor).op is DEQUANTIZE else stored.size * tensor.dtype.itemsize
        if (stored if node.op.expand else tensor).size > MAX_ELEMENTS or nbytes > backend.target.largest_buffer:
            return f"a tensor of shape {list(tensor.shape)} is larger than one device buffer can be"
    return backend.unsupported_reason(node.op.name, node, node.inputs, node.attrs)


def _is_too_small(graph: Graph, nodes: list[Node]) -> bool:
    """Whether numpy would end before a device could. That follows from sizes alone, under a guard.

    Work on a device's state, or in a device's own precision, stays there.
    """
    if graph.updates or graph.volatile or graph.resident or graph.precision != "float32":
        return False
    ops = [node for node in nodes if node.op.kind is not Kind.LEAF]
    if any(node.op not in _NUMPY_STARTS and node.op.kind not in _NUMPY_STARTS for node in ops):
        return False
    varying = {node for node in nodes if node.op is INPUT}
    spare = _DEVICE_RUN
    for node in ops:
        if not varying.isdisjoint(node.inputs):  # small work on weights alone is done once
            varying.add(node)
            spare -= _NUMPY_STARTS.get(node.op) or _NUMPY_STARTS[node.op.kind]
            spare += 0 if node.op.kind in (Kind.VIEW, Kind.ELEMENTWISE, Kind.HOST) else _DEVICE_LAUNCH
    if spare < 0:
        return False
    work = [node for node in ops if node.op.kind not in (Kind.VIEW, Kind.HOST)]
    read = sum(x.size for node in work if node.op.kind is not Kind.ELEMENTWISE for x in node.inputs)
    made = sum(node.size * (1 + node.op.cost // 8) for node in work)
    return (read // 4 + made + sum(map(flops, work)) // _FLOPS_A_NANOSECOND) < spare


def _refusal(problem: str, on_host: dict[Node, str]) -> str:
    causes = list(dict.fromkeys(f"{node.origin or node.op} ({reason})" for node, reason in on_host.items()))
    more = f"; and {len(causes) - 5} more" if len(causes) > 5 else ""
    return f"{problem}: {'; '.join(causes[:5])}{more}"


def _regions(ops: list[Node], on_host: dict[Node, str], users: dict[Node, list[Node]]) -> Iterator[list[Node]]:
    """The connected sets of ops that the device can run."""
    unvisited = set(ops).difference(on_host)
    for start in ops:
        if start in unvisited:
            unvisited.remove(start)
            region = [start]
            for node in region:
                neighbours = unvisited.intersection((*node.inputs, *users[node]))
                unvisited -= neighbours
                region += neighbours
            yield region


def _not_worth_moving(region: list[Node], on_host: dict[Node, str], users: dict[Node, list[Node]]) -> str:
    """Light work between two numpy ops stays with them, if the copies would take longer than the work."""
    uploads = {source for node in region for source in node.inputs if source in on_host}
    downloads = {node for node in region if any(user in on_host for user in users[node])}
    work = [node for node in region if node.op.kind is not Kind.VIEW]
    if not work and (uploads or downloads):
        return "it only rearranges a tensor of an op that runs on numpy"
    if (
        not uploads
        or not downloads
        or any(has_inner_loop(node) or node.op is APPEND or node.op.expand for node in work)
    ):
        return ""
    copied = (steering_hint(x.size) * x.dtype.itemsize for x in uploads | downloads)
    copying = sum(_TRANSFER_LATENCY + nbytes * _TRANSFER_PER_BYTE for nbytes in copied)
    working = sum(
        _NUMPY_LATENCY + max(steering_hint(x.size) for x in (node, *node.inputs)) * _NUMPY_PER_ELEMENT for node in work
    )
    return (
        "it lies between numpy ops, and copying its tensors would cost more than it does" if working < copying else ""
    )


def _with_transfers(graph: Graph, nodes: list[Node], on_device: set[Node], users: dict[Node, list[Node]]) -> Graph:
    """Inputs start on the host and outputs end there. State and constants are at hand on both sides."""
    outputs = set(graph.outputs.values())
    at: dict[tuple[Node, bool], Node] = {}
    for node in nodes:
        here = node in on_device
        at[node, here] = placed = node.with_inputs((at[source, here] for source in node.inputs), here)
        if (here and node in outputs) or any((user in on_device) != here for user in users[node]):
            if node.op.kind is Kind.LEAF and node.op is not INPUT:
                at[node, True] = node.with_inputs((), True)
            else:
                op = DOWNLOAD if here else UPLOAD
                at[node, not here] = Node(op, (placed,), node.shape, node.dtype, {}, node.origin, not here)
    placed_graph = graph.with_results(lambda node: at[node, node in on_device])
    return replace(placed_graph, outputs={name: at[node, False] for name, node in graph.outputs.items()})
