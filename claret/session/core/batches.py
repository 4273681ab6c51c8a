"""Cuts inputs into batches, and joins the outputs again."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from claret.errors import InputError
from claret.geometry import Array
from claret.session.core.arrays import Inputs, Interface, Outputs, as_tensor, by_name


def predict(run: Callable[[Inputs], Outputs], model: Interface, inputs: Inputs, batch_size: int) -> Outputs:
    arrays = {spec.name: as_tensor(spec, x) for spec, x in by_name(model, inputs).items() if x is not None}
    if len(counts := {len(x) for x in arrays.values() if x.ndim}) != 1:
        raise InputError(f"the inputs must have one number of samples, but have {sorted(counts) or 'no axis for them'}")
    count = counts.pop()

    def run_batch(start: int) -> Outputs:
        outputs = run(rows_of(arrays, slice(start, start + batch_size)))
        size = min(batch_size, count - start)
        if odd := [name for name, x in outputs.items() if x is None or not np.ndim(x) or len(x) != size]:
            raise InputError(
                f"the output {odd[0]!r} has no row for each sample, so its batches cannot be joined; use `run`"
            )
        return outputs

    return join_outputs(map(run_batch, range(0, count, batch_size))) if count > batch_size else run(arrays)


def join_outputs(parts: Iterable[Outputs]) -> Outputs:
    first, *others = parts
    return {name: _concatenate([part[name] for part in (first, *others)]) for name in first} if others else first


def rows_of(inputs: Mapping[str, Array], rows: slice | Array) -> dict[str, Array]:
    return {name: x[rows] if x.ndim else x for name, x in inputs.items()}


def _concatenate(values: list[Any]) -> Any:
    if isinstance(values[0], list):  # such as a map for each sample
        return [item for value in values for item in value]
    return np.concatenate([np.atleast_1d(value) for value in values])
