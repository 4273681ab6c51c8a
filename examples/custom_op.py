"""A custom op, snake(x) = x + sin(a x)^2 / a, in the middle of a network that trains on OpenCL.

python examples/custom_op.py
"""

import numpy as np
from onnx import numpy_helper, parser

import claret

SOURCE = """
__kernel void snake(__global const float *x, __global float *y, int count, float a) {
    const int at = get_global_id(0);
    if (at < count) y[at] = x[at] + pown(sin(a * x[at]), 2) / a;
}

__kernel void snake_slope(__global const float *x, __global float *slope, int count, float a) {
    const int at = get_global_id(0);
    if (at < count) slope[at] = 1 + sin(2 * a * x[at]);
}
"""

slope = claret.CustomKernel(
    numpy=lambda x, frequency: 1 + np.sin(2 * frequency * x),
    source=SOURCE,
    name="snake_slope",
    scalars=lambda x, frequency: [np.float32(frequency)],
)
snake = claret.CustomKernel(
    numpy=lambda x, frequency: x + np.sin(frequency * x) ** 2 / frequency,
    source=SOURCE,
    name="snake",
    scalars=lambda x, frequency: [np.float32(frequency)],
    gradient=lambda g, y, x, frequency: [g * slope(x, frequency=frequency)],
)


def network():
    model = parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "example": 1]>
        wave (float[N, 1] x) => (float[N, 1] y) {
            hidden = Gemm(x, first, bias)
            bent = example.Snake<frequency = 2.0>(hidden)
            y = MatMul(bent, last)
        }
    """)
    random = np.random.default_rng(0)
    for name, shape in {"first": (1, 32), "bias": (32,), "last": (32, 1)}.items():
        model.graph.initializer.append(numpy_helper.from_array(random.normal(0, 0.5, shape).astype(np.float32), name))
    return model


if __name__ == "__main__":
    claret.register_op("Snake", snake, domain="example")
    x = np.linspace(-3, 3, 256).reshape(-1, 1)
    with claret.TrainSession(network(), claret.losses.MSE(), claret.optim.Adam(lr=0.02)) as trainer:
        history = trainer.fit(x, np.sin(3 * x), epochs=40)
        print(next(record for record in trainer.placement() if record.node == "bent"))
    print(f"loss {history['loss'][0]:.3f} -> {history['loss'][-1]:.3f}")
