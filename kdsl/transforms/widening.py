"""Index width: keeps integers from wrapping, and in 32 bits wherever that is enough.

An integer may wrap only where just its low 32 bits are used. Elsewhere, if its operands' types alone could take it
past 32 bits, an operand is made `wide`. If it depends on the sizes and options, its magnitude goes to the runtime,
which has all integers in 64 bits in the calls that need it.
"""

from dataclasses import replace

from kdsl.semantics import expr, primitives
from kdsl.semantics.dtypes import Element, ValueType
from kdsl.semantics.expr import I64, INT, ZERO, Cast, Const, Expr, Index, Load, Op, Reduce, Select, walk
from kdsl.semantics.index_width import LONGEST_LOOP, estimate, magnitude
from kdsl.semantics.kernel import expressions_of, map_equation
from kdsl.semantics.ops import COMPARISONS, Trait, ops_with
from kdsl.semantics.prover import Prover
from kdsl.transforms.rewriter import Equations, Rewriter

_LIMIT = 2**31 - 2**27  # the runtime's, from which a call is in 64 bits
_NEARLY_AN_I32 = 2**31 + 2**27
_WRAPPING_TYPES = {"i16", "u16", "i32", "u32"}
_GROWING, _MODULAR = ops_with(Trait.GROWS), ops_with(Trait.MODULAR)


def widen_integers(equations: Equations, rewriter: Rewriter) -> Equations:
    """Widens what may overflow, and gives the rewriter the magnitudes that each call compares with 2 ** 31."""
    widths = _Widths(equations, rewriter.prover)
    for equation in equations:
        widths.convert(equation.value, equation.target.element)
        widths.access(equation.destination)
    nodes = list(walk(*expressions_of(equations)))
    for node in nodes:
        widths.use_operands_of(node)
    sign_tests = {node for node in nodes if isinstance(node, Op) and node.op in COMPARISONS and ZERO in node.args}
    as_numbers = {child for node in nodes if node not in sign_tests for child in node.children}
    as_numbers.update(expressions_of(equations))

    def step(old: Expr, new: Expr) -> Expr:
        new = _widened(new) if old in widths.wide else new
        if isinstance(new, Select) and new.condition.is_static and new.types == I64 and old in widths.exact:
            # Only one side is compiled, so it does not take the other's width.
            new = Select(new.condition, *(x if x.types == I64 else Op("wide", (x,)) for x in new.children[1:]))
        if isinstance(old, Reduce) and old.kind in primitives.PICKS and old.types == INT and old in as_numbers:
            new = Op("i32_if_empty", (rewriter.moved(old, new),))
        if isinstance(old, Index) and isinstance(new, Index):  # loops count in the call's own width
            lo = new.lo if new.lo.types == old.lo.types else Op("saturate", (new.lo,))
            hi = new.hi if new.hi.types == old.hi.types else Op("saturate", (new.hi,))
            new = replace(new, lo=lo, hi=hi)
        return rewriter.moved(old, new)

    done: dict[Expr, Expr] = {}
    rewriter.magnitudes |= dict.fromkeys(widths.magnitudes)
    return tuple(map_equation(each, lambda part: expr.rewrite(part, step, done)) for each in equations)


class _Widths:
    def __init__(self, equations: Equations, prover: Prover) -> None:
        self.wide: set[Expr] = set()
        self.exact: set[Expr] = set()  # the integers that must not wrap
        self.magnitudes: list[Expr] = []
        self._prover, self._loops = prover, _loops_around(equations)

    def use_operands_of(self, node: Expr) -> None:
        """Notes what the node needs exactly, even if only its own low bits are used."""
        match node:
            case Cast(element, value):
                self.convert(value, element)
            case Load():
                self.access(node)
            case Index(_, lo, hi):
                self.position(lo, is_bound=True)
                self.position(hi, is_bound=True)
                self._count_to(lo, hi)
            case _ if not _has_low_mask(node):
                modular = _modular_operands(node)
                for child in node.children[len(node.indices) if isinstance(node, Reduce) else 0 :]:
                    if child not in modular or (child.is_integer and not node.is_integer):
                        self.exactly(child)
        if isinstance(node, Op) and node.op in ("<<", ">>") and not self._prover.less(node.args[1], Const(32)):
            if estimate(count := magnitude(node.args[1])) >= 32:  # a shift by the whole width or more is undefined
                self.wide.add(node)
            elif not isinstance(count, Const):
                self.magnitudes.append(Select(Op(">=", (count, Const(32))), Const(_LIMIT), ZERO))
        if isinstance(node, Op) and node.op == "cdiv" and self._prover.nonnegative(node.args[0]):
            self.wide.update([node] * (estimate(self._magnitude(node.args[0])) >= _LIMIT))  # it adds, then divides

    def convert(self, value: Expr, element: Element) -> None:
        if not _WRAPPING_TYPES.issuperset(element.choices):
            self.exactly(value)

    def access(self, element: Load) -> None:
        for subscript, size in zip(element.subscripts, element.tensor.shape, strict=True):
            self.position(subscript)
            if isinstance(subscript, Index) and Const(LONGEST_LOOP) in walk(magnitude(subscript)):
                self.magnitudes.append(Op("*", (Const(2**31 // LONGEST_LOOP), size)))  # or the loop could be longer

    def position(self, node: Expr, is_bound: bool = False) -> None:
        """Notes a subscript or a bound. Its low bits are enough in range, but data must not wrap into the range.

        What passes an i32 by only a little wraps to the other end, and is still out of range.
        """
        has_data = any(isinstance(part, Load | expr.Scalar) for part in walk(node, skipping=node.reach))
        if (has_data or is_bound) and not _LIMIT <= estimate(self._magnitude(node)) < _NEARLY_AN_I32:
            self.exactly(node)

    def exactly(self, root: Expr) -> None:
        pending = [root]
        while pending:
            node = pending.pop()
            if node in self.exact or node.types.isdisjoint((ValueType.INT, ValueType.I64)):
                continue
            self.exact.add(node)
            if not (self._may_grow(node) and self._fits_call_width(node)) and not _has_low_mask(node):
                pending += _modular_operands(node)

    def _magnitude(self, node: Expr) -> Expr:
        """The node's magnitude. Inside a loop from 0, a loaded end is taken to be as large as the index can be."""
        ends: dict[Expr, Expr] = {
            index.hi: index for index in self._loops[node] if isinstance(index.hi, Load) and index.lo is ZERO
        }
        if not ends:
            return magnitude(node)
        return magnitude(expr.rewrite(node, lambda old, new: old if isinstance(old, Index) else ends.get(old, new)))

    def _count_to(self, lo: Expr, hi: Expr) -> None:
        """Notes what a loop needs of the index width, beyond the sizes and extents that the runtime allows for."""
        if lo.types == I64:
            self.magnitudes.append(Const(2**63))
        elif ValueType.I64 in lo.types:  # only the calls in which it is an i64
            self.magnitudes.append(Op("//", (magnitude(lo), Const(2**4))))
        if lo.is_static and hi.is_static:
            ends = (magnitude(end) for end in (lo, hi) if not isinstance(end, expr.Size))
            self.magnitudes += [end for end in ends if not isinstance(end, Const) or int(end.value) >= _LIMIT]

    def _fits_call_width(self, node: Expr) -> bool:
        """Whether the call's index width holds the node. If not, the node is widened."""
        if ValueType.INT not in node.types:
            return False
        if estimate(bound := self._magnitude(node)) >= _LIMIT:
            self.wide.add(node)
        elif not isinstance(bound, Const):
            self.magnitudes.append(bound)
        return node not in self.wide

    def _may_grow(self, node: Expr) -> bool:
        if not isinstance(node, Op):
            return isinstance(node, Reduce) and node.kind in primitives.GROWING
        if node.op in ("//", "cdiv"):  # the least i32 over -1
            return not any(map(self._prover.nonnegative, node.args))
        return node.op in _GROWING


def _loops_around(equations: Equations) -> dict[Expr, frozenset[Index]]:
    """For each node, the indices of the reducers that every use of it is inside."""
    loops: dict[Expr, frozenset[Index]] = dict.fromkeys(expressions_of(equations), frozenset())
    for node in reversed(list(walk(*loops))):
        own = node.indices if isinstance(node, Reduce) else ()
        for child in node.children:
            around = frozenset() if isinstance(node, Index) else loops[node].union(own)
            loops[child] = loops.get(child, around) & around
    return loops


def _modular_operands(node: Expr) -> tuple[Expr, ...]:
    """The operands whose low 32 bits alone decide the node's."""
    match node:
        case Op(name, args) if name in _MODULAR:
            return args
        case Op("<<" | "**", (base, exponent)) if base is not exponent:
            return (base,)
        case Select(_, then, otherwise):
            return then, otherwise
    return (node.body,) if isinstance(node, Reduce) and node.kind in primitives.GROWING else ()


def _has_low_mask(node: Expr) -> bool:
    """Whether the node keeps no more than the low 31 bits of its operand."""
    masks = node.args if isinstance(node, Op) and node.op == "&" else ()
    return any(isinstance(each, Const) and 0 <= int(each.value) < 2**31 for each in masks)


def _widened(node: Expr) -> Expr:
    if ValueType.INT not in node.types:  # an operand is wide already
        return node
    if isinstance(node, Reduce):
        return replace(node, body=Op("wide", (node.body,)))
    assert isinstance(node, Op)
    # The larger operand, since the other may be a factor that fits the tensor cores.
    sizes = [estimate(magnitude(each)) for each in node.args]
    at = sizes.index(max(sizes)) if node.op in _MODULAR else 0
    return Op(node.op, (*node.args[:at], Op("wide", (node.args[at],)), *node.args[at + 1 :]))
