"""Joins consecutive launches into one, for a CPU, whose driver takes tens of microseconds to wake its threads."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from claret.cl_kernels.codegen import source
from claret.cl_kernels.codegen.launch import Launch, Target
from claret.cl_kernels.codegen.view import Storage
from claret.geometry import INT32

EVERY_STEP = np.int32(-1)

_MOST_BUFFERS = 124  # OpenCL promises room for 128 pointers
_MOST_STEPS = 64
_COUNTER_SPACING = 32  # LINE in chain.cl
_ENOUGH_FLOPS = 500_000_000  # for each core; beside these, one more launch costs nothing
_FEWEST_LAUNCHES, _FEWEST_WEIGHT_BYTES = 16, 2**17


class Chains:
    """One chained kernel. It holds the kernels of the first plan that is worth it; any others are launched singly.

    The kernel is compiled whole, and shared with no other network. So small models, which are many, go without.
    """

    def __init__(self, target: Target) -> None:
        self._workers = target.compute_units
        self._possible = target.chains
        self._kinds: dict[str, int] = {}  # by the kernel's name
        self._name = self._source = ""
        self.progress = Storage(INT32, (1 + _MOST_STEPS * (self._workers + 1)) * _COUNTER_SPACING)  # starts as zeros

    def consider(self, launches: Sequence[Launch], state: Iterable[Storage]) -> None:
        own = [launch for launch in launches if not launch.standalone]
        constants = (storage for launch in own for storage in launch.storages if storage.steady)
        weights = {*state, *(storage for storage in constants if storage.dtype != INT32)}  # tables grow with the batch
        is_large = len(own) >= _FEWEST_LAUNCHES and sum(storage.nbytes for storage in weights) >= _FEWEST_WEIGHT_BYTES
        if self._possible and is_large and not self._kinds:
            kernels = sorted({launch.name: launch for launch in own}.items())
            self._kinds = {name: kind for kind, (name, _) in enumerate(kernels)}
            self._name = f"cpu_chain_1_{hashlib.blake2b(repr(self._kinds).encode(), digest_size=8).hexdigest()}"
            self._source = _source(self._name, [launch for _, launch in kernels])

    def join(self, launches: Sequence[Launch]) -> Iterator[Launch]:
        steps: list[Launch] = []
        buffers: set[Storage] = set()
        for launch in launches:
            is_full = (
                len(steps) == _MOST_STEPS
                or len(buffers.union(_operands(launch))) > _MOST_BUFFERS
                or sum(step.flops for step in steps) > _ENOUGH_FLOPS * self._workers
            )
            if steps and (is_full or launch.name not in self._kinds):
                yield self._chain(steps)
                steps, buffers = [], set()
            if launch.name in self._kinds:
                steps.append(launch)
                buffers.update(_operands(launch))
            else:
                yield launch
        if steps:
            yield self._chain(steps)

    def _chain(self, steps: list[Launch]) -> Launch:
        buffers = list(dict.fromkeys(storage for step in steps for storage in _operands(step)))
        plan = [len(steps), *[0] * len(steps)]
        for at, step in enumerate(steps):
            plan[1 + at], table = len(plan), step.storages[-1].value
            assert table is not None
            plan += [self._kinds[step.name], step.groups, *map(buffers.index, _operands(step)), *table.tolist()]
        unused = [None] * (_MOST_BUFFERS - len(buffers))
        arguments = (EVERY_STEP, Storage.holding(np.array(plan, INT32)), self.progress, *buffers, *unused)
        writes = tuple(dict.fromkeys(storage for step in steps for storage in step.writes))
        return Launch(self._name, self._source, arguments, writes, self._workers, 1, steps=tuple(steps))


def _operands(launch: Launch) -> tuple[Storage, ...]:
    """Without the table of sizes, which goes into the step's record."""
    return launch.storages[:-1]


def _source(name: str, kernels: Sequence[Launch]) -> str:
    parts, cases = ["#define CHAINED\n", source.read("entry.cl")], []
    for kind, kernel in enumerate(kernels):
        count, function = len(_operands(kernel)), f"{name}_{kind}"
        names = "".join(f"b{at}, " for at in range(count))
        parameters = "".join(f"__global void *restrict b{at}, " for at in range(count))
        # Not inlined, since registers are allocated better in a function of its own.
        parts.append(
            f"{kernel.source.replace(kernel.name, f'{function}_item')}static __attribute__((noinline)) "
            f"void {function}({parameters}__global const int *restrict table, idx first, idx end) "
            f"{{ NO_UNROLL for (idx item = first; item < end; item++) {function}_item({names}table, item); }}\n"
        )
        operands = "".join(f"ARGUMENT({at}), " for at in range(count))
        cases.append(f"case {kind}: {function}({operands}record + {2 + count}, first, end); break;")
    buffers = [f"b{at}" for at in range(_MOST_BUFFERS)]
    defines = {
        "NAME": name,
        "PARAMETERS": ", ".join(f"__global void *{buffer}" for buffer in buffers),
        "BUFFERS": ", ".join(buffers),
        "CASES": " ".join(cases),
    }
    return "".join([*parts, "#undef CHAINED\n", source.read("entry.cl"), source.instantiate("cpu/chain.cl", defines)])
