import dataclasses
import mmap
from pathlib import Path

import numpy as np
import pytest

import claret
from claret.cl_kernels.codegen.view import Storage
from claret.geometry import FLOAT32
from claret.runtime.compiler.memory import assign_slots
from claret.runtime.execution import engine
from claret.runtime.execution.self_tests import backend_for
from claret.runtime.opencl import devices
from claret.runtime.opencl.allocator import Buffer
from claret.runtime.opencl.runtime import Runtime
from tests.support.models import mlp, model, normal


def allocator_with(**limits):
    device = dataclasses.replace(devices.choose("opencl"), **limits)
    return Runtime(device, backend_for(device, None)).allocator


def test_a_freed_buffer_is_reused_and_counted():
    allocator = allocator_with()
    first, second = allocator.allocate(4096), allocator.allocate(1024)
    assert allocator.use == claret.MemoryUse(live=5120, peak=5120, pooled=0)
    allocator.free(first)
    assert allocator.use == claret.MemoryUse(live=1024, peak=5120, pooled=4096)
    assert allocator.allocate(4000) is first
    assert allocator.allocate(1024) is not second
    allocator.close()
    assert allocator.use == claret.MemoryUse(live=0, peak=6144, pooled=0)


def test_what_is_mapped_for_writing_can_be_read_back():
    allocator, values = allocator_with(), normal(100)
    buffer = allocator.allocate(values.nbytes)
    with allocator.map_buffer(buffer, FLOAT32, 100, write=True) as mapping:
        mapping[:] = values
    with allocator.map_buffer(buffer, FLOAT32, 100) as mapping:
        np.testing.assert_array_equal(mapping, values)


def test_the_pool_gives_way_before_memory_runs_out():
    allocator = allocator_with(memory=10_000, largest_buffer=8192)
    allocator.free(allocator.allocate(6144))
    allocator.allocate(8192)
    assert allocator.use.pooled == 0
    with pytest.raises(claret.DeviceError, match="out of memory"):
        allocator.allocate(4096)
    with pytest.raises(claret.DeviceError, match="9,000 bytes"):
        allocator.allocate(9000)


def test_tensors_that_live_at_once_never_share_a_slot():
    random = np.random.default_rng(0)
    storages = [Storage(FLOAT32, int(size)) for size in random.integers(0, 5000, 200)]
    uses = [[storages[at], *(storages[max(0, at - back)] for back in random.integers(1, 9, 2))] for at in range(200)]
    slots, sizes = assign_slots(uses)
    lives = {s: [at for at, use in enumerate(uses) if s in use] for s in storages}
    for step in range(200):
        alive = [slots[s] for s in storages if lives[s][0] <= step <= lives[s][-1]]
        assert len(alive) == len(set(alive))
    assert all(storage.nbytes <= sizes[slots[storage]] for storage in storages)
    assert len(sizes) < 30


def test_steps_allocate_nothing_and_close_releases_everything():
    session = claret.TrainSession(mlp(), device="opencl")
    session.step(normal(4, 5), [0, 1, 2, 0])
    settled = session.memory()
    for _ in range(5):
        session.step(normal(4, 5), [0, 1, 2, 0])
    assert session.memory() == settled
    assert settled.live > 0
    session.close()
    session.close()
    assert session.memory() == claret.MemoryUse(live=0, peak=settled.peak, pooled=0)
    with pytest.raises(claret.ClaretError, match="closed"):
        session.run(normal(4, 5))


def test_plans_share_packed_weights_and_old_plans_are_dropped(monkeypatch):
    monkeypatch.setattr(engine, "MOST_PLANS", 3)
    proto = model("(float[N, 512] x) => (float[N, 512] y) { y = MatMul(x, w) }", w=(512, 512))
    with claret.Session(proto, device="opencl") as session:
        weight = session.weights()["w"]
        for batch in [*range(2, 12), 2]:
            x = normal(batch, 512)
            np.testing.assert_allclose(session.run(x)["y"], x @ weight, atol=1e-4)
        assert session.memory().peak < 2.2 * weight.nbytes


def test_a_cpu_reads_a_weight_where_it_was_loaded_and_training_leaves_that_alone():
    text = "(int64[N] ids) => (float[N, 64] y) { y = Gather(table, ids) }"
    loaded, ids = claret.load(model(text, table=(1024, 64))), np.int64([3, 1000])
    want = loaded.values("table")[ids]
    with claret.TrainSession(loaded, claret.losses.MSE(), device="opencl") as session:
        np.testing.assert_array_equal(session.run(ids)["y"], want)
        (buffer,) = session._core.engine.store.slots["table"].held
        assert buffer.is_borrowed == (session.device.type == "cpu")
        session.step(ids, 0 * want)
        assert (session.run(ids)["y"] != want).all()
    np.testing.assert_array_equal(loaded.values("table")[ids], want)


def test_a_part_of_a_cpu_touches_its_buffers_first(simulate, monkeypatch):
    """A page lands on the NUMA node whose thread touches it first, so the host must not be that thread."""
    import pyopencl

    filled, fill = [], pyopencl.enqueue_fill_buffer
    monkeypatch.setattr(pyopencl, "enqueue_fill_buffer", lambda *given: filled.append(given[-1]) or fill(*given))
    simulate(is_part=True)
    proto = model("(float[N, 200] x) => (float[N, 300] y) { y = MatMul(x, w) }", w=(200, 300))
    with claret.Session(proto, "opencl") as session:
        session.run(normal(3, 200))
        assert sum(filled) >= session.memory().live > 200 * 300 * 4


def test_a_lasting_tensor_leaves_a_wide_temporary_its_buffer():
    layers = [[Storage(FLOAT32, size) for size in (40_000, 10_000)] for _ in range(6)]
    forward = [[storage] for layer in layers for storage in layer]
    _, sizes = assign_slots([*forward, [kept for _, kept in layers]])
    assert sum(sizes) == 4 * (40_000 + 6 * 10_000)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="it reads Linux's count of resident pages")
def test_room_to_grow_takes_no_memory():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    if not devices.choose("opencl").is_coherent:
        pytest.skip("only a CPU's buffers are the host's memory")
    allocator, size, count = allocator_with(), 2**21 + 2**17, 40
    before = resident()
    buffers = [allocator.allocate_in_place_of(Buffer(None, 0), size) for _ in range(count)]
    for buffer in buffers:
        buffer.memory[:] = 1
    assert resident() - before < 1.1 * size * count
