"""Expressions as Triton text, each computed once, in the outermost loop that can.

Nothing here depends on the conditions around a value: what it gives outside the domain is never selected.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from kdsl.diagnostics import Span
from kdsl.emit import operators, steps
from kdsl.emit.dtypes import dtype_of, identity_of
from kdsl.emit.memory import Memory
from kdsl.emit.operators import both, method
from kdsl.emit.pairs import PairedMemory
from kdsl.emit.parameters import TRITON_TYPES, Parameters
from kdsl.emit.scopes import Scopes
from kdsl.emit.tiles import Tiles
from kdsl.schedules.plan import Launch, Plan
from kdsl.semantics import printing
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import (
    BOOL,
    F32,
    I64,
    INT,
    TRUE,
    Bitcast,
    Cast,
    Const,
    Expr,
    Given,
    Index,
    Load,
    Op,
    Option,
    Reduce,
    Scalar,
    Select,
    Variable,
    conjuncts,
    walk,
)
from kdsl.semantics.printing import Text, call

_LONGEST_INLINE = 72
_TEMPORARY_NAMES = {"+": "total", "-": "difference", "*": "product", "/": "ratio", "//": "quotient", "%": "remainder"}
_REDUCER_NAMES = {
    "sum": "total",
    "prod": "product",
    "max": "peak",
    "min": "least",
    "sum_of_exp": "total",
    "first_at_max": "first",
}


class Values:
    def __init__(self, plan: Plan, launch: Launch, parameters: Parameters, scopes: Scopes) -> None:
        self._plan = plan
        self._parameters = parameters
        self._scopes = scopes
        self.tiles = Tiles(launch, parameters)
        self.memory = Memory(launch, plan.prover, parameters, scopes, self)
        self.pairs = PairedMemory(launch, plan.prover, parameters, scopes, self, self.memory)
        self._uses = Counter(part for each in launch.fusion.equations for part in (each.predicate, each.value))
        for node in walk(*launch.fusion.expressions):
            repeats = isinstance(node, Op) and operators.written_out_power(node) is not None
            self._uses.update(node.children * (1 + repeats))
        self._variables: set[Text] = set()

    def text(self, node: Expr) -> Text:
        home = self._scopes.home(node.reach)
        if node not in home.values:
            value = home.values[node] = self._render(node)
            origin = self._plan.origins.get(node)
            named = origin is not None and origin.let_name is not None
            worth_a_name = named or self._uses[node] > 1 or len(value.text) > _LONGEST_INLINE
            if isinstance(node, Load | Reduce) or (worth_a_name and not node.is_static):
                self.variable(node)
        return home.values[node]

    def variable(self, node: Expr, wanted: str | None = None) -> Text:
        """The value under a name of its own."""
        value, home = self.text(node), self._scopes.home(node.reach)
        if not value.text.isidentifier() and not node.is_static:
            name = self._scopes.name(self.name_for(node, wanted), home)
            home.add(steps.Assign(name, value.text), self.span_of(node))
            self.define(node, name)
        return home.values[node]

    def define(self, node: Expr, name: str) -> None:
        self._scopes.home(node.reach).values[node] = Text(name)
        self._variables.add(Text(name))

    def tensor(self, node: Expr) -> Text:
        """The value as a Triton tensor, even where it is known at compile time."""
        value = self.text(node)
        return value if self._is_tensor(node) else call("tl.cast", value, self.dtype(node))

    def name_for(self, node: Expr, wanted: str | None = None) -> str:
        origin = self._plan.origins.get(node)
        if origin is not None and origin.let_name is not None:
            return origin.let_name
        match node:
            case _ if wanted is not None:
                return wanted
            case Load(tensor):
                return tensor.name
            case Reduce(kind):
                return _REDUCER_NAMES[kind]
            case Cast():
                return "rounded"
            case Op(op) if op in _TEMPORARY_NAMES:
                return _TEMPORARY_NAMES[op]
        return "condition" if node.types == BOOL else "value"

    def span_of(self, node: Expr) -> Span | None:
        origin = self._plan.origins.get(node)
        return None if origin is None else origin.let_span or origin.span

    def dtype(self, node: Expr) -> str:
        return dtype_of(node, self._parameters)

    def mask(self, indices: Iterable[Index], conditions: Iterable[Expr] = ()) -> Text | None:
        """Where these indices are in range and the conditions hold."""
        ranges = [self._scopes.mask_of(index) for index in self.tiles.in_order(indices)]
        parts = [self.text(part) for condition in conditions for part in conjuncts(condition)]
        return both([*(Text(name) for name in ranges if name is not None), *parts])

    def identity(self, reducer: Reduce) -> str:
        return identity_of(reducer, self._parameters)

    def masked_body(self, reducer: Reduce) -> Text:
        value = self.text(reducer.body)
        if reducer.types != F32:
            value = call("tl.cast", value, self.dtype(reducer))
        return call("tl.where", self.reducer_mask(reducer), value, self.identity(reducer))

    def sum_together(self, a: Reduce, b: Reduce) -> None:
        home = self._scopes.home(a.reach)
        if a not in home.values and b not in home.values:
            terms = [self.masked_body(each) for each in (a, b)]
            names = [self._scopes.name(self.name_for(each), home) for each in (a, b)]
            sums = call("kl.sum_both", *terms, str(self.tiles.reduced_dimensions(a)[0]))
            home.add(steps.Assign(", ".join(names), sums.text), self.span_of(a))
            self.define(a, names[0])
            self.define(b, names[1])

    def reducer_mask(self, reducer: Reduce) -> Text:
        mask = self.mask(reducer.indices, [reducer.predicate])
        assert mask is not None, "a reduced index is always tiled"
        return mask

    def _render(self, node: Expr) -> Text:
        match node:
            case Const():
                return operators.literal(node)
            case Scalar() if node.types == BOOL:
                return printing.apply("!=", Text(self._parameters.variable(node)), Text("0"))
            case Option() if node.types == I64:
                return call("tl.cast", self._parameters.variable(node), "tl.int64")
            case Variable():
                return Text(self._parameters.variable(node))
            case Given(name):
                return Text(self._parameters.presence(name, node))
            case Load():
                return self.pairs.load(node, self.span_of(node))
            case Cast(element, Bitcast() as bits) if bits.element == element:
                return self.text(bits)
            case Bitcast(element, source, value):
                read = method(self._in_own_type(value, source), "to", self._parameters.element(element), "bitcast=True")
                return operators.widened(read, element, self._parameters.int_type)
            case Cast(element, value):
                rounded = operators.narrowed(self.tensor(value), value, element, self._parameters.element(element))
                return operators.widened(rounded, element, self._parameters.int_type)
            case Select(condition, then, otherwise) if self.is_compile_time(condition):
                return printing.conditional(self.text(condition), self.text(then), self.text(otherwise))
            case Select(condition, then, otherwise):
                has_no_width = node.types == INT and self.is_compile_time(then) and self.is_compile_time(otherwise)
                first = self.tensor if has_no_width else self.text
                return call("tl.where", self.text(condition), first(then), self.text(otherwise))
            case Reduce(kind):
                lanes = self.masked_body(node)
                for dimension in self.tiles.reduced_dimensions(node):
                    lanes = call(f"kl.{kind}", lanes, str(dimension))
                return call("kl.as_scalar_if_one", lanes) if self.tiles.may_force_its_layout(node) else lanes
            case Op("float" | "int", (value,)):
                if self._is_tensor(value):
                    return method(self.text(value), "to", self.dtype(node))
                return call("tl.cast", self.text(value), self.dtype(node))
            case Op("wide", (value,)) if value.is_integer:
                return call("tl.cast", self.text(value), "tl.int64")
            case Op("wide", (value,)):
                return call("kl.widen", self.tensor(value), "tl.int64")
            case Op("saturate", (value,)):
                return call("kl.saturate", self.tensor(value), self._parameters.int_type)
            case Op("and" | "or" | "not" as op, args) if self.is_compile_time(node):
                return printing.apply(op, *map(self.text, args))
            case Op(op, (left, Const(str(name)))) if self._parameters.is_type(left):
                return printing.apply(op, self.text(left), Text(TRITON_TYPES[name]))
            case Op():
                return operators.operation(node, self.text, self.tensor, self._plan.prover)
        raise TypeError(f"{type(node).__name__} is not bound here")

    def _in_own_type(self, node: Expr, element: Element) -> Text:
        """A narrow float is loaded as it is, since widening it would change the bits of a NaN."""
        dtype = self._parameters.element(element)
        if isinstance(node, Cast):
            return operators.narrowed(self.tensor(node.value), node.value, element, dtype)
        if not isinstance(node, Load) or node.is_integer or element.choices == ("f32",):
            return method(self.tensor(node), "to", dtype)
        address, mask = self.memory.access(node.tensor, node.subscripts, node.reach, TRUE)
        loaded = call("tl.load", address, *filter(None, [mask]))
        present = self._parameters.presence_of(node.tensor)
        return loaded if present is None else printing.conditional(Text(present), loaded, call("tl.zeros", "()", dtype))

    def _is_tensor(self, node: Expr) -> bool:
        """Triton makes a Python number of an option, of a size that is 1, and of arithmetic on those."""
        value = self.text(node)
        if value in self._variables or isinstance(node, Scalar | Cast | Bitcast):
            return True
        match node:
            case Select(condition, then, otherwise):
                return not self.is_compile_time(condition) or (self._is_tensor(then) and self._is_tensor(otherwise))
            case Op("float" | "int" | "wide"):
                return True
            case Op(_, args) if not self.is_compile_time(node):
                return any(map(self._is_tensor, args))
        return False

    def is_compile_time(self, node: Expr) -> bool:
        """Whether Python itself works out the value while Triton compiles."""
        match node:
            case Const() | Option() | Given():
                return node.types != I64
            case Op(op, args):
                return (
                    op in printing.PRECEDENCE
                    and op not in ("/", "//", "%", "**", "<<", ">>")
                    and all(map(self.is_compile_time, args))
                )
        return False
