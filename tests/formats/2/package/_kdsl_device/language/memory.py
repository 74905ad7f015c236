"""When a launch may touch memory, and where an index lies in it."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def pdl_wait(OVERLAP: tl.constexpr) -> None:
    """With PDL a launch starts while the one before it still runs, and touches no memory until that has ended."""
    if OVERLAP != "none":
        gdc_wait()
    if OVERLAP == "early" or OVERLAP == "prefetch":
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Into L2. Safe before the previous launch has ended, since what that writes goes through L2 as well."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0",
        "=r,l,r",
        [pointers, tl.cast(mask, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
