"""MatMul, Gemm, Einsum and the determinant."""

import functools
import math
from collections import Counter
from dataclasses import dataclass

from claret.runtime import ir
from claret.runtime.ir import Node
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.ops.reductions import first_extremum
from claret.runtime.lowering.registry import lower_directly, lowers

lower_directly(MatMul=ir.matmul)

Label = str | int  # a letter, or an axis of the ellipsis counted from its end


@lowers("Gemm")
def gemm(
    _: Context,
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    if b.ndim != 2:
        raise ir.ShapeError(f"its second operand must be a matrix, but is {list(b.shape)}")
    product = ir.matmul(ir.transpose(a) if transA and a.ndim > 1 else a, ir.transpose(b) if transB else b) * alpha
    return product if c is None or not beta else product + ir.broadcast(c * beta, product.shape)


@dataclass(frozen=True)
class _Term:
    """An operand of Einsum, with a label for each axis."""

    x: Node
    labels: tuple[Label, ...]

    def extent(self, label: Label) -> int:
        return self.x.shape[self.labels.index(label)] if label in self.labels else 1

    def group_axes(self, *groups: list[Label]) -> Node:
        """The term with one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        return ir.reshape(ir.permute(self.x, order), [math.prod(map(self.extent, group)) for group in groups])

    def reduce_to(self, needed: set[Label]) -> "_Term":
        """Summed over the other labels, and without the axes that would only broadcast."""
        gone = [axis for axis, label in enumerate(self.labels) if label not in needed or self.x.shape[axis] == 1]
        labels = tuple(label for axis, label in enumerate(self.labels) if axis not in gone)
        return _Term(ir.squeeze(ir.reduce_sum(self.x, gone), gone), labels)


@lowers("Einsum")
def einsum(_: Context, *operands: Node, equation: str) -> Node:
    left, arrow, right = equation.replace(" ", "").partition("->")
    labelled = [_labels(text, x.ndim) for text, x in zip(left.split(","), operands, strict=True)]
    counts = Counter(label for labels in labelled for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, n in counts.items() if isinstance(label, str) and n == 1))
    spread = sum(isinstance(label, int) for label in counts) if "..." in right else 0
    wanted = _labels(right, len(right.replace("...", "")) + spread)
    if len(set(wanted) & counts.keys()) != len(wanted):
        raise ValueError(f"the result of {equation!r} repeats a label, or has one that no operand has")

    result, *others = map(_diagonal, map(_Term, operands, labelled))
    while others:
        other = others.pop(0)
        result = _contract(result, other, {*wanted, *(label for term in others for label in term.labels)})
    return result.reduce_to(set(wanted)).group_axes(*([label] for label in wanted))


def _labels(text: str, rank: int) -> tuple[Label, ...]:
    before, ellipsis, after = text.partition("...")
    spread = rank - len(before + after)
    if spread < 0 or (spread and not ellipsis):
        raise ir.ShapeError(f"the labels {text!r} do not fit an operand of rank {rank}")
    return (*before, *range(-spread, 0), *after)


def _diagonal(term: _Term) -> _Term:
    """Each label once."""
    while repeated := [label for label, count in Counter(term.labels).items() if count > 1]:
        axes = [axis for axis, label in enumerate(term.labels) if label == repeated[0]][:2]
        others = [axis for axis in range(term.x.ndim) if axis not in axes]
        extent = term.x.shape[axes[0]]
        if term.x.shape[axes[1]] != extent:
            raise ir.ShapeError(f"the label {repeated[0]!r} stands for unequal axes of {list(term.x.shape)}")
        squares = ir.merge_axes(ir.permute(term.x, others + axes), len(others))
        diagonal = ir.take_range(squares, len(others), range(0, extent * extent, extent + 1))
        term = _Term(diagonal, (*(term.labels[axis] for axis in others), repeated[0]))
    return term


def _contract(first: _Term, second: _Term, needed: set[Label]) -> _Term:
    first, second = first.reduce_to({*needed, *second.labels}), second.reduce_to({*needed, *first.labels})
    shared = [label for label in first.labels if label in second.labels]
    batch = [label for label in shared if label in needed]
    k_labels = [label for label in shared if label not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (first, second))
    stacks = [[label] for label in batch]
    multiply = ir.matmul if k_labels else Node.__mul__
    product = multiply(first.group_axes(*stacks, rows, k_labels), second.group_axes(*stacks, k_labels, columns))
    shape = [*map(first.extent, batch + rows), *map(second.extent, columns)]
    return _Term(ir.reshape(product, shape), (*batch, *rows, *columns))


@lowers("Det")
def determinant(_: Context, x: Node) -> Node:
    """Gaussian elimination with partial pivoting, on all matrices at once."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ir.ShapeError(f"it needs square matrices, but got {list(x.shape)}")
    rows = x.ndim - 2
    columns = x.ndim - 1
    batch = x.shape[:-2]
    factors = [ir.full((*batch, 1, 1), 1, x.dtype)]
    for size in range(x.shape[-1], 0, -1):
        best = first_extremum(ir.reduce_max, ir.absolute(ir.take_range(x, columns, range(1))), rows)
        is_best = ir.equal(ir.positions(size, rows, x.ndim), best)
        pivot, rest_of_row = ir.split(ir.reduce_sum(ir.where(is_best, x, 0), [rows]), columns, [1, size - 1])
        others = ir.take_range(ir.where(is_best, ir.take_range(x, rows, range(1)), x), rows, range(1, size))
        below, rest = ir.split(others, columns, [1, size - 1])
        x = rest - below / ir.where(ir.equal(pivot, 0), 1, pivot) * rest_of_row
        factors.append(ir.where(best > 0, -pivot, pivot))
    return ir.reshape(functools.reduce(Node.__mul__, factors), batch)
