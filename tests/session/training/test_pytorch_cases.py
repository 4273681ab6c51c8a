"""Small networks with PyTorch's float64 gradients, losses and outputs, as ci/record_pytorch.py recorded them."""

import json
from pathlib import Path

import numpy as np
import pytest

import claret
from tests.support.graphs import assert_same
from tests.support.models import on_every_target, serve

FOLDER = Path(__file__).parent / "pytorch_cases"


@on_every_target
@pytest.mark.parametrize("name", ["mlp", "residual_cnn", "mobile_block", "unet", "lstm", "tied_transformer"])
def test_trains_as_pytorch(name, target):
    with np.load(FOLDER / f"{name}.npz") as stored:
        expected = dict(stored)
    case, inputs, labels = json.loads(expected["case"].item()), expected["x"], expected["labels"]
    optimizer = getattr(claret.optim, case["optimizer"])(**case["settings"])
    session = claret.TrainSession(FOLDER / f"{name}.onnx", getattr(claret.losses, case["loss"])(), optimizer, **target)

    gradients = {f"grad:{name}": value for name, value in session.gradients(inputs[0], labels[0]).items()}
    assert gradients.keys() == {key for key in expected if key.startswith("grad:")}
    assert_same(list(gradients.values()), [expected[key] for key in gradients], 2e-4, floor=2e-6)
    losses = [session.step(*batch) for batch in zip(inputs, labels, strict=True)]
    assert_same([np.array(losses)], [expected["losses"]], 5e-4)
    outputs = [session.run(inputs[0])["y"], *serve(session.export(), {"x": inputs[0]})]
    assert_same(outputs, [expected["output_after"]] * 2, 2e-3)
