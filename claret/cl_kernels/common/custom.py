"""Launches a user's own kernel, which expects whole row-major tensors."""

from typing import Any

import numpy as np

from claret.cl_kernels.backend import Recorder
from claret.cl_kernels.codegen.launch import Launch
from claret.cl_kernels.codegen.view import Storage, View
from claret.cl_kernels.common.maps import copy
from claret.geometry import ceil_div

_GROUP_SIZE = 64


def custom(
    recorder: Recorder, result: View, *operands: View, source: str, name: str, scalars: tuple[np.generic, ...], **_: Any
) -> None:
    if not result.size:
        return
    group_size = min(_GROUP_SIZE, 1 << recorder.target.largest_group.bit_length() - 1)
    storages = [_row_major(recorder, x).storage for x in operands]
    arguments: tuple[Storage | np.generic, ...] = (*storages, result.storage, np.int32(result.size), *scalars)
    groups = ceil_div(result.size, group_size)
    recorder.launches.append(Launch(name, source, arguments, (result.storage,), groups, group_size, standalone=True))


def _row_major(recorder: Recorder, x: View) -> View:
    if x == View.over(x.storage, x.shape) and not x.storage.iota:
        return x
    whole = View.fresh(x.shape, x.dtype, invariant=x.invariant)
    copy(recorder, x, whole)
    return whole
