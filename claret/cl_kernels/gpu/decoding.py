"""The kernels for a decoder's token. One self-test covers them all, and the general kernels stand behind them."""

from dataclasses import dataclass
from typing import ClassVar

from claret.cl_kernels.backend import Intrinsic
from claret.cl_kernels.target import Target

_NAME = "the kernels for decoding"


@dataclass(frozen=True)
class Decoding(Intrinsic):
    """Matmuls of few rows, attention with one query, merged launches and packed uploads."""

    self_test: ClassVar[str] = "decoding"

    has_prmt: bool = False  # NVIDIA converts integers to floats at an eighth of the rate at which it permutes bytes


def candidates(target: Target) -> list[Intrinsic]:
    plain = Decoding(_NAME, "float32")
    return [Decoding(f"{_NAME}, with prmt", "float32", True), plain] if target.architecture[:3] == "sm_" else [plain]
