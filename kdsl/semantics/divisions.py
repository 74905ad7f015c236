"""Checks `/` in a bound or subscript. Between sizes and options it is exact, as in a shape, or the call is refused."""

from collections.abc import Iterator, Sequence

from kdsl.diagnostics import Span
from kdsl.semantics import build
from kdsl.semantics.expr import ONE, ZERO, Const, Expr, Op, Select, walk
from kdsl.semantics.guards import guards_in, static_part
from kdsl.semantics.kernel import Equation, Requirement, expressions_of
from kdsl.semantics.ops import OPS, Rule
from kdsl.semantics.printing import show
from kdsl.semantics.prover import Prover


class ExactDivisions:
    def __init__(self) -> None:
        self._unproved: dict[Expr, Span] = {}

    def as_integer(self, value: Expr, span: Span, prover: Prover) -> Expr:
        """The value as an integer if only such divisions make it a float, and otherwise as it is."""
        divisions = (node for node in walk(value) if isinstance(node, Op) and node.op == "/")
        if value.is_integer or not ("/" in span.text.replace("//", "") or any(divisions)):
            return value
        whole: dict[Expr, Expr | None] = {}
        unproved = []
        for node in walk(value):
            parts = [part for child in node.children if (part := whole[child]) is not None]
            match node:
                case Const(float(number)) if number.is_integer() and abs(number) < 2**53:
                    whole[node] = Const(int(number))
                case _ if node.is_integer:
                    whole[node] = node
                case _ if (operand := build.converted_from(node)) is not None:
                    whole[node] = operand
                case Op("/") if node.is_static and len(parts) == 2 and parts[1] is not ZERO:
                    # The host works out every range, even in a branch that the options do not take.
                    is_exact = parts[1] is ONE or prover.equal(build.op("%", *parts), ZERO)
                    whole[node] = quotient = build.op("exact_div" if is_exact else "//", *parts)
                    unproved += [] if is_exact else [quotient]
                case Op(name, args) if OPS[name].rule is Rule.NUMERIC and name != "**" and len(parts) == len(args):
                    whole[node] = build.op(name, *parts)
                case Select(condition) if len(parts) == 2:
                    whole[node] = build.select(condition, *parts)
                case _:
                    whole[node] = None
        if (result := whole[value]) is None or any(isinstance(each, Const) for each in unproved):
            return value
        self._unproved |= dict.fromkeys(unproved, span)
        return result

    def requirements(self, equations: Sequence[Equation]) -> Iterator[Requirement]:
        """That each unproved division is exact, under the options that lead to it."""
        guards = guards_in(equations) if self._unproved else {}
        for node in (node for node in walk(*expressions_of(equations)) if node in self._unproved):
            dividend, divisor = node.children
            exact = build.op("!=", divisor, ZERO) & build.op("==", dividend % divisor, ZERO)
            message = f"{show(dividend)} must be a multiple of {show(divisor)}"
            yield Requirement(~static_part(guards.get(node, ())) | exact, message, self._unproved[node])
