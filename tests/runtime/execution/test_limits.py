"""Devices that are smaller, or otherwise unlike the one at hand."""

import re

import numpy as np
import pytest

import claret
from claret.runtime.execution.self_tests import backend_for
from claret.runtime.opencl import devices
from claret.runtime.opencl.programs import ProgramCache
from claret.runtime.opencl.runtime import Runtime
from tests.support.models import cnn, model, normal, serve

BATCH = normal(5, 2, 6, 5), [0, 1, 2, 0, 1]


@pytest.fixture
def launches(monkeypatch):
    seen, build = [], ProgramCache.build

    def recording(self, target, some):
        seen.extend(some)
        build(self, target, some)

    monkeypatch.setattr(ProgramCache, "build", recording)
    return seen


def trained_like_numpy(**options):
    session, host = claret.TrainSession(cnn(), kernels="gpu", **options), claret.TrainSession(cnn(), device="cpu")
    for _ in range(2):
        assert session.step(*BATCH) == pytest.approx(host.step(*BATCH), rel=1e-4)
    return session


@pytest.mark.parametrize(("group", "local"), [(1, 16384), (64, 16384), (256, 16384), (256, 2048)])
def test_kernels_keep_to_the_limits(simulate, launches, group, local):
    simulate(largest_group=group, local_memory=local)
    runtime = trained_like_numpy(fallback=False)._core.engine.runtime
    assert group // 2 <= max(launch.group_size for launch in launches) <= group
    for launch in launches:
        kernel = runtime.programs.kernel(runtime.programs.key(runtime.backend, launch), launch.name)
        used = kernel.get_work_group_info(
            runtime._cl.kernel_work_group_info.LOCAL_MEM_SIZE, devices.handle_of(runtime.device)
        )
        assert used <= local


def test_no_kernel_needs_doubles(launches):
    trained_like_numpy()
    code = re.sub(
        r"//.*",
        "",
        backend_for(devices.choose("opencl"), "gpu").preamble + "".join(launch.source for launch in launches),
    )
    assert re.findall(r"\bdouble|(?<![\w.])\d+\.\d*(?:e-?\d+)?(?![\dfe])", code) == []


def test_without_local_memory_products_go_to_numpy(simulate):
    simulate(local_memory=0)
    reasons = {record.op: record.reason for record in trained_like_numpy().placement() if record.device == "cpu"}
    assert "local memory" in reasons["Conv"]


def test_a_padded_copy_that_cannot_fit_goes_to_numpy(simulate):
    simulate(largest_buffer=2048)
    proto = model(
        "(float[1, 2, 9, 9] x) => (float[1, 1, 19, 19] y) { y = Conv<pads = [6, 6, 6, 6]>(x, w) }", w=(1, 2, 3, 3)
    )
    session, x = claret.Session(proto), normal(1, 2, 9, 9)
    np.testing.assert_allclose(session.run(x)["y"], serve(proto, {"x": x})[0], atol=1e-5)
    assert "padded input" in session.placement()[0].reason


def test_a_kernel_that_allows_only_small_groups_is_planned_again(monkeypatch):
    monkeypatch.setattr(Runtime, "_largest_group_of", lambda *_: 100)
    assert trained_like_numpy(fallback=False)._core.engine.runtime.backend.group_size == 64


def test_a_discrete_device_gets_each_batch_during_the_step_before(simulate):
    x, labels = normal(96, 2, 6, 5), np.arange(96) % 3
    expected = claret.TrainSession(cnn(), device="opencl").fit(x, labels, epochs=2)
    simulate(discrete=True)
    session = claret.TrainSession(cnn(), device="opencl")
    uploader, early = session._core.engine.runtime.uploader, []
    write = uploader.write
    uploader.write = lambda queue, buffer, array: (
        early.append(id(array) in uploader._early) or write(queue, buffer, array)
    )
    assert session.fit(x, labels, epochs=2) == expected
    assert sum(early) == 4
    session.close()
    assert session.memory().live == 0
