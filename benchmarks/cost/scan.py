"""The shapes that the estimates of scans and recurrences are fitted to."""

from benchmarks.cost.subjects import Subject
from benchmarks.cost.sweep import Effort

_RULES = "gated_delta_rule", "state_space_dual", "gated_linear_attention", "kimi_delta_attention"
_GRADIENTS = "gated_delta_rule_backward", "gated_linear_attention_backward"
_BATCHES = (1, 8192), (8, 4096), (8, 1024), (4, 512), (64, 64), (64, 16)

EFFORT = Effort(candidates=6, climbs=0)
SUBJECTS = [
    *(
        Subject(kernel, {"B": batch, "length": length, "N": batch * length}, "prefill")
        for kernel in (*_RULES, *_GRADIENTS)
        for batch, length in _BATCHES
    ),
    Subject("gated_delta_rule", workload="decode"),
    *(Subject("cumsum", workload=each) for each in ("rows", "one_row")),
]
