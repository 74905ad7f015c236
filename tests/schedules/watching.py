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
    """Its arrays have an entry for each element of the call's tensors, in order of address."""

    def __init__(self):
        self.program = self.fence = self.first_fence = 0
        self.start_call()

    def start_call(self):
        self.addresses = np.array([np.iinfo(np.int64).max])  # so that every search ends at an entry
        self.fresh = np.array([], np.int64)

    def admit(self, tensor, is_fresh=False):
        offsets = np.zeros((), np.int64)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            offsets = offsets[..., None] + np.arange(size) * stride * tensor.element_size()
        self.addresses = np.sort(np.append(self.addresses, tensor.data_ptr() + offsets), kind="stable")
        if is_fresh:
            self.fresh = np.append(self.fresh, tensor.data_ptr() + offsets)

    def start_program(self, program):
        if program == 0:
            self.first_reader, self.last_fence, self.store_fence = np.full((3, len(self.addresses)), -1)
            self.written = np.zeros(len(self.addresses), bool)
            self.bits = np.zeros(len(self.addresses), np.uint64)
        self.barrier()
        self.program, self.first_fence = program, self.fence

    def barrier(self):
        self.fence += 1

    def touched(self, what, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        elements = np.searchsorted(self.addresses, addresses)
        if (self.addresses[elements] != addresses).any():
            raise MemoryFault(f"a {what} is outside every tensor")
        return elements

    def load(self, pointers, mask):
        elements = self.touched("load", pointers, mask)
        # A state in scratch is read by the program that stored it, after a barrier.
        stored = elements[self.written[elements]]
        is_ordered = (self.store_fence[stored] >= self.first_fence) & (self.store_fence[stored] < self.fence)
        if len(stored) and not (is_ordered & np.isin(self.addresses[stored], self.fresh)).all():
            raise MemoryFault("a load reads what this launch has stored")
        self.last_fence[elements] = self.fence
        self.first_reader[elements[self.first_reader[elements] < 0]] = self.program

    def store(self, what, pointers, mask, value=None):
        """Tiles that overlap may both store an element, if they store the same bits or a barrier orders them."""
        elements = self.touched(what, pointers, mask)
        if value is not None:
            values, lanes = (np.broadcast_to(each.data, pointers.data.shape) for each in (value, mask))
            bits = values[lanes.astype(bool)].view(f"u{values.itemsize}")
            is_ordered = (self.store_fence[elements] >= self.first_fence) & (self.store_fence[elements] < self.fence)
            if (self.written[elements] & ~is_ordered & (self.bits[elements] != bits)).any():
                raise MemoryFault("an element is stored twice, with different values")
            self.bits[elements], self.store_fence[elements] = bits, self.fence
        if not np.isin(self.first_reader[elements], (-1, self.program)).all():
            raise MemoryFault(f"a {what} overwrites what another program reads")
        if (self.last_fence[elements] == self.fence).any():
            raise MemoryFault(f"a {what} overwrites what was loaded, with no barrier between")
        self.written[elements] = True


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
        watcher.store("store", pointers, mask, value)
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
            watcher.admit(tensor, is_fresh=True)
            return tensor

        return allocate_dirty

    def call(self, tensors, scalars):
        watcher.start_call()
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor):
                watcher.admit(tensor)
        with mock.patch.object(self, "_fresh", [(at, dirty(allocate)) for at, allocate in self._fresh]):
            return plain_call(self, tensors, scalars)

    hooks = {
        "create_masked_load": load,
        "create_masked_store": store,
        "create_atomic_rmw": add,
        "create_barrier": lambda _: watcher.barrier(),
        "set_grid_idx": set_program,
    }
    with mock.patch.multiple(InterpreterBuilder, **hooks), mock.patch.object(Call, "__call__", call):
        yield
