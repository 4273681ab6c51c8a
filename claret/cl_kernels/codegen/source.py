"""Reads the .cl files, and fills in their macros."""

import functools
import re
from importlib import resources

KERNELS_WORTH_A_PROGRAM = 4  # fewer do not repay a program's fixed cost


@functools.cache
def read(path: str) -> str:
    return (resources.files("claret.cl_kernels") / path).read_text(encoding="utf-8")


def instantiate(path: str, defines: dict[str, str]) -> str:
    """A file between its macros and their removal, so that several instances can share a program."""
    text = "".join(f"#define {name} {value}\n" for name, value in defines.items()) + read(path)
    defined = dict.fromkeys(re.findall(r"^#define (\w+)", text, re.MULTILINE))
    return text + "".join(f"#undef {name}\n" for name in defined)


@functools.cache
def preamble(opening: str, vector_width: int) -> str:
    """`opening` defines `idx`, the type of positions, and any switches of the files that follow."""
    parts = [opening, read("codegen/prelude.cl"), read("codegen/entry.cl")]
    if vector_width > 1:
        parts.append(instantiate("codegen/vectors.cl", {"W": str(vector_width)}))
    return "".join(parts + [instantiate("codegen/math.cl", {"W": str(width)}) for width in sorted({1, vector_width})])
