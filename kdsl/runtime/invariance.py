"""`kdsl.batch_invariant()`."""

from collections.abc import Iterator
from contextlib import contextmanager

from kdsl.runtime import choice
from kdsl.runtime.kernel import Kernel


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Gives a row's result the same bits whatever else is in the batch, for every call on any thread.

    Calls take one configuration for all batch sizes, and so are slower. A kernel that cannot do so raises ValueError.
    """
    choice.invariance_requests.append(None)
    Kernel.choose_afresh()
    try:
        yield
    finally:
        choice.invariance_requests.pop()
        Kernel.choose_afresh()
