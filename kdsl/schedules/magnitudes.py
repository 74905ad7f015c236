"""Bounds on the integers that a kernel works out, so that a call knows when 32 bits are too few.

The runtime adds the extent of each tensor, which covers any product that is simply part of an address.
"""

from kdsl.schedules.formulas import formula, operand
from kdsl.schedules.plan import Formula
from kdsl.schedules.rewriter import Equations
from kdsl.semantics.dtypes import DTYPES
from kdsl.semantics.expr import I64, INT, ZERO, Cast, Const, Expr, Index, Load, Op, Scalar, Select, Size, walk
from kdsl.semantics.kernel import expressions_of

_ALWAYS_WIDE = str(2**63)
_GROWING = ("*", "<<", "**")
_SHIFTS = ("<<", ">>")  # the host cannot shift by a negative count, which a branch that is not taken may hold
_TALLEST = 12


def magnitudes(equations: Equations) -> tuple[Formula, ...]:
    nodes = list(walk(*expressions_of(equations)))
    indices = [node for node in nodes if isinstance(node, Index)]
    if any(index.lo.types == I64 for index in indices):
        return (_ALWAYS_WIDE,)
    addresses = [subscript for node in nodes if isinstance(node, Load) for subscript in node.subscripts]
    addresses += [subscript for equation in equations for subscript in equation.subscripts]
    addresses += [bound for index in indices for bound in (index.lo, index.hi)]
    shrunk = [n for n in walk(*addresses) if isinstance(n, Op) and n.op in ("//", "%", ">>", "&", "cdiv", "minimum")]
    in_shrunk_address = {part for node in shrunk for part in _arithmetic(node)}
    plain_address = {part for address in addresses for part in _arithmetic(address)} - in_shrunk_address
    found = [_magnitude(index) for index in indices if index.is_rectangular and not isinstance(index.hi, Size | Const)]
    for node in nodes:
        if isinstance(node, Op) and node.op in _GROWING and node.types == INT and node not in plain_address:
            from_data = any(isinstance(part, Load | Scalar | Cast) for part in _arithmetic(node))
            if node in in_shrunk_address or not from_data:  # arithmetic on loaded values stays in their width
                found.append(_magnitude(node))
    found += [str(index.hi.value) for index in indices if isinstance(index.hi, Const) and int(index.hi.value) > 2**30]
    return tuple(dict.fromkeys(found))


def _arithmetic(root: Expr) -> set[Expr]:
    """The nodes whose values flow into the root's, without passing through memory or a bound."""
    found, pending = {root}, [root]
    while pending:
        node = pending.pop()
        fresh = [] if isinstance(node, Load | Index) else [child for child in node.children if child not in found]
        found.update(fresh)
        pending += fresh
    return found


def _magnitude(node: Expr) -> Formula:
    if node.height > _TALLEST or not node.is_integer:
        return _ALWAYS_WIDE
    match node:
        case Size() | Const() if not operand(node).startswith("("):
            return operand(node)
        case _ if node.is_static and not any(isinstance(part, Op) and part.op in _SHIFTS for part in walk(node)):
            return f"abs({formula(node)})"
        case Index(_, lo, hi):
            return _magnitude(hi) if lo is ZERO else f"max({_magnitude(lo)}, {_magnitude(hi)})"
        case Load() | Cast():
            element = node.tensor.element if isinstance(node, Load) else node.element
            return str(max(int(DTYPES[choice].max) for choice in element.choices) + 1)
        case Select(_, then, otherwise) | Op("maximum" | "minimum", (then, otherwise)):
            return f"max({_magnitude(then)}, {_magnitude(otherwise)})"
        case Op("int"):
            return "1"
        case Op("%" | "&" as op, (_, limit)) if op == "%" or (isinstance(limit, Const) and int(limit.value) >= 0):
            return _magnitude(limit)
        case Op("//" | "cdiv" | ">>" | "neg" | "abs", (value, *_)):
            return _magnitude(value)
        case Op("*", (a, b)):
            return f"{_magnitude(a)} * {_magnitude(b)}"
        case Op("<<", (a, b)):
            return f"({_magnitude(a)} << min({_magnitude(b)}, 64))"
        case Op("**", (a, b)):
            return f"({_magnitude(a)}) ** min({_magnitude(b)}, 64)"
        case Op("+" | "-" | "|" | "^", (a, b)):
            return f"({_magnitude(a)} + {_magnitude(b)})"
    return _ALWAYS_WIDE
