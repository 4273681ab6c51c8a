"""What the compiler may ask of a back end. Nothing outside this package knows which one it has."""

import contextlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from claret.cl_kernels.codegen.body import Body
from claret.cl_kernels.codegen.builder import KernelBuilder
from claret.cl_kernels.codegen.gemm import Gemm
from claret.cl_kernels.codegen.launch import JoinedProgram, Launch, Repeat, ShapeKey
from claret.cl_kernels.codegen.view import Run, Storage, View
from claret.cl_kernels.target import Target
from claret.geometry import Axes, DType, OperandType, Shape, Window

Tile = tuple[int, ...]  # of a GEMM; its meaning is the back end's own


class Tensor(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


@dataclass(frozen=True)
class FusedOp:
    """A fusion root, with the elementwise work on its result."""

    name: str  # of the primitive
    operands: Sequence[View]
    attrs: Mapping[str, Any]
    body: Body


@dataclass(frozen=True)
class Matvec:
    """A matmul of few rows. Of two, the second's body reads the first's only result, which is then not stored."""

    ops: tuple[FusedOp, ...]
    prologue: Body | None = None  # reductions along the rows, which make the first operand; that is then not stored


@dataclass
class Recorder:
    """Collects the launches of one plan, in order."""

    backend: "Backend"
    launches: list[Launch] = field(default_factory=list)
    copies: dict[Hashable, View] = field(default_factory=dict)  # padded and packed operands, for their next reader
    uses: Counter[View] = field(default_factory=Counter)  # of each GEMM's right operand, so far

    @property
    def target(self) -> Target:
        return self.backend.target

    def kernel(self, template: str, width: int | None = None) -> KernelBuilder:
        """`template` is a path, absolute or within this package. `width` is the back end's unless given."""
        backend = self.backend
        return backend.builder(self.launches, template, width or backend.vector_width, backend.group_size)

    def shape_key(self, work: Gemm) -> Callable[[], str]:
        kind = work.shape_key(self.backend.name).rpartition(" ")[0]
        return ShapeKey(kind, (work.batches, work.rows, work.k, work.cols))

    @contextlib.contextmanager
    def repeating(self, count: int) -> Iterator[None]:
        """The block's launches run `count` times, in order. A kernel learns its trip from a counter in a buffer."""
        start = len(self.launches)
        repeat = Repeat(count)
        copies, self.copies = self.copies, {}  # a copy holds one trip's values
        yield
        self.copies = copies
        self.launches[start:] = [replace(launch, repeat=repeat) for launch in self.launches[start:]]


class Batcher:
    """Joins a plan's consecutive launches into fewer. This one joins none."""

    counters: Storage | None = None  # what joined launches keep from run to run; it starts as zeros
    programs: Sequence[JoinedProgram] = ()  # those of the session's earlier plans, and then this one's too
    is_saved = False  # whether the plan is kept for later processes, which repays more compiling
    packs_uploads = False  # whether the plan's small inputs and tables go to the device in one transfer

    def consider(self, launches: Sequence[Launch], state: Iterable[Storage]) -> None:
        """Hears of all launches that a new plan makes on each run, before `join` does."""

    def merge(self, launches: Sequence[Launch]) -> list[Launch]:
        """Fewer launches that do the same, in any valid order. It comes before storages are given their slots."""
        return list(launches)

    def join(self, launches: Sequence[Launch], slots: Mapping[Storage, int]) -> Iterator[Launch]:
        """Storages with one slot always have one buffer, so a single argument may stand for them."""
        return iter(launches)

    def join_independent(self, launches: Sequence[Launch]) -> Iterator[Launch]:
        """Join elementwise launches that may run in any order."""
        return self.join(launches, {})


@dataclass(frozen=True)
class Intrinsic:
    """Something beyond portable OpenCL, which a device must get right in a self-test before it is used."""

    self_test: ClassVar[str]  # the kind of work that uses it: "matmul", "integers", "reductions" and so on

    name: str
    operands: OperandType


@dataclass(frozen=True)
class DotProduct(Intrinsic):
    """An instruction that adds the products of the narrow values in two 32-bit words to a sum."""

    self_test: ClassVar[str] = "matmul"

    left: DType
    right: DType
    code: str  # a C statement on `sum`, `a` and `b`

    @property
    def count(self) -> int:
        return 4 // self.left.itemsize


@dataclass(frozen=True)
class IntegerDot(DotProduct):
    self_test: ClassVar[str] = "integers"

    small_code: str = ""  # if `code` takes no bytes: a statement for bytes whose pairs of products fit 16 bits
    signed_code: str = ""  # a statement for two signed bytes, of which `b` is not -128
    short_codes: tuple[str, ...] = ()  # `small_code` in two steps: one that sums in 16 bits, and one that widens `sum`

    def for_right_within(self, low: int, high: int) -> DotProduct:
        """The fastest form for such values in `b`. Most quantizers can leave weights 7 bits for this."""
        if self.small_code and max(-low, high) <= 64:
            return DotProduct(self.name, self.operands, np.dtype(np.uint8), np.dtype(np.int8), self.small_code)
        return self


_Intrinsic = TypeVar("_Intrinsic", bound=Intrinsic)


@dataclass(frozen=True)
class Backend(ABC):
    """A set of kernels for one device. `common.backend.CommonBackend` implements all that suits any device."""

    name: ClassVar[str]  # for `kernels=`
    fusible_pairs: ClassVar[frozenset[tuple[str, str]]] = frozenset()  # the ops that `can_fuse` may accept
    builder: ClassVar[type[KernelBuilder]] = KernelBuilder
    map_template: ClassVar[str]  # for elementwise work
    pads_in_loads: ClassVar[bool] = False  # whether its GEMM takes `a_masks`, and so needs no padded copy
    reads_narrow_scales: ClassVar[bool] = False  # whether quantized blocks may have scales of 16 bits
    drops_in_attention: ClassVar[bool] = False  # whether its kernels for attention take dropout
    longest_thin_k: ClassVar[int] = 0  # of a second product that its GEMM can add

    target: Target
    tuned: Callable[[str], Tile | None] = lambda shape_key: None
    user_options: str = ""  # for the OpenCL compiler
    batches_launches: bool = True
    self_test_failure: Callable[[Intrinsic], str] = lambda intrinsic: "it has not been tested"  # empty if passed

    # How its kernels are compiled.

    @property
    @abstractmethod
    def vector_width(self) -> int:
        """The floats that a work-item handles at once."""

    @property
    @abstractmethod
    def group_size(self) -> int:
        """The largest work-group to use: a power of two."""

    @property
    @abstractmethod
    def preamble(self) -> str:
        """The source that precedes the kernels of each program."""

    @property
    def build_options(self) -> str:
        return self.user_options

    def width_holding(self, vectors: int) -> int:
        """The vector width for a kernel that keeps so many in registers."""
        return self.vector_width

    def intrinsics(self) -> Sequence[Intrinsic]:
        """The intrinsics that the device may have. Where several serve one end, the best comes first."""
        return ()

    def self_test_program(self, intrinsic: Intrinsic) -> str:
        """A kernel `self_test` that stores 1 if the intrinsic works. Without one, a small graph is the test."""
        return ""

    def usable_intrinsic(
        self, kind: type[_Intrinsic], suits: Callable[[_Intrinsic], bool] = lambda _: True
    ) -> _Intrinsic | None:
        """The best intrinsic of this kind that passes its self-test, which runs only when it is first wanted."""
        wanted = (intrinsic for intrinsic in self.intrinsics() if isinstance(intrinsic, kind) and suits(intrinsic))
        return next((intrinsic for intrinsic in wanted if not self.self_test_failure(intrinsic)), None)

    # The compiler's questions.

    def multiplies_in(self, operands: OperandType) -> bool:
        """Whether its GEMM gains by rounding its operands to this type."""
        return False

    def attends_in(self, operands: Sequence[Tensor], precision: OperandType) -> bool:
        """Whether its kernels for this attention and its gradient multiply in that type, and can store it.

        They get the attribute `operands`, and `overflow` for the status word and code that report a large operand.
        """
        return False

    def widens_first(self, op: str, operands: Sequence[Tensor]) -> Sequence[int]:
        """The positions of the operands that it would copy to float32, if they were stored in 16 bits."""
        return ()

    def integer_dot(self) -> IntegerDot | None:
        return self.usable_intrinsic(IntegerDot)

    def float_dot(self, operands: OperandType) -> DotProduct | None:
        return (
            None if operands == "float32" else self.usable_intrinsic(DotProduct, lambda dot: dot.operands == operands)
        )

    @abstractmethod
    def unsupported_reason(self, op: str, result: Tensor, operands: Sequence[Tensor], attrs: Mapping[str, Any]) -> str:
        """Why it has no kernel for a primitive; empty if it has one."""

    @abstractmethod
    def image_order(self, rank: int) -> Axes:
        """The layout that it prefers for the results of convolutions and pooling."""

    @abstractmethod
    def filter_order(self, rank: int) -> Axes:
        """The layout that it prefers for a convolution's weight."""

    @abstractmethod
    def allows_another_pass(self, operand: View, axes: Axes) -> bool:
        """Whether a reduction's kernel can pass over its operand again, once it has the totals."""

    def panel_width(self, cols: int) -> int:
        """The columns in each panel, if its GEMM packs a weight into panels and takes one that is so already."""
        return 0

    def has_fused_kernel(self, op: str, operands: Sequence[Tensor], precision: OperandType = "float32") -> bool:
        """Whether it has a kernel for an opaque op that can also be expanded into its parts."""
        return False

    def can_fuse(self, producer: FusedOp, consumer: FusedOp) -> bool:
        """Whether one kernel does both. The producer's only result is the consumer's first operand."""
        return False

    def caps_scores(self, operands: Sequence[Tensor]) -> bool:
        """Whether its kernel for this attention takes a softcap."""
        return False

    def is_matvec(self, operands: Sequence[View], attrs: Mapping[str, Any]) -> bool:
        """Whether `launch_matvec` takes this matmul."""
        return False

    def can_fuse_matvec(self, work: Matvec) -> bool:
        """Whether one kernel does all of it. `is_matvec` has accepted its ops."""
        return False

    def batcher(self) -> Batcher:
        return Batcher()

    @abstractmethod
    def tile_choices(self, operands: OperandType = "float32") -> list[Tile]:
        """The tiles that the tuner tries."""

    # The compiler's requests for launches.

    @abstractmethod
    def launch_fused(self, recorder: Recorder, *ops: FusedOp) -> None:
        """One op, or a pair that `can_fuse` has accepted."""

    def launch_matvec(self, recorder: Recorder, work: Matvec) -> None:
        raise NotImplementedError

    @abstractmethod
    def launch_opaque(
        self,
        recorder: Recorder,
        op: str,
        results: Mapping[int, View],
        operands: Sequence[View],
        attrs: Mapping[str, Any],
    ) -> None:
        """`results` holds those that are used, by their positions."""

    @abstractmethod
    def launch_elementwise(self, recorder: Recorder, body: Body, shape: Shape, status: View | None = None) -> None:
        """Given a status word, the kernel does nothing once a check has failed."""

    @abstractmethod
    def launch_reduction(self, recorder: Recorder, body: Body, operand: View, axes: Axes) -> None:
        """`operand` gives the loops their shape and order."""

    # What the launchers in `common` leave to each back end.

    @abstractmethod
    def blocks(self, cols: int) -> tuple[int, int]:
        """How many rows and columns of a window or a sort one work-item takes."""

    @abstractmethod
    def launch_map(self, recorder: Recorder, kernel: KernelBuilder, body: Body, runs: Sequence[Run]) -> None:
        """`kernel` has `map_template`. `runs` are the loops, outermost first."""

    @abstractmethod
    def launch_gemm(self, recorder: Recorder, body: Body, work: Gemm) -> None:
        """The result is not empty."""

    @abstractmethod
    def launch_depthwise(self, recorder: Recorder, body: Body, x: View, weight: View, window: Window) -> None: ...

    @abstractmethod
    def reducer(self) -> "Reducer": ...

    def winograd_costs(self) -> "WinogradCosts | None":
        """What Winograd's method costs here. None keeps every convolution to the direct method."""
        return None


@dataclass(frozen=True)
class WinogradCosts:
    """The costs of Winograd's method for each transformed element, in multiply-adds of a GEMM."""

    tile: float
    invariant_weight: float
    changing_weight: float
    launches: float = 0  # for the whole convolution


class Reducer(ABC):
    """The two templates for reductions, and how they share out the work."""

    rows_template: ClassVar[str]  # along the innermost axis
    columns_template: ClassVar[str]  # along other axes
    shortest_part: ClassVar[int]  # of a column
    keeps_exponentials: ClassVar[bool]  # from one pass over a row to the next, rather than computing them again

    @abstractmethod
    def launch_rows(self, kernel: KernelBuilder, rows: int, parts: tuple[int, int], part: tuple[int, int]) -> None:
        """Each row is cut into `parts` along its outer and its inner loop. `part` has the extents of one."""

    @abstractmethod
    def launch_columns(self, kernel: KernelBuilder, sets: int, rows: int, cols: int) -> None:
        """There are `sets` blocks of `rows` x `cols`."""
