"""Small networks with PyTorch's float64 gradients, losses and outputs over eight steps."""

import json

import numpy as np
import pytest

import claret
from tests.support.graphs import assert_same
from tests.support.models import SHARED, TARGETS, needs_shared, serve

NAMES = ["mlp", "residual_cnn", "mobile_block", "unet", "lstm", "tied_transformer"]
# The GPU back end compiles slowly on PoCL, and the table of primitives covers it, so it runs two of the networks.
RUNS = [(name, target) for name in NAMES for target in TARGETS if target != "gpu-backend" or name in NAMES[1::4]]


@needs_shared
@pytest.mark.parametrize(("name", "target"), RUNS)
def test_trains_as_pytorch(name, target):
    folder = SHARED / "cases" / name
    case = json.loads((folder / "case.json").read_text())
    with np.load(folder / "data.npz") as data, np.load(folder / "expected.npz") as stored:
        inputs, labels, expected = data["x"], data["labels"], dict(stored)
    optimizer = getattr(claret.optim, case["optimizer"].pop("name"))(**case["optimizer"])
    session = claret.TrainSession(
        folder / "model.onnx", getattr(claret.losses, case["loss"])(), optimizer, **TARGETS[target]
    )

    gradients = {f"grad:{name}": value for name, value in session.gradients(inputs[0], labels[0]).items()}
    assert gradients.keys() == {key for key in expected if key.startswith("grad:")}
    assert_same(list(gradients.values()), [expected[key] for key in gradients], 2e-4, floor=2e-6)
    losses = [session.step(*batch) for batch in zip(inputs, labels, strict=True)]
    assert_same([np.array(losses)], [expected["losses"]], 5e-4)
    outputs = [session.run(inputs[0])["y"], *serve(session.export(), {"x": inputs[0]})]
    assert_same(outputs, [expected["output_after"]] * 2, 2e-3)
