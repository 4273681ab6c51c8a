"""Joins the launches that update weights, and those of a token: a GPU takes longer to start one than to run it."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from claret.cl_kernels.backend import Batcher
from claret.cl_kernels.codegen import source
from claret.cl_kernels.codegen.launch import Launch
from claret.cl_kernels.codegen.view import Storage
from claret.cl_kernels.gpu import attention_row, merging
from claret.geometry import INT32, ceil_div

_MOST_BUFFERS = 127  # OpenCL promises room for 128 pointers
_FEWEST_LAUNCHES = 4  # fewer do not repay a kernel of their own


class GpuBatcher(Batcher):
    def __init__(self, may_join_updates: Callable[[], bool]) -> None:
        self._may_join_updates = may_join_updates
        self._decodes = False

    def consider(self, launches: Sequence[Launch], state: Iterable[Storage]) -> None:
        """Only a token's plan runs often enough, and on little enough, to repay kernels that serve no other plan."""
        self._decodes = any(launch.name.startswith(attention_row.KERNEL_PREFIX) for launch in launches)
        self.packs_uploads = self._decodes

    def merge(self, launches: Sequence[Launch]) -> list[Launch]:
        return merging.merge(launches) if self._decodes else list(launches)

    def join_independent(self, launches: Sequence[Launch]) -> Iterator[Launch]:
        by_kernel = defaultdict(list)
        for launch in launches:
            by_kernel[launch.name].append(launch)
        for alike in by_kernel.values():
            yield from _join(alike) if len(alike) >= _FEWEST_LAUNCHES and self._may_join_updates() else alike


def _join(launches: list[Launch]) -> Iterator[Launch]:
    first = launches[0]
    own = [at for at, x in enumerate(first.arguments) if any(other.arguments[at] is not x for other in launches)]
    shared = [at for at in range(len(first.arguments)) if at not in own]
    slots = (_MOST_BUFFERS - len(shared)) // len(own)
    padded = 1 << (slots - 1).bit_length()  # for the binary search
    name, text = _source(first, shared, own, slots, padded)
    for number in range(ceil_div(len(launches), slots)):
        steps = launches[number * slots : (number + 1) * slots]
        *starts, groups = itertools.accumulate((step.groups for step in steps), initial=0)
        table = Storage.from_array(np.array(starts + [groups] * (padded - len(steps)), INT32))
        filled = steps + steps[-1:] * (slots - len(steps))  # not every driver takes a null pointer
        arguments = (table, *(first.arguments[at] for at in shared), *(x.arguments[at] for x in filled for at in own))
        writes = tuple(storage for step in steps for storage in step.writes)
        origins = tuple(dict.fromkeys(origin for step in steps for origin in step.origins))
        yield Launch(name, text, arguments, writes, groups, first.group_size, origins=origins)


def _source(kernel: Launch, shared: list[int], own: list[int], slots: int, padded: int) -> tuple[str, str]:
    digest = hashlib.blake2b(repr((kernel.name, own)).encode(), digest_size=8)
    name = f"gpu_joined_{kernel.group_size}_{digest.hexdigest()}"
    parameters = [f"b{at}" for at in shared] + [f"b{at}_{slot}" for slot in range(slots) for at in own]
    cases = (f"case {slot}: {''.join(f'b{at} = b{at}_{slot}; ' for at in own)}break;" for slot in range(1, slots))
    defines = {
        "NAME": name,
        "GROUP_SIZE": str(kernel.group_size),
        "SLOTS": str(padded),
        "PARAMETERS": ", ".join(f"__global float *{parameter}" for parameter in parameters),
        "FIRST_ARGUMENTS": " ".join(f"__global float *b{at} = b{at}_0;" for at in own),
        "OTHER_ARGUMENTS": " ".join(cases),
        "BODY": f"{name}_body_item",
        "ARGUMENTS": ", ".join(f"(__global void *)b{at}" for at in range(len(kernel.arguments))),
    }
    body = source.as_functions(kernel.source.replace(kernel.name, f"{name}_body"))
    return name, body + source.instantiate("gpu/joined.cl", defines)
