"""Estimate each GPU workload's time on an H100 from its launches, bytes and arithmetic. Nothing is run or measured.

    python benchmarks/gpu_estimate.py [NAME_PART ...] [--terms COUNT]

A launch takes the longest of three times: that to start it, that to move its buffers once, and that for its GEMM on
the compute units that its work-groups fill. Needs claret and torch, and any OpenCL device.
"""

import argparse
import math
import os
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from gpu_workloads import WORKLOADS
from race import open_session, prepare

from claret.cl_kernels.codegen.launch import Launch
from claret.runtime.execution import compiling, self_tests

UNITS = 132
LAUNCH_SECONDS = 6e-6
BYTES_A_SECOND = 0.8 * 3.35e12  # an assumed share of the data sheet's rate
ATTENTION_FLOPS = 0.4 * 67e12  # its tiles are smaller than a GEMM's
ATTENTION_MMA_FLOPS = 0.15 * 989e12
FLOPS = {"gpu_gemm": 0.7 * 67e12, "gpu_mma": 0.3 * 989e12}  # likewise; mma.sync cannot reach Hopper's peak


class PlannedError(Exception):
    """Ends a run once its launches are known."""


def launches_of(folder: Path, optimizer: str | None, mixed: bool) -> list[Launch]:
    def stop(graph: Any, layout: Any, schedule: Any, batcher: Any, digest_of: Any) -> None:
        steps = [step for step in schedule.steps if isinstance(step, Launch)]
        raise PlannedError([*steps, *batcher.join_independent(schedule.commit)])

    planning = mock.patch.object(compiling, "plan_for_device", stop)
    with planning, mock.patch.object(self_tests, "_failure_of", return_value=""):
        session, step = open_session(folder, optimizer, "opencl", mixed)
        with session, np.load(folder / "data.npz") as data:
            try:
                step(data["x"][0], data["labels"][0])
            except PlannedError as planned:
                return list(planned.args[0])
    raise AssertionError("nothing was planned")


def cost(launch: Launch) -> tuple[str, float]:
    """What bounds it, and its seconds."""
    template = launch.name.rsplit("_", 2)[0]
    terms = {"launches": LAUNCH_SECONDS, "bytes": sum(x.nbytes for x in set(launch.storages)) / BYTES_A_SECOND}
    if template in FLOPS:
        flops = 2 * math.prod(map(int, launch.shape_key().split()[-1].split("x")))
        terms["arithmetic"] = flops / FLOPS[template] * math.ceil(launch.groups / UNITS) * UNITS / launch.groups
    elif template.startswith("gpu_attention"):  # the two gradient kernels do 7 products where the definition has 4
        rate = ATTENTION_MMA_FLOPS if template.endswith("mma") else ATTENTION_FLOPS
        terms["arithmetic"] = launch.flops * (1.75 if "gradient" in template else 1) / rate
    return max(terms.items(), key=lambda term: term[1])


def report(title: str, launches: list[Launch], most_terms: int) -> None:
    bounds, terms, counts = Counter[str](), Counter[str](), Counter[str]()
    for launch in launches:
        bound, seconds = cost(launch)
        ops = "+".join(dict.fromkeys(op for _, op in launch.origins))
        term = f"{bound:10} {launch.name.rsplit('_', 2)[0]} {ops[:60]}"
        bounds[bound], terms[term] = bounds[bound] + seconds, terms[term] + seconds
        counts[term] += 1
    parts = ", ".join(f"{bound} {seconds * 1e3:.2f}" for bound, seconds in bounds.most_common())
    print(f"{title:28} {len(launches):4} launches, an estimated {bounds.total() * 1e3:6.2f} ms: {parts}", flush=True)
    for term, seconds in terms.most_common(most_terms):
        print(f"    {seconds * 1e3:6.2f} ms {counts[term]:4}x {term}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--terms", type=int, default=0, help="list so many of the largest")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    os.environ["CLARET_SIMULATE"] = "nvidia-h100"
    for name, workload in WORKLOADS.items():
        if any(part in name for part in args.names):
            with tempfile.TemporaryDirectory() as folder:
                prepare(workload, Path(folder))
                for mixed in False, True:
                    launches = launches_of(Path(folder), workload.optimizer, mixed)
                    report(f"{name} {'mixed' if mixed else 'float32'}", launches, args.terms)


if __name__ == "__main__":
    main()
