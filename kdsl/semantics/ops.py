"""The op table: one row for each operator and built-in function, those that only the compiler writes included."""

import math
import operator
from collections.abc import Callable
from enum import Enum, Flag, auto
from typing import Any, NamedTuple

from kdsl.semantics.dtypes import ValueType

_MOST_BITS = 256


class Rule(Enum):
    """A type rule: what the operands are converted to, and the result's type."""

    NUMERIC = auto()  # the operands' greatest type
    INTEGER = auto()  # likewise, but a float operand is an error
    ROUNDING = auto()  # likewise, and an integer is returned as it is
    FLOAT = auto()  # f32 operands and result
    COMPARISON = auto()  # numeric operands, and a bool
    LOGICAL = auto()  # bool operands and result
    RANDOM = auto()  # from one to `arity` integers, and an f32 that only the device works out
    TO_FLOAT = auto()
    TO_INT = auto()
    TO_I64 = auto()  # a float stays a float
    FIXED_POINT = auto()  # f32 operands, and an i64
    MACRO = auto()  # the checker writes it as other nodes


FIXED_RESULTS = {
    **dict.fromkeys((Rule.FLOAT, Rule.RANDOM, Rule.TO_FLOAT), ValueType.F32),
    **dict.fromkeys((Rule.COMPARISON, Rule.LOGICAL), ValueType.BOOL),
    Rule.TO_INT: ValueType.INT,
    Rule.FIXED_POINT: ValueType.I64,
}


class Trait(Flag):
    NONE = 0
    BUILTIN = auto()  # specs call it by its name
    GROWS = auto()  # an integer result may need more bits than the operands; see index_width.py for how many
    MODULAR = auto()  # the result's low bits follow from the operands' low bits
    DIVIDES = auto()  # it is floored, and an integer divisor must not be 0


class OpInfo(NamedTuple):
    arity: int
    rule: Rule
    evaluate: Callable[..., Any] | None  # on the host
    triton: str | None  # a function, or an operator of `printing.apply`; None where it depends on the context
    traits: Trait = Trait.NONE
    formula: str | None = None  # its name in a host formula if that differs, or "" to write the operand alone
    instructions: int = 1  # issue slots, for the cost model; a special function unit has an eighth of the lanes


def _exact_div(a: int, b: int) -> int:
    if a % b:
        raise ArithmeticError(f"{a} is not a multiple of {b}")
    return a // b


def _bounded(grow: Callable[[Any, Any], Any], bits: Callable[[int, int], int]) -> Callable[[Any, Any], Any]:
    """Python would spend hours on 9 ** 9 ** 9. `bits` gives roughly the length of an integer result."""

    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, int) and isinstance(b, int) and bits(a, b) > _MOST_BITS:
            raise OverflowError("the result does not fit in 64 bits")
        return grow(a, b)

    return apply


_multiply = _bounded(operator.mul, lambda a, b: a.bit_length() + b.bit_length())
_power = _bounded(lambda a, b: math.pow(a, b) if isinstance(a, float) else a**b, lambda a, b: (a.bit_length() - 1) * b)
BUILTIN, GROWS, MODULAR, DIVIDES = Trait

OPS = {
    "+": OpInfo(2, Rule.NUMERIC, operator.add, "+", GROWS | MODULAR),
    "-": OpInfo(2, Rule.NUMERIC, operator.sub, "-", GROWS | MODULAR),
    "*": OpInfo(2, Rule.NUMERIC, _multiply, "*", GROWS | MODULAR),
    "neg": OpInfo(1, Rule.NUMERIC, operator.neg, "neg", GROWS | MODULAR),
    "/": OpInfo(2, Rule.FLOAT, operator.truediv, "/", instructions=8),
    "//": OpInfo(2, Rule.NUMERIC, operator.floordiv, "kl.floor_div", DIVIDES, instructions=20),
    "%": OpInfo(2, Rule.NUMERIC, operator.mod, "kl.floor_mod", DIVIDES, instructions=20),
    "**": OpInfo(2, Rule.NUMERIC, _power, "kl.power", GROWS, instructions=30),  # a literal exponent stays an integer
    "<<": OpInfo(2, Rule.INTEGER, _bounded(operator.lshift, lambda a, b: b), "<<", GROWS),
    ">>": OpInfo(2, Rule.INTEGER, operator.rshift, ">>"),
    "&": OpInfo(2, Rule.INTEGER, operator.and_, "&", MODULAR),
    "|": OpInfo(2, Rule.INTEGER, operator.or_, "|", MODULAR),
    "^": OpInfo(2, Rule.INTEGER, operator.xor, "^", MODULAR),
    "~": OpInfo(1, Rule.INTEGER, operator.invert, "~", MODULAR),
    "<": OpInfo(2, Rule.COMPARISON, operator.lt, "<"),
    "<=": OpInfo(2, Rule.COMPARISON, operator.le, "<="),
    ">": OpInfo(2, Rule.COMPARISON, operator.gt, ">"),
    ">=": OpInfo(2, Rule.COMPARISON, operator.ge, ">="),
    "==": OpInfo(2, Rule.COMPARISON, operator.eq, "=="),
    "!=": OpInfo(2, Rule.COMPARISON, operator.ne, "!="),
    "and": OpInfo(2, Rule.LOGICAL, operator.and_, "&"),  # the right side is evaluated only where it matters
    "or": OpInfo(2, Rule.LOGICAL, operator.or_, "|"),  # likewise
    "not": OpInfo(1, Rule.LOGICAL, operator.not_, "~"),
    "exp": OpInfo(1, Rule.FLOAT, math.exp, "tl.exp", BUILTIN, instructions=8),
    "exp2": OpInfo(1, Rule.FLOAT, math.exp2, "tl.exp2", BUILTIN, instructions=8),
    "expm1": OpInfo(1, Rule.FLOAT, math.expm1, "libdevice.expm1", BUILTIN, instructions=25),
    "log": OpInfo(1, Rule.FLOAT, math.log, "tl.log", BUILTIN, instructions=20),
    "log2": OpInfo(1, Rule.FLOAT, math.log2, "tl.log2", BUILTIN, instructions=20),
    "log1p": OpInfo(1, Rule.FLOAT, math.log1p, "libdevice.log1p", BUILTIN, instructions=30),
    "sqrt": OpInfo(1, Rule.FLOAT, math.sqrt, "tl.sqrt", BUILTIN, instructions=8),
    "rsqrt": OpInfo(1, Rule.FLOAT, lambda x: 1 / math.sqrt(x), "tl.rsqrt", BUILTIN, instructions=8),
    "sin": OpInfo(1, Rule.FLOAT, math.sin, "tl.sin", BUILTIN, instructions=30),
    "cos": OpInfo(1, Rule.FLOAT, math.cos, "tl.cos", BUILTIN, instructions=30),
    "tanh": OpInfo(1, Rule.FLOAT, math.tanh, "libdevice.tanh", BUILTIN, instructions=20),
    "erf": OpInfo(1, Rule.FLOAT, math.erf, "tl.erf", BUILTIN, instructions=25),
    "sigmoid": OpInfo(1, Rule.FLOAT, lambda x: 1 / (1 + math.exp(-x)), "kl.fast_sigmoid", BUILTIN, instructions=16),
    "tf32": OpInfo(1, Rule.FLOAT, float, None, BUILTIN, formula="float"),  # it only lets a dot round its operand
    "floor": OpInfo(1, Rule.ROUNDING, lambda x: float(math.floor(x)), "tl.floor", BUILTIN),
    "ceil": OpInfo(1, Rule.ROUNDING, lambda x: float(math.ceil(x)), "tl.ceil", BUILTIN),
    "round": OpInfo(1, Rule.ROUNDING, lambda x: float(round(x)), "libdevice.nearbyint", BUILTIN),
    "abs": OpInfo(1, Rule.NUMERIC, abs, "tl.abs", BUILTIN | GROWS),
    "cdiv": OpInfo(2, Rule.INTEGER, lambda a, b: -(-a // b), "kl.ceil_div", BUILTIN | DIVIDES, instructions=20),
    "maximum": OpInfo(2, Rule.NUMERIC, max, "kl.maximum", BUILTIN, formula="max"),
    "minimum": OpInfo(2, Rule.NUMERIC, min, "kl.minimum", BUILTIN, formula="min"),
    "detach": OpInfo(1, Rule.NUMERIC, None, None, BUILTIN),  # see detach.py
    "uniform": OpInfo(5, Rule.RANDOM, None, None, BUILTIN, instructions=16),  # where four lanes share a Philox call
    "isnan": OpInfo(1, Rule.MACRO, None, None, BUILTIN),
    "bitcast": OpInfo(2, Rule.MACRO, None, None, BUILTIN),
    # The checker inserts these.
    "float": OpInfo(1, Rule.TO_FLOAT, float, None),  # around an integer operand of float arithmetic
    "int": OpInfo(1, Rule.TO_INT, int, None),  # around a bool operand of arithmetic
    "exact_div": OpInfo(2, Rule.INTEGER, _exact_div, "//", formula="/"),  # the `/` of a shape
    # Transforms and schedules insert these.
    "wide": OpInfo(1, Rule.TO_I64, int, None, formula=""),
    "saturate": OpInfo(1, Rule.TO_INT, int, None, formula=""),  # clamps a wide bound to the index width
    "call_int": OpInfo(1, Rule.INTEGER, None, None),  # truncates to the index width
    "i32_if_empty": OpInfo(1, Rule.INTEGER, None, "kl.i32_if_empty"),  # an empty max or min gives an i32's limit
    "div_rn": OpInfo(2, Rule.FLOAT, operator.truediv, "tl.div_rn", formula="/", instructions=12),  # correctly rounded
    "sqrt_rn": OpInfo(1, Rule.FLOAT, math.sqrt, "tl.sqrt_rn", formula="sqrt", instructions=12),
    "fast_tanh": OpInfo(1, Rule.FLOAT, None, None, instructions=8),  # the GPU's approximate instruction
    # Of the last segment's end, as a load, and a row: how many segments end at or before the row.
    "segment_of": OpInfo(2, Rule.TO_INT, None, None, instructions=30),
    "order_key": OpInfo(1, Rule.TO_INT, None, "kl.order_key", instructions=5),  # an integer in a float's order
    "from_order_key": OpInfo(1, Rule.TO_FLOAT, None, "kl.from_order_key", instructions=4),
    "sum_before": OpInfo(2, Rule.NUMERIC, None, "kl.sum_before", instructions=8),  # along an index that is held
    # Of a tile's first key in sorted runs, as a load, its lanes, where two runs meet, their length, and the row's ends.
    "merged_key": OpInfo(6, Rule.INTEGER, None, None),
    # Of a row's keys, their maximum, their index and a count: so many of the greatest in order, in the first places.
    "best_first": OpInfo(4, Rule.TO_I64, None, None),
    # Of a list's length, as a load, and the number of slots that each point adds to it: the first of those.
    "claim_slots": OpInfo(2, Rule.TO_INT, None, None, instructions=12),
    "nth_set_bit": OpInfo(2, Rule.TO_INT, None, "kl.nth_set_bit", instructions=12),  # n is a loop's own count
    "fixed_point": OpInfo(2, Rule.FIXED_POINT, None, "kl.fixed_point", instructions=14),  # of a weight and a mass
    "finite_or_zero": OpInfo(1, Rule.NUMERIC, None, "kl.finite_or_zero"),
}


def ops_with(fact: Rule | Trait) -> tuple[str, ...]:
    return tuple(name for name, row in OPS.items() if fact in (row.rule, *row.traits))


def apply_on_host(name: str, *values: Any) -> Any:
    if (evaluate := OPS[name].evaluate) is None:
        raise TypeError(f"{name} is not static")
    return evaluate(*values)


BUILTINS, DIVISIONS = ops_with(BUILTIN), ops_with(DIVIDES)
COMPARISONS, ROUNDINGS = ops_with(Rule.COMPARISON), ops_with(Rule.ROUNDING)
