"""The launcher for each primitive that has loops of its own, by the primitive's name."""

from collections.abc import Callable

from claret.cl_kernels.launchers import contraction, convolution, custom, maps, scatter, sort, windows

# Called with the recorder, the body to run on each result, the operands' views and the node's attributes.
# They compute in float32.
ANCHORS: dict[str, Callable[..., None]] = {
    "matmul": contraction.matmul,
    "conv": convolution.conv,
    "conv_input_gradient": convolution.conv_input_gradient,
    "conv_weight_gradient": convolution.conv_weight_gradient,
    "max_pool": windows.max_pool,
    "max_pool_gradient": windows.max_pool_gradient,
}

# Called with the recorder, the result's view, the operands' views and the node's attributes.
ASSEMBLIES: dict[str, Callable[..., None]] = {
    "pad": maps.pad,
    "append": maps.append,
    "concat": maps.concat,
    "scatter": scatter.scatter,
    "argsort": sort.argsort,
    "custom": custom.custom,
}
