"""Bounds on models, on texts and on the kernel cache. Assign to one, or set CLARET_ and its name in capitals."""

import contextlib
import os
import sys
from pathlib import Path

from claret.errors import InputError


def machine_memory() -> int:
    """What the machine, the container and the process's own limit allow."""
    sizes = [2**40]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(ValueError, OSError):
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if sys.platform != "win32":
        import resource

        sizes.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    return min(size for size in sizes if size > 0)


def _setting(name: str, default: int) -> int:
    text = os.environ.get(f"CLARET_{name.upper()}", str(default))
    if not text.isdecimal():
        raise InputError(f"CLARET_{name.upper()} must be a whole number, but is {text!r}")
    return int(text)


max_tensor_bytes = _setting("max_tensor_bytes", machine_memory())
max_nodes = _setting("max_nodes", 500_000)  # with functions inlined and loops unrolled
max_nesting = _setting("max_nesting", 32)  # of subgraphs and function calls
max_loop_trips = _setting("max_loop_trips", 10_000)
max_text_chars = _setting("max_text_chars", 10_000_000)  # of a prompt, a row, or a value in a chat template
max_template_chars = _setting("max_template_chars", 200_000)  # of a chat template's source
max_template_seconds = _setting("max_template_seconds", 2)  # of processor time, to render one chat
max_template_bytes = _setting("max_template_bytes", 1 << 28)  # of all the values computed for one chat
max_cache_bytes = _setting("max_cache_bytes", 1 << 30)  # of compiled kernels and saved plans on disk
max_plan_bytes = _setting("max_plan_bytes", 1 << 27)  # of the arrays that are saved with a plan; 0 turns saving off


def exceeded(name: str, what: str) -> str:
    """The message for a refusal."""
    return f"{what}, past the limit of {globals()[name]:,}; raise claret.limits.{name} or CLARET_{name.upper()}"
