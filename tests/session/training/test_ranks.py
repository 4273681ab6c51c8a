"""Data-parallel training, under mpiexec."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import claret
from tests.support import language
from tests.support.models import folded_cnn, mlp, normal

X = normal(41, 5)
SCRIPT = """
import sys, claret, numpy as np
from mpi4py import MPI
from claret.session.training import distributed as process_group
process_group.BUCKET_BYTES = 64
rank, data = MPI.COMM_WORLD.rank, np.load("data.npz")
model = claret.load("model.onnx")
model = model.with_weights({"fc2.bias": np.ones(3, np.float32)}) if rank else model
session = claret.TrainSession(model, None, claret.optim.SGD(0.1, 0.9), None, None, 2, 0, MPI.COMM_WORLD, device="cpu")
"""


@pytest.fixture
def two_ranks(tmp_path):
    onnx.save(mlp(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=X, labels=X[:, :3].argmax(1))
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable]
    return lambda *more: subprocess.run([*command, *more], cwd=tmp_path, capture_output=True, text=True, timeout=60)


def assert_same_weights(first, second):
    for name, weight in claret.Session(first, "cpu").weights().items():
        np.testing.assert_allclose(claret.Session(second, "cpu").weights()[name], weight, atol=1e-5)


def test_two_ranks_equal_one_process(two_ranks, tmp_path):
    result = two_ranks(
        "-c", SCRIPT + 'session.fit(data["x"], data["labels"], 2, 5); session.export(f"rank{rank}.onnx")'
    )
    assert result.returncode == 0, result.stderr
    alone = claret.TrainSession(mlp(), optimizer=claret.optim.SGD(0.1, 0.9), accumulate=2, device="cpu")
    alone.fit(X, X[:, :3].argmax(1), 2, 5)
    assert_same_weights(alone.export(), tmp_path / "rank0.onnx")
    assert not (tmp_path / "rank1.onnx").exists()


def test_the_command_trains_on_two_ranks_and_prints_once(two_ranks, command, tmp_path):
    line = "train model.onnx --data data.npz --epochs 2 --optimizer sgd --lr 0.1 --output"
    result = two_ranks("-m", "claret", *line.split(), "two.onnx")
    assert (result.returncode, result.stdout.count("epoch 2/2")) == (0, 1), result.stderr
    before_and_after = command(f"{line} one.onnx")[1].splitlines()[-3:]
    assert result.stdout.splitlines()[-3:] == before_and_after
    assert before_and_after[0].startswith("held out")
    assert_same_weights(tmp_path / "one.onnx", tmp_path / "two.onnx")


def test_two_ranks_share_the_scoring_of_a_reference(two_ranks, command, tmp_path):
    language.write_folder(tmp_path / "base", language.fused_decoder())
    rows = [{"prompt": "help " * count, "chosen": "a good film", "rejected": "bad " * count} for count in range(1, 6)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    line = "train base --data rows.jsonl --device cpu --epochs 1 --optimizer sgd --lr 0.1 --trainable * --output"
    result = two_ranks("-m", "claret", *line.split(), "two")
    assert result.returncode == 0, result.stderr
    command(f"{line} one")
    assert_same_weights(tmp_path / "one/model.onnx", tmp_path / "two/model.onnx")


@pytest.mark.parametrize("fault", ["1 / 0", "sys.exit(3)", 'session.step(data["x"], [7] * 41)'])
def test_a_failed_rank_ends_the_job(two_ranks, fault):
    result = two_ranks("-c", SCRIPT + f'if rank: {fault}\nsession.fit(data["x"], data["labels"])')
    assert result.returncode != 0
    assert any(text in result.stderr for text in ("ZeroDivisionError", "rank 1 has ended", "class indices")), (
        result.stderr
    )


def test_the_error_is_printed_even_when_mpiexec_is_slow_to_read_it(two_ranks):
    stall = """
import os, signal, subprocess
if rank:
    subprocess.Popen(["sh", "-c", f"sleep 0.2; kill -CONT {os.getppid()}"])
    os.kill(os.getppid(), signal.SIGSTOP)
    1 / 0
session.fit(data["x"], data["labels"])
"""
    assert "ZeroDivisionError" in two_ranks("-c", SCRIPT + stall).stderr


def test_restored_layers_are_alike_on_all_ranks_and_start_from_all_their_samples(two_ranks, tmp_path):
    onnx.save(folded_cnn(), tmp_path / "folded.onnx")
    np.save(tmp_path / "x.npy", x := normal(32, 3, 6, 6) + np.arange(32, dtype=np.float32)[:, None, None, None] / 8)
    script = """
import claret, numpy as np
from mpi4py import MPI
x, labels = np.load("x.npy"), np.arange(32) % 3
session = claret.TrainSession("folded.onnx", restore_batch_norm=True, comm=MPI.COMM_WORLD, device="cpu")
session.fit(x, labels, 0, 8)
session.save("start.claret")
session.fit(x, labels, 2, 8)
session.model.save(f"rank{MPI.COMM_WORLD.rank}.onnx")
"""
    result = two_ranks("-c", script)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "rank0.onnx").read_bytes() == (tmp_path / "rank1.onnx").read_bytes()
    alone = claret.TrainSession(folded_cnn(), restore_batch_norm=True, device="cpu")
    alone.fit(x, np.arange(32) % 3, 0, 32)
    assert_same_weights(alone.save(), tmp_path / "start.claret")


@pytest.mark.parametrize("wrap", ["list", "iter"])
def test_unequal_shards_are_an_error_on_every_rank(two_ranks, wrap):
    script = f"""
batches = [(data["x"][:4], data["labels"][:4])] * (3 + rank)
try:
    session.fit({wrap}(batches), epochs=1, shard=False)
except claret.InputError as error:
    print(error)
"""
    result = two_ranks("-c", SCRIPT + script)
    assert (result.returncode, result.stdout.count("every rank needs the same number of batches")) == (0, 2)


@pytest.mark.parametrize(("sizes", "is_restored"), [((8, 8), True), ((8, 4), False)])
def test_all_ranks_make_one_choice_about_batch_norm(two_ranks, tmp_path, sizes, is_restored):
    onnx.save(folded_cnn(7, 2), tmp_path / "folded.onnx")
    script = f"""
import claret, numpy as np
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank
session = claret.TrainSession("folded.onnx", comm=MPI.COMM_WORLD, device="cpu")
x = np.random.default_rng(rank).normal(size=({sizes}[rank], 3, 2, 2))
session.fit([(x, np.arange(len(x)) % 3)], shard=False)
assert ("conv0.bn.weight" in session.trainable) == {is_restored}
np.savez(f"rank{{rank}}.npz", **session.weights())
"""
    result = two_ranks("-c", script)
    assert result.returncode == 0, result.stderr
    np.testing.assert_equal(*(dict(np.load(tmp_path / f"rank{rank}.npz")) for rank in (0, 1)))
