"""A GEMM over strided views, which is also how a convolution and its gradients are described."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from claret.cl_kernels.codegen.view import View
from claret.geometry import INT32, Array, OperandType
from claret.symbolic import hint


@dataclass(frozen=True)
class AxisMask:
    """Each tap along a window's axis has a bit. A position has the bits of the taps that fall outside from it."""

    holds_sizes: ClassVar[bool] = True

    extent: int
    positions: range
    taps: range
    first_bit: int
    of_taps: bool  # or else of the positions

    def bits(self) -> Array:
        bits = 1 << np.arange(self.first_bit, self.first_bit + len(self.taps), dtype=INT32)
        pixels = np.add.outer(np.array(self.positions), self.taps)
        return bits if self.of_taps else np.asarray(((pixels < 0) | (pixels >= self.extent)) @ bits)


@dataclass(frozen=True)
class Gemm:
    """`a` has the axes (*batch, *rows, *k) and `b` (*batch, *k, col); the result has (*batch, *rows, col)."""

    a: View
    b: View
    batch_rank: int = 0
    long_k: bool = False  # a weight gradient has few results and a K that grows with the batch, which suits split-K
    # Whether a weight fixes the number of columns. If not, the tile ignores it, so that a new length compiles nothing.
    fixed_cols: bool = True
    integer: bool = False  # whether the operands are bytes, whose sums must be exact
    panels: View | None = None  # (panel, k, column): where the values of `b` are, which then gives only its shape
    may_pack: bool = True  # whether `b` may be given a packed copy
    operands: OperandType = "float32"
    dot: str = ""  # if each element of the operands is a word of narrow values: C that adds up the products of two
    thin: tuple[View, ...] = ()  # if a second product is added: its (*rows, k) and (k, col), with a short and fixed k
    may_round: bool = False  # whether `a` may be rounded to bytes, for a `b` that is quantized in blocks
    # For each axis of `a`. An element is padding where its row's bits and those of its step of K have one in common.
    a_masks: tuple[AxisMask | None, ...] = ()

    @property
    def batch_axes(self) -> range:
        return range(self.batch_rank)

    @property
    def b_k_axes(self) -> range:
        return range(self.batch_rank, self.b.ndim - 1)

    @property
    def row_axes(self) -> range:
        return range(self.batch_rank, self.a.ndim - len(self.b_k_axes))

    @property
    def a_k_axes(self) -> range:
        return range(self.row_axes.stop, self.a.ndim)

    @property
    def batches(self) -> int:
        return math.prod(self.a.shape[: self.batch_rank])

    @property
    def rows(self) -> int:
        return math.prod(self.a.shape[axis] for axis in self.row_axes)

    @property
    def k(self) -> int:
        return math.prod(self.b.shape[self.batch_rank : -1])

    @property
    def cols(self) -> int:
        return self.b.shape[-1]

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.a.shape[: self.row_axes.stop], self.cols)

    @property
    def has_ggml_columns(self) -> bool:
        """Whether `b` is in one of ggml's types, with each column a run of whole blocks."""
        ggml = self.b.storage.blocks.ggml if self.b.storage.blocks else None
        return bool(ggml and (self.b.strides, self.b.offset, self.k % ggml.block_size) == ((1, self.k), 0, 0))

    def shape_key(self, backend_name: str) -> str:
        layout = ("T" if self.a.innermost in self.row_axes else "N") + ("N" if self.b.strides[-1] == 1 else "T")
        kind = f"{backend_name} {layout}{' weight' if self.b.invariant else ''}"
        kind += " in integers" if self.integer and self.dot else ""
        kind += f" {self.operands}" if self.operands != "float32" else ""
        return f"{kind} {'x'.join(str(hint(size)) for size in (self.batches, self.rows, self.k, self.cols))}"
