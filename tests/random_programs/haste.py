"""Remembers what Triton's interpreter works out again at every operation. That takes a quarter off a long run."""

import functools
import gc
import sys

import triton.language as tl
from triton.runtime import interpreter


def hasten():
    """For a process that does nothing but check programs."""
    sys.dont_write_bytecode = True
    gc.freeze()  # or every full collection walks all of PyTorch
    gc.set_threshold(50_000)
    numpy_type = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda each: numpy_type(tl.uint64 if each.scalar.is_ptr() else each.scalar)
    tl.block_type.__init__ = _remembered(
        tl.block_type.__init__, lambda element, shape: (element.name, *map(int, shape))
    )
    plain = tl.tensor.__init__
    shaped = _remembered(lambda self, type: plain(self, None, type), lambda type: type.name)

    def tensor(self, handle, type):
        shaped(self, type)
        self.handle = handle

    tl.tensor.__init__ = tensor


def _remembered(initialise, key):
    states = {}

    def initialise_once(self, *arguments):
        if (state := states.get(found := key(*arguments))) is None:
            initialise(self, *arguments)
            states[found] = dict(vars(self))
        else:
            vars(self).update(state)

    return initialise_once
