"""Merges the launches of a decoder's token, most of which take less time to run than to start."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from claret.cl_kernels.codegen import source
from claret.cl_kernels.codegen.launch import Launch
from claret.cl_kernels.codegen.view import Storage

_MOST_BUFFERS = 127  # OpenCL promises room for 128 pointers
_MOST_GROUPS_IN_TURN = 4  # of a launch in a chain; for more, a launch of its own is quicker
_MOST_HEAVY, _MOST_LIGHT = 3, 24  # launches in one kernel, each of which is compiled again and takes private memory
_BARRIER = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"

Chain = list[Launch]


def _reads(launch: Launch) -> Sequence[Storage]:
    return launch.mergeable.reads if launch.mergeable else launch.storages


def _is_heavy(launch: Launch) -> bool:
    """Its registers and local memory would slow the light ones, so the two kinds stay apart."""
    return launch.name.startswith("gpu_matvec_")


def _is_small(launch: Launch) -> bool:
    return not _is_heavy(launch) and launch.groups <= _MOST_GROUPS_IN_TURN


def _must_follow(launch: Launch, chain: Chain) -> bool:
    reads, writes = set(_reads(launch)), set(launch.writes)
    return any(not (reads.isdisjoint(x.writes) and writes.isdisjoint(_reads(x))) for x in chain)


@dataclass
class _Kernel:
    """Chains that do not depend on each other."""

    chains: list[Chain] = field(default_factory=list)

    @property
    def launches(self) -> list[Launch]:
        return [launch for chain in self.chains for launch in chain]

    def add(self, launch: Launch) -> bool:
        """Whether it could take the launch."""
        launches = self.launches
        first = launches[0]
        if not (first.mergeable and first.group_size == launch.group_size and _is_heavy(first) == _is_heavy(launch)):
            return False
        buffers = {storage for x in (*launches, launch) for storage in x.storages}
        if len(buffers) >= _MOST_BUFFERS or len(launches) >= (_MOST_HEAVY if _is_heavy(launch) else _MOST_LIGHT):
            return False
        before = [chain for chain in self.chains if _must_follow(launch, chain)]
        chain = [*itertools.chain(*before), launch]
        if before and not all(map(_is_small, chain)):
            return False
        self.chains = [*(x for x in self.chains if not any(x is other for other in before)), chain]
        return True


def merge(launches: Sequence[Launch]) -> list[Launch]:
    """Each launch joins the earliest kernel that it can. Their storages must not share buffers yet."""
    kernels: list[_Kernel] = []
    last_read: dict[Storage, int] = {}
    last_written: dict[Storage, int] = {}
    for launch in launches:
        waits = [last_written.get(x, 0) for x in _reads(launch)] + [last_read.get(x, 0) for x in launch.writes]
        earliest = max(waits, default=0) if launch.mergeable else len(kernels)
        if launch.mergeable and not (_is_heavy(launch) or _is_small(launch)):  # its result must not wait in memory
            earliest = max(earliest, len(kernels) - 1)
        at = next((at for at in range(earliest, len(kernels)) if kernels[at].add(launch)), len(kernels))
        if at == len(kernels):
            kernels.append(_Kernel([[launch]]))
        for last, storages in (last_read, _reads(launch)), (last_written, launch.writes):
            last.update({storage: max(at, last.get(storage, 0)) for storage in storages})
    return [_as_launch(kernel) for kernel in kernels]


def _as_launch(kernel: _Kernel) -> Launch:
    first, *others = launches = kernel.launches
    if not others:
        return first
    numbers = {storage: at for at, storage in enumerate(dict.fromkeys(x for step in launches for x in step.storages))}
    writes = dict.fromkeys(storage for launch in launches for storage in launch.writes)
    kinds = list({launch.name: launch for launch in launches}.values())
    sizes = [0, *itertools.accumulate(chain[0].groups if len(chain) == 1 else 1 for chain in kernel.chains)]
    groups = sizes[-1]

    def call(launch: Launch, item: str) -> str:
        kind = [kind.name for kind in kinds].index(launch.name)
        arguments = "".join(f"(__global void *)b{numbers[storage]}, " for storage in launch.storages)
        return f"JOIN(NAME, _{kind}_item)({arguments}{item}, scratch);"

    def in_turn(launch: Launch) -> str:
        sizes.append(launch.groups)
        return f"NO_UNROLL for (idx item = 0; item < table[{len(sizes) - 1}]; item++) {{ {call(launch, 'item')} }}"

    branches = []
    for at, chain in enumerate(kernel.chains):
        work = f" {_BARRIER} ".join(map(in_turn, chain)) if len(chain) > 1 else call(chain[0], f"group - table[{at}]")
        # Without a last barrier, PoCL 7.1 lets the first work-item decide a branch's last `if` for all of them.
        branches.append(f"if (group < table[{at + 1}]) {{ {work} {_BARRIER} }} else")
    parameters = [
        f"__global {'float *' if x in writes else 'const float *restrict '}b{at}" for x, at in numbers.items()
    ]
    defines = {
        "GROUP_SIZE": str(first.group_size),
        "PARAMETERS": ", ".join([*parameters, "__global const int *restrict table"]),
        "SCRATCH_BYTES": str(max(16, *(x.mergeable.scratch_bytes for x in launches if x.mergeable))),
        "CHAINS": " \\\n".join(branches),
    }
    digest = hashlib.blake2b(repr(([kind.name for kind in kinds], defines)).encode(), digest_size=8)
    name = f"gpu_merged{'_matvec' if _is_heavy(first) else ''}_{first.group_size}_{digest.hexdigest()}"
    functions = "".join(kind.source.replace(kind.name, f"{name}_{at}") for at, kind in enumerate(kinds))
    functions = functions.replace("*restrict ", "*")  # in a chain, one's results are the next one's operands
    text = source.as_functions(functions, shares_scratch=True)
    text += source.instantiate("gpu/merged.cl", defines | {"NAME": name})
    return Launch(
        name,
        text,
        (*numbers, Storage.of_sizes(sizes)),
        tuple(writes),
        groups,
        first.group_size,
        tuple(sizes),
        flops=sum(launch.flops for launch in launches),
        origins=tuple(dict.fromkeys(origin for launch in launches for origin in launch.origins)),
    )
