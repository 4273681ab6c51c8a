"""Finds tied weights that an exporter stored twice, such as an embedding and the transposed head, and ties them again.

While they train, a node makes the copy from the original. An export stores the copy again, as the file did.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from claret.geometry import Array
from claret.runtime.model import value_patterns as patterns
from claret.runtime.model.cutting import keep_only
from claret.runtime.model.merged import add_copy
from claret.runtime.model.model import Model
from claret.runtime.model.payloads import used_by
from claret.runtime.model.roles import is_from_pytorch, is_generated
from claret.runtime.model.torch_record import TorchRecord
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
    skeleton, copies = model.draft().skeleton, {tie.copy for tie in ties}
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


def with_copies(ties: Sequence[Tie], values: Mapping[str, Array]) -> dict[str, Array]:
    return {**values, **{tie.copy: tie.oriented(values[tie.original]) for tie in ties if tie.original in values}}


def untied(model: Model) -> Model:
    """The model with its copies stored again."""
    if not (ties := ties_in(model)):
        return model
    draft, copies = model.draft(), {tie.copy for tie in ties}
    keep_only(draft.skeleton.graph.node, lambda node: copies.isdisjoint(node.output))
    for tie in ties:
        values = tie.oriented(patterns.stored_values(model.structure.stored[tie.original]))
        add_copy(draft.skeleton, numpy_helper.from_array(values), tie.copy)
    return draft.rebuilt()
