"""The part of a back end that suits any device. A subclass adds GEMM, reductions and scatter."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from claret.cl_kernels.backend import Backend, FusedOp, Recorder, Tensor
from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.view import View
from claret.cl_kernels.common import convolution, custom, gemm, maps, reductions, sort, windows
from claret.geometry import FLOAT32, Axes, OperandType, Shape, Window, channels_last, filters_last

Launchers = Mapping[str, Callable[..., None]]  # by the primitive's name


class CommonBackend(Backend):
    # Called with the recorder, the body to run on each result, the operands' views and the node's attributes.
    fusion_roots: ClassVar[Launchers] = {
        "matmul": gemm.matmul,
        "conv": convolution.conv,
        "conv_input_gradient": convolution.conv_input_gradient,
        "conv_weight_gradient": convolution.conv_weight_gradient,
        "max_pool": windows.max_pool,
        "max_pool_gradient": windows.max_pool_gradient,
    }
    # Called with the recorder, the result's view, the operands' views and the node's attributes.
    opaque_ops: ClassVar[Launchers] = {
        "pad": maps.pad,
        "append": maps.append,
        "concat": maps.concat,
        "argsort": sort.argsort,
        "custom": custom.custom,
        "dequantize_blocks": lambda *_, **__: None,  # its readers do that
    }
    # Called with the recorder, the results that are used, the operands' views and the mapping of attributes.
    multi_result_ops: ClassVar[Launchers] = {}

    def widens_first(self, op: str, operands: Sequence[Tensor]) -> Sequence[int]:
        return range(len(operands)) if op in self.multi_result_ops else ()

    def unsupported_reason(self, op: str, result: Tensor, operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> str:
        if op in self.fusion_roots and operands[0].dtype != FLOAT32:
            return f"the OpenCL {op} kernel takes float32, not {result.dtype}"
        if "window" in attrs and _padded_size(operands[0], attrs) > self.target.most_floats:
            return "its padded input is larger than one device buffer can be"
        if "window" in attrs and len(result.shape) - 2 > windows.MAX_SPATIAL_RANK:
            return f"the OpenCL kernels slide over at most {windows.MAX_SPATIAL_RANK} axes"
        return ""

    def has_fused_kernel(self, op: str, operands: Sequence[Tensor], precision: OperandType = "float32") -> bool:
        return op == "loop"

    def image_order(self, rank: int) -> Axes:
        return channels_last(rank)

    def filter_order(self, rank: int) -> Axes:
        return filters_last(rank)

    def allows_another_pass(self, operand: View, axes: Axes) -> bool:
        return reductions.row_fits_one_group(operand, axes)

    def launch_fused(self, recorder: Recorder, *ops: FusedOp) -> None:
        (op,) = ops
        self.fusion_roots[op.name](recorder, op.body, *op.operands, **op.attrs)

    def launch_opaque(
        self,
        recorder: Recorder,
        op: str,
        results: Mapping[int, View],
        operands: Sequence[View],
        attrs: Mapping[str, Any],
    ) -> None:
        if op == "loop":  # the compiler knows its body
            attrs["launch"](recorder, results, operands)
        elif op in self.multi_result_ops:
            self.multi_result_ops[op](recorder, results, operands, attrs)
        else:
            self.opaque_ops[op](recorder, results[0], *operands, **attrs)

    def launch_elementwise(self, recorder: Recorder, body: Body, shape: Shape, status: View | None = None) -> None:
        maps.elementwise(recorder, body, shape, status)

    def launch_reduction(self, recorder: Recorder, body: Body, operand: View, axes: Axes) -> None:
        reductions.reduce(recorder, body, operand, axes)

    def launch_depthwise(self, recorder: Recorder, body: Body, x: View, weight: View, window: Window) -> None:
        windows.depthwise(recorder, body, x, weight, window)


def _padded_size(x: Tensor, attrs: Mapping[str, Any]) -> int:
    """An input gradient, which has the attribute `shape`, pads by up to a window on each side."""
    window = attrs["window"]
    margins = (2 * span - 2 for span in window.spans) if "shape" in attrs else map(sum, window.pads)
    return math.prod(x.shape[:2]) * math.prod(map(operator.add, x.shape[2:], margins))
