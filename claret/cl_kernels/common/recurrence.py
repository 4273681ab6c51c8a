"""What the recurrence kernels of all back ends share: where the states lie, and the cell as C statements.

The macros depend on the template's variables `stage`, `step`, `direction`, `row` and `col`, on the step's time `now`,
and on `earlier`, the time of the step before it. The template provides SUM(gate), the product without its addend.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from claret.cells import READS, Operands, Results, Stage, writers
from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.body import Apply, Body, Expr, Root, Store, load
from claret.cl_kernels.codegen.builder import KernelBuilder
from claret.cl_kernels.codegen.statements import Statements
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import maps
from claret.geometry import BOOL, FLOAT32
from claret.symbolic import same

_ROWS = {0: "now", 1: "earlier", 2: "row", 3: "direction"}
_INDICES = _ROWS | {4: "col"}


class Loop:
    def __init__(
        self, recorder: Recorder, results: Mapping[int, View], operands: Sequence[View], attrs: Mapping[str, Any]
    ) -> None:
        self._stages: Sequence[Stage] = attrs["stages"]
        self._reverse: Sequence[bool] = attrs["reverse"]
        self._operands = Operands.of(operands, self._stages)
        self._writers = writers(self._stages)
        count = 2 * len(self._writers) + len(self._stages)
        self._results = Results.of([results.get(at) for at in range(count)], self._stages)
        self._initial = list(self._operands.initial)
        first = self._stages[0].factor
        self._initial[first] = _contiguous_rows(recorder, self._initial[first])
        self.size: int = attrs["size"]
        self.steps, self.rows = self._operands.addends[0].shape[:2]
        self.directions = len(self._reverse)
        self.gates = [int(matrix.shape[2]) // self.size for matrix in self._operands.matrices]
        self.products = sum(int(x.shape[1] * x.shape[2]) for x in self._operands.matrices)  # for each row and step
        self._histories = {state: view for state in self._writers if (view := self._history(state))}

    def matrices(self) -> list[View]:
        """Each stage's, as (direction, gate, k, column)."""
        pairs = zip(self._operands.matrices, self.gates, strict=True)
        return [matrix.split_axis(2, gates).permute((0, 2, 1, 3)) for matrix, gates in pairs]

    def define(self, kernel: KernelBuilder, packed: Sequence[View]) -> None:
        """`packed` has each stage's matrix as the template reads it."""
        kernel.sizes(step_count=self.steps, row_count=self.rows, directions=self.directions, col_count=self.size)
        kernel.sizes(reversed_directions=sum(back << at for at, back in enumerate(self._reverse)))
        kernel.define(STAGES=len(self._stages), MAX_GATES=max(self.gates), GATES=_by_stage(map(str, self.gates)))
        kernel.define(K_COUNT=_by_stage(kernel.size(matrix.shape[1]) for matrix in self._operands.matrices))
        kernel.define(MATRIX=_by_stage(kernel.pointer(matrix.storage) for matrix in packed))
        kernel.define(FACTOR=_by_stage(self._factor(kernel, at) for at in range(len(self._stages))))
        kernel.define(WHOLE_VECTORS=self.size % kernel.width == 0)
        cells = []
        fetches = []
        for at, gates in enumerate(self.gates):
            products = [Root(FLOAT32) for _ in range(gates)]
            body = self._body(at, products)
            names: dict[Expr, str] = {product: f"SUM({gate})" for gate, product in enumerate(products)}
            cells.append(f"if (stage == {at}) {Statements(kernel, _INDICES, names).finish(body.sinks)}")
            streamed = [x for x in body.views() if x.strides[0] and same(x.strides[4], 1)]
            places = (f"{kernel.pointer(x.storage)} + {kernel.address(x, _INDICES).position}" for x in streamed)
            fetches.append(f"if (stage == {at}) {{ {' '.join(f'PREFETCH({place});' for place in places)} }}")
        kernel.define(CELL=" ".join(cells), FETCH_FOR_CELL=" ".join(fetches))

    def _history(self, state: int) -> View | None:
        """A state that only the cell reads is updated in place. One that nothing reads is not computed."""
        shape = (self.steps, *self._initial[state].shape)
        if result := self._results.after[state]:
            return result
        if any(stage.factor == state for stage in self._stages):
            return View.fresh(shape, FLOAT32)
        if self._results.before[state] or any(state in stage.reads("state") for stage in self._stages):
            return View.fresh(shape[1:], FLOAT32).broadcast(shape)
        return None

    def _factor(self, kernel: KernelBuilder, at: int) -> str:
        def pointer(view: View) -> str:
            return f"{kernel.pointer(view.storage)} + {kernel.address(view, _ROWS).position}"

        state = self._stages[at].factor
        history = self._histories[state]
        if at:
            return pointer(self._part(history, 0))
        return f"(step ? {pointer(self._part(history, 0, True))} : {pointer(self._part(self._initial[state], 0))})"

    def _part(self, view: View, part: int, earlier: bool = False) -> View:
        """One part of a sequence or of an initial state, with the axes of _INDICES."""
        *outer, row, direction, col = view.strides
        time = outer[0] if outer else 0
        strides = (0, time) if earlier else (time, 0)
        shape = (self.steps, self.steps, self.rows, self.directions, self.size)
        return View(view.storage, shape, (*strides, row, direction, col), view.offset + part * self.size * col)

    def _state(self, at: int, state: int, part: int) -> Expr:
        """A state's newest value, for the stage `at`."""
        if self._writers[state] < at:
            return load(self._part(self._histories[state], part))
        choices = self._part(self._histories[state], part, earlier=True), self._part(self._initial[state], part)
        return Apply(FLOAT32, "step ? {0} : {1}", operands=tuple(map(load, choices)))

    def _body(self, at: int, products: Sequence[Expr]) -> Body:
        stage = self._stages[at]
        addends = (load(self._part(self._operands.addends[at], gate)) for gate in range(len(products)))
        sums = [Apply(FLOAT32, "{0} + {1}", operands=pair) for pair in zip(products, addends, strict=True)]

        def read(kind: str, tensor: int, part: int) -> Expr:
            if kind == "sequence":
                return load(self._part(self._operands.sequences[tensor], part))
            return sums[part] if kind == "sums" else self._state(at, tensor, part)

        values: list[Expr] = []
        for operation in stage.operations:
            if operation.name in READS:
                values.append(read(operation.name, *operation.operands))
            elif operation.name == "constant":
                values.append(Apply(FLOAT32, f"({{T}})as_float({np.float32(operation.value).view(np.uint32)}u)"))
            else:
                operands = tuple(values[number] for number in operation.operands)
                values.append(Apply(BOOL if operation.is_boolean else FLOAT32, operation.code, operands=operands))

        stored: list[tuple[View, Sequence[Expr]]] = []
        if view := self._results.sums[at]:
            stored.append((view, sums))
        for state, parts in stage.writes:
            if view := self._histories.get(state):
                stored.append((view, [values[number] for number in parts]))
            if view := self._results.before[state]:
                stored.append((view, [self._state(at, state, part) for part in range(len(parts))]))
        return Body(tuple(Store(x, self._part(view, part)) for view, parts in stored for part, x in enumerate(parts)))


def _contiguous_rows(recorder: Recorder, x: View) -> View:
    if same(x.strides[2], 1) and x.storage.stored_dtype == FLOAT32:
        return x
    rows, directions = (extent if stride else 1 for extent, stride in zip(x.shape[:2], x.strides[:2], strict=True))
    source = View(x.storage, (rows, directions, x.shape[2]), x.strides, x.offset)
    copy = View.fresh(source.shape, FLOAT32, invariant=source.invariant)
    maps.copy(recorder, source, copy)
    strides = (own if stride else 0 for own, stride in zip(copy.strides[:2], x.strides[:2], strict=True))
    return View(copy.storage, x.shape, (*strides, 1))


def _by_stage(choices: Iterable[str]) -> str:
    *others, last = choices
    return "(" + "".join(f"stage == {at} ? {choice} : " for at, choice in enumerate(others)) + f"{last})"
