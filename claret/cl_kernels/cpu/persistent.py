"""Persistent kernels run many launches as one, since a CPU's driver takes tens of microseconds to wake its threads."""

import bisect
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from claret.cl_kernels.backend import Batcher
from claret.cl_kernels.codegen import source
from claret.cl_kernels.codegen.launch import EVERY_STEP, JoinedProgram, Launch
from claret.cl_kernels.codegen.view import Storage
from claret.geometry import INT32
from claret.symbolic import hint

_MOST_BUFFERS = 124  # OpenCL promises room for 128 pointers
_MOST_STEPS = 320
_COUNTER_SPACING = 32  # LINE in persistent.cl
_ENOUGH_FLOPS = 500_000_000  # for each core; beside these, one more launch costs nothing
_FEWEST_LAUNCHES = 16
_FEWEST_SAVED_LAUNCHES = 4
_FEWEST_WEIGHT_BYTES = 2**17

_Slots = Mapping[Storage, int]


def _program_for(kernels: Iterable[Launch]) -> JoinedProgram:
    by_name = dict(sorted({launch.name: launch for launch in kernels}.items()))
    kinds = {name: kind for kind, name in enumerate(by_name)}
    name = f"cpu_persistent_1_{hashlib.blake2b(repr(kinds).encode(), digest_size=8).hexdigest()}"
    return JoinedProgram(name, _source(name, list(by_name.values())), tuple(kinds))


def _reach(program: JoinedProgram, launches: Sequence[Launch], start: int) -> int:
    """Where the run of launches that it can stand for ends."""
    return next((at for at in range(start, len(launches)) if launches[at].name not in program.kinds), len(launches))


class PersistentKernels(Batcher):
    """A session's persistent kernels. A plan adds its own if it would leave many launches single, as decoding does.

    Each is compiled whole, and shared with no other network. So small models, which are many, go without,
    unless their plans are saved.
    """

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self.counters = Storage(INT32, (1 + _MOST_STEPS * (self._workers + 1)) * _COUNTER_SPACING)

    def consider(self, launches: Sequence[Launch], state: Iterable[Storage]) -> None:
        own = [launch for launch in launches if not launch.standalone]
        constants = (storage for launch in own for storage in launch.storages if storage.invariant)
        weights = {*state, *(storage for storage in constants if storage.dtype != INT32)}  # tables grow with the batch
        single = sum(all(launch.name not in program.kinds for program in self.programs) for launch in own)
        is_large = single >= _FEWEST_LAUNCHES and sum(x.nbytes for x in weights) >= _FEWEST_WEIGHT_BYTES
        if is_large or (self.is_saved and not self.programs and single >= _FEWEST_SAVED_LAUNCHES):
            self.programs = [*self.programs, *map(_program_for, _halves(own))]

    def join(self, launches: Sequence[Launch], slots: _Slots) -> Iterator[Launch]:
        """The joined launches share one table, so that a new size takes one upload."""
        runs = list(self._runs(launches, slots))
        table = list[int]()
        starts = []
        for program, steps in runs:
            starts.append(len(table))
            table += _plan(program, steps, slots) if program else []
        plans = Storage.of_sizes(table)
        for (program, steps), start in zip(runs, starts, strict=True):
            yield self._join_steps(program, steps, slots, (np.int32(start), plans)) if program else steps[0]

    def _runs(self, launches: Sequence[Launch], slots: _Slots) -> Iterator[tuple[JoinedProgram | None, list[Launch]]]:
        """A launch that no program holds stays single."""
        start = 0
        while start < len(launches):
            ends = {program: _reach(program, launches, start) for program in self.programs}
            if (end := max(ends.values(), default=start)) == start:
                yield None, [launches[start]]
            else:
                program = max(ends, key=ends.__getitem__)
                yield from ((program, steps) for steps in self._within_limits(launches[start:end], slots))
            start = max(end, start + 1)

    def _within_limits(self, launches: Sequence[Launch], slots: _Slots) -> Iterator[list[Launch]]:
        steps = list[Launch]()
        buffers = set[Storage | int]()
        flops = 0
        for launch in launches:
            own = _buffers([launch], slots)
            if steps and (
                len(steps) == _MOST_STEPS
                or len(buffers.union(own)) > _MOST_BUFFERS
                or flops > _ENOUGH_FLOPS * self._workers
            ):
                yield steps
                steps = []
                buffers = set()
                flops = 0
            steps.append(launch)
            buffers.update(own)
            flops += hint(launch.flops)
        yield steps

    def _join_steps(
        self, program: JoinedProgram, steps: list[Launch], slots: _Slots, plan: tuple[np.int32, Storage]
    ) -> Launch:
        buffers = _buffers(steps, slots).values()
        arguments = (EVERY_STEP, *plan, self.counters, *buffers, *[None] * (_MOST_BUFFERS - len(buffers)))
        writes = tuple(dict.fromkeys(storage for step in steps for storage in step.writes))
        return Launch(program.name, program.source, arguments, writes, self._workers, 1, steps=tuple(steps))


def _buffers(steps: Sequence[Launch], slots: _Slots) -> dict[Storage | int, Storage]:
    """One storage for each buffer, by its slot if it has one."""
    return {slots.get(storage, storage): storage for step in steps for storage in _operands(step)}


def _plan(program: JoinedProgram, steps: Sequence[Launch], slots: _Slots) -> list[int]:
    places = {key: at for at, key in enumerate(_buffers(steps, slots))}
    plan = [len(steps), *[0] * len(steps)]
    for at, step in enumerate(steps):
        plan[1 + at] = len(plan)
        operands = (places[slots.get(storage, storage)] for storage in _operands(step))
        plan += [program.kinds.index(step.name), step.groups, *operands, *step.sizes]
    return plan


def _halves(launches: Sequence[Launch]) -> list[Sequence[Launch]]:
    """Two stretches to compile side by side, unless they share so many kernels that it adds more than it saves.

    Two on any machine, so that binaries carry over to one with more cores.
    """

    def cost(stretch: Sequence[Launch]) -> int:
        return source.compile_cost({launch.source for launch in stretch})

    even = bisect.bisect_left(range(len(launches)), 0, key=lambda at: cost(launches[:at]) - cost(launches[at:]))
    choices = ([launches[:cut], launches[cut:]] for cut in (even, max(even - 1, 0)))
    halves = min(choices, key=lambda halves: max(map(cost, halves)))
    saved = cost(launches) - max(map(cost, halves))
    added = source.COST_OF_A_PROGRAM + sum(map(cost, halves)) - cost(launches)
    return halves if saved > added else [launches]


def _operands(launch: Launch) -> tuple[Storage, ...]:
    """A launch's storages, without the table of sizes, which goes into the step's record."""
    return launch.storages[:-1]


def _source(name: str, kernels: Sequence[Launch]) -> str:
    parts = []
    cases = []
    for kind, kernel in enumerate(kernels):
        count = len(_operands(kernel))
        function = f"{name}_{kind}"
        names = "".join(f"b{at}, " for at in range(count))
        parameters = "".join(f"__global void *restrict b{at}, " for at in range(count))
        # Not inlined, since registers are allocated better in a function of its own.
        parts.append(
            f"{kernel.source.replace(kernel.name, function)}NO_INLINE "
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
    return source.as_functions("".join(parts)) + source.instantiate("cpu/persistent.cl", defines)
