"""Tidies a graph for export. Inputs, outputs, trainable weights and results stay as they are."""

import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import Any

import onnx_ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from onnxscript.rewriter import RewriteRuleSet
from onnxscript.rewriter.rules import common as rules

from claret.errors import ModelError
from claret.runtime.model.model import Model, ModelSource, load
from claret.runtime.model.transforms import batch_norm
from claret.runtime.model.weights import Role
from claret.session.serving import rewrites

_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_HIDDEN = "claret.quantized"
_MOST_ROUNDS = 4


def optimize(
    model: ModelSource, fold_batch_norm: bool = False, fuse_activations: bool = False
) -> tuple[Model, dict[str, int]]:
    """Tidy a graph, as `claret convert` does.

    Args:
        model: As for `Session`.
        fold_batch_norm: Folds BatchNorm into the layer before it, which ends its training.
        fuse_activations: Writes onnxruntime's FusedGemm, which other runtimes may lack.

    Returns:
        The new model, and how often each change was made.

    Example:
        >>> tidy, changes = claret.optimize("model.onnx")
    """
    tidy, changes = _tidy(load(model), fuse_activations and not fold_batch_norm)
    if fold_batch_norm:
        before = _count_batch_norms(tidy)
        tidy = batch_norm.fold_batch_norm(tidy, keep=_near_quantizers(tidy))
        changes["BatchNorm nodes folded into a Conv or Gemm"] = before - _count_batch_norms(tidy)
        if fuse_activations:  # only now does an activation follow its Gemm
            tidy, more = _tidy(tidy, fuse_activations)
            changes += more
    return tidy, dict(+changes)


def _near_quantizers(model: Model) -> set[str]:
    """The outputs of the nodes that follow a quantizer, and the inputs of those that feed one."""
    producers = model.structure.producers
    uses = model.structure.uses
    quantizers = [op for op in model.structure.ops if op.op_type in _QUANTIZING]
    after = {name for op in quantizers for reader, _ in uses[op.outputs[0]] for name in reader.outputs}
    return after | {name for op in quantizers if op.inputs[0] in producers for name in producers[op.inputs[0]].inputs}


def _count_batch_norms(model: Model) -> int:
    return sum(op.op_type == "BatchNormalization" for op in model.structure.ops)


def _tidy(loaded: Model, fuse_activations: bool) -> tuple[Model, Counter[str]]:
    changes = Counter[str]()
    learning = {name for name, weight in loaded.weights.items() if weight.role in (Role.PARAMETER, Role.STATISTIC)}
    steps: dict[str, Callable[[Any], int]] = {
        "Dropout nodes removed": _rule_step(rewrites.DROPOUT),
        "identity nodes removed": _pass_step(passes.IdentityEliminationPass()),
        "dead nodes removed": _pass_step(passes.RemoveUnusedNodesPass()),
        "nodes folded into constants": lambda graph: _fold(graph, learning),
        "constants shared": lambda graph: _share_constants(graph, learning),
        "Squeeze + Unsqueeze pairs removed": _rule_step(rewrites.SQUEEZE_UNSQUEEZE),
        "Unsqueeze + Reshape made one Reshape": _rule_step(rewrites.UNSQUEEZE_RESHAPE),
        "Reshape-Gather-Reshape made one Gather": _rule_step(rewrites.RESHAPE_GATHER_RESHAPE),
        "MatMul + bias made one Gemm": _rule_step(
            [rules.transpose_b_matmul_add_to_gemm_rule, rules.matmul_add_to_gemm_rule], _has_no_bias
        ),
    }
    if fuse_activations:
        steps["MatMul + activation made one FusedGemm"] = _rule_step(rewrites.MATMUL_ACTIVATION)
    try:
        with _quiet():
            graph = onnx_ir.from_proto(loaded.to_proto())
            passes.TopologicalSortPass()(graph)
            passes.ShapeInferencePass(check_type=False, strict_mode=False)(graph)
            with _hide(graph, _is_quantized):
                for _ in range(_MOST_ROUNDS):
                    changes += (made := Counter({name: step(graph) for name, step in steps.items()}))
                    if not made.total():
                        break
            changes["nodes named"] = _name_nodes(graph, sum(not op.proto.name for op in loaded.structure.ops))
            proto = onnx_ir.to_proto(graph)
    except Exception as error:  # the libraries raise all kinds
        raise ModelError(
            f"the graph could not be optimized ({error}); convert it as it is, with --no-optimize"
        ) from error
    for kept in "input", "output":  # as they were declared, not as they were inferred
        declared = {value.name: value for value in getattr(loaded.skeleton.graph, kept)}
        for value in getattr(proto.graph, kept):
            value.CopyFrom(declared.get(value.name, value))
    del proto.graph.value_info[:]
    proto.ir_version = max(proto.ir_version, 4) if changes.total() > changes["nodes named"] else proto.ir_version
    return load(proto), changes


def _nodes(graph: Any) -> list[Any]:
    return list(graph.graph.all_nodes())


def _pass_step(step: Callable[[Any], object], counted: Callable[[Any], bool] = lambda _: True) -> Callable[[Any], int]:
    def run(graph: Any) -> int:
        before = [node for node in _nodes(graph) if counted(node)]
        step(graph)
        return len(set(before) - set(_nodes(graph)))

    return run


def _rule_step(chosen: list[Any], spared: Callable[[Any], bool] = lambda _: False) -> Callable[[Any], int]:
    def run(graph: Any) -> int:
        with _hide(graph, spared):
            return int(RewriteRuleSet(chosen).apply_to_model(graph))

    return run


def _fold(graph: Any, learning: Container[str]) -> int:
    def may_fold(node: Any) -> bool | None:
        return False if any(x is not None and x.name in learning for x in node.inputs) else None

    return _pass_step(
        lambda _: optimizer.fold_constants(graph, should_fold=may_fold), lambda node: node.op_type != "Constant"
    )(graph)


def _share_constants(graph: Any, learning: Container[str]) -> int:
    """Weights that are equal now must stay apart, to train apart."""
    first = dict[object, Any]()
    count = 0
    constants = (node.outputs[0] for node in graph.graph if node.op_type == "Constant" and "value" in node.attributes)
    for value in [*graph.graph.initializers.values(), *constants]:
        tensor = onnx_ir.convenience.get_const_tensor(value)
        is_own = value.name in learning or value.is_graph_input() or value.is_graph_output()
        if tensor is not None and tensor.dtype != onnx_ir.DataType.STRING and value.uses() and not is_own:
            kept = first.setdefault((tensor.dtype, tuple(tensor.shape), tensor.tobytes()), value)
            if kept is not value:
                onnx_ir.convenience.replace_all_uses_with(value, kept)
                count += 1
    passes.RemoveUnusedNodesPass()(graph)
    return count


def _is_quantized(node: Any) -> bool:
    before = (x.producer() for x in node.inputs if x is not None)
    return any(x is not None and x.op_type in _QUANTIZING for x in (node, *before, *node.successors()))


def _has_no_bias(node: Any) -> bool:
    """Gemm broadcasts only a small addend, and only floats have a Gemm in every runtime."""
    addend = node.inputs[1] if node.op_type == "Add" else None
    is_vector = addend is not None and addend.shape is not None and len(addend.shape) == 1
    return node.op_type == "Add" and not (
        is_vector
        and node.outputs[0].dtype
        and node.outputs[0].dtype.is_floating_point()
        and node.inputs[0].shape == node.outputs[0].shape
    )


@contextlib.contextmanager
def _hide(graph: Any, chosen: Callable[[Any], bool]) -> Iterator[None]:
    """No rule or pass knows an op of another domain."""
    hidden = [node for node in _nodes(graph) if not node.domain and chosen(node)]
    had_import = _HIDDEN in graph.opset_imports
    graph.opset_imports[_HIDDEN] = 1
    for node in hidden:
        node.domain = _HIDDEN
    yield
    for node in hidden:
        node.domain = ""
    if not had_import:
        graph.opset_imports.pop(_HIDDEN, None)


def _name_nodes(graph: Any, unnamed: int) -> int:
    taken = {node.name for node in _nodes(graph)}
    numbers = itertools.count()
    for node in _nodes(graph):
        if not node.name or node.name.startswith(f"node_{node.op_type}_"):  # onnx_ir's own names are longer
            node.name = next(name for number in numbers if (name := f"n{number}") not in taken)
    passes.NameFixPass()(graph)
    return unnamed


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("onnx_ir", "onnxscript")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
