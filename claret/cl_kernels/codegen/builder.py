"""Collects one kernel's macros and arguments.

Extents, strides, offsets and scalar constants are read from a small table at run time, so the source, and with it
the compiled kernel, serves every size. Only the structure of the work is compiled in.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from claret.cl_kernels.codegen import source
from claret.cl_kernels.codegen.launch import STATUS_CLEAR, Launch, Mergeable
from claret.cl_kernels.codegen.types import STORED_AS, c_ggml_type, c_type
from claret.cl_kernels.codegen.view import Blocks, Run, Storage, View
from claret.geometry import BFLOAT16, BOOL, FLOAT16, ceil_div
from claret.symbolic import same

COLUMN = "col"  # the loop variable that vector lanes run along


@dataclass(frozen=True)
class Address:
    """An element's position, and the distance to the next lane's: "0", "1" or a parameter."""

    position: str
    lane_stride: str
    lanes: str = "lanes"  # what a vector load or store is told of their number

    def plus(self, term: str) -> "Address":
        return Address(f"{self.position} + {term}", self.lane_stride)


Indices = Mapping[int, str]  # the C variable that walks each axis of a view


class KernelBuilder:
    def __init__(self, launches: list[Launch], template: str, width: int, largest_group: int) -> None:
        """The finished launch is appended to `launches`."""
        self.width = width
        self.fixed_strides = frozenset[str]()  # the loop variables whose strides are compiled in
        self.has_fixed_alignment = False  # whether weights decide it, so that it can be compiled in
        self._launches = launches
        self._template = template
        self._largest_group = largest_group
        self._defines: dict[str, str] = {"W": str(width)}
        self._functions = ""
        self._table: list[int] = []
        self._begin: list[str] = []
        self._end: list[str] = []
        self._pointers: dict[Storage, str] = {}
        self._written: dict[Storage, None] = {}
        self._read: dict[Storage, None] = {}

    @contextmanager
    def at_width(self, width: int) -> Iterator[None]:
        """Set the vector width, for code that the template runs with another W."""
        usual, self.width = self.width, width
        yield
        self.width = usual

    def define(self, **macros: str | int) -> None:
        for name, value in macros.items():
            self.define_macro(name, value)

    def define_macro(self, signature: str, value: str | int) -> None:
        self._defines[signature] = _text(value)

    def function(self, template: str, macros: Mapping[str, str | int]) -> str:
        """The NAME of a template of functions. Kernels of one program share equal ones, which compile once."""
        defines = ("W", str(self.width)), *((signature, _text(value)) for signature, value in macros.items())
        name, text = _instance(template, defines, 1)
        self._functions += source.once(name, text)
        return name

    def sizes(self, **values: int) -> None:
        """Run-time integers under the names that the template uses."""
        for name, value in values.items():
            self._begin.append(f"const idx {name} = {self._slot(value)};")

    def size(self, value: int) -> str:
        name = f"p{len(self._table)}"
        self.sizes(**{name: value})
        return name

    def divisors(self, **values: int) -> None:
        """Sizes that `quotient` can divide by."""
        self.sizes(**values)

    def quotient(self, dividend: str, divisor: str) -> str:
        return f"QUOTIENT({dividend}, {divisor})"

    def real(self, value: float) -> str:
        name = f"p{len(self._table)}"
        self._begin.append(f"const float {name} = as_float({self._slot(np.float32(value).view(np.int32).item())});")
        return name

    def pointer(self, storage: Storage, write: bool = False) -> str:
        assert not storage.blocks
        if storage.alias_of:
            return f"((__global const {STORED_AS[storage.dtype]} *){self.pointer(storage.alias_of)})"
        (self._written if write else self._read)[storage] = None
        return self._pointers.setdefault(storage, f"b{len(self._pointers)}")

    def lookup(self, table: Storage, position: str) -> str:
        return f"{self.pointer(table)}[{position}]"

    def loops(self, **groups: Sequence[Run]) -> dict[int, str]:
        """Name the runs that each of the template's loop variables stands for.

        For a variable `row`, the template gets `row_count`, and `SPLIT_ROW`, which turns it into one index for
        each run.
        """
        indices: dict[int, str] = {}
        for name, runs in groups.items():
            self.sizes(**{f"{name}_count": math.prod(run.extent for run in runs)})
            split = ""
            rest = name
            for at, run in reversed(list(enumerate(runs))[1:]):
                self.divisors(**{(extent := f"{name}{at}_count"): run.extent})
                split += f"const idx {name}_over{at} = {self.quotient(rest, extent)}; "
                split += f"const idx {name}{at} = {rest} - {name}_over{at} * {extent}; "
                indices[run.axis] = f"{name}{at}"
                rest = f"{name}_over{at}"
            if runs:
                indices[runs[0].axis] = rest
            self.define_macro(f"SPLIT_{name.upper()}", split)
        return indices

    def address(self, view: View, indices: Indices) -> Address:
        terms = [self.size(view.offset)]
        lane_stride = "0"
        for axis, index in indices.items():
            if stride := view.strides[axis]:
                factor = (
                    str(stride)
                    if same((index, stride), (COLUMN, 1)) or index in self.fixed_strides
                    else self.size(stride)
                )
                terms.append(f"{index} * {factor}")
                lane_stride = factor if index == COLUMN else lane_stride
        return Address(" + ".join(terms), lane_stride)

    def load_one(self, view: View, position: str) -> str:
        if view.storage.iota:
            return f"(int)({position})"
        if view.storage.blocks:
            layout, arguments = self._blocks(view.storage.blocks)
            return f"load_{layout}_1({arguments}, {position})"
        pointer = self.pointer(view.storage)
        return f"load_{_kind(view)}_1({pointer} + ({position}))" if _is_narrow(view) else f"{pointer}[{position}]"

    def load(self, view: View, address: Address) -> str:
        """C for the `lanes` elements at an address. Lanes past those hold anything."""
        position = address.position
        stride = address.lane_stride
        first = self.load_one(view, position)
        if self.width == 1:
            return first
        if stride == "0":
            return f"({c_type(view.dtype, self.width)})({'-(int)' if view.dtype == BOOL else ''}{first})"
        if view.storage.iota:
            return f"{first} + LANE_IDS * (int){stride}"
        if view.storage.blocks:
            layout, arguments = self._blocks(view.storage.blocks)
            return f"WIDE(load_{layout}_)({arguments}, {position}, {stride}, {address.lanes})"
        return f"WIDE(load_{_kind(view)}_)({self._vector_at(view, address)})"

    def load_as_float(self, view: View, address: Address) -> str:
        if self.width == 1 or address.lane_stride == "0":
            return f"(FLOATS)(float){self.load_one(view, address.position)}"
        if view.dtype.kind == "f" or view.dtype == BFLOAT16:
            return self.load(view, address)
        return f"WIDE(load_integer_{_kind(view)}_)({self._vector_at(view, address)})"

    def prefetch(self, views: Iterable[View], indices: Indices) -> str:
        """C that prefetches the views that stream from memory."""
        streamed = (x for x in dict.fromkeys(views) if not (x.repeats or x.storage.iota or x.storage.blocks))
        places = (f"{self.pointer(x.storage)} + ({self.address(x, indices).position})" for x in streamed)
        return " ".join(f"PREFETCH({place});" for place in places)

    def store(self, view: View, address: Address, value: str) -> str:
        pointer = self.pointer(view.storage, write=True)
        position = address.position
        stride = address.lane_stride
        if self.width == 1 or stride == "0":
            first = f"({value}).s0" if self.width > 1 else value
            if _is_narrow(view):
                return f"store_{_kind(view)}_1({pointer} + ({position}), {first});"
            return f"{pointer}[{position}] = {first}{' & 1' if view.dtype == BOOL else ''};"
        return f"WIDE(store_{_kind(view)}_)({self._vector_at(view, address)}, {value});"

    def flag(self, status: View, code: int, failed: str) -> str:
        """Failures collect in a register, and reach memory once, when the work-item ends."""
        name = f"failed{len(self._end)}"
        self._begin.append(f"ints{self.width} {name} = 0;")
        self._end.append(
            f"if (ANY_{self.width}({name})) atomic_min({self.pointer(status.storage, True)}, (int){self.size(code)});"
        )
        return f"{name} |= {failed} & ACTIVE;"

    def skip_unless_clear(self, status: View) -> None:
        self._begin.append(f"if ({self.pointer(status.storage)}[0] != {STATUS_CLEAR}) return;")

    def launch_items(self, items: int) -> None:
        """Launch a template whose work-items are independent, and return at once when past `items`."""
        self.sizes(items=items)
        group_size = min(self._largest_group, 64)
        self.launch(ceil_div(items, group_size), group_size)

    def launch(
        self, groups: int, group_size: int = 1, shape_key: Callable[[], str] = str, scratch_bytes: int | None = None
    ) -> None:
        """With `scratch_bytes`, the size of the template's LOCAL_MEMORY, the launch may be merged with others."""
        if not groups:
            return
        self._pointers[Storage.of_sizes(self._table)] = "table"
        self.define(BEGIN=" ".join(self._begin), END=" ".join(self._end))
        parameters = {"PARAMETERS": self._parameters(), "ARGUMENTS": ", ".join(self._pointers.values())}
        name, text = _instance(self._template, tuple((self._defines | parameters).items()), group_size)
        text = self._functions + text
        buffers = tuple(self._pointers), tuple(self._written)
        mergeable = None if scratch_bytes is None else Mergeable(tuple(self._read), scratch_bytes)
        launch = Launch(name, text, *buffers, groups, group_size, tuple(self._table), shape_key, mergeable=mergeable)
        self._launches.append(launch)

    def _vector_at(self, view: View, address: Address) -> str:
        return f"{self.pointer(view.storage)} + ({address.position}), {address.lane_stride}, {address.lanes}"

    def _blocks(self, blocks: Blocks) -> tuple[str, str]:
        """Which loads read them, and their first arguments."""
        if blocks.ggml:
            return "ggml", f"{c_ggml_type(blocks.ggml)}, {self.pointer(blocks.parts[0])}"
        quantized, scales, extra = (self.pointer(blocks.parts[at]) for at in (0, 1, -1))
        kind = "OWN_ZEROS" if blocks.zero is None else "CODES" if blocks.has_codes else "ONE_ZERO"
        of_scales = f"{scales}, {STORED_AS[blocks.parts[1].dtype].upper()}_SCALES"
        of_extra = f"(__global const float *){extra}, {kind}"
        return "blocks", f"{quantized}, {of_scales}, {of_extra}, {blocks.zero or 0}, {blocks.bits}, {blocks.block_size}"

    def _slot(self, value: int) -> str:
        self._table.append(value)
        return f"table[{len(self._table) - 1}]"

    def _parameters(self) -> str:
        return ", ".join(
            f"__global {'' if storage in self._written else 'const '}{STORED_AS[storage.stored_dtype]} *restrict {name}"
            for storage, name in self._pointers.items()
        )


@functools.lru_cache(256)  # a network's layers repeat
def _instance(template: str, defines: tuple[tuple[str, str], ...], group_size: int) -> tuple[str, str]:
    """Its name and source."""
    digest = hashlib.blake2b(repr((template, defines)).encode(), digest_size=8)
    path = PurePath(template)
    name = f"{path.parent.name}_{path.stem}_{group_size}_{digest.hexdigest()}"
    return name, source.instantiate(template, dict(defines, NAME=name, GROUP_SIZE=str(group_size)))


def _text(value: str | int) -> str:
    return str(int(value)) if isinstance(value, int) else value


def count(runs: Iterable[Run]) -> int:
    return math.prod(run.extent for run in runs)


def _kind(view: View) -> str:
    """Integers that stand for floats have loads and stores of their own."""
    narrow = view.storage.stored_as
    return ("integer_" if narrow and narrow.kind in "iu" else "") + STORED_AS[view.storage.stored_dtype]


def _is_narrow(view: View) -> bool:
    return view.storage.stored_as is not None or view.dtype in (FLOAT16, BFLOAT16)
