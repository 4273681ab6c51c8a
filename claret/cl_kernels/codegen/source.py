"""Reads the .cl files, and joins filled-in templates into one program."""

import functools
import re
from collections.abc import Iterable
from importlib import resources

from claret.cl_kernels.codegen.launch import Target

KERNELS_WORTH_A_PROGRAM = 4  # fewer do not repay a program's fixed cost


@functools.cache
def read(path: str) -> str:
    return (resources.files("claret.cl_kernels") / "sources" / path).read_text(encoding="utf-8")


def instantiate(path: str, defines: dict[str, str]) -> str:
    """A file between its macros and their removal, so that several instances can share a program."""
    text = "".join(f"#define {name} {value}\n" for name, value in defines.items()) + read(path)
    defined = dict.fromkeys(re.findall(r"^#define (\w+)", text, re.MULTILINE))
    return text + "".join(f"#undef {name}\n" for name in defined)


@functools.cache
def preamble(family: str, vector_width: int) -> str:
    opening = "#define CPU_FAMILY\ntypedef long idx;\n" if family == "cpu" else "typedef int idx;\n"
    parts = [opening, read("common.cl"), read("entry.cl")]
    if vector_width > 1:
        parts.append(instantiate("vectors.cl", {"W": str(vector_width)}))
    return "".join(parts + [instantiate("math.cl", {"W": str(width)}) for width in sorted({1, vector_width})])


def program(target: Target, kernels: Iterable[str]) -> str:
    return preamble(target.family, target.vector_width) + "".join(kernels)
