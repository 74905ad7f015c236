"""Every use of a private or version-dependent API of Triton or PyTorch."""

import threading

# Interpreting patches triton.language for the whole process, so nothing else may compile or interpret meanwhile.
TRITON_LOCK = threading.RLock()
