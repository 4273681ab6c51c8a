"""LSTM, GRU and RNN with every attribute, at varying sizes. onnxruntime is the oracle, for gradients too."""

import logging

import numpy as np
import pytest

import claret
from claret import losses
from claret.cl_kernels.gpu import recurrence as gpu_recurrence
from claret.runtime import ir
from claret.runtime.compiler.passes import autodiff
from tests.kernels.cases import loop_shapes, two_stages
from tests.support import graphs
from tests.support.models import TARGETS, model, normal, serve

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
BOTH = ', direction = "bidirectional"'
SIZE = 5
# Each has an op, its attributes, and whether it is given lengths, initial states and peepholes.
LAYERS = {
    "lstm": ("LSTM", BOTH, False),
    "lstm-peepholes": ("LSTM", BOTH, True),
    "lstm-coupled": ("LSTM", ', direction = "reverse", input_forget = 1', True),
    "lstm-clipped": ("LSTM", ", clip = 0.4", True),
    "lstm-activations": (
        "LSTM",
        ', activations = ["HardSigmoid", "Elu", "Softsign"], activation_alpha = [0.3, 0.7], activation_beta = [0.4]',
        False,
    ),
    "gru": ("GRU", BOTH + ", clip = 0.9", True),
    "gru-linear": ("GRU", BOTH + ", linear_before_reset = 1", True),
    "rnn": ("RNN", ', direction = "reverse"', False),
    "rnn-mixed": ("RNN", BOTH + ', activations = ["Relu", "Tanh"]', True),
}
RUNS = [*((name, "numpy") for name in LAYERS), ("lstm-peepholes", "cpu-backend"), ("gru-linear", "gpu-backend")]


def layer(name, size=SIZE):
    op, attributes, is_full = LAYERS[name]
    count, width = 1 + (BOTH in attributes), GATES[op] * size
    states = ["h", "c"] if op == "LSTM" else ["h"]
    weights = {"w": (count, width, 3), "r": normal(count, width, size) / size**0.5, "b": (count, 2 * width)}
    inputs, operands = "", "x, w, r, b"
    if is_full:
        inputs = ", int32[N] lengths" + "".join(f", float[{count}, N, {size}] {state}0" for state in states)
        operands += ", lengths" + "".join(f", {state}0" for state in states)
    if is_full and op == "LSTM":
        weights["p"] = (count, 3 * size)
        operands += ", p"
    text = f"""(float[T, N, 3] x{inputs}) => (float[N, M, {count}, {size}] y) {{
        every, {", ".join(states)} = {op}<hidden_size = {size}{attributes}>({operands})
        {" ".join(f"last_{state} = Unsqueeze({state}, first)" for state in states)}
        joined = Concat<axis = 0>(every, {", ".join(f"last_{state}" for state in states)})
        y = Transpose<perm = [2, 0, 1, 3]>(joined)
    }}"""
    return model(text, **weights, first=np.int64([0]))


def inputs_for(proto, steps, batch):
    shapes = {x.name: [d.dim_value or batch for d in x.type.tensor_type.shape.dim] for x in proto.graph.input}
    inputs = {name: normal(*shape, seed=at) for at, (name, shape) in enumerate(shapes.items())}
    inputs["x"] = normal(steps, batch, 3)
    if "lengths" in inputs:
        inputs["lengths"] = np.random.default_rng(steps).integers(1, steps + 1, batch, np.int32)
    return inputs


@pytest.mark.parametrize(("name", "target"), RUNS)
def test_one_plan_serves_every_size(name, target, caplog):
    proto = layer(name)
    session = claret.Session(proto, **TARGETS[target])
    with caplog.at_level(logging.INFO, "claret"):
        for steps, batch in (7, 3), (2, 2), (3, 40), (90, 5):
            inputs = inputs_for(proto, steps, batch)
            np.testing.assert_allclose(session.run(inputs)["y"], serve(proto, inputs)[0], 1e-4, 1e-5)
    assert not [message for message in caplog.messages if "plan" in message]


@pytest.mark.parametrize(("name", "target"), RUNS)
def test_gradients_match_differences_of_onnxruntime(name, target):
    proto = layer(name)
    session = claret.TrainSession(proto, losses.MSE(), **TARGETS[target])
    moved = claret.Session(proto, "cpu")
    start = {key: weight for key, weight in moved.weights().items() if weight.dtype.kind == "f"}
    for steps, batch in (4, 3), (6, 2):
        inputs = inputs_for(proto, steps, batch)
        labels = normal(*serve(proto, inputs)[0].shape)
        gradients = session.gradients(inputs, labels) | session.input_gradients(inputs, labels)
        assert gradients.keys() == {*start, *inputs} - {"lengths"}
        for key, gradient in gradients.items():
            direction = normal(*gradient.shape, seed=9)
            ends = []
            for step in 2e-4, -2e-4:  # short, so that no sum crosses a bound of `clip`
                values = start | inputs
                values[key] = values[key] + step * direction
                moved.update_weights({weight: values[weight] for weight in start})
                (y,) = serve(moved.export(), {given: values[given] for given in inputs})
                ends.append(((y.astype(float) - labels) ** 2).mean())
            assert (gradient * direction).sum() == pytest.approx((ends[0] - ends[1]) / 4e-4, rel=1e-2, abs=2e-4), key


def test_the_batch_may_come_first():
    def gru(layout):
        text = f"""(float[A, B, 3] x, float[C, D, 5] h0) => (float[E, F, G, 5] y, float[C, D, 5] h) {{
            y, h = GRU<hidden_size = 5, layout = {layout}{BOTH}>(x, w, r, , , h0)
        }}"""
        return model(text, w=(2, 15, 3), r=(2, 15, 5))

    inputs = {"x": normal(6, 4, 3), "h0": normal(2, 4, 5)}
    y, h = serve(gru(0), inputs)
    got = claret.Session(gru(1), "cpu").run({name: x.swapaxes(0, 1) for name, x in inputs.items()})
    np.testing.assert_allclose(got["y"], y.transpose(2, 0, 1, 3), atol=1e-5)
    np.testing.assert_allclose(got["h"], h.swapaxes(0, 1), atol=1e-5)


def test_a_weight_of_the_wrong_shape_is_named():
    text = "(float[T, N, 3] x) => (float[T, 1, N, 5] y) { y = LSTM<hidden_size = 5>(x, w, r) }"
    with pytest.raises(claret.ClaretError, match=r"recurrence's weight must have the shape \[1, 20, 5\]"):
        claret.Session(model(text, w=(1, 15, 3), r=(1, 15, 5)), "cpu").run(normal(2, 2, 3))


def test_the_bits_do_not_depend_on_how_the_cores_share_the_work():
    """With more members than cores, some of a team start only after the others have done everything."""
    arrays = [normal(*shape) / 4 for shape in loop_shapes(40, 3, 200)]
    alone, *shared = (graphs.run_once("cpu", two_stages, arrays, compute_units=cores) for cores in (1, 4, 16))
    graphs.assert_same(alone, graphs.run_once(None, two_stages, graphs.widened(arrays)))
    for results in shared:
        graphs.assert_same(results, alone, 0, 0)


@pytest.mark.parametrize("most", [2**19, 2**16])
def test_a_gpu_takes_long_work_in_several_launches(most, monkeypatch):
    arrays = [normal(*shape) for shape in loop_shapes(21, 3, 5)]
    whole = graphs.run_once("gpu", two_stages, arrays, compute_units=2)
    monkeypatch.setattr(gpu_recurrence, "MOST_PRODUCTS", most)
    launches = graphs.planned(graphs.open_engine("gpu", compute_units=2), two_stages, arrays)
    assert sum("recurrence" in launch.name for launch in launches) >= 21 * 3 * 2**15 / most
    graphs.assert_same(graphs.run_once("gpu", two_stages, arrays, compute_units=2), whole, 0, 0)


def test_the_gradient_has_a_gradient():
    def slopes(*leaves):
        first, second = two_stages(*leaves)
        return sum(ir.total(g * g) for g in autodiff.gradients(first * second, leaves))

    arrays = graphs.widened([normal(*shape) for shape in loop_shapes(3, 2, 2)])
    value, *gradients = graphs.run_once(None, slopes, arrays, backward=True)
    directions = [normal(*x.shape, seed=1).astype(float) for x in arrays]
    ahead, behind = (
        graphs.projection(
            graphs.run_once(None, slopes, [x + step * d for x, d in zip(arrays, directions, strict=True)])
        )
        for step in (1e-6, -1e-6)
    )
    slope = sum((gradient * d).sum() for gradient, d in zip(gradients, directions, strict=True))
    assert value > 0
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)
