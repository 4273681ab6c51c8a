"""Each workload's time by kind of kernel, beside its floor, as a Markdown table. For a CPU device under PoCL.

A kernel's floor is the larger of its arithmetic at the measured peak and its buffers at the measured bandwidth.
Arithmetic is what the kernel really does, so Winograd's savings do not count as speed.

    python benchmarks/floors.py [NAME_PART ...] [--workloads MODULE]

Needs claret and torch.
"""

import argparse
import importlib
import math
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from race import open_session, prepare

import claret
from claret.runtime.timeline import Span

SUMS, TRIPS, STREAMED_BYTES, SECONDS = 12, 2_000_000, 2**28, 4
PROBES = """
#define EACH _Pragma("unroll") for (int i = 0; i < SUMS; i++)
__kernel void multiply(__global VECTOR *data, int trips) {
    VECTOR sums[SUMS], factor = data[0], term = data[1];
    EACH sums[i] = data[i];
    for (int trip = 0; trip < trips; trip++) EACH sums[i] = sums[i] * factor + term;
    EACH data[SUMS * (1 + get_global_id(0)) + i] = sums[i];
}
__kernel void stream(__global VECTOR *data, int count) {  // one read and one write, from several places at once
    const int part = count / SUMS;
    data += get_global_id(0) * count;
    for (int at = 0; at < part; at++) EACH data[i * part + at] = -data[i * part + at];
}
"""
KINDS = {  # by the start of a kernel's name
    "GEMM": ("cpu_gemm", "cpu_gemv", "cpu_separable"),
    "Winograd transforms": ("common_winograd",),
    "Depthwise, pooling": ("cpu_depthwise", "common_depthwise_weights", "common_window"),
    "Reductions": ("cpu_rows", "cpu_columns"),
    "Elementwise, optimizer": ("",),
}


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure_limits(lanes: int) -> tuple[float, float]:
    """FLOPs and bytes for each second, at best."""
    with claret.OpenCLRuntime() as runtime:
        cores = runtime.device.compute_units
        runtime.load_source("probes", f"#define SUMS {SUMS}\n#define VECTOR float{lanes}\n{PROBES}")
        data = runtime.malloc(STREAMED_BYTES)
        runtime.map_buffer(data, np.float32)[:] = 0.5
        runtime.unmap_buffer(data)

        def fastest(name: str, count: int) -> float:
            kernel, times = runtime.build_kernel("probes", name), []
            runtime.set_kernel_arg(kernel, 0, data)
            runtime.set_kernel_arg(kernel, 1, np.int32(count))
            while len(times) < 3 or sum(times) < SECONDS:
                times.append(seconds_of(lambda: (runtime.run_kernel(kernel, [cores], [1]), runtime.sync())))
            return min(times)

        peak = 2 * SUMS * lanes * TRIPS * cores / fastest("multiply", TRIPS)
        return peak, 2 * STREAMED_BYTES / fastest("stream", STREAMED_BYTES // (4 * lanes * cores))


def flops_done(span: Span) -> int:
    if span.name.startswith(("cpu_gemm", "cpu_gemv")):
        return 2 * math.prod(map(int, span.shape_key.split()[-1].split("x")))
    return span.flops if span.name.startswith(KINDS["GEMM"] + KINDS["Depthwise, pooling"]) else 0


def profile(workload: Any) -> tuple[float, list[tuple[Span, float]]]:
    """The seconds of a whole call, and of each kernel when launched singly; all at their best."""
    with tempfile.TemporaryDirectory() as folder:
        prepare(workload, Path(folder))
        session, step = open_session(Path(folder), workload.optimizer, "opencl")
        with session, np.load(Path(folder, "data.npz")) as data:
            x, labels, times, traces = data["x"][0], data["labels"][0], [], []
            step(x, labels)
            while len(times) < 10 or sum(times) < SECONDS:
                times.append(seconds_of(lambda: step(x, labels)))
                with session.trace() as timeline:
                    step(x, labels)
                traces.append([span for span in timeline.spans if span.activity == "kernel"])
    return min(times), [(spans[0], min(span.duration for span in spans) / 1e9) for spans in zip(*traces, strict=True)]


def row(name: str, workload: Any, peak: float, bandwidth: float) -> str:
    whole, kernels = profile(workload)
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for span, seconds in kernels:
        is_lookup = span.name.startswith("map") and any(op == "Gather" for _, op in span.origins[:1])
        floor = max(flops_done(span) / peak, 0 if is_lookup else span.buffer_bytes / bandwidth)
        totals[next(kind for kind, starts in KINDS.items() if span.name.startswith(starts))] += seconds, floor
    cells = ["{:.1f} / {:.1f}".format(*totals[kind] * 1e3) if kind in totals else "" for kind in KINDS]
    shares = (sum(count(span) for span, _ in kernels) / whole / peak for count in (flops_done, lambda span: span.flops))
    return " | ".join([f"| {name}", *cells, f"{whole * 1e3:.1f}", "{:.0%} ({:.0%}) |".format(*shares)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--workloads", default="workloads", help="module that defines WORKLOADS")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    # A driver may split 16 lanes in two, and then has too few registers for the sums.
    peak, bandwidth = np.max([measure_limits(lanes) for lanes in (4, 8, 16)], axis=0)
    print(f"Peak {peak / 1e9:.0f} GFLOP/s, bandwidth {bandwidth / 1e9:.0f} GB/s. Cells are time / floor, in ms.\n")
    print(f"| Workload | {' | '.join(KINDS)} | Whole call | Share of peak (by definition) |")
    print("|---" * (len(KINDS) + 3) + "|")
    for name, workload in importlib.import_module(args.workloads).WORKLOADS.items():
        if any(part in name for part in args.names):
            print(row(name, workload, peak, bandwidth), flush=True)


if __name__ == "__main__":
    main()
