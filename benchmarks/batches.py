"""How many times longer each workload takes with ten times its batch: python benchmarks/batches.py [NAME_PART ...]

The two sizes take turns, and the figure is the median over the turns. Needs claret and torch.
"""

import dataclasses
import functools
import statistics
import sys
import tempfile
import timeit
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from race import open_session, prepare
from workloads import WORKLOADS

ROUNDS = 9


def growth(workload: Any, folder: Path) -> float:
    sessions, calls = [], []
    for factor in 1, 10:
        (place := folder / str(factor)).mkdir()
        prepare(dataclasses.replace(workload, shape=(factor * workload.shape[0], *workload.shape[1:])), place)
        session, step = open_session(place, workload.optimizer, "opencl")
        sessions.append(session)
        with np.load(place / "data.npz") as data:
            calls.append(functools.partial(step, data["x"][0], data["labels"][0]))
    # Ten small calls are timed together, so that both sizes are open to the same share of disturbances.
    ratios = [10 / timeit.timeit(calls[0], number=10) * timeit.timeit(calls[1], number=1) for _ in range(1 + ROUNDS)]
    for session in sessions:
        session.close()
    return statistics.median(ratios[1:])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name, workload in WORKLOADS.items():
        if any(part in name for part in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as folder:
                print(f"{name:18} {growth(workload, Path(folder)):5.1f} times as long", flush=True)
