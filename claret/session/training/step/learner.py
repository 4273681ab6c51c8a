"""The steps of a TrainSession: their graphs, and what they change."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from claret.errors import ClaretError, InputError, ModelError, warn
from claret.geometry import FLOAT32, FLOAT64, INT32, Array, OperandType
from claret.runtime import ir
from claret.runtime.compiler import pipeline
from claret.runtime.ir import Node
from claret.runtime.ir.evaluate import Probe
from claret.runtime.ir.graph import SKIPPED
from claret.runtime.ir.leaves import StateKey, StateName
from claret.runtime.lowering.context import Context, Training
from claret.runtime.lowering.values import Value
from claret.runtime.model.weights import Role
from claret.session.core.arrays import convert, prepare_inputs
from claret.session.core.core import SessionCore
from claret.session.core.inference import LABELS
from claret.session.core.options import check_real
from claret.session.training.distributed import ProcessGroup
from claret.session.training.fit.batches import Batch
from claret.session.training.fit.loop import Lookahead
from claret.session.training.fit.means import BatchResult
from claret.session.training.losses.labels import Convention
from claret.session.training.losses.output_axes import likely_class_axis
from claret.session.training.losses.standard import Loss
from claret.session.training.optimizers.groups import Groups
from claret.session.training.optimizers.standard import Optimizer
from claret.session.training.step import graph as step_graph
from claret.session.training.step.graph import DRAWS, SCALE, Updates
from claret.session.training.step.hooks import Hooks, Tapper
from claret.session.training.step.scaling import MOST_SKIPS, LossScale
from claret.session.training.step.stops import Stops
from claret.session.training.step.updates import ACCUMULATED, MISSED, STEP, Phase, Updater, settings_key

_GRADIENT, _STATISTIC, _OUTPUT, _BATCH_WEIGHT = "\0gradient/", "\0statistic/", "\0output/", "\0batch_weight"
_KEEP_DETACH = "export with dynamo=True and optimize=False to keep each one"


@dataclass(frozen=True)
class PlanKey:
    """Part of a plan's cache key. A "local" step gives its gradients and statistics to be combined over the ranks."""

    kind: Literal["evaluate", "gradients", "local"] | Phase
    outputs: tuple[str, ...] = ()  # of the model, for metrics
    wanted: tuple[str, ...] = ()  # inputs to differentiate by, instead of the weights


class Learner:
    def __init__(
        self,
        core: SessionCore,
        parts: Mapping[str, tuple[Loss, float]],
        optimizer: Optimizer,
        trainable: Sequence[str],
        accumulate: int,
        scale: LossScale | None,
        ranks: ProcessGroup | None,
    ) -> None:
        self.optimizer = optimizer
        self.scale = scale
        self.accumulate = accumulate
        self.hooks = Hooks()
        self.clip_norm: float | None = None
        self.recompute = False
        self.evaluation_precision: OperandType = "float32"
        self.dropout_key = 0
        self.draws = 0  # steps so far
        self.pending = 0  # steps whose gradients are not yet applied
        self._core = core
        self._parts = parts
        self._trainable = dict.fromkeys(trainable)
        self._ranks = ranks
        self._store = core.engine.store
        self._settings: dict[str, float] = {}
        self._unreached: set[str] = set()
        self._conventions: dict[str, Convention] = {}  # by output, as the losses' traces have found them
        self._stops = Stops(core.model)
        self._cancelling: set[str] = set()  # the nodes that a warning has named
        self._prepared: tuple[Batch, dict[str, Array]] | None = None
        self._is_sum = next(iter(parts.values()))[0].reduction == "sum"
        self._attempts = 0
        self._late = (0, 0)  # how many slots the store had when last counted, and how many of them were MISSED
        self._groups().check()
        self._store.frozen -= set(trainable)
        self._store.assign({STEP: np.zeros((), INT32)})

    def add_trainable(self, names: Sequence[str]) -> None:
        """Train these weights too, in the model as the core has it now."""
        self._trainable |= dict.fromkeys(names)
        self._store.frozen -= set(names)
        self._stops = Stops(self._core.model)

    def version(self) -> tuple[int, int]:
        """A value that changes as soon as a step can no longer be taken back."""
        return self._store.clock.commits, self._attempts

    def evaluate(self, batch: Batch, outputs: tuple[str, ...]) -> BatchResult:
        return _result(self._run(PlanKey("evaluate", outputs), batch), self._conventions)

    def gradients(self, batch: Batch, wanted: tuple[str, ...] = ()) -> dict[str, Array]:
        for halvings in range(MOST_SKIPS):  # where a step would be skipped, a smaller scale still gives an answer
            results = self._run(PlanKey("gradients", wanted=wanted), batch, shrink=2.0**-halvings)
            gradients = _with_prefix(_GRADIENT, results)
            if self.scale is None or all(np.isfinite(x).all() for x in gradients.values()):
                break
        return gradients

    def step(self, batch: Batch | None, outputs: tuple[str, ...] = (), batches: Lookahead | None = None) -> BatchResult:
        with self._core.using():
            final: Phase = "update" if self.accumulate == 1 else "accumulate and update"
            phase: Phase = final if self.pending + 1 >= self.accumulate else "accumulate"
            if self._ranks:
                results = self._step_together(self._ranks, phase, batch, outputs)
            else:
                assert batch is not None
                upcoming = functools.partial(self._next_inputs, batches) if batches else None
                results = self._run(PlanKey(phase, outputs), batch, upcoming)
            self._attempts += 1
            if SKIPPED not in results:
                self.draws = (self.draws + 1) % 2**31
                self.pending = self.pending + 1 if phase == "accumulate" else 0
            if self.scale:
                self.scale.note(SKIPPED in results)
            return _result(results, self._conventions)

    def flush(self) -> None:
        """Update with the gradients that have been accumulated, if there are any."""
        if self.pending:
            self.apply("accumulate and update", {}, {})
            self.pending = 0

    def apply(
        self, phase: Phase, gradients: Mapping[str, Array], statistics: Mapping[str, Array], batch_weight: float = 0
    ) -> None:
        feeds = {_GRADIENT + name: x for name, x in gradients.items()}
        feeds |= {_STATISTIC + name: x for name, x in statistics.items()}
        feeds[_BATCH_WEIGHT] = np.array(batch_weight, FLOAT32)

        def trace(_: Probe) -> ir.Graph:
            leaves = {name: ir.placeholder(name, x.shape, x.dtype) for name, x in feeds.items()}
            weights = {name: self._core.weights.leaf(name) for name in self._trainable}
            given = _with_prefix(_GRADIENT, leaves)
            moved: Updates = [{name: x} for name, x in _with_prefix(_STATISTIC, leaves).items()]
            updates = (*moved, *self._updates(phase, weights, given, leaves[_BATCH_WEIGHT]))
            checks = step_graph.finite_checks(None, given, moved, skip=False)
            return ir.Graph({}, tuple(checks), updates, self._volatile(updates))

        with self._core.using():
            self._core.replay(("apply", phase, self._structure(phase)), trace, feeds)

    def warn_of_unreached(self, reached: Container[str]) -> None:
        """`reached` has the tensors behind the losses' own outputs. A loss of the whole batch waits for its trace."""
        if all(type(loss).batch_terms is Loss.batch_terms for loss, _ in self._parts.values()):
            self._warn_of_unreached(reached)

    def _warn_of_unreached(self, reached: Container[str]) -> None:
        """A trace also finds the weights in an untaken branch, and those behind a flat function or a stop."""
        unreached = [name for name in self._trainable if name not in reached and name not in self._unreached]
        cancelling = [name for name in self._stops.cancelling if name not in self._cancelling]
        self._unreached.update(unreached)
        self._cancelling.update(cancelling)
        sentences = []
        if unreached:
            sentences.append(f"no gradient reaches these weights, so they will not change: {unreached}")
        if cancelling:
            sentences.append(
                f"these nodes add and subtract the same value, whose gradient cancels: {cancelling}. If the source had "
                f"a `detach` there, the file does not record it; {_KEEP_DETACH}"
            )
        self._warn(sentences)

    def warn_of_unclear_detach(self) -> None:
        if names := self._stops.detached.unclear:
            self._warn([f"the exporter's optimizer has blurred what `detach` applies to in {names}; {_KEEP_DETACH}"])

    def _warn(self, sentences: list[str]) -> None:
        if sentences and not (self._ranks and self._ranks.rank):
            warn("\n".join(sentences))

    def _step_together(
        self, ranks: ProcessGroup, phase: Phase, batch: Batch | None, outputs: tuple[str, ...]
    ) -> dict[str, Any]:
        """Each rank counts by its share of the labels, so that the result is that of one process on the whole batch."""
        with ranks.together():
            results: dict[str, Any] = (
                {"loss": 0.0, "weight": 0.0} if batch is None else self._run(PlanKey("local", outputs), batch)
            )
            weights = self._core.model.weights
            keys = [_GRADIENT + name for name in self._trainable]
            keys += [_STATISTIC + name for name, weight in weights.items() if weight.role is Role.STATISTIC]
            share = float(results["weight"])
            loss, total, skipped, *present = ranks.total(
                [float(results["loss"]) * share, share, SKIPPED in results, *(key in results for key in keys)]
            )
            results |= {"loss": loss / (1 if self._is_sum else total or 1)} | ({SKIPPED: True} if skipped else {})
            if not skipped:
                slots = {
                    key: self._store.slots[key.partition("/")[2]]
                    for key, count in zip(keys, present, strict=True)
                    if count
                }
                mine = {key: results[key] if key in results else np.zeros(x.shape, x.dtype) for key, x in slots.items()}
                gradients = ranks.weighted_sums(
                    _with_prefix(_GRADIENT, mine), 1 if self._is_sum else share / (total or 1)
                )
                statistics = ranks.weighted_sums(
                    _with_prefix(_STATISTIC, mine), share / total if total else 1 / ranks.size
                )
                self.apply(phase, gradients, statistics, total)
        return results

    def _next_inputs(self, batches: Lookahead) -> list[Array]:
        with contextlib.suppress(ClaretError):  # it comes again at that batch's step
            if (batch := batches.peek()) is not None:
                self._prepared = batch, self.prepare(batch)
                return list(self._prepared[1].values())
        return []

    def prepare(self, batch: Batch) -> dict[str, Array]:
        prepared, self._prepared = self._prepared, None
        if prepared and prepared[0] is batch:
            return prepared[1]
        arrays = prepare_inputs(self._core.model, batch.inputs)
        dtypes = {x.name: x.dtype for x in self._core.model.outputs}
        for name, labels in batch.labels.items():
            if not labels.size:
                raise InputError(
                    f"a batch must hold at least one label, but labels have the shape {list(labels.shape)}"
                )
            floats = FLOAT64 if dtypes.get(name, FLOAT32) == FLOAT64 else FLOAT32
            arrays[LABELS + name] = convert(labels, INT32 if labels.dtype.kind in "biu" else floats, "labels")
        return arrays

    def _run(
        self, plan: PlanKey, batch: Batch, upcoming: Callable[[], list[Array]] | None = None, shrink: float = 1
    ) -> dict[str, Any]:
        arrays = self.prepare(batch)
        with self._core.using():
            key = plan, self._structure(plan.kind), self.hooks.names, self.recompute
            seed = self.dropout_key + (self._ranks.rank if self._ranks else 0)
            feeds = arrays | {DRAWS: np.array([self.draws, seed % 2**31], INT32)}
            feeds |= {SCALE: np.array(self.scale.value * shrink, FLOAT32)} if self.scale else {}
            return self._core.replay(key, functools.partial(self._trace, plan, arrays), feeds, upcoming, dynamic=True)

    def _structure(self, kind: str) -> object:
        """Store the settings, and return whatever decides the form of an update."""
        settings = (groups := self._groups()).settings()
        settings |= {} if self.clip_norm is None else {"clip_norm": check_real("clip_norm", self.clip_norm)}
        if settings != self._settings:
            if list(settings) != list(self._settings):
                self._core.engine.forget_plans()
            values = np.array(list(settings.values()))
            self._store.assign({settings_key(dtype): values.astype(dtype) for dtype in (FLOAT32, FLOAT64)})
            self._settings = settings
        if not kind.endswith("update"):
            return groups.structure()
        if self._late[0] != len(slots := self._store.slots):
            self._late = len(slots), sum(isinstance(key, StateKey) and key.kind == MISSED for key in slots)
        held = 0 if kind == "update" else sum(StateKey(ACCUMULATED, name) in self._store for name in self._trainable)
        return groups.structure(), held, self._late[1]

    def _groups(self) -> Groups:
        return Groups(self.optimizer, self._trainable)

    def _updates(
        self, phase: Phase, weights: Mapping[str, Node], gradients: Mapping[str, Node], batch_weight: Node
    ) -> Updates:
        updater = Updater(self._groups(), list(self._settings), self._store)
        return updater.updates(phase, weights, gradients, None if self._is_sum else batch_weight)

    def _volatile(self, updates: Sequence[Mapping[StateName, Node]]) -> frozenset[StateName]:
        return frozenset(itertools.chain([STEP], self._trainable, *updates))

    def _trace(self, plan: PlanKey, arrays: dict[str, Array], probe: Probe) -> ir.Graph:
        draws = ir.placeholder(DRAWS, (2,), INT32)
        mixed = self.scale is not None
        options = {"precision": self._core.operands, "recompute": self.recompute}
        scale = ir.placeholder(SCALE, (), FLOAT32) if mixed else None
        if plan.kind == "evaluate":
            context, leaves, outputs = self._core.trace(probe, arrays)
        elif plan.wanted:  # of the model as it is served
            context, leaves, outputs = self._core.trace(probe, arrays, None, lambda: [Tapper(self.hooks, scale)])
        else:
            key = ir.mix(ir.select(draws, 0, 0), ir.select(draws, 0, 1))
            drops = all(loss.uses_dropout for loss, _ in self._parts.values())
            training = Training(frozenset(self._trainable), key, drops)
            context, leaves, outputs = self._core.trace(
                probe, arrays, training, lambda: [self._stops, Tapper(self.hooks, scale)]
            )
        inputs = {spec.name: leaves[spec.name] for spec in self._core.model.inputs if spec.name in leaves}
        objective = step_graph.objective(self._parts, inputs, outputs, leaves, self._conventions)
        outputs = outputs | objective.outputs
        self._note_conventions(objective.conventions, {name: outputs[name] for name in plan.outputs})
        results = {"loss": objective.value, "weight": objective.weight}
        results |= {_OUTPUT + name: x for name in plan.outputs if isinstance(x := outputs[name], Node)}
        if plan.kind == "evaluate":
            return context.graph(results, objective.checks, precision=self.evaluation_precision)

        gradients = self._differentiate(context, objective.value, leaves, plan.wanted, scale)
        handed_out = {_GRADIENT + name: x for name, x in gradients.items()}
        if plan.kind == "gradients":
            return context.graph(handed_out, objective.checks, volatile=self._volatile([]), **options)
        checks = objective.checks + step_graph.finite_checks(objective.value, gradients, context.updates, skip=mixed)
        volatile = self._volatile(context.updates)
        if plan.kind == "local":
            results |= handed_out
            results |= {f"{_STATISTIC}{name}": x for update in context.updates for name, x in update.items()}
            return context.graph(results, checks, volatile=volatile, **options)
        weights = {name: leaves[name] for name in self._trainable}
        updates = (*context.updates, *self._updates(plan.kind, weights, gradients, objective.weight))
        return context.graph(results, checks, updates=updates, volatile=self._volatile(updates), **options)

    def _note_conventions(self, found: Mapping[str, Convention], watched: Mapping[str, Value]) -> None:
        """Metrics need the class axis of the `watched` outputs even under a loss that has none."""
        for name in {*found, *watched}:
            convention = found.get(name, Convention())
            axis = convention.axis
            if axis is None and name in self._conventions:
                axis = self._conventions[name].axis
            if axis is None and isinstance(output := watched.get(name), Node):
                axis = likely_class_axis(output)
            self._conventions[name] = replace(convention, axis=axis)

    def _differentiate(
        self, context: Context, loss: Node, leaves: Mapping[str, Node], wanted: tuple[str, ...], scale: Node | None
    ) -> dict[str, Node]:
        tapper = next(watcher for watcher in context.watchers if isinstance(watcher, Tapper))
        returned = wanted or tuple(self._trainable)
        names = list(dict.fromkeys([*returned, *sorted(self.hooks.names.intersection(leaves))]))
        with ir.originating(loss.origin):
            scaled = loss * ir.cast(scale, loss.dtype) if scale else loss
            inverse = 1 / scale if scale else None  # made first, so that the gradients' own kernels can apply it
        found = pipeline.differentiate(scaled, [*(leaves[name] for name in names), *tapper.tapped], self._core.operands)
        gradients = {}
        for name, gradient in zip(names, found, strict=False):
            if gradient:
                with ir.originating(loss.origin):
                    unscaled = gradient * ir.cast(inverse, gradient.dtype) if inverse else gradient
                    gradients[name] = self.hooks.apply(name, unscaled)
        context.effects += [x for name, x in gradients.items() if name not in returned]
        context.effects += filter(None, found[len(names) :])
        if wanted:
            return {name: gradients.get(name) or ir.full(leaves[name].shape, 0, leaves[name].dtype) for name in wanted}
        if not (gradients := {name: gradients[name] for name in returned if name in gradients}):
            cancelling = list(self._stops.cancelling)
            cause = f"; it cancels in {cancelling}. If that had a `detach`, {_KEEP_DETACH}" if cancelling else ""
            output = next(iter(self._parts))
            raise ModelError(f"no trainable weight affects the output {output!r} in a way that has a gradient{cause}")
        self._warn_of_unreached(gradients)
        return gradients


def _with_prefix(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}


def _result(results: Mapping[str, Any], conventions: Mapping[str, Convention]) -> BatchResult:
    loss = float(results["loss"])
    counts = math.isfinite(loss) or SKIPPED not in results
    return BatchResult(loss, float(results["weight"]) if counts else 0.0, _with_prefix(_OUTPUT, results), conventions)
