"""The choices that `fit` makes for a network whose exporter folded its BatchNorms."""

import numpy as np
import onnx
import pytest

import claret
from claret import TrainSession, callbacks, optim
from tests.support.models import assert_weights_equal, folded_cnn, normal, on_numpy_and_opencl, serve

X = normal(17, 3, 2, 2) * 2 + 1
LABELS = np.arange(17) % 3
DEEP = folded_cnn(7, 2)


def has_norms(session):
    return any(".bn." in name for name in session.trainable)


@on_numpy_and_opencl
def test_fit_trains_as_with_the_explicit_arguments(device):
    chosen = TrainSession(DEEP, device=device)
    explicit = TrainSession(DEEP, optimizer=optim.Adam(3e-4), restore_batch_norm=True, device=device)
    assert chosen.fit(X[:8], LABELS[:8], 2) == explicit.fit(X[:8], LABELS[:8], 2)
    assert_weights_equal(chosen.weights(), explicit.weights())
    exported = onnx.load_from_string(chosen.export())
    assert exported.graph.node == DEEP.graph.node
    np.testing.assert_allclose(serve(exported, {"r0": X})[0], chosen.run(X)["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "batch_size", "is_restored", "rate"),
    [
        ({"optimizer": optim.Adam(1e-3)}, 8, True, 1e-3),
        ({"restore_batch_norm": False}, 8, False, 1e-4),
        ({"restore_batch_norm": True}, 4, True, 3e-4),
        ({}, 4, False, 1e-4),
        ({"trainable": "fc.*"}, 8, False, 1e-3),
        ({"lora": claret.LoRA("conv*", 2)}, 8, False, 1e-3),
    ],
)
def test_an_argument_wins(options, batch_size, is_restored, rate):
    session = TrainSession(DEEP, device="cpu", **options)
    session.fit(X, LABELS, 1, batch_size)
    assert (has_norms(session), session.optimizer.lr) == (is_restored, rate)


def test_a_step_chooses_nothing_and_a_later_fit_does():
    session = TrainSession(DEEP, device="cpu")
    session.step(X, LABELS)
    assert (has_norms(session), session.optimizer.lr) == (False, 1e-3)
    session.optimizer.lr = 1e-5
    session.fit(X, LABELS, 1)
    assert (has_norms(session), session.optimizer.lr) == (True, 1e-5)


@pytest.mark.parametrize(("size", "is_restored"), [(8, True), (4, False)])
def test_an_iterator_shows_its_batch_size_and_loses_no_batch(size, is_restored):
    session = TrainSession(DEEP, device="cpu")
    seen = []
    session.register_hook("fc.bias", seen.append)
    session.fit(iter([(X[:size], LABELS[:size])] * 3), epochs=1)
    assert (has_norms(session), len(seen)) == (is_restored, 3)


def test_the_members_of_a_group_keep_running_one_network():
    group = claret.Group("cpu")
    trainer = TrainSession(DEEP, group=group)
    server = claret.Session(DEEP, group=group)
    trainer.fit(X, LABELS, 1)
    np.testing.assert_array_equal(server.run(X)["y"], trainer.run(X)["y"])


def test_checkpoints_from_before_and_inside_a_run_go_on_to_the_same_bits(tmp_path):
    session = TrainSession(DEEP, device="cpu")
    before = session.save()
    session.fit(X, LABELS, 2, 8, callbacks=[callbacks.Checkpoint(tmp_path / "{epoch}.claret")])
    for source in before, tmp_path / "1.claret":
        resumed = TrainSession.load(source, "cpu")
        resumed.fit(X, LABELS, 2, 8)
        assert_weights_equal(resumed.weights(), session.weights())
