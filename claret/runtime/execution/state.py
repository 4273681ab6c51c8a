"""Weights and everything else that lasts from run to run, on the host, on the device or on both."""

import functools
import os
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import xxhash

from claret.errors import DeviceError
from claret.geometry import Array, DType, Shape
from claret.runtime.execution.shared import SharedBuffers
from claret.runtime.ir.leaves import StateName
from claret.runtime.model.mapping import MappedFile, check_readable, file_behind, release_pages
from claret.runtime.opencl.allocator import Buffer
from claret.runtime.plan import ResidentState, State, arrange

_Name = TypeVar("_Name", bound=StateName)


@dataclass
class Clock:
    """The sessions of a group have one."""

    changes: int = 0
    moves: int = 0  # how often some state has left its buffer
    commits: int = 0  # how often a run has begun to write state
    failure: str = ""  # why the state is neither that before an update nor that after it
    files: weakref.WeakSet[MappedFile] = field(default_factory=weakref.WeakSet)  # those that runs may read in place


@dataclass(eq=False)
class Slot:
    """One tensor. A device copy, once made, is always current. A host copy is current while it exists."""

    shape: Shape
    dtype: DType
    host: Array | None
    token: str  # stands for the contents; or, if the slot is private, for the slot
    private: bool  # whether it may be written in place
    changed_at: int = 0
    layout: State | None = None  # on the device
    held: list[Buffer] = field(default_factory=list)
    users: int = 1
    file: MappedFile | None = None  # the file that the device copy is a view of


class StateStore:
    def __init__(self, shared: SharedBuffers | None, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self.slots = dict[StateName, Slot]()
        self._shared = shared
        self.frozen: set[StateName] = set()  # the weights that no plan is expected to write

    def __contains__(self, name: StateName) -> bool:
        return name in self.slots

    def check_consistent(self) -> None:
        if self.clock.failure:
            raise DeviceError(f"{self.clock.failure}, so the weights are lost; load a checkpoint in a new session")

    def watch_files(self, arrays: Iterable[object]) -> None:
        """Has `check_files` cover the mapped files that these are views of, for as long as they stay mapped."""
        self.clock.files.update(file for file in map(file_behind, arrays) if file is not None)

    def check_files(self) -> None:
        for file in self.clock.files:
            file.check()

    def resident(self) -> ResidentState:
        layouts = {name: slot.layout for name, slot in self.slots.items() if slot.layout}
        orders = {name: layout.order for name, layout in layouts.items()}
        panels = {name: layout.panels for name, layout in layouts.items() if layout.panels}
        return ResidentState(orders, panels, self.frozen - orders.keys())

    def describe_weights(self) -> str:
        """A hash of all that a plan may assume of them."""
        facts = [
            (name, slot.dtype, slot.shape, slot.layout and (slot.layout.order, slot.layout.panels), name in self.frozen)
            for name, slot in self.slots.items()
            if isinstance(name, str)
        ]
        return xxhash.xxh3_128_hexdigest(repr(facts).encode())

    def unpack(self, names: Iterable[StateName]) -> bool:
        """Whether any of these was in panels. Plans that read those must be dropped."""
        packed = [name for name in names if name in self.slots and (x := self.slots[name].layout) and x.panels]
        for name in packed:
            self.on_host(name)
            self._vacate(slot := self.slots[name])
            slot.layout = None
            self.frozen.discard(name)
        return bool(packed)

    def version(self, names: Iterable[StateName]) -> int:
        """Changes whenever one of these is written in place."""
        return max((slot.changed_at for name in names if (slot := self.slots[name]).private), default=0)

    def may_change(self, names: Iterable[StateName]) -> bool:
        """Whether their version can change without a move."""
        return any(self.slots[name].private for name in names)

    def copy_of(self, name: StateName) -> Array:
        """A fresh row-major array."""
        self.check_consistent()
        slot = self.slots[name]
        if slot.host is not None:
            check_readable(slot.host)
            copy = np.array(slot.host, order="C")
            release_pages(slot.host)
            return copy
        check_readable(slot.file)
        assert self._shared is not None
        assert slot.layout is not None
        layout = slot.layout
        with self._shared.allocator.map_buffer(slot.held[0], slot.dtype, layout.size) as mapping:
            stored = arrange(mapping, layout.shape, layout.order)
            return np.array(layout.panels.unpack(stored, slot.shape) if layout.panels else stored, order="C")

    def on_host(self, name: StateName) -> Array:
        """The store's own array, which nobody may change."""
        if (slot := self.slots[name]).host is None:
            slot.host = self.copy_of(name)
        return slot.host

    def on_device(self, wanted: State) -> Buffer:
        """The first plan to ask chooses the layout. The host copy is dropped, to hold each weight once."""
        slot = self.slots[wanted.name]
        if wanted.is_written and not slot.private:
            self._replace(slot, self.on_host(wanted.name), None)
        if slot.held and slot.layout and not slot.layout.lies_as(wanted):  # for state that is younger than the plan
            self.on_host(wanted.name)
            self._vacate(slot)
        if not slot.held:
            assert self._shared is not None
            slot.layout = wanted
            is_as_it_came = not (slot.private or wanted.panels) and wanted.order == tuple(range(len(wanted.shape)))
            upload = functools.partial(self._upload, slot)
            buffer = self._shared.keyed_buffer(
                self.key(wanted.name), wanted.nbytes, slot.held, upload, slot.host if is_as_it_came else None
            )
            slot.file = file_behind(slot.host) if buffer.is_borrowed else None
            slot.host = None
        return slot.held[0]

    def key(self, name: StateName) -> str:
        slot = self.slots[name]
        return f"{slot.token} {slot.dtype} {slot.shape} {slot.layout and (slot.layout.order, slot.layout.panels)}"

    def assign(self, values: Mapping[_Name, Array], tokens: Mapping[_Name, str] | None = None) -> None:
        """The store keeps the arrays themselves. Those with a token, a hash of their contents, can be shared."""
        self.clock.changes += 1
        for name, value in values.items():
            token = tokens and tokens.get(name)
            if name not in self.slots:
                self.slots[name] = Slot(value.shape, value.dtype, None, "", False)
            if (slot := self.slots[name]).private and slot.shape == value.shape:
                slot.host = value
                if slot.held:
                    try:
                        self._upload(slot, slot.held[0])
                        slot.host = None
                    except DeviceError:  # the next run tries again, in another buffer
                        self._replace(slot, value, None)
            else:
                self._replace(slot, value, token or None)
            slot.changed_at = self.clock.changes

    def note_device_writes(self, names: Iterable[StateName]) -> None:
        self.clock.changes += 1
        for name in names:
            if (slot := self.slots[name]).held:
                slot.host = None
                slot.changed_at = self.clock.changes

    def link(self, name: StateName, slot: Slot) -> None:
        """Use the slot of another session of the group."""
        slot.users += 1
        self.slots[name] = slot
        self.clock.changes += 1
        self.clock.moves += 1

    def remove(self, names: Iterable[StateName]) -> None:
        for name in list(names):
            slot = self.slots.pop(name)
            slot.users -= 1
            if not slot.users:
                slot.host = None
                self._vacate(slot)

    def _replace(self, slot: Slot, value: Array, token: str | None) -> None:
        self._vacate(slot)
        if slot.shape != value.shape:
            slot.shape = value.shape
            slot.layout = None
        slot.host, slot.token, slot.private = value, token or os.urandom(16).hex(), token is None

    def _vacate(self, slot: Slot) -> None:
        slot.file = None
        if self._shared and slot.held:
            self._shared.release(slot.held)
            self.clock.moves += 1

    def _upload(self, slot: Slot, buffer: Buffer) -> None:
        assert self._shared is not None
        assert slot.host is not None
        assert slot.layout is not None
        layout = slot.layout
        with self._shared.allocator.map_buffer(buffer, slot.dtype, layout.size, write=True) as mapping:
            stored = arrange(mapping, layout.shape, layout.order)
            if layout.panels:
                layout.panels.pack(slot.host, stored)
            else:
                stored[...] = slot.host
        release_pages(slot.host)
