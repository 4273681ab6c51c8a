"""Reads the .cl files, and joins filled-in templates into one program."""

import functools
import re
from collections.abc import Iterable
from importlib import resources

from claret.cl_kernels.codegen.launch import Target


@functools.cache
def read(path: str) -> str:
    return (resources.files("claret.cl_kernels") / "sources" / path).read_text(encoding="utf-8")


def instantiate(path: str, defines: dict[str, str]) -> str:
    """A file between its macros and their removal, so that several instances can share a program."""
    text = "".join(f"#define {name} {value}\n" for name, value in defines.items()) + read(path)
    defined = dict.fromkeys(re.findall(r"^#define (\w+)", text, re.MULTILINE))
    return text + "".join(f"#undef {name}\n" for name in defined)


def program(target: Target, kernels: Iterable[str]) -> str:
    """One program builds far faster than one for each kernel."""
    parts = [f"typedef {'long' if target.family == 'cpu' else 'int'} idx;\n", read("common.cl")]
    if target.vector_width > 1:
        parts.append(instantiate("vectors.cl", {"W": str(target.vector_width)}))
    parts += [instantiate("math.cl", {"W": str(width)}) for width in sorted({1, target.vector_width})]
    return "".join([*parts, *kernels])
