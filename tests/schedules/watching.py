"""Makes the interpreter as unforgiving as a GPU, and then some.

Left alone it checks no bounds, reads masked lanes as 0, and hides races by running programs in order.
"""

import contextlib
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from kdsl.runtime.call import Call

_JUNK = 0xFF  # in every byte, a NaN of each float type, and -1


class MemoryFault(AssertionError):
    pass


class _Watcher:
    def __init__(self):
        self.elements = set()
        self.program = 0
        self.start_launch()

    def admit(self, tensor):
        offsets = np.zeros((), np.int64)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            offsets = offsets[..., None] + np.arange(size) * stride * tensor.element_size()
        self.elements.update((tensor.data_ptr() + offsets).ravel().tolist())

    def start_launch(self):
        self.readers, self.written, self.unfenced = {}, set(), set()

    def start_program(self, program):
        if program == 0:
            self.start_launch()
        self.program, self.unfenced = program, set()

    def touched(self, what, pointers, mask):
        addresses = set(pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].tolist())
        if not addresses <= self.elements:
            raise MemoryFault(f"a {what} is outside every tensor")
        return addresses

    def load(self, pointers, mask):
        addresses = self.touched("load", pointers, mask)
        if not addresses.isdisjoint(self.written):
            raise MemoryFault("a load reads what this launch has stored")
        self.unfenced |= addresses
        for address in addresses:
            self.readers.setdefault(address, self.program)

    def store(self, what, pointers, mask):
        addresses = self.touched(what, pointers, mask)
        if what == "store" and not addresses.isdisjoint(self.written):
            raise MemoryFault("an element is stored twice")
        if any(self.readers.get(address, self.program) != self.program for address in addresses):
            raise MemoryFault(f"a {what} overwrites what another program reads")
        if not addresses.isdisjoint(self.unfenced):
            raise MemoryFault(f"a {what} overwrites what was loaded, with no barrier between")
        self.written |= addresses


@contextlib.contextmanager
def watching():
    """Fails a race or an access outside the call's tensors, and fills masked lanes and fresh memory with junk."""
    watcher = _Watcher()
    plain = dict(vars(InterpreterBuilder))
    plain_call = Call.__call__

    def load(self, pointers, mask, other, *rest, **named):
        watcher.load(pointers, mask)
        result = plain["create_masked_load"](self, pointers, mask, other, *rest, **named)
        if other is not None:
            return result
        junk = np.frombuffer(bytes([_JUNK]) * result.data.itemsize, result.data.dtype)[0]
        return TensorHandle(np.where(mask.data, result.data, junk), result.dtype)

    def store(self, pointers, value, mask, *rest):
        watcher.store("store", pointers, mask)
        return plain["create_masked_store"](self, pointers, value, mask, *rest)

    def add(self, operation, pointers, value, mask, *rest):
        watcher.store("sum", pointers, mask)
        return plain["create_atomic_rmw"](self, operation, pointers, value, mask, *rest)

    def set_program(self, program, *rest):
        watcher.start_program(program)
        return plain["set_grid_idx"](self, program, *rest)

    def dirty(allocate):
        def allocate_dirty():
            tensor = allocate()
            tensor.untyped_storage().fill_(_JUNK)
            watcher.admit(tensor)
            return tensor

        return allocate_dirty

    def call(self, tensors, scalars):
        watcher.elements.clear()
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor):
                watcher.admit(tensor)
        with mock.patch.object(self, "_fresh", [(at, dirty(allocate)) for at, allocate in self._fresh]):
            return plain_call(self, tensors, scalars)

    hooks = {
        "create_masked_load": load,
        "create_masked_store": store,
        "create_atomic_rmw": add,
        "create_barrier": lambda _: watcher.unfenced.clear(),
        "set_grid_idx": set_program,
    }
    with mock.patch.multiple(InterpreterBuilder, **hooks), mock.patch.object(Call, "__call__", call):
        yield
