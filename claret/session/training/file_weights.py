"""Takes weights under a file's names to those of its training form, where ties are made and merges undone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from claret.errors import InputError
from claret.runtime.model.model import Model
from claret.runtime.model.transforms.merged import Merge
from claret.runtime.model.transforms.ties import Tie, ties_in
from claret.runtime.model.weights import Role
from claret.session.core.arrays import as_array


@dataclass(frozen=True)
class FileWeights:
    names: frozenset[str]
    ties: list[Tie]
    separated: dict[str, str]  # for each copy: the weight that it was merged into
    logarithms: dict[str, str]  # for each exponential that the file stored: its parameter

    @classmethod
    def of(cls, file: Model, merges: Sequence[Merge], prepared: Model) -> "FileWeights":
        names = frozenset(name for name, x in file.weights.items() if x.role is not Role.CONSTANT)
        parts = {part.name: merge.name for merge in merges for part in merge.parts if part.name in prepared.weights}
        exponentials = (op for op in prepared.structure.ops if op.op_type == "Exp" and op.outputs[0] in names)
        return cls(names, ties_in(prepared), parts, {op.outputs[0]: op.inputs[0] for op in exponentials})

    def translated(self, given: Mapping[str, ArrayLike]) -> Mapping[str, ArrayLike]:
        if not (self.ties or self.separated or self.logarithms) or not isinstance(given, Mapping):
            return given
        values: dict[str, ArrayLike] = dict(given)
        if values.keys() == self.names:  # as a Session on the file gives them, where one tensor serves every layer
            values |= {copy: values[name] for copy, name in self.separated.items() if name in values}
        for name in self.logarithms.keys() & values.keys():
            values[self.logarithms[name]] = np.log(as_array(values.pop(name), f"the weight {name!r}"))
        for tie in self.ties:
            if tie.copy in values:
                oriented = tie.oriented(as_array(values.pop(tie.copy), f"the weight {tie.copy!r}"))
                if not np.array_equal(values.setdefault(tie.original, oriented), oriented, equal_nan=True):
                    raise InputError(
                        f"the weights {tie.original!r} and {tie.copy!r} are tied, so they must get the same values; "
                        "to change one alone, open the session with tie_weights=False"
                    )
        return values
