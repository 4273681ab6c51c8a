"""The dot product instructions that a CPU may have. They are inline assembly, since a driver's LLVM may not know it."""

import functools

import numpy as np

from claret.cl_kernels.backend import DotProduct, IntegerDot, Intrinsic
from claret.geometry import BFLOAT16

_UINT8, _INT8, _INT16 = map(np.dtype, (np.uint8, np.int8, np.int16))
_ONES = '"v"((INTS)0x10001)'
_SIZES = '"v"(sizes)'


def _x86(instruction: str, registers: str = "v") -> str:
    return f'__asm__("{instruction} %2,%1,%0" : "+{registers}"(sum) : "{registers}"(a), "{registers}"(b));'


def _with_addition(steps: str, *more: str, addition: str = "vpaddd") -> str:
    """`steps` leave pairs in %1. They and the addition are one statement, so that one spare register serves a tile."""
    given = ", ".join(['"v"(a)', '"v"(b)', *more])
    return f'{{ INTS pairs; __asm__("{steps}; {addition} %1,%0,%0" : "+v"(sum), "=&v"(pairs) : {given}); }}'


def _with_signs_moved(steps: str, *more: str) -> str:
    """`steps` take the sizes of `a` in %4, and in %1 `b` with the signs of `a`. The sizes serve a whole tile."""
    sizes = '__asm__("vpabsb %1,%0" : "=x"(sizes) : "x"(a));'
    return f"{{ INTS sizes; {sizes} {_with_addition(f'vpsignb %2,%3,%1; {steps}', _SIZES, *more)} }}"


def _arm(instruction: str) -> str:
    return f'__asm__("{instruction}" : "+w"(sum) : "w"(a), "w"(b));'


@functools.cache
def candidates(features: tuple[str, ...], width: int) -> list[Intrinsic]:
    """`features` has Linux's names. vpmaddubsw would saturate on full 8-bit values, so AVX2 takes pairs of shorts."""
    by_shorts = _with_addition("vpmaddwd %3,%2,%1")
    by_small_bytes = _with_addition("vpmaddubsw %3,%2,%1; vpmaddwd %4,%1,%1", _ONES)
    has_signs = width == 8 and "avx512f" not in features  # vpsignb cannot take AVX-512's registers
    by_signs = _with_signs_moved("vpmaddubsw %1,%4,%1; vpmaddwd %5,%1,%1", _ONES) if has_signs else ""
    in_shorts = (
        _with_addition("vpmaddubsw %3,%2,%1", addition="vpaddw"),
        f'__asm__("vpmaddwd %1,%0,%0" : "+v"(sum) : {_ONES});',
    )
    avx2 = IntegerDot("vpmaddwd (AVX2)", "float32", _INT16, _INT16, by_shorts, by_small_bytes, by_signs, in_shorts)
    sdot = _arm("sdot %0.4s, %1.16b, %2.16b")
    vex = _x86("%{vex%} vpdpbusd", "x")
    known: list[tuple[str, tuple[int, ...], Intrinsic]] = [
        ("avx512_vnni", (8, 16), IntegerDot("vpdpbusd (AVX-512 VNNI)", "float32", _UINT8, _INT8, _x86("vpdpbusd"))),
        ("avx_vnni", (8,), IntegerDot("vpdpbusd (AVX-VNNI)", "float32", _UINT8, _INT8, vex)),
        ("avx2", (8, 16), avx2),
        ("asimddp", (4,), IntegerDot("sdot", "float32", _INT8, _INT8, sdot, signed_code=sdot)),
        ("avx512_bf16", (8, 16), DotProduct("vdpbf16ps", "bfloat16", BFLOAT16, BFLOAT16, _x86("vdpbf16ps"))),
        ("bf16", (4,), DotProduct("bfdot", "bfloat16", BFLOAT16, BFLOAT16, _arm("bfdot %0.4s, %1.8h, %2.8h"))),
    ]
    return [path for feature, widths, path in known if feature in features and width in widths]


def trials_of(dot: IntegerDot) -> str:
    """For dot_test.cl: each form, with the widest operands that the kernels give it."""
    operands = {_UINT8: "uchar, 0, 255", _INT8: "char, -128, 127", _INT16: "short, -255, 255"}
    code, widening = dot.short_codes or ("", "")
    forms = [
        (operands[dot.left], operands[dot.right], "", dot.code),
        (operands[_UINT8], "char, -64, 64", "", dot.small_code),
        (operands[_INT8], "char, -127, 127", "", dot.signed_code),
        ("uchar, 0, 63", "char, -127, 127", widening, code),
    ]
    return " ".join(f"TRY({', '.join(form)})" for form in forms if form[-1])
