"""Finds tied weights that an exporter stored twice, such as an embedding and the transposed head, and ties them again.

While they train, a node makes the copy from the original. An export stores the copy again, as the file did.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import helper

from claret.geometry import Array
from claret.runtime.model.analysis import value_patterns as patterns
from claret.runtime.model.analysis.roles import is_from_pytorch, is_generated
from claret.runtime.model.analysis.torch_record import TorchRecord
from claret.runtime.model.cutting import keep_only
from claret.runtime.model.model import Model
from claret.runtime.model.payloads import Fetched, copied, used_by
from claret.runtime.model.transforms.merged import add_copy
from claret.runtime.model.weights import Role, final_uses, uses_by_name

_MARK = "claret: a tied weight"  # on the node that makes a copy, so that a checkpoint keeps its ties
_MOST_ALIKE = 8  # equal matrices to compare with, which keeps the search linear where layers are clones


@dataclass(frozen=True)
class Tie:
    original: str
    copy: str
    is_transposed: bool
    is_guess: bool = False

    @property
    def names(self) -> tuple[str, str]:
        return self.original, self.copy

    def oriented(self, values: Array) -> Array:
        """The copy's values from the original's, or the other way round."""
        return np.array(values.T if self.is_transposed else values, order="C")


def find_ties(model: Model) -> list[Tie]:
    """Matrices that are equal to the bit, and not plain zeros or ones, are not so by chance."""
    record, uses = TorchRecord(model.skeleton.graph), uses_by_name(model.structure)
    initializers = {tensor.name for tensor in model.skeleton.graph.initializer} - {x.name for x in model.outputs}
    matrices = {
        name: patterns.stored_values(model.structure.stored[name])
        for name, weight in model.weights.items()
        if name in initializers and weight.role is Role.PARAMETER and len(weight.shape) == 2
    }

    def tie_of(original: str, copy: str) -> Tie | None:
        is_transposed = not np.array_equal(matrices[original], matrices[copy])
        if is_transposed and not np.array_equal(matrices[original].T, matrices[copy]):
            return None
        if record.sources(original) and record.sources(copy):
            return Tie(original, copy, is_transposed) if record.sources(original) == record.sources(copy) else None
        if patterns.is_uniform(patterns.sample_of(matrices[copy])) or min(matrices[copy].shape) < 2:
            return None
        if is_from_pytorch(model.skeleton):  # where a tied parameter has one name, and what is folded from it has none
            is_likely = is_generated(copy) and (is_transposed or not is_generated(original))
        else:
            readers = final_uses(original, uses) + final_uses(copy, uses)
            is_likely = {"Gather"} < {op.op_type for op, _ in readers}  # an embedding and a head
        return Tie(original, copy, is_transposed, is_guess=True) if is_likely else None

    ties, originals = [], defaultdict[object, list[str]](list)
    for name in sorted(matrices, key=is_generated):
        values = matrices[name]
        # The same for a matrix and its transpose.
        alike = originals[values.dtype, values.size, values.diagonal()[:64].tobytes()]
        if tie := next(filter(None, (tie_of(original, name) for original in alike[:_MOST_ALIKE])), None):
            ties.append(tie)
        else:
            alike.append(name)
    return ties


def tied(model: Model, ties: Sequence[Tie]) -> Model:
    if not ties:
        return model
    skeleton, copies = copied(model.skeleton), {tie.copy for tie in ties}
    keep_only(skeleton.graph.initializer, lambda tensor: tensor.name not in copies)
    keep_only(skeleton.graph.input, lambda value: value.name not in copies)
    for tie in ties:
        op_type = "Transpose" if tie.is_transposed else "Identity"
        skeleton.graph.node.insert(0, helper.make_node(op_type, [tie.original], [tie.copy], doc_string=_MARK))
    return Model(skeleton, used_by(skeleton, model.payloads))


def ties_in(model: Model) -> list[Tie]:
    """Those that `tied` has made."""
    made = (op for op in model.structure.ops if op.proto.doc_string == _MARK and op.inputs[0] in model.weights)
    return [Tie(op.inputs[0], op.outputs[0], op.op_type == "Transpose") for op in made]


def with_copies(ties: Sequence[Tie], values: Fetched) -> Fetched:
    return values | _copies([tie for tie in ties if tie.original in values], values.__getitem__)


def untied(model: Model) -> Model:
    """The model with its copies stored again."""
    if not (ties := ties_in(model)):
        return model
    skeleton, copies = copied(model.skeleton), _copies(ties, model.values)
    keep_only(skeleton.graph.node, lambda node: not any(name in copies for name in node.output))
    for tie in ties:
        add_copy(skeleton, model.weights[tie.original].tensor, tie.copy)
    return Model(skeleton, model.payloads).with_weights(copies)


def _copies(ties: Sequence[Tie], values_of: Callable[[str], Array]) -> Fetched:
    by_copy = {tie.copy: tie for tie in ties}
    return Fetched.by(lambda name: by_copy[name].oriented(values_of(by_copy[name].original)), by_copy)
