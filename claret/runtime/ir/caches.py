"""The primitives that continue a KV cache."""

import math

from claret.cpu_kernels import movement
from claret.runtime.ir.elementwise import clip, where
from claret.runtime.ir.indexing import gather
from claret.runtime.ir.leaves import check_indexable, iota
from claret.runtime.ir.node import Kind, Node, Primitive
from claret.runtime.ir.views import along, concat, pad_axis, positions, reshape, take_range
from claret.symbolic import arange


def append(cache: Node, new: Node, starts: Node, axis: int) -> Node:
    """State, with `new` written into it in place from `starts` on, which broadcast to it.

    Nothing may read what was there.
    """
    return Node(APPEND, (cache, new, starts), cache.shape, cache.dtype, {"axis": axis}, origin=None)


def continue_cache(past: Node, new: Node, starts: Node, axis: int) -> Node:
    """A concat in which each sample's new positions begin at its own start, which is at most the past's length."""
    shape = concat([past, new], axis).shape
    return Node(CONTINUE, (past, new, starts), shape, past.dtype, {"axis": axis})


def _offsets(count: int, starts: Node, axis: int, rank: int) -> Node:
    return positions(count, axis, rank) - along(starts, 0, rank)


def take_positions(x: Node, places: Node, axis: int) -> Node:
    """Along an axis, each sample's own places. `places` ends at that axis."""
    check_indexable(x.shape[: axis + 1])
    firsts = iota((*x.shape[:axis], 1)) * x.shape[axis]
    rows = reshape(x, (math.prod(x.shape[: axis + 1]), *x.shape[axis + 1 :]))
    return gather(rows, firsts + clip(places, 0, x.shape[axis] - 1), 0)


def _is_new(total: int, new: Node, starts: Node, axis: int) -> Node:
    offsets = _offsets(total, starts, axis, new.ndim)
    return (offsets >= 0) & (offsets < new.shape[axis])


def _continue(past: Node, new: Node, starts: Node, axis: int) -> Node:
    old = pad_axis(past, axis, 0, new.shape[axis])
    if not new.size:
        return old
    moved = take_positions(new, _offsets(total := old.shape[axis], starts, axis, axis + 1), axis)
    return where(_is_new(total, new, starts, axis), moved, old)


def _continue_derivative(g: Node, _: Node, past: Node, new: Node, starts: Node, axis: int) -> list[Node | None]:
    by_past = take_range(where(_is_new(g.shape[axis], new, starts, axis), 0, g), axis, arange(past.shape[axis]))
    return [by_past, take_positions(g, _offsets(new.shape[axis], -starts, axis, axis + 1), axis), None]


APPEND = Primitive("append", Kind.OPAQUE, movement.append)
CONTINUE = Primitive("continue", Kind.COMPOSITE, derivative=_continue_derivative, expand=_continue)
