"""Finds tied weights that an exporter stored twice, such as an embedding and the transposed head, and ties them again.

While they train, a node makes the copy from the original. An export stores the copy again, as the file did.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import helper

from claret.errors import InputError
from claret.geometry import Array
from claret.runtime.model.analysis import value_patterns as patterns
from claret.runtime.model.analysis.roles import is_from_pytorch, is_generated
from claret.runtime.model.analysis.torch_record import TorchRecord
from claret.runtime.model.declarations import declared_role
from claret.runtime.model.model import Model
from claret.runtime.model.payloads import Fetched
from claret.runtime.model.transforms.editor import Editor
from claret.runtime.model.transforms.transform import Snapshot, Transform
from claret.runtime.model.weights import Role, final_uses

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

    def orient(self, values: Array) -> Array:
        """The copy's values from the original's, or the other way round."""
        return np.array(values.T if self.is_transposed else values, order="C")


class Ties(Transform):
    """Makes these ties, beside those that the model has."""

    def __init__(self, ties: Sequence[Tie]) -> None:
        self._new = ties

    def apply(self, model: Model) -> Model:
        if self._new:
            editor = Editor(model)
            editor.remove_weights(tie.copy for tie in self._new)
            for tie in reversed(self._new):
                op_type = "Transpose" if tie.is_transposed else "Identity"
                editor.add(helper.make_node(op_type, [tie.original], [tie.copy], doc_string=_MARK))
            editor.put_first()
            model = editor.finish(prune=False)
        self._ties = {tie.copy: tie for tie in ties_in(model)}
        return model

    def to_file(self, snapshot: Snapshot) -> Snapshot:
        def store_copies(model: Model) -> Model:
            editor = Editor(model)
            for tie in self._ties.values():
                editor.remove(editor.producers[tie.copy])
                editor.copy_weight(tie.original, tie.copy)
            return editor.finish(prune=False)

        def copy_of(name: str) -> Array:
            tie = self._ties[name]
            return tie.orient(snapshot.values[tie.original])

        return snapshot.edit(store_copies, Fetched.by(copy_of, self._ties)) if self._ties else snapshot

    def from_file(self, weights: dict[str, Array], current: Mapping[str, Array]) -> dict[str, Array]:
        update = {name: values for name, values in weights.items() if name not in self._ties}
        for tie in (tie for tie in self._ties.values() if tie.copy in weights):
            values = tie.orient(weights[tie.copy])
            if not np.array_equal(update.setdefault(tie.original, values), values, equal_nan=True):
                raise InputError(
                    f"the weights {tie.original!r} and {tie.copy!r} are tied, so they must get the same values; "
                    "to change one alone, open the session with tie_weights=False"
                )
        return update


def find_ties(model: Model) -> list[Tie]:
    """Matrices that are equal to the bit, and not plain zeros or ones, are not so by chance."""
    record = TorchRecord(model.skeleton.graph)
    uses = model.structure.uses
    initializers = {tensor.name for tensor in model.skeleton.graph.initializer if not declared_role(tensor)}
    initializers -= {spec.name for spec in model.outputs}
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

    ties = []
    originals = defaultdict[object, list[str]](list)
    for name in sorted(matrices, key=is_generated):
        values = matrices[name]
        # The same for a matrix and its transpose.
        alike = originals[values.dtype, values.size, values.diagonal()[:64].tobytes()]
        if tie := next(filter(None, (tie_of(original, name) for original in alike[:_MOST_ALIKE])), None):
            ties.append(tie)
        else:
            alike.append(name)
    return ties


def ties_in(model: Model) -> list[Tie]:
    """The ties that `Ties` has made."""
    made = (op for op in model.structure.ops if op.proto.doc_string == _MARK and op.inputs[0] in model.weights)
    return [Tie(op.inputs[0], op.outputs[0], op.op_type == "Transpose") for op in made]
