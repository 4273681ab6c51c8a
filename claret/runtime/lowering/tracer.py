"""Walks a model's graph with given input shapes, and lowers node after node."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from claret import limits
from claret.errors import InputError, ModelError
from claret.runtime import ir
from claret.runtime.ir import Node, Origin
from claret.runtime.ir.matmuls import MATMUL
from claret.runtime.ir.views import BROADCAST
from claret.runtime.ir.work import is_too_large, too_large
from claret.runtime.lowering.context import Context
from claret.runtime.lowering.registry import LOWERINGS, Lowering, UnsupportedError
from claret.runtime.lowering.values import Value
from claret.runtime.model.model import Model
from claret.runtime.model.structure import Body, Op, Structure

_HIGHEST_RANK = 32

Adapter = Callable[[Op, Lowering], Lowering]  # may put another lowering in the place of an op's own


@dataclasses.dataclass(frozen=True)
class Subgraph:
    """What a lowering gets for a graph attribute. Each call traces the graph once more."""

    body: Body
    tracer: "Tracer"

    def __call__(self, *inputs: Value) -> list[Value]:
        if len(inputs) != len(self.body.inputs):
            raise ValueError(f"its subgraph takes {len(self.body.inputs)} inputs, but gets {len(inputs)}")
        return self.tracer.run(self.body, dict(zip(self.body.inputs, inputs, strict=True)))


class Tracer:
    """Names are unique in a structure, so one table serves all its graphs."""

    def __init__(
        self, structure: Structure, context: Context, adapt: Adapter | None = None, origin: Origin | None = None
    ) -> None:
        """All nodes and errors are credited to `origin`, if it is given."""
        self._stored = structure.stored
        self._context = context
        self._adapt = adapt
        self._origin = origin
        self._values: dict[str, Value] = {}

    @property
    def adapts(self) -> bool:
        return self._adapt is not None

    def run(self, body: Body, given: Mapping[str, Value]) -> list[Value]:
        """Stored tensors that are not given become constants."""
        self._values |= given
        caller = self._context.op, self._context.origin
        for op in body.ops:
            self._values.update(zip(op.outputs, self._lower(op), strict=False))
        self._context.op, self._context.origin = caller
        return [self._read(name, "the graph returns") for name in body.outputs]

    def _read(self, name: str, reader: str) -> Value:
        if name not in self._values:
            if name not in self._stored:
                raise ModelError(f"{reader} {name!r}, which no input, weight or node provides")
            self._values[name] = ir.constant(self._stored[name].array)
        return self._values[name]

    def _lower(self, op: Op) -> Sequence[Value]:
        context = self._context
        origin = self._origin or Origin(op.name, op.op_type)
        context.op = op
        context.origin = origin
        names = list(op.inputs)
        while names and not names[-1]:
            names.pop()
        inputs = [self._read(name, f"{origin} reads") if name else None for name in names]
        watchers = () if self._origin else context.watchers
        for watcher in watchers:
            inputs = watcher.before(context, inputs)
        try:
            lowering = LOWERINGS[op.op_type].lower
            if self._adapt:
                lowering = self._adapt(op, lowering)
            subgraphs = {name: Subgraph(body, self) for name, body in op.bodies.items()}
            with ir.originating(origin):
                result = lowering(context, *inputs, **op.attributes, **subgraphs)
        except (UnsupportedError, NotImplementedError) as error:
            raise ModelError(f"{origin}: claret does not support {error}") from error
        except ir.ShapeError:
            raise
        except MemoryError as error:
            raise ModelError(f"{origin} needs more memory than there is: {error}") from error
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, StopIteration) as error:
            raise ModelError(f"{origin} has inputs or attributes that do not fit its op: {error}") from error
        results: list[Value] = list(result) if isinstance(result, list) else [result]
        if any(op.outputs[len(results) :]):
            raise ModelError(f"{origin}: claret does not support its output {op.outputs[len(results)]!r}")
        with ir.originating(origin):
            _check_limits(context, origin, results)
            results = list(map(context.fold, results))
        for watcher in watchers:
            results = watcher.after(context, inputs, results)
        return results


def _check_limits(context: Context, origin: Origin, results: list[Value]) -> None:
    context.lowered += 1
    if context.lowered > limits.max_nodes:
        raise ModelError(
            limits.exceeded("max_nodes", f"with its loops unrolled, the model has {context.lowered:,} nodes")
        )
    for y in results:
        if isinstance(y, Node) and is_too_large(y) and (context.is_fixed(y) or not _may_stay_unstored(y)):
            raise ir.ShapeError(too_large(y))
        if isinstance(y, Node) and (y.ndim > _HIGHEST_RANK or any(extent < 0 for extent in y.shape)):
            raise ir.ShapeError(f"its result would have the impossible shape {list(y.shape)}")


def _may_stay_unstored(y: Node) -> bool:
    """Attention's scores and masks, or logits that only a loss reads. The compiler refuses what is left of them."""
    return y.op in (MATMUL, BROADCAST) or any(map(is_too_large, y.inputs))


def trace(
    model: Model,
    context: Context,
    inputs: Mapping[str, Value],
    weights: Mapping[str, Node],
    adapt: Adapter | None = None,
) -> dict[str, Value]:
    """The model's outputs by name."""
    main = model.structure.main
    try:
        outputs = Tracer(model.structure, context, adapt).run(main, {**weights, **inputs})
    except ir.ShapeError as error:
        raise blame(f"{context.origin}: {error}", model, inputs) from error
    return dict(zip(main.outputs, outputs, strict=True))


def blame(problem: str, model: Model, inputs: Mapping[str, Value]) -> Exception:
    """The error for a failed trace. It blames the model if the inputs have the declared shapes, and else those."""
    chosen = [
        f"{spec.name!r} of shape {list(x.shape)} (declared {spec.shape_text})"
        for spec in model.inputs
        if isinstance(x := inputs[spec.name], Node) and spec.shape != x.shape
    ]
    return InputError(f"the model cannot take {', '.join(chosen)}: {problem}") if chosen else ModelError(problem)
