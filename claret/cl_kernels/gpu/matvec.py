"""Matmuls of a few rows, which memory bounds: with the norm that makes the rows, and two matrices at once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from claret.cl_kernels.backend import Backend, FusedOp, Matvec, Recorder
from claret.cl_kernels.codegen.body import Body, Expr, Load, Reduce, Scalar, Sink, Store, Take, load
from claret.cl_kernels.codegen.builder import COLUMN, KernelBuilder
from claret.cl_kernels.codegen.statements import Statements, width_for
from claret.cl_kernels.codegen.types import STORED_AS, c_ggml_type, c_type
from claret.cl_kernels.codegen.view import Storage, View, merge_axes
from claret.cl_kernels.gpu.builder import WIDTH, bits_for
from claret.cl_kernels.gpu.decoding import Decoding
from claret.cl_kernels.gpu.reductions import define_butterfly
from claret.geometry import BFLOAT16, FLOAT16, FLOAT32, ceil_div
from claret.symbolic import is_symbolic, same

_MOST_ROWS = 16  # beyond that, a GEMM's tile is full enough
_ROWS_OF_A_GROUP = 4
_LONGEST_K = 32768  # K is not split, so a longer one may leave most of the device idle
_STAGED = 4096  # floats of the rows in local memory
_SCRATCH_BYTES = 4 * (_STAGED + _STAGED // 16)
_SMALLEST_GROUP = 32
_FEWEST_WORKERS, _MOST_WORKERS = 4, 32  # of a team
_WORKERS_FOR_A_CACHE_LINE = 8
_GROUPS_TO_FILL_A_UNIT = 4


def suits(backend: Backend, operands: Sequence[View], attrs: Mapping[str, Any]) -> bool:
    """A dynamic number of rows must be a batch of tokens, so that other networks keep one plan for all sizes."""
    a, b = operands
    if b.ndim != 2 or a.dtype != FLOAT32 or attrs.keys() - {"may_round", "operands"}:
        return False
    if is_symbolic(b.shape, b.strides, b.offset) or not (0 < b.shape[0] <= _LONGEST_K and b.shape[1] >= WIDTH):
        return False
    rows = math.prod(a.shape[:-1])
    if is_symbolic(rows) and not (a.ndim > 2 and same(a.shape[-2], 1)):
        return False
    fits = backend.group_size >= _SMALLEST_GROUP and backend.target.local_memory >= _SCRATCH_BYTES
    return fits and _can_read(b) and 0 < rows <= _MOST_ROWS and bool(backend.usable_intrinsic(Decoding))


def can_fuse(work: Matvec) -> bool:
    """Each of its ops suits the kernel."""
    first, *others = work.ops
    a = first.operands[0]
    if others and not _are_a_pair(first, *others):
        return False
    if not (prologue := work.prologue):
        return True
    stores = [sink for sink in prologue.sinks if isinstance(sink, Store)]
    made = next(sink.view for sink in stores if sink.view.storage is a.storage)
    written = {sink.view.storage for sink in stores}
    totals = [expr for expr in prologue.expressions() if isinstance(expr, Reduce)]
    return (
        all(_is_row_major(view) and view.shape[-1] == a.shape[-1] for view in (made, a))
        and width_for(WIDTH, prologue) == WIDTH
        and all((total.combine, total.dtype) == ("sum", FLOAT32) for total in totals)
        and not any(sink.per_result for sink in prologue.sinks)
        and not any(view.storage in written for op in work.ops for view in (op.operands[1], *op.body.views()))
    )


def launch(recorder: Recorder, work: Matvec) -> None:
    backend = recorder.backend
    a, b = work.ops[0].operands
    k, cols = b.shape
    rows = math.prod(a.shape[:-1])
    rows_of_a_group = 1 if same(rows, 1) else _ROWS_OF_A_GROUP
    kernel = recorder.kernel("gpu/matvec.cl")
    kernel.has_fixed_alignment = True
    kernel.define(ROWS=rows_of_a_group, MATRICES=len(work.ops), STAGED=_STAGED, SCRATCH_BYTES=_SCRATCH_BYTES)
    decoding = backend.usable_intrinsic(Decoding)
    kernel.define(HAS_PRMT=bool(decoding and decoding.has_prmt), IS_SIMULATED=backend.target.simulated)
    kernel.define(BY_PREFIXES="intel" in backend.target.vendor.lower())
    _define_rows(kernel, a, work.prologue)
    _define_weights(kernel, [op.operands[1] for op in work.ops])
    _define_epilogue(kernel, work.ops, (*a.shape[:-1], cols))
    workers = _team_size(backend, b, min(k, _STAGED // rows_of_a_group))
    row_tiles = ceil_div(rows, rows_of_a_group)
    kernel.sizes(k_count=k, worker_bits=bits_for(workers), opaque_zero=0)
    kernel.divisors(row_tiles=row_tiles)
    define_butterfly(backend, kernel, backend.group_size)
    groups = row_tiles * ceil_div(cols, WIDTH * backend.group_size // workers)
    kernel.launch(groups, backend.group_size, scratch_bytes=_SCRATCH_BYTES)


def _run_length(b: View) -> int:
    """The values along K that a work-item takes at once: 16 bytes or more, with all of each byte where it can be."""
    if not (blocks := b.storage.blocks):
        return 8
    return 64 if blocks.bits == 2 or (blocks.ggml and blocks.ggml.block_size > 32) else 32


def _can_read(b: View) -> bool:
    run = _run_length(b)
    blocks = b.storage.blocks
    if b.shape[0] % max(run, 16) or b.storage.iota or min(b.strides) < 0:
        return False
    if not blocks:
        is_aligned = b.strides[0] == 1 and not (b.strides[1] % run or b.offset % run)
        return b.storage.stored_dtype in (FLOAT32, FLOAT16, BFLOAT16) and (is_aligned or b.strides[1] == 1)
    whole = blocks.ggml.block_size if blocks.ggml else run
    has_whole_blocks = blocks.block_size % 16 == 0 and (blocks.block_size % run == 0 or run % blocks.block_size == 0)
    is_aligned = b.strides[0] == 1 and not (b.strides[1] % whole or b.offset % whole)
    return is_aligned and has_whole_blocks and not blocks.has_codes


def _is_row_major(view: View) -> bool:
    return view.is_whole and view.order == tuple(range(view.ndim)) and all(stride >= 0 for stride in view.strides)


def _format(b: View) -> object:
    """What two matrices must share to be read by one loop."""
    blocks = b.storage.blocks
    parts = blocks and (replace(blocks, parts=()), [part.dtype for part in blocks.parts])
    return b.shape, b.strides, b.offset, b.storage.stored_dtype, parts


def _are_a_pair(first: FusedOp, second: FusedOp) -> bool:
    """Whether they multiply the same rows, and the second's epilogue reads the first's result in place."""
    (a, b), (other_a, other_b) = first.operands, second.operands
    if not (same(a.shape, other_a.shape) and a.is_same(other_a) and _format(b) == _format(other_b)):
        return False
    result = first.body.views()[0]
    reads = _reads_of(second.body, result.storage)
    return all(not isinstance(read, Take) and read.view.is_same(result) for read in reads)


def _reads_of(body: Body, storage: Storage) -> list[Load]:
    return [expr for expr in body.expressions() if isinstance(expr, Load) and expr.view.storage is storage]


def _team_size(backend: Backend, b: View, chunk: int) -> int:
    """Smaller teams give a group more columns, which share its work on the rows, while the device stays full."""
    workers = max(_FEWEST_WORKERS, min(_MOST_WORKERS, 1 << bits_for(chunk // _run_length(b))))
    wanted = _GROUPS_TO_FILL_A_UNIT * backend.target.compute_units
    while workers > _WORKERS_FOR_A_CACHE_LINE and b.shape[1] * workers // (2 * WIDTH * backend.group_size) >= wanted:
        workers //= 2
    return workers


def _define_rows(kernel: KernelBuilder, a: View, prologue: Body | None) -> None:
    body = prologue or Body((Store(load(a), a),))
    made = next(sink for sink in body.sinks if isinstance(sink, Store) and sink.view.storage is a.storage)
    last = made.view.ndim - 1
    indices = {**kernel.loops(line=merge_axes(range(last), body.views())), last: COLUMN}
    known: dict[Expr, str] = {}
    passes = list[str]()
    kernel.define(PASS_BODY_0="")
    for expr in body.expressions():
        statements = Statements(kernel, indices, known)
        name = f"total{len(known)}"
        if isinstance(expr, Reduce):
            statements.add(f"{name} += {statements.value(expr.operands[0])};")
            kernel.define_macro(f"PASS_BODY_{len(known)}", statements.finish(()))
            passes.append(f"PASS({len(known)})")
        elif expr.operands and all(x in known or isinstance(x, Scalar) for x in expr.operands):
            # Intel's compiler would leave a row's square root and division inside the loops.
            statements.add(f"{name} = {statements.value(expr)};")
            passes.append(f"{c_type(expr.dtype, WIDTH)} {name}; {statements.finish(())}")
        else:
            continue
        known[expr] = name
    kernel.define(PASSES=" ".join(passes))
    statements = Statements(kernel, indices, known)
    statements.add(f"value = {statements.value(made.value)};")
    kernel.define(ROW_VALUE=statements.finish(()))
    kernel.define(SIDE_STORES=Statements(kernel, indices, known).finish([x for x in body.sinks if x is not made]))


def _define_weights(kernel: KernelBuilder, matrices: Sequence[View]) -> None:
    def of_each(signature: str, codes: Sequence[str]) -> None:
        kernel.define_macro(signature, f"((m) ? {codes[-1]} : {codes[0]})")

    b = matrices[0]
    run = _run_length(b)
    along_k = b.strides[0] == 1
    kernel.define(RUN=run, ALONG_K=along_k, WEIGHT_KIND=STORED_AS[b.storage.stored_dtype])
    kernel.define(WEIGHTS_PER_TRIP=WIDTH * run)  # for ci/cross-compile
    kernel.sizes(first_weight=b.offset, pitch=b.strides[1 if along_k else 0])
    if not (blocks := b.storage.blocks):
        of_each("WEIGHTS(m)", [kernel.pointer(matrix.storage) for matrix in matrices])
        kernel.define(BITS=0, WHOLE_VECTORS=not any(x % WIDTH for x in (b.shape[1], b.strides[0], b.offset)))
        return
    parts = [matrix.storage.blocks.parts for matrix in matrices if matrix.storage.blocks]
    of_each("WEIGHTS(m)", [kernel.pointer(own[0]) for own in parts])
    kernel.define(BITS=blocks.bits, SUB_SIZE=min(blocks.block_size, 32))
    if blocks.ggml:
        shared = math.gcd(16, blocks.ggml.block_bytes, blocks.ggml.low.offset, blocks.ggml.high.offset)
        kernel.define(TYPE=c_ggml_type(blocks.ggml), ALIGNMENT=shared)
        return

    def of_blocks(at: int) -> list[str]:
        return [kernel.load_one(View.over(own[at], (own[at].size,)), "block") for own in parts]

    kernel.define(BLOCK_SIZE=blocks.block_size, ALIGNMENT=16)
    of_each("SCALE(m, block)", of_blocks(1))
    of_each("ZERO(m, block)", of_blocks(2) if blocks.zero is None else [f"{float(blocks.zero)}f"])


def _define_epilogue(kernel: KernelBuilder, ops: Sequence[FusedOp], shape: tuple[int, ...]) -> None:
    """The first of two results stays in registers."""
    names = {root: f"roots[{at}]" for at, op in enumerate(ops) for root in op.body.roots()}
    body = ops[-1].body
    if len(ops) > 1:
        (store,) = (sink for sink in ops[0].body.sinks if isinstance(sink, Store))
        substitutes: dict[Expr, Expr] = {root: root for root in names}
        substitutes |= dict.fromkeys(_reads_of(body, store.view.storage), store.value)
        checks: list[Sink] = [sink for sink in ops[0].body.sinks if sink is not store]
        body = Body((*checks, *body.rearrange(lambda view: view, substitutes).sinks))
    views = body.views() or [View.fresh(shape, FLOAT32)]
    indices = kernel.loops(row=merge_axes(range(len(shape) - 1), views), col=merge_axes([len(shape) - 1], views))
    kernel.define(EPILOGUE=Statements(kernel, indices, names).finish(body.sinks))
