"""Weights and everything else that lasts from run to run, on the host, on the device or on both."""

from collections.abc import Iterable, Mapping

import numpy as np

from claret.cl_kernels.codegen.view import View
from claret.geometry import Array, Axes
from claret.runtime.opencl.allocator import Allocator, Buffer


class StateStore:
    """A device copy, once made, is always current. A host copy is current while it exists."""

    def __init__(self, allocator: Allocator | None) -> None:
        self.clock = 0  # counts changes
        self._allocator = allocator
        self._host: dict[str, Array] = {}
        self._device: dict[str, tuple[Buffer, View]] = {}
        self._changed_at: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._host or name in self._device

    def orders(self) -> dict[str, Axes]:
        return {name: view.order for name, (_, view) in self._device.items()}

    def changed_since(self, names: Iterable[str], time: int) -> bool:
        return any(self._changed_at[name] > time for name in names)

    def copy_of(self, name: str) -> Array:
        """A fresh row-major array."""
        if name in self._host:
            return np.array(self._host[name], order="C")
        assert self._allocator is not None
        buffer, view = self._device[name]
        with self._allocator.mapped(buffer, view.dtype, view.size) as mapping:
            return np.array(view.arrange(mapping), order="C")

    def on_host(self, name: str) -> Array:
        """The store's own array, which nobody may change."""
        if name not in self._host:
            self._host[name] = self.copy_of(name)
        return self._host[name]

    def on_device(self, name: str, view: View) -> Buffer:
        """The first plan to ask chooses the layout. The host copy is dropped, to hold each weight once."""
        if name not in self._device:
            assert self._allocator is not None
            self._device[name] = self._allocator.allocate(view.storage.nbytes), view
            self._upload(name, self._host[name])
            del self._host[name]
        return self._device[name][0]

    def assign(self, values: Mapping[str, Array]) -> None:
        """The store keeps the arrays themselves."""
        self.note_device_writes(values)
        self._host.update(values)
        for name in values.keys() & self._device.keys():
            self._upload(name, self._host.pop(name))

    def note_device_writes(self, names: Iterable[str]) -> None:
        self.clock += 1
        for name in names:
            self._host.pop(name, None)
            self._changed_at[name] = self.clock

    def clear(self) -> None:
        self._host.clear()
        self._device.clear()

    def _upload(self, name: str, value: Array) -> None:
        assert self._allocator is not None
        buffer, view = self._device[name]
        with self._allocator.mapped(buffer, view.dtype, view.size, write=True) as mapping:
            view.arrange(mapping)[...] = value
