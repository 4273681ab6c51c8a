"""Traces, node callbacks, dumps and `claret bench`."""

import json

import numpy as np
import onnx
import pytest

import claret
from tests.support.models import mlp, normal, on_numpy_and_opencl, serve

X = normal(3, 5)


def test_a_trace_has_kernels_transfers_numpy_ops_and_compiles(tmp_path):
    with claret.Session(mlp(), "opencl", pin={"Tanh": "cpu"}) as session, session.trace(tmp_path / "trace.json"):
        session.run(X)
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert {(event["cat"], event["name"]) for event in events} >= {
        ("kernel", "h"),
        ("numpy", "a"),
        ("transfer", "upload"),
        ("compile", "plan and compile"),
    }
    assert sum(event["args"]["flops"] for event in events) == 2 * 3 * (5 * 7 + 7 * 3)


@on_numpy_and_opencl
def test_callbacks_come_before_and_after_each_node(device):
    session, heard = claret.Session(mlp(), device, fallback=False), []
    with session.add_node_callback(
        lambda e: heard.append(f"<{e.node}"), lambda e: heard.append(f"{e.node}{e.outputs[0].shape[1]}>")
    ):
        session.run(X)
    session.run(X)
    assert heard == ["<h", "h7>", "<a", "a7>", "<y", "y3>"]


def test_dumps_follow_mindspores_settings_and_stay_in_their_folder(tmp_path):
    proto = mlp()
    proto.graph.node[2].name = "../../escape"
    settings = {
        "dump_mode": 1,
        "path": str(tmp_path / "dumps"),
        "net_name": "net",
        "input_output": 2,
        "kernels": ["../../escape"],
    }
    (tmp_path / "dump.json").write_text(json.dumps({"common_dump_settings": settings}))
    session = claret.TrainSession(proto, device="opencl", dump=tmp_path / "dump.json")
    session.step(X, [0, 1, 2]), session.run(X)
    first, second = sorted(tmp_path.rglob("*.npy"))
    assert (first.parent, second.parent.name) == (tmp_path / "dumps" / "net" / "0", "1")
    assert first.name.endswith("_output_0_shape_3x3_float32.npy")
    np.testing.assert_allclose(np.load(first), serve(proto, {"x": X})[0], atol=1e-5)


@pytest.mark.parametrize("more", ["", "--training"])
def test_bench_gives_figures_and_checks_outputs(command, tmp_path, more):
    onnx.save(mlp(), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", x=X)
    for name, shift in ("right", 0), ("wrong", 1):
        np.savez(tmp_path / f"{name}.npz", y=serve(mlp(), {"x": X})[0] + shift)
    code, printed = command(f"bench model.onnx --input in.npz --expected right.npz --json out.json --runs 3 {more}")
    figures = json.loads((tmp_path / "out.json").read_text())
    assert (code, "By op type" in printed, figures["runs"]) == (0, True, 3)
    assert {"h", "y"} <= {row["name"] for row in figures["by_node"]}
    assert "more than the threshold" in command("bench model.onnx --input in.npz --expected wrong.npz --device cpu")[0]
