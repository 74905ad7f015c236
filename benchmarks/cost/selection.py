"""The shapes that the selections' estimates are fitted to."""

from benchmarks.cost.subjects import Subject
from benchmarks.cost.sweep import Effort

_SPEC = "benchmarks/cost/selection.kspec"
_LONG_ROWS = [{"B": rows, "V": length} for length in (32000, 151936) for rows in (1, 4, 16, 64, 256)]

SUBJECTS = [
    *(Subject("best", sizes | {"K": count}, spec=_SPEC) for count in (50, 2048) for sizes in _LONG_ROWS),
    *(Subject(kernel, sizes, spec=_SPEC) for kernel in ("nucleus", "kth", "median") for sizes in _LONG_ROWS),
    *(Subject("best", {"B": rows, "V": 4096, "K": 50}, spec=_SPEC) for rows in (16, 4096)),
    *(Subject(kernel, {"B": rows, "V": 4096}, spec=_SPEC) for kernel in ("nucleus", "kth") for rows in (16, 4096)),
    *(Subject("sort", {"B": rows, "V": 2**20 // rows}, spec=_SPEC) for rows in (1, 16, 1024)),
    *(Subject("packed", {"B": count}, spec=_SPEC) for count in (4, 1000, 50000)),
    *(Subject("router", {"M": rows}, spec=_SPEC) for rows in (16, 1024, 4096)),
    *(Subject("softmax_routing", {"M": rows, "E": 128}) for rows in (16, 1024, 8192)),
    *(Subject("sort_by_expert", {"P": count}) for count in (512, 4096, 32768)),
]
EFFORT = Effort(candidates=3, climbs=0, checks=True)
