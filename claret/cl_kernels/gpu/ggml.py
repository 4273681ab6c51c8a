"""One row times a matrix in one of ggml's types. With more rows, the GEMM widens the blocks as it loads its tiles."""

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.builder import Address
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.codegen.types import c_ggml_type
from claret.cl_kernels.common import gemm
from claret.cl_kernels.gpu.builder import WIDTH, bits_for
from claret.cl_kernels.gpu.reductions import launch_with_butterfly
from claret.geometry import ceil_div

_LARGEST_GROUP = 128
_VALUES_FOR_AN_ITEM = 64  # of each column, where K allows


def launch_row(recorder: Recorder, body: Body, work: Gemm) -> None:
    blocks = work.b.storage.blocks
    assert blocks
    assert blocks.ggml
    kernel = recorder.kernel("gpu/ggml_row.cl")
    gemm.define_loops(kernel, body, work)
    gemm.define_a(kernel, work)
    stride = "1" if work.a.strides[-1] == 1 else kernel.size(work.a.strides[-1])
    kernel.define_macro("LOAD_A(at)", kernel.load(work.a, Address("(at)", stride, "4")))
    kernel.define(QUANTIZED=kernel.pointer(blocks.parts[0]), TYPE=c_ggml_type(blocks.ggml))
    group_size = min(recorder.backend.group_size, _LARGEST_GROUP)
    worker_bits = bits_for(min(ceil_div(work.k, _VALUES_FOR_AN_ITEM), group_size))
    kernel.sizes(k_count=work.k, worker_bits=worker_bits)
    groups = ceil_div(work.cols, WIDTH * (group_size >> worker_bits))
    launch_with_butterfly(recorder.backend, kernel, groups, group_size)
