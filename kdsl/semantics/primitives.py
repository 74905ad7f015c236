"""The primitive reducers: those that can be accumulated a tile at a time, and whose partial results can be merged.

`reducers.py` rewrites each of the language's reducers in terms of them. Two are online, in that they also track a
running maximum of their body:

- `sum_of_exp` adds up `exp(body - shift) * value`, where `shift` is the maximum, or 0 if that is not finite;
- `first_at_max` is the least `value` among the points where the body is greatest.

Two more give a variance in one pass, and only loop nests make them:

- `deviations` adds up the squares of the body's differences from its mean;
- `count` is the number of points, as a float, at each point of the body's other axes.
"""

import math
from typing import NamedTuple


class Primitive(NamedTuple):
    merge: str  # the op that merges two partial results; for an online one, once both are at the same maximum
    identity: float  # for integers, an infinity stands for the type's limit
    is_online: bool = False


PRIMITIVES = {
    "sum": Primitive("+", 0.0),
    "fast_sum": Primitive("+", 0.0),  # it becomes a `sum` once the schedule has seen that a dot may be imprecise
    "prod": Primitive("*", 1.0),
    "max": Primitive("maximum", -math.inf),
    "min": Primitive("minimum", math.inf),
    "sum_of_exp": Primitive("+", 0.0, is_online=True),
    "first_at_max": Primitive("minimum", math.inf, is_online=True),
    "deviations": Primitive("+", 0.0, is_online=True),
    "count": Primitive("+", 0.0, is_online=True),
}


def _merged_by(*ops: str) -> tuple[str, ...]:
    return tuple(kind for kind, row in PRIMITIVES.items() if row.merge in ops and not row.is_online)


ONLINE = tuple(kind for kind, row in PRIMITIVES.items() if row.is_online)
SUMS = _merged_by("+")
EXTREMES = _merged_by("maximum", "minimum")
GROWING = _merged_by("+", "*")  # an integer result may need more bits than the body, whose low bits give its own
SELECTIONS = ("top", "argtop", "cutoff")  # they have a primitive of their own; see transforms/selection.py
PICKS = (*EXTREMES, "top", "cutoff")  # their result is one of their terms, or the type's limit if there is none
POSITIONS = ("first_at_max", "argmax", "argtop")  # their result is an index; `argmax` is the first before its rewrite
