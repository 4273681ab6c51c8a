"""The dot product instructions that a CPU may have. They are inline assembly, since a driver's LLVM may not know it."""

import functools

import numpy as np

from claret.cl_kernels.backend import DotProduct, IntegerDot, Intrinsic
from claret.geometry import BFLOAT16

_UINT8, _INT8, _INT16 = map(np.dtype, (np.uint8, np.int8, np.int16))


def _x86(instruction: str, registers: str = "v") -> str:
    return f'__asm__("{instruction} %2,%1,%0" : "+{registers}"(sum) : "{registers}"(a), "{registers}"(b));'


def _with_addition(steps: str, *more: str) -> str:
    """`steps` leave pairs in %1. They and the addition are one statement, so that one spare register serves a tile."""
    given = ", ".join(['"v"(a)', '"v"(b)', *more])
    return f'{{ INTS pairs; __asm__("{steps}; vpaddd %1,%0,%0" : "+v"(sum), "=&v"(pairs) : {given}); }}'


def _arm(instruction: str) -> str:
    return f'__asm__("{instruction}" : "+w"(sum) : "w"(a), "w"(b));'


@functools.cache
def candidates(features: tuple[str, ...], width: int) -> list[Intrinsic]:
    """`features` has Linux's names. vpmaddubsw would saturate on full 8-bit values, so AVX2 takes pairs of shorts."""
    by_shorts = _with_addition("vpmaddwd %3,%2,%1")
    by_small_bytes = _with_addition("vpmaddubsw %3,%2,%1; vpmaddwd %4,%1,%1", '"v"((INTS)0x10001)')
    vex = _x86("%{vex%} vpdpbusd", "x")
    known: list[tuple[str, tuple[int, ...], Intrinsic]] = [
        ("avx512_vnni", (8, 16), IntegerDot("vpdpbusd (AVX-512 VNNI)", "float32", _UINT8, _INT8, _x86("vpdpbusd"))),
        ("avx_vnni", (8,), IntegerDot("vpdpbusd (AVX-VNNI)", "float32", _UINT8, _INT8, vex)),
        ("avx2", (8, 16), IntegerDot("vpmaddwd (AVX2)", "float32", _INT16, _INT16, by_shorts, by_small_bytes)),
        ("asimddp", (4,), IntegerDot("sdot", "float32", _INT8, _INT8, _arm("sdot %0.4s, %1.16b, %2.16b"))),
        ("avx512_bf16", (8, 16), DotProduct("vdpbf16ps", "bfloat16", BFLOAT16, BFLOAT16, _x86("vdpbf16ps"))),
        ("bf16", (4,), DotProduct("bfdot", "bfloat16", BFLOAT16, BFLOAT16, _arm("bfdot %0.4s, %1.8h, %2.8h"))),
    ]
    return [path for feature, widths, path in known if feature in features and width in widths]
