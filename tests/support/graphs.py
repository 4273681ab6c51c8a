"""Runs IR graphs on numpy and on each back end."""

import dataclasses
from unittest import mock

import numpy as np
import pytest

from claret.cl_kernels import backends
from claret.runtime import ir
from claret.runtime.compiler import pipeline
from claret.runtime.execution.engine import Engine
from claret.runtime.execution.workspace import Workspace
from claret.runtime.opencl import devices
from claret.runtime.opencl.allocator import Allocator
from claret.runtime.opencl.programs import ProgramCache
from claret.runtime.opencl.runtime import Runtime
from claret.runtime.opencl.targets import target_of

BACKENDS = ["cpu", "gpu"]


def open_engine(backend, fallback=False, tuned=lambda _: None, simulate=None, **target):
    """`backend` None is numpy. Keywords override what the device can do. Intrinsics are used without a self-test."""
    if backend is None:
        return Engine(Workspace(None))
    device = devices.choose("opencl")
    described = dataclasses.replace(target_of(device), **target)
    return Engine(
        Workspace(Runtime(device, backends.create(described, backend, tuned, lambda _: "", simulate))), fallback
    )


def run(engine, build, arrays, backward=False, invariant=(), precision="float32"):
    """The results of `build` and, with `backward`, the gradients of `projection` by each float input.

    The inputs whose positions are in `invariant` are held as state, as weights are.
    """
    named = {f"x{at}": array for at, array in enumerate(arrays)}
    held = {f"x{at}": arrays[at] for at in invariant}
    engine.store.assign(held)

    @ir.originating(ir.Origin("case", "Case"))
    def trace(_):
        leaves = [(ir.state if name in held else ir.placeholder)(name, x.shape, x.dtype) for name, x in named.items()]
        results = as_list(build(*leaves))
        if backward:
            floats = [leaf for leaf in leaves if leaf.dtype.kind == "f"]
            terms = [ir.total(y * ir.constant(weights_for(y), y.dtype)) for y in results if y.dtype.kind == "f"]
            found = pipeline.differentiate(sum(ir.cast(term, terms[0].dtype) for term in terms), floats, precision)
            results += [g or ir.full(x.shape, 0, x.dtype) for g, x in zip(found, floats, strict=True)]
        return ir.Graph({str(at): result for at, result in enumerate(results)}, precision=precision)

    inputs = {name: array for name, array in named.items() if name not in held}
    return list(engine.run((build, backward, invariant, precision), trace, inputs).values())


def run_once(backend, build, arrays, backward=False, invariant=(), precision="float32", **target):
    engine = open_engine(backend, **target)
    try:
        return run(engine, build, arrays, backward, invariant, precision)
    finally:
        engine.close()


class PlannedError(Exception):
    """Ends a run once its launches are known."""


def launches_of(call):
    """Those of the first plan that the call makes. None is compiled."""

    def stop(_, __, launches):
        raise PlannedError(list(launches))

    with mock.patch.object(ProgramCache, "build", stop), pytest.raises(PlannedError) as stopped:
        call()
    return stopped.value.args[0]


def planned(engine, *arguments, **options):
    return launches_of(lambda: run(engine, *arguments, **options))


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def weights_for(result):
    """Fixed weights that turn a result into one number, so that every element has a gradient of its own."""
    return np.random.default_rng(7).uniform(0.5, 1.5, result.shape).astype(np.float32)


def projection(results):
    return sum((result * weights_for(result)).sum() for result in results if result.dtype.kind == "f")


def widened(arrays):
    return [array.astype(np.float64) if array.dtype == np.float32 else array for array in arrays]


def assert_same(got, want, tolerance=1e-5, floor=1e-7):
    """Floats agree to a share of the largest finite value, and everything else exactly."""
    assert len(got) == len(want)
    for number, (mine, theirs) in enumerate(zip(got, want, strict=True)):
        assert mine.shape == theirs.shape, f"result {number}"
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(mine, theirs, 0, tolerance * scale + floor, err_msg=f"result {number}")
        else:
            np.testing.assert_array_equal(mine, theirs, strict=True, err_msg=f"result {number}")


def poisoned_allocate(allocator, nbytes, allocate=Allocator.allocate):
    buffer = allocate(allocator, nbytes)
    with allocator.map_buffer(buffer, np.dtype(np.uint8), buffer.nbytes, write=True) as mapping:
        mapping.fill(0xFF)
    return buffer
