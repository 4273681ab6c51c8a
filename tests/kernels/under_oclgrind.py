"""Runs the GPU back end in Oclgrind, which reports to standard error: python -m tests.kernels.under_oclgrind WORK

Every tensor gets a buffer of its own, of its exact size and filled with NaN, since Oclgrind sees only buffers.
"""

import math
import sys

import claret
from claret.cl_kernels.codegen import source
from claret.cl_kernels.common import winograd
from claret.runtime import ir
from claret.runtime.compiler import planning
from claret.runtime.opencl import allocator, devices
from claret.symbolic import hint
from tests.kernels.cases import CASES
from tests.kernels.test_attention_on_units import inputs as attention_inputs
from tests.kernels.test_attention_on_units import masked
from tests.kernels.test_quantized_prompts import ggml_layer, onnx_layer
from tests.support import decoding, graphs
from tests.support.models import cnn, normal
from tests.support.quantized import rounding_exactly

LARGEST_INPUT = 4000  # the simulator is about a thousand times slower than a CPU


def own_slots(uses):
    storages = list(dict.fromkeys(storage for use in uses for storage in use))
    return {storage: at for at, storage in enumerate(storages)}, [hint(storage.nbytes) for storage in storages]


def run_table(share, shares):
    for case in CASES[int(share) :: int(shares)]:
        runs = sorted(case.inputs(), key=lambda arrays: sum(x.size for x in arrays))
        for arrays in [arrays for arrays in runs if sum(x.size for x in arrays) <= LARGEST_INPUT] or runs[:1]:
            print(case.name, flush=True)
            if sum(x.size for x in arrays) > 7 * LARGEST_INPUT:  # a smaller run has the same kernels
                continue
            want = graphs.run_once(None, case.build, graphs.widened(arrays), case.backward)
            graphs.assert_same(
                graphs.run_once("gpu", case.build, arrays, case.backward, case.invariant), want, case.tolerance
            )


def run_winograd(side):
    """At a size for which the cost model would choose the direct method."""
    winograd.tile_side = lambda *_, **__: int(side)
    case = next(case for case in CASES if case.name == "conv-winograd-training")
    arrays = [normal(2, 6, 7, 5), normal(7, 5, 3, 3)]
    want = graphs.run_once(None, case.build, graphs.widened(arrays), backward=True)
    engine = graphs.open_engine("gpu", largest_group=4)  # small tiles, since each of the many products is tiny
    graphs.assert_same(graphs.run(engine, case.build, arrays, backward=True), want, case.tolerance)


def run_special(device):
    def build(a, b):
        return ir.softmax(ir.matmul(ir.transpose(product := ir.matmul(a, b)), product) / 99, [1])

    arrays = [normal(19, 5), normal(5, 24)]
    got = graphs.run_once("gpu", build, arrays, precision="float16", simulate=device)
    graphs.assert_same(got, graphs.run_once(None, build, graphs.widened(arrays)), 3e-3)


def run_decoding(device):
    """Every format with ragged columns, a batch with its norms, and a merged rotation before attention."""

    def attend(query, *others):
        return decoding.one_query([2], [33])(ir.concat([decoding.rms_norm(query), -query], 1), *others)

    for build, arrays in [
        (decoding.projections(decoding.FORMATS, 6), [normal(1, 256)]),
        (decoding.gated_block("Q4_0", 10), [normal(3, 1, 64), normal(3, 1, 64, seed=1)]),
        (attend, [normal(1, 2, 1, 20), normal(1, 2, 35, 20), normal(1, 2, 35, 12), normal(1, 1, 1, 35)]),
    ]:
        want = graphs.run_once(None, build, graphs.widened(arrays))
        graphs.assert_same(graphs.run_once("gpu", build, arrays, simulate=device), want)


def run_attention(device, head):
    arrays = attention_inputs(int(head), 8, queries=5, keys=37)
    arrays = [x[:1] for x in arrays]
    got = graphs.run_once("gpu", masked, arrays, True, precision="float16", simulate=device)
    graphs.assert_same(got, graphs.run_once(None, masked, graphs.widened(arrays), True), 3e-3)


def run_prompt(device, weight):
    layer, k = onnx_layer(4, 16, has_zeros=True) if weight == "ONNX" else ggml_layer(weight)
    rows = rounding_exactly(19, k)
    got = graphs.run_once("gpu", layer, [rows], simulate=device)
    graphs.assert_same(got, graphs.run_once(None, layer, graphs.widened([rows])), 5e-3)


def run_step():
    device, host = claret.TrainSession(cnn(), device="opencl", fallback=False), claret.TrainSession(cnn(), device="cpu")
    for _ in range(2):
        batch = normal(3, 2, 6, 5), [0, 1, 2]
        assert math.isclose(device.step(*batch), host.step(*batch), rel_tol=1e-4)


def run_planted(path, right, wrong):
    read = source.read
    assert right in read(path)
    source.read = lambda name: read(name).replace(right, wrong) if name == path else read(name)
    graphs.run_once("gpu", lambda x: [ir.reduce_sum(x, [1]), -x], [normal(3, 70)])


if __name__ == "__main__":
    simulator = next(device for device in claret.devices() if device.is_simulator)
    devices.choose = lambda request: None if request == "cpu" else simulator
    allocator._size_class = lambda nbytes: max(nbytes, 1)
    allocator.Allocator.allocate = graphs.poisoned_allocate
    planning.assign_slots = own_slots
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
