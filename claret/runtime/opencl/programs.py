"""One cache of built programs for each device's context, shared by all sessions of the process.

Binaries are also kept on disk, with an index from each kernel to a program that holds it. Networks share most of
their kernels, so a new one compiles only the rest.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from claret.cl_kernels.codegen import source
from claret.cl_kernels.codegen.launch import Launch
from claret.errors import DeviceError
from claret.geometry import ceil_div
from claret.runtime.opencl import cache, driver
from claret.runtime.opencl.compiler import compile_binaries, start_compile
from claret.runtime.opencl.devices import Device, context_of, handle_of
from claret.runtime.opencl.helpers import MOST_HELPERS

if TYPE_CHECKING:
    from claret.cl_kernels.backend import Backend

_ROOM_TO_COMPILE = 8 << 20  # bytes


class _Started(NamedTuple):
    keys: tuple[str, ...]
    text: str
    wait: Callable[[], bytes]


class ProgramCache:
    def __init__(self, device: Device) -> None:
        import pyopencl as cl

        self._cl = cl
        self._device = device
        self.context = context_of(device).handle
        self._options = driver.build_options(handle_of(device))
        self._users_options = driver.build_options(handle_of(device), standalone=True)
        self.builds = 0  # how often kernels were compiled, as opposed to loaded
        self._programs: dict[str, Any] = {}  # by kernel key
        self._loaded: dict[str, Any] = {}  # by the digest of the binary
        self._compiling: dict[str, _Started] = {}  # by kernel key
        self._lock = threading.Lock()
        driver.never_release_in_a_fork(self)

    def build(self, backend: "Backend", launches: Iterable[Launch]) -> None:
        """Load or compile the kernels that are new. They share programs, since each program has a fixed cost."""
        with self._lock:
            new = self._missing(backend, launches)
            for keys, text, wait in {self._compiling[key] for key in new if key in self._compiling}:
                binary = wait()
                self._compiling = {key: started for key, started in self._compiling.items() if key not in keys}
                if binary:
                    self._keep({keys: text}, [binary], self._options_for(backend))
            new = {key: launch for key, launch in new.items() if key not in self._programs}
            for key in [key for key, launch in new.items() if launch.standalone]:
                self._compile({(key,): new.pop(key).source}, self._users_options)
            if new:
                self._compile(_texts(backend, new), self._options_for(backend))

    def start_build(self, backend: "Backend", launches: Iterable[Launch]) -> None:
        """Begin a `build` in the background. The next one that needs these kernels waits, and raises their errors."""
        with self._lock:
            new = self._missing(backend, (launch for launch in launches if not launch.standalone))
            for keys, text in _texts(backend, {x: new[x] for x in new if x not in self._compiling}).items():
                started = _Started(keys, text, start_compile(self._device, text, self._options_for(backend)))
                self._compiling |= dict.fromkeys(keys, started)

    def load(self, keys: Iterable[str]) -> bool:
        """Whether all these kernels are at hand, or could be loaded."""
        with self._lock:
            return all(key in self._programs or self._load(key) for key in keys)

    def standalone(self, text: str) -> Any:
        """A user's program."""
        key = cache.key_of(self._users_options, text)
        with self._lock:
            if key not in self._programs and not self._load(key):
                self._compile({(key,): text}, self._users_options)
            return self._programs[key]

    def kernel(self, key: str, name: str) -> Any:
        """A new kernel object: it holds its arguments, so launches and threads cannot share one."""
        return driver.new_kernel(self._programs[key], name)

    def key(self, backend: "Backend", launch: Launch) -> str:
        return _digest(backend.preamble, self._options_for(backend), launch.source)

    def binaries(self, keys: Iterable[str]) -> dict[tuple[str, ...], bytes]:
        """The programs that hold these kernels, for `adopt` in another process."""
        holders = defaultdict(list)
        for key in keys:
            holders[cache.read(self._entry(key)) or b""].append(key)
        found = {tuple(keys): cache.read(self._entry(name.decode())) for name, keys in holders.items() if name}
        return {keys: binary for keys, binary in found.items() if binary}

    def adopt(self, binaries: Mapping[tuple[str, ...], bytes]) -> None:
        with self._lock:
            for keys, binary in binaries.items():
                if not self._programs.keys() >= set(keys) and (program := self._from_binary(binary)):
                    self._programs |= dict.fromkeys(keys, program)

    def _options_for(self, backend: "Backend") -> str:
        return f"{self._options} {backend.build_options}"

    def _missing(self, backend: "Backend", launches: Iterable[Launch]) -> dict[str, Launch]:
        wanted = {self.key(backend, launch): launch for launch in launches}
        return {key: launch for key, launch in wanted.items() if key not in self._programs and not self._load(key)}

    def _load(self, key: str) -> bool:
        name = (cache.read(self._entry(key)) or b"").decode()
        if name and name not in self._loaded and (program := self._from_binary(cache.read(self._entry(name)))):
            self._loaded[name] = program
        if name in self._loaded:
            self._programs[key] = self._loaded[name]
            cache.mark_used(self._entry(name))
            cache.mark_used(self._entry(key))
        return name in self._loaded

    def _compile(self, texts: Mapping[tuple[str, ...], str], options: str) -> None:
        self._keep(texts, compile_binaries(self._device, list(texts.values()), options), options)

    def _keep(self, texts: Mapping[tuple[str, ...], str], binaries: Sequence[bytes], options: str) -> None:
        self.builds += 1
        for (keys, text), binary in zip(texts.items(), binaries, strict=True):
            name = cache.key_of("binary", options, text)
            if program := self._from_binary(binary):
                self._loaded[name] = program
                for key in keys if cache.write(self._entry(name), binary) else ():
                    cache.write(self._entry(key), name.encode())
            self._programs |= dict.fromkeys(keys, program or self._from_source(text, options))
        cache.note_growth(sum(len(binary) for binary in binaries if binary))

    def _from_binary(self, binary: bytes | None) -> Any:
        if binary and self._device.pocl_version:
            driver.check_room(2 * len(binary))  # many small files take more than their sum
        try:
            return binary and driver.build(
                self._cl.Program(self.context, [handle_of(self._device)], [binary]), self._options
            )
        except self._cl.Error:
            return None

    def _from_source(self, text: str, options: str) -> Any:
        if self._device.pocl_version:
            driver.check_room(_ROOM_TO_COMPILE)
        try:
            return driver.build(self._cl.Program(self.context, text), options)
        except self._cl.Error as error:
            raise DeviceError(f"{self._device} could not compile a kernel: {error}") from error

    def _entry(self, name: str) -> str:
        return f"programs/{self._device.identity}/{name}"


def _texts(backend: "Backend", launches: Mapping[str, Launch]) -> dict[tuple[str, ...], str]:
    return {keys: backend.preamble + "".join(launches[key].source for key in keys) for keys in _partition(launches)}


def _partition(launches: Mapping[str, Launch]) -> list[tuple[str, ...]]:
    """The keys for each helper, so that all have about as much source to compile."""
    cost = source.compile_cost(launch.source for launch in launches.values())
    count = min(MOST_HELPERS, ceil_div(cost, source.COST_OF_A_PROGRAM))
    groups: list[list[str]] = [[] for _ in range(count)]
    for key in sorted(launches, key=lambda key: (-len(launches[key].source), key)):
        min(groups, key=lambda group: sum(len(launches[other].source) for other in group)).append(key)
    return [tuple(group) for group in groups if group]


@functools.lru_cache(4096)
def _digest(preamble: str, options: str, text: str) -> str:
    return cache.key_of(options, preamble, text)


_caches: dict[driver.Context, ProgramCache] = {}
_opening = threading.Lock()


def programs_for(device: Device) -> ProgramCache:
    with _opening:
        if (context := context_of(device)) not in _caches:
            _caches[context] = ProgramCache(device)
        if device.type != "cpu":
            context.watch()
        return _caches[context]
