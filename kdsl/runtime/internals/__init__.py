"""Every use of a private or version-dependent API of Triton or PyTorch."""

import os
import threading

from kdsl.runtime.internals.format1 import removed_module as __getattr__  # noqa: F401

# Held to compile, and to prepare a call. Both take other locks, which a child would inherit held, so a fork waits.
TRITON_LOCK = threading.RLock()
os.register_at_fork(before=TRITON_LOCK.acquire, after_in_parent=TRITON_LOCK.release, after_in_child=TRITON_LOCK.release)
