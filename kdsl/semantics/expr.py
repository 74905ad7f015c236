"""The typed expression graph. `let`, `def` and `??` are gone by this stage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, reduce, wraps
from typing import TYPE_CHECKING, Any, TypeVar

from kdsl.semantics import graph
from kdsl.semantics.dtypes import Element, ValueType
from kdsl.semantics.ops import FIXED_RESULTS, OPS, Rule
from kdsl.semantics.primitives import POSITIONS

T = TypeVar("T")
Types = frozenset[ValueType]
BOOL, INT, I64, F32, CHOICE = (frozenset({each}) for each in ValueType)


class Expr(graph.Node):
    IS_HOST_ONLY = False  # formulas have such nodes, and specs do not

    if TYPE_CHECKING:

        @cached_property
        def children(self) -> tuple[Expr, ...]: ...
        def map_children(self, change: Callable[[Expr], Expr]) -> Expr: ...  # type: ignore[override]

        # Set by build.py. `&`, `|` and `~` are `and`, `or` and `not`, and `==` stays identity.
        def __add__(self, other: Operand) -> Expr: ...
        def __neg__(self) -> Expr: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = __mod__ = __add__
        __truediv__ = __rtruediv__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __and__ = __or__ = __add__
        __invert__ = __neg__

    @cached_property
    def types(self) -> Types:
        """The value's type, or several if it depends on a type variable."""
        match self:
            case Op(name, args):
                if (rule := OPS[name].rule) in FIXED_RESULTS:
                    return frozenset({FIXED_RESULTS[rule]})
                operands = promote(arg.types for arg in args)
                return promote((operands, I64)) if rule is Rule.TO_I64 else operands
            case Const(bool()) | Given():
                return BOOL
            case Const(int(value)):
                return INT if -(2**31) <= value < 2**31 else I64
            case Const(value):
                return CHOICE if isinstance(value, str) else F32
            case Variable(_, value_type):
                return frozenset({value_type})
            case Load(Tensor(_, element)) | Cast(element) | Bitcast(element):
                return element.value_types
            case Select(_, then, otherwise):
                return promote((then.types, otherwise.types))
            case Reduce(kind, _, _, body):
                return INT if kind in POSITIONS else body.types
        raise NotImplementedError

    @cached_property
    def axes(self) -> frozenset[Index]:
        """The indices that the value mentions and no reducer in it binds."""
        return frozenset().union(*(child.axes for child in self.children))

    @cached_property
    def reach(self) -> frozenset[Index]:
        """The axes, and the indices that their bounds depend on."""
        return self.axes.union(*(child.reach for axis in self.axes for child in axis.children))

    @cached_property
    def is_static(self) -> bool:
        """Whether sizes, types and options alone give the value, so that the host can work it out."""
        varies = isinstance(self, Index | Scalar | Load | Reduce | Cast | Bitcast)
        varies = varies or (isinstance(self, Op) and OPS[self.op].rule is Rule.RANDOM)
        return not varies and all(child.is_static for child in self.children)

    @cached_property
    def optionals(self) -> dict[str, Expr]:
        """The optional arguments that must be present to evaluate this, each with a use of it."""
        if isinstance(self, Select) and self.condition.is_static:
            present = conjuncts(self.condition)
            unguarded = {name: use for name, use in self.then.optionals.items() if Given(name) not in present}
            return unguarded | self.otherwise.optionals
        used = {name: use for child in self.children for name, use in child.optionals.items()}
        if isinstance(self, OptionalScalar):
            used[self.name] = self
        elif isinstance(self, Load) and self.tensor.optional:
            used[self.tensor.name] = self
        return used

    @cached_property
    def height(self) -> int:
        return 1 + max((child.height for child in self.children), default=0)

    @cached_property
    def length(self) -> int:
        """How many nodes it would have if none were shared."""
        return 1 + sum(child.length for child in self.children)

    @property
    def is_integer(self) -> bool:
        return self.types <= INT | I64


Operand = Expr | bool | int | float | str


class Const(Expr):
    """A number or truth value, or the name of a function or type."""

    IS_LITERAL = True
    value: bool | int | float | str


ZERO, ONE, TRUE, FALSE = Const(0), Const(1), Const(True), Const(False)


class Variable(Expr):
    name: str
    type: ValueType = ValueType.INT


class Size(Variable):
    """A size solved from the arguments' shapes."""


class Option(Variable):
    """A `const`, or a type variable as a choice of type."""


class Scalar(Variable):
    """A number passed at run time."""


class OptionalScalar(Scalar):
    """A scalar that may be left out."""


class Knob(Variable):
    """A value that the tuner picks, such as `tile.m`."""

    IS_HOST_ONLY = True


class Term(Variable):
    """A formula that a variant has named, or a fact that the runtime supplies, such as `gpu.sms` or `stride1.x`."""

    IS_HOST_ONLY = True


class Given(Expr):
    """Whether an optional argument is present."""

    name: str


class Index(Expr):
    """An index that runs over `lo..hi`. Indices of one name with different bounds are different indices.

    `tag` tells apart two that would otherwise be equal.
    """

    name: str
    lo: Expr
    hi: Expr
    tag: int = 0
    types = INT

    @cached_property
    def axes(self) -> frozenset[Index]:
        return frozenset({self})

    @property
    def is_rectangular(self) -> bool:
        return all(bound.is_static for bound in self.children)

    @property
    def has_static_range(self) -> bool:
        """Unlike `is_rectangular`, it also holds for a program's share of such a range."""
        return self.lo.is_static and self.hi.is_static


@dataclass(frozen=True)
class Tensor:
    name: str
    element: Element
    shape: tuple[Expr, ...]
    role: str = "input"  # input, inout or output; schedules add scratch
    folded: bool = False  # the first dimension is written *M
    optional: bool = False
    condition: Expr = TRUE  # when an output exists
    unique: bool = False
    splits: Expr | None = None
    drawn_from: tuple[Expr, Expr] | None = None
    strides: tuple[Expr, ...] | None = None  # of scratch that one stage leaves for another, as if it were an argument

    def __hash__(self) -> int:
        return hash(self.name)  # every load hashes its tensor, and the other fields seldom set two apart


class Load(Expr):
    """An element of a tensor, widened."""

    tensor: Tensor
    subscripts: tuple[Expr, ...]


class Op(Expr):
    """An operator or built-in function, by its name in the op table."""

    op: str
    args: tuple[Expr, ...]


class Cast(Expr):
    """`value` rounded to an element type, then widened again."""

    element: Element
    value: Expr


class Bitcast(Expr):
    """The bits that `value` has in the type `source`, which holds it, read as `element` and widened."""

    element: Element
    source: Element
    value: Expr


class Select(Expr):
    """`then if condition else otherwise`. Only the side that is taken need be in range or present."""

    condition: Expr
    then: Expr
    otherwise: Expr


class Reduce(Expr):
    """A reducer over the points of `indices` where `predicate` holds. `value` is `attend`'s second argument.

    An index may be one that is also bound outside. Inside the reducer, the inner binding counts.
    """

    HAS_MERGE = True  # results over parts of the domain combine, so a neutral term is as good as no point

    kind: str
    indices: tuple[Index, ...]
    predicate: Expr
    body: Expr
    value: Expr | None = None

    @cached_property
    def axes(self) -> frozenset[Index]:
        bounds = (bound for index in self.indices for bound in index.children)
        return frozenset().union(*(part.axes for part in (*self.children, *bounds))) - set(self.indices)

    @cached_property
    def row_reach(self) -> frozenset[Index]:
        """The reach of the terms, which is all but a selection's rank."""
        return Reduce(self.kind, self.indices, self.predicate, self.body, self.value).reach


class Selection(Reduce):
    """A reducer over one index that picks a point by its place in order. `cutoff`'s rank is its mass.

    The rank never has the index, but may have axes that the row lacks.
    """

    HAS_MERGE = False

    rank: Expr = ZERO

    @property
    def index(self) -> Index:
        return self.indices[0]

    @property
    def has_own_ranks(self) -> bool:
        """Whether one order of the row serves several ranks."""
        return self.value is None and self.reach != self.row_reach


def cached_on_node(compute: Callable[[Expr], T]) -> Callable[[Expr], T]:
    """Keeps a function's result in the node, so that the two are freed together."""
    key = f"_{compute.__name__}"

    @wraps(compute)
    def cached(node: Expr) -> T:
        if key not in (known := vars(node)):
            known[key] = compute(node)
        return known[key]  # type: ignore[no-any-return]

    return cached


def element_of(node: Expr) -> Element | None:
    """The type that the value was widened from, if it is no result of arithmetic."""
    if isinstance(node, Load):
        return node.tensor.element
    return node.element if isinstance(node, Cast | Bitcast) else None


def promote(operands: Iterable[Types]) -> Types:
    return reduce(_greater, operands, BOOL)


@cache
def _greater(left: Types, right: Types) -> Types:
    return frozenset(max(a, b) for a in left for b in right)


def walk(*roots: Expr, skipping: Iterable[Expr] = ()) -> Iterator[Expr]:
    """Every distinct node under the roots, bounds of indices included, children first."""
    return graph.walk(*roots, skipping=skipping)


def loads_in(*roots: Expr, skipping: Iterable[Expr] = ()) -> list[Load]:
    return [node for node in walk(*roots, skipping=skipping) if isinstance(node, Load)]


def reducers_in(*roots: Expr) -> list[Reduce]:
    return [node for node in walk(*roots) if isinstance(node, Reduce)]


def reduces(root: Expr) -> bool:
    return any(isinstance(node, Reduce) for node in walk(root))


def axes_in_order(*roots: Expr) -> tuple[Index, ...]:
    """The reach of the roots by first mention, each index after those that its bounds use."""
    reach = frozenset().union(*(root.reach for root in roots))
    return tuple(node for node in walk(*roots) if isinstance(node, Index) and node in reach)


@cached_on_node
def conjuncts(predicate: Expr) -> tuple[Expr, ...]:
    def operands(node: Expr) -> tuple[Expr, ...]:
        return node.args if isinstance(node, Op) and node.op == "and" else ()

    return tuple(each for each in graph.descend([predicate], operands) if each is not TRUE and not operands(each))


def rewrite(root: Expr, rule: Callable[[Expr, Expr], Expr], done: dict[Expr, Expr] | None = None) -> Expr:
    """Rebuilds a graph from the leaves up. `rule` gets each node as it was, and with its new children."""
    done = {} if done is None else done
    for node in walk(root, skipping=done):
        is_unchanged = all(done[child] is child for child in node.children)
        done[node] = rule(node, node if is_unchanged else node.map_children(done.__getitem__))
    return done[root]


def substitute(root: Expr, changes: Mapping[Any, Expr], moved: Callable[[Expr, Expr], object] | None = None) -> Expr:
    """Replaces free indices. `moved` is called with each node that changed, and its replacement."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node.reach.isdisjoint(changes):
            return node
        if node not in done:
            if node in changes:
                done[node] = changes[node]
            elif isinstance(node, Reduce) and not changes.keys().isdisjoint(node.indices):
                free = {index: to for index, to in changes.items() if index not in node.indices}
                done[node] = substitute(node, free, moved)
            else:
                done[node] = node.map_children(visit)
            if moved is not None:
                moved(node, done[node])
        return done[node]

    return visit(root)
