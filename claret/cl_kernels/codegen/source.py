"""Reads the .cl files, and fills in their macros."""

import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_END_OF_ONCE = "#endif  // once\n"

COST_OF_A_PROGRAM = 9000  # what any program takes to compile, as `compile_cost` counts


@functools.cache
def read(path: str) -> str:
    text = (_PACKAGE / path).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"\n', lambda line: read(line[1]), text, flags=re.MULTILINE)


@functools.cache
def digest() -> str:
    """A hash of all that goes into the kernels."""
    files = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".cl", ".py"))
    return hashlib.blake2b(b"".join(map(Path.read_bytes, files))).hexdigest()


@functools.cache
def header(path: str) -> dict[str, bool]:
    """The macros that a template takes, and whether each is required."""
    lines = re.findall(r"^//   (.+?):", read(path), re.MULTILINE)
    return {name.strip("[]"): not name.startswith("[") for line in lines for name in line.split(", ")}


def instantiate(path: str, defines: dict[str, str]) -> str:
    """A file between its macros and their removal, so that several instances can share a program."""
    given = {signature.partition("(")[0] for signature in defines}
    required = (name for name, is_required in header(path).items() if is_required)
    # The preprocessor would read a missing switch as 0.
    if missing := [name for name in required if name.replace("_n", "_0") not in given]:
        raise TypeError(f"{path} takes the macros {', '.join(missing)}, which its launcher has not defined")
    text = "".join(f"#define {name} {value}\n" for name, value in defines.items()) + read(path)
    defined = dict.fromkeys(re.findall(r"^#define (\w+)", text, re.MULTILINE))
    return text + "".join(f"#undef {name}\n" for name in defined)


def compile_cost(texts: Iterable[str]) -> int:
    """The length of kernels' sources follows their time to compile closely enough to share that out."""
    return sum(map(len, {part for text in texts for part in text.split(_END_OF_ONCE)}))


def once(name: str, text: str) -> str:
    """The text under an include guard."""
    return f"#ifndef HAS_{name}\n#define HAS_{name}\n{text}{_END_OF_ONCE}"


def as_functions(kernels: str, shares_scratch: bool = False) -> str:
    """Each kernel NAME becomes a function NAME_item, which also takes its group's number, and perhaps `scratch`."""
    entry = read("codegen/entry.cl")
    switches = "#define AS_FUNCTION\n" + ("#define SHARES_SCRATCH\n" if shares_scratch else "")
    return f"{switches}{entry}{kernels}#undef AS_FUNCTION\n#undef SHARES_SCRATCH\n{entry}"


@functools.cache
def preamble(opening: str, vectors_path: str, *widths: int) -> str:
    """`opening` defines `idx`, the type of positions, and any switches of the files that follow."""
    parts = [opening, read("codegen/prelude.cl"), read("codegen/ggml.cl"), read("codegen/entry.cl")]
    for width in sorted({1, *widths}):
        paths = [vectors_path, "codegen/blocks.cl", "codegen/math.cl"] if width > 1 else ["codegen/math.cl"]
        parts += [instantiate(path, {"W": str(width)}) for path in paths]
    return "".join(parts)
