"""Writes a fused body as C statements."""

from collections.abc import Mapping, Sequence

from claret.cl_kernels.codegen.body import Apply, Body, Expr, Flag, Load, Scalar, Sink, Store, Take, topological_order
from claret.cl_kernels.codegen.builder import Indices, KernelBuilder
from claret.cl_kernels.codegen.types import HALF_OVERFLOW, VECTOR_TYPES, c_literal, c_type
from claret.geometry import BOOL, FLOAT16


def width_for(vector_width: int, body: Body) -> int:
    return vector_width if all(expr.dtype in VECTOR_TYPES for expr in body.expressions()) else 1


def epilogue(kernel: KernelBuilder, body: Body, indices: Indices) -> str:
    """The whole body, for a template that leaves its result in a variable called `root`."""
    return Statements(kernel, indices, dict.fromkeys(body.roots(), "root")).finish(body.sinks)


def _overflows_half(value: str) -> str:
    size = f"ABSOLUTE_FLOAT(FLOATS, {value})"
    return f"(({size} >= {HALF_OVERFLOW}f) & ({size} < INFINITY))"


class Statements:
    """One C block. `given` names the expressions that the template computes."""

    def __init__(self, kernel: KernelBuilder, indices: Indices, given: Mapping[Expr, str]) -> None:
        self._kernel = kernel
        self._indices = indices
        self._names = dict(given)
        self._lines: list[str] = []

    def value(self, result: Expr) -> str:
        for expr in topological_order([result], stop=self._names.__contains__):
            if expr not in self._names:
                name = f"t{len(self._names)}"
                self.add(f"const {c_type(expr.dtype, self._kernel.width)} {name} = {self._code(expr)};")
                self._names[expr] = name
        return self._names[result]

    def add(self, line: str) -> None:
        self._lines.append(line)

    def finish(self, sinks: Sequence[Sink]) -> str:
        """The block, ended by these sinks. Every load precedes every store, so state can be updated in place."""
        for sink, value in [(sink, self.value(sink.value)) for sink in sinks]:
            if isinstance(sink, Flag):
                failed = value if sink.value.dtype == BOOL else _overflows_half(value)
                self.add(self._kernel.flag(sink.status, sink.code, failed))
            elif isinstance(sink, Store):
                address = self._kernel.address(sink.view, self._indices)
                if sink.part_stride:
                    address = address.plus(f"part * {self._kernel.size(sink.part_stride)}")
                if sink.shift:
                    start, distance = sink.shift
                    units = self._kernel.load_one(start, self._kernel.address(start, self._indices).position)
                    address = address.plus(f"{units} * {self._kernel.size(distance)}")
                self.add(self._kernel.store(sink.view, address, value))
        return "{ " + " \\\n  ".join(self._lines) + " }"

    def _code(self, expr: Expr) -> str:
        if isinstance(expr, Load):
            return self._load(expr)
        wide = c_type(expr.dtype, self._kernel.width)
        if isinstance(expr, Scalar):
            return f"({wide})({self._scalar(expr)})"
        assert isinstance(expr, Apply), f"the template does not provide {expr}"
        operands = (self._names[operand] for operand in expr.operands)
        code = expr.code.format(*operands, T=wide, KIND="FLOAT" if expr.dtype.kind == "f" else "INTEGER")
        return f"round_to_half({code})" if expr.dtype == FLOAT16 else code

    def _load(self, expr: Load) -> str:
        kernel = self._kernel
        address = kernel.address(expr.view, self._indices)
        if isinstance(expr, Take):
            index = kernel.load_one(expr.indices, kernel.address(expr.indices, self._indices).position)
            address = address.plus(f"clamp_index({index}, {kernel.size(expr.size)}) * {kernel.size(expr.stride)}")
        return (
            kernel.load(expr.view, address)
            if expr.dtype == expr.view.dtype
            else kernel.load_as_float(expr.view, address)
        )

    def _scalar(self, expr: Scalar) -> str:
        if expr.dtype.kind == "f":
            return self._kernel.real(expr.value.item())
        number = int(expr.value.item())
        if expr.dtype == BOOL:
            return str(-number if self._kernel.width > 1 else number)
        if abs(number) < 2**31:
            return f"(int){self._kernel.size(number)}"
        return c_literal(number, expr.dtype)
