"""Finds the matmuls of few rows, and the kernels that can join them: a second matrix, and the norm of the rows."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from claret.cl_kernels.backend import Backend, FusedOp, Matvec
from claret.cl_kernels.codegen.body import Body, Store
from claret.cl_kernels.codegen.view import Storage
from claret.runtime.compiler.passes.fusion import Group, base
from claret.runtime.compiler.passes.layout import Layout
from claret.runtime.ir.matmuls import MATMUL


class FusedMatvec(NamedTuple):
    work: Matvec
    groups: tuple[Group, ...]  # all that it does the work of


def find_matvecs(
    groups: Sequence[Group],
    layout: Layout,
    backend: Backend,
    fused_op: Callable[[Group], FusedOp],
    body_of: Callable[[Group], Body],
    may_fuse: bool,
) -> dict[Group, FusedMatvec]:
    """Each by the group in whose place it runs. `groups` are in the order of their launches."""
    found = {
        group: FusedMatvec(Matvec((fused_op(group),)), (group,))
        for group in groups
        if (root := group.members[0]).op is MATMUL and root.on_device and not group.invariant
        if backend.is_matvec([layout.views[source] for source in root.inputs], root.attrs)
    }
    if found and may_fuse:
        readers: dict[Storage, list[Group]] = defaultdict(list)
        for group in groups:
            reads = (x for x in group.reads if x.on_device and base(x) not in group.members)
            for storage in {layout.views[read].storage for read in reads}:
                readers[storage].append(group)
        _join_pairs(found, readers, backend)
        positions = {group: at for at, group in enumerate(groups)}
        for group in groups:
            if group.reduction and not group.invariant and group.reduction.attrs["axes"] == (len(group.shape) - 1,):
                _join_prologue(group, body_of(group), found, readers, positions, backend)
    return found


def _stores(body: Body) -> list[Store]:
    return [sink for sink in body.sinks if isinstance(sink, Store)]


def _join_pairs(found: dict[Group, FusedMatvec], readers: dict[Storage, list[Group]], backend: Backend) -> None:
    """A gate's only result is read by the epilogue of the other matmul of its rows."""
    for first in list(found):
        ops = found[first].work.ops
        stores = _stores(ops[0].body)
        if len(ops) > 1 or len(stores) != 1 or len(reading := readers[stores[0].view.storage]) != 1:
            continue
        (second,) = reading
        if second is not first and second in found and len(found[second].groups) == 1:
            pair = Matvec((*ops, *found[second].work.ops))
            if backend.can_fuse_matvec(pair):
                found[second] = FusedMatvec(pair, (first, second))
                del found[first]


def _join_prologue(
    maker: Group,
    body: Body,
    found: dict[Group, FusedMatvec],
    readers: dict[Storage, list[Group]],
    positions: dict[Group, int],
    backend: Backend,
) -> None:
    """Where only such matmuls read a result, each computes it. The first also stores the maker's other results."""
    for made in _stores(body):
        storage = made.view.storage
        hosts = [group for group in readers[storage] if group in found]
        served = {group for host in hosts for group in found[host].groups}
        if not hosts or not served.issuperset(readers[storage]):
            continue
        if any(op.operands[0].storage is not storage for host in hosts for op in found[host].work.ops):
            continue
        others = (group for store in _stores(body) if store is not made for group in readers[store.view.storage])
        if any(positions[group] <= positions[hosts[0]] for group in others):
            continue
        works = [replace(found[x].work, prologue=body if x is hosts[0] else Body((made,))) for x in hosts]
        if all(map(backend.can_fuse_matvec, works)):
            for host, work in zip(hosts, works, strict=True):
                found[host] = FusedMatvec(work, (*found[host].groups, maker))
            return
