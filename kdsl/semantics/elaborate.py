"""Expression trees to the typed graph: inlines `let` and `def`, and binds indices."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from kdsl.diagnostics import Span, count, error, suggest
from kdsl.semantics import build, casts, choices, operators
from kdsl.semantics.divisions import ExactDivisions
from kdsl.semantics.dtypes import Element, ValueType
from kdsl.semantics.expr import TRUE, ZERO, Cast, Const, Expr, Given, Index, Load, OptionalScalar, Tensor, walk
from kdsl.semantics.kernel import Origin
from kdsl.semantics.limits import MOST_DEPTH, MOST_OPERATIONS, check_written_out, too_deep
from kdsl.semantics.names import PYTHON_CONSTANTS, Builtin, Callee, Def, FunctionChoice, Let, Meaning, Place
from kdsl.semantics.ops import OPS, Rule
from kdsl.semantics.primitives import SELECTIONS
from kdsl.semantics.prover import Prover
from kdsl.semantics.reducers import REDUCERS, checked_rank, reduction
from kdsl.semantics.states import State
from kdsl.syntax import habits, tree


class Elaborator:
    def __init__(self, prover: Prover | None = None) -> None:
        self.prover = prover or Prover()
        self.origins: dict[Expr, Origin] = {}
        self.written: dict[tree.Node, Expr] = {}  # each node's value where it is first used
        self.divisions = ExactDivisions()
        self.used_lets: set[tree.Let] = set()
        # Each subscript that is a bare index, with the dimension that it addresses, and whether that holds offsets.
        self.whole_subscripts: list[tuple[Index, Expr, tree.Node, bool]] = []
        self.state_subscripts: list[tuple[Index, Index]] = []  # likewise in a read of a state, with the state's own
        self._expanded: dict[object, Expr] = {}
        self._expanding: list[Let | Def] = []
        self._mentions: dict[Expr, tuple[int, Span]] = {}
        self._guards: list[int] = []  # a weight for each condition or ?? around the node in hand
        self._path: list[tree.Node] = []
        self._operations_left = MOST_OPERATIONS

    def take_mentions(self) -> dict[Expr, Span]:
        """For each index and load since the last call, its least guarded use, which is the likeliest to be at fault."""
        found = {value: span for value, (_, span) in self._mentions.items()}
        self._mentions, self._expanded = {}, {}
        return found

    def value(self, node: tree.Node, place: Place) -> Expr:
        with self._entering(node):
            result = self._value(node, place)
            if result.height > MOST_DEPTH:
                raise too_deep(self._path[0].span)
            if result.is_static:
                check_written_out(result, node.span)
        self.origins.setdefault(result, Origin(node.span))
        self.written.setdefault(node, result)
        if isinstance(result, Index | Load | OptionalScalar):
            guard_depth = int(result in place.indices) if isinstance(result, Index) else sum(self._guards)
            if result not in self._mentions or guard_depth < self._mentions[result][0]:
                self._mentions[result] = guard_depth, node.span
        return result

    def number(self, node: tree.Node, place: Place) -> Expr:
        return operators.number(self.value(node, place), node.span)

    def position(self, node: tree.Node, place: Place, what: str) -> Expr:
        """A bound or a subscript."""
        value = self.divisions.as_integer(self.number(node, place), node.span, self.prover)
        return operators.integer(value, node.span, what)

    def condition(self, node: tree.Node, place: Place) -> Expr:
        if not isinstance(node, tree.Operation) or node.operator not in ("and", "or", "not"):
            return operators.truth(self.value(node, place), node.span)
        with self._entering(node):
            return build.op(node.operator, *(self.condition(operand, place) for operand in node.operands))

    def subscripts(self, name: tree.Name, tensor: Tensor, nodes: Sequence[tree.Node], place: Place) -> tuple[Expr, ...]:
        if len(nodes) != len(tensor.shape):
            message = f"'{name.text}' has {count(len(tensor.shape), 'dimension')} but {count(len(nodes), 'subscript')}"
            hint = "give one subscript for each dimension; a *M counts as one"
            if tensor.optional and not nodes:
                hint = f"to allow for its absence, write {name.text}[...] ?? default"
            raise error(message, name.span, hint)
        subscripts = tuple(self.position(node, place, "a subscript") for node in nodes)
        for subscript, size, node in zip(subscripts, tensor.shape, nodes, strict=True):
            if isinstance(subscript, Index):
                is_offsets = tensor.splits is not None and tensor.role == "input"
                self.whole_subscripts.append((subscript, size, node, is_offsets))
        return subscripts

    def domain(self, node: tree.Domain, place: Place) -> tuple[tuple[Index, ...], Expr, Place]:
        """The domain's indices and predicate, and the place inside it."""
        outer_count = len(place.indices)
        for position, binder in enumerate(node.binders):
            _check_binder(binder, node.binders[:position], place)
            if len(place.indices) >= MOST_DEPTH:
                raise too_deep(binder.span)
            lo = ZERO if binder.lo is None else self.position(binder.lo, place, "a bound")
            if binder.hi is not None:
                hi = self.position(binder.hi, place, "a bound")
            elif place.range_of is not None:
                hi = place.range_of(binder.index)
            else:
                raise error(f"index '{binder.index.text}' has no range", binder.span, f"write {binder.span.text} < N")
            index = Index(binder.index.text, lo, hi)
            place = place.without_subscript(index.name)
            # An index that a bound or a let's subscript depends on keeps its identity when its name is bound again.
            needed = place.hidden.union(*(each.reach - {each} for each in place.indices))
            needed = needed.union(*(value.reach for _, value in place.read_at))
            while index in needed:
                index = replace(index, tag=index.tag + 1)
            self.written.setdefault(binder.index, index)
            place = replace(place, indices=(*place.indices, index))
        predicate = TRUE if node.predicate is None else self.condition(node.predicate, place)
        return place.indices[outer_count:], predicate, place

    def _entering(self, node: tree.Node) -> AbstractContextManager[None]:
        outermost = self._path[0] if self._path else node
        self._operations_left -= 1
        if self._operations_left < 0:
            self._operations_left = MOST_OPERATIONS
            message = f"with every let and def inlined, the kernel passes {MOST_OPERATIONS} operations here"
            raise error(message, outermost.span, "write repeated work as a reducer, or split the kernel")
        if len(self._path) >= MOST_DEPTH:
            raise too_deep(outermost.span)
        return _pushed(self._path, node)

    def _value(self, node: tree.Node, place: Place) -> Expr:
        match node:
            case tree.Number(_, value):
                return Const(value)
            case tree.Name():
                return self._name(node, place)
            case tree.Attribute():
                return choices.attribute(node, place)
            case tree.Subscript(_, name, subscripts) if isinstance(let := place.meaning(name), Let):
                return self._let(let, name, subscripts, place)
            case tree.Subscript(_, name, subscripts) if isinstance(state := place.meaning(name), State):
                return self._state(state, name, subscripts, place)
            case tree.Subscript(_, name, subscripts):
                tensor = place.readable(name)
                return Load(tensor, self.subscripts(name, tensor, subscripts, place))
            case tree.Call(_, tree.Name(_, "given") as name, args) if place.meaning(name) is None:
                _check_arity(name, 1, args)
                return _presence(args[0], place)
            case tree.Call():
                return self._call(place.callee(node.function), node, place)
            case tree.Reduction():
                return self._reduction(node, place)
            case tree.Conditional(_, then, condition, otherwise):
                chosen = self.condition(condition, place)
                with _pushed(self._guards, 1):
                    return build.select(chosen, self.number(then, place), self.number(otherwise, place))
            case tree.Operation(_, "??", (first, fallback)):
                with _pushed(self._guards, MOST_DEPTH):
                    preferred = self.number(first, place)
                is_present = build.all_of(map(Given, sorted(preferred.optionals)))
                return build.select(is_present, preferred, self.number(fallback, place))
            case tree.Operation(_, "not", (operand,)):
                return build.negate(self.condition(operand, place))
            case tree.Operation(_, "==" | "!=") if (comparison := choices.comparison(node, place)) is not None:
                return comparison
            case tree.Operation(_, operator, operands):
                return operators.operate(operator, [(self.value(x, place), x.span) for x in operands], self.prover)
        raise TypeError(type(node).__name__)

    def _name(self, name: tree.Name, place: Place) -> Expr:
        match place.meaning(name):
            case Expr() as value:
                return value
            case Let() as let:
                return self._let(let, name, (), place)
            case State() as state:
                return self._state(state, name, (), place)
            case Tensor() as tensor:
                return Load(place.readable(name), self.subscripts(name, tensor, (), place))
            case None if place.range_of is not None and name.text not in PYTHON_CONSTANTS:
                return Index(name.text, ZERO, place.range_of(name))
            case None:
                raise place.unknown(name)
        raise operators.not_a_number(name.span)

    def _let(self, let: Let, use: tree.Name, nodes: Sequence[tree.Node], place: Place) -> Expr:
        _check_let_subscripts(let.node, use, nodes)
        written = {name.text: node for name, node in zip(let.node.subscripts, nodes, strict=True)}
        values = {name: self.position(node, place, "a subscript") for name, node in written.items()}
        inside = replace(place.reading_at(values), scope=let.scope)
        key = (let, place.indices, place.range_of, inside.read_at)
        if key not in self._expanded:
            self.used_lets.add(let.node)
            first, mentioned = len(self.whole_subscripts), set(self._mentions)
            with self._expanding_once(let, use):
                value = self._expanded[key] = self.value(let.node.value, inside)
            if self.origins[value].let_name is None:
                self.origins[value] = Origin(self.origins[value].span, use.text, let.node.span)
            # A load or an inferred range that depends on where the let is read is reported there.
            for load in (each for each in self._mentions.keys() - mentioned if nodes and isinstance(each, Load)):
                if any(each in walk(load) for each in values.values()):
                    self._mentions[load] = self._mentions[load][0], use.span
            for at, (index, size, node, is_offsets) in enumerate(self.whole_subscripts[first:], first):
                if isinstance(node, tree.Name) and values.get(node.text) is index:
                    self.whole_subscripts[at] = index, size, written[node.text], is_offsets
        return self._expanded[key]

    def _state(self, state: State, use: tree.Name, nodes: Sequence[tree.Node], place: Place) -> Expr:
        names = [index.name for index in state.indices]
        _check_subscript_count(names[state.implicit :], use, nodes)
        implicit = (tree.Name(use.span, name) for name in names[: state.implicit])
        subscripts = tuple(self.position(node, place, "a subscript") for node in (*implicit, *nodes))
        pairs = zip(subscripts, state.indices, strict=True)
        self.state_subscripts += [(subscript, own) for subscript, own in pairs if isinstance(subscript, Index)]
        return Load(state, subscripts)

    def _call(self, callee: Callee, node: tree.Call, place: Place) -> Expr:
        if isinstance(callee, Element):
            _check_arity(node.function, 1, node.args)
            return Cast(callee, casts.bound_for(callee, self.number(node.args[0], place)))
        # The arguments are read once, however many functions a choice has.
        args = tuple(place.function_or_type(arg) or self.number(arg, place) for arg in node.args)
        if isinstance(callee, FunctionChoice):
            return choices.by_choice(callee.option, {name: self._apply(f, args, node) for name, f in callee.functions})
        return self._apply(callee, args, node)

    def _apply(self, function: Def | Builtin, args: tuple[Callee | Expr, ...], node: tree.Call) -> Expr:
        if isinstance(function, Builtin):
            row = OPS[function.name]
            if row.rule is not Rule.RANDOM:
                _check_arity(node.function, row.arity, node.args)
            elif not 1 <= len(args) <= row.arity:
                message = f"'{node.function.text}' takes 1 to {row.arity} integers, not {len(args)}"
                raise error(message, node.span, "give it a seed and up to four indices; fold more into one: h * L + i")
            if function.name == "bitcast":
                if not isinstance(args[0], Expr) or not isinstance(args[1], Element):
                    raise error("bitcast takes a value and then a type", node.span, "write bitcast(x, i32)")
                return casts.bitcast(args[0], args[1], node.span)
            operands = []
            for arg, written in zip(args, node.args, strict=True):
                if not isinstance(arg, Expr):
                    raise operators.not_a_number(written.span)
                operands.append((arg, written.span))
            return operators.operate(function.name, operands, self.prover)
        _check_arity(node.function, len(function.node.parameters), node.args)
        if (function, args) not in self._expanded:
            bound: dict[str, Meaning] = {p.text: arg for p, arg in zip(function.node.parameters, args, strict=True)}
            hidden = frozenset().union(*(arg.reach for arg in args if isinstance(arg, Expr)))
            with self._expanding_once(function, node.function):
                inside = Place(function.scope.new_child(bound), hidden=hidden)
                self._expanded[function, args] = self.value(function.node.body, inside)
        return self._expanded[function, args]

    def _reduction(self, node: tree.Reduction, place: Place) -> Expr:
        kind = node.reducer.text
        if kind not in REDUCERS:
            hint = suggest(kind, REDUCERS, f"the reducers are {', '.join(REDUCERS)}")
            raise error(f"unknown reducer '{kind}'", node.span, habits.for_function(kind) or hint)
        row = REDUCERS[kind]
        usage = f"write {kind}(j: {', '.join(row.arguments)})" if len(row.arguments) > 1 else None
        _check_arity(node.reducer, len(row.arguments), node.args, usage)
        indices, predicate, inside = self.domain(node.domain, place)
        if row.has_one_index and len(indices) > 1:
            raise error(f"{kind} takes one index", node.domain.span, "run one index over both, with // and %")
        args = [self.number(arg, inside) for arg in node.args]
        if row.rule is Rule.LOGICAL:
            is_float = ValueType.F32 in args[0].types
            args = [build.op("!=", args[0], ZERO) if is_float else operators.truth(args[0], node.span)]
        if kind in SELECTIONS:
            rank = args[-1] if kind == "cutoff" else self.divisions.as_integer(args[-1], node.span, self.prover)
            args[-1] = checked_rank(kind, indices[0], rank, node.args[-1].span)
        return reduction(kind, indices, predicate, *args)

    def _expanding_once(self, definition: Let | Def, use: tree.Name) -> AbstractContextManager[None]:
        if definition in self._expanding:
            hint = "a let or def cannot be recursive; a state may read its previous step: state s[t] = s[t - 1] + x[t]"
            raise error(f"'{use.text}' is defined in terms of itself", use.span, hint)
        return _pushed(self._expanding, definition)


@contextmanager
def _pushed(stack: list[Any], item: object) -> Iterator[None]:
    stack.append(item)
    try:
        yield
    finally:
        stack.pop()


def _presence(node: tree.Node, place: Place) -> Expr:
    meaning = place.meaning(node) if isinstance(node, tree.Name) else None
    meaning = meaning.value if isinstance(meaning, Cast) else meaning
    if isinstance(meaning, OptionalScalar | Given) or (isinstance(meaning, Tensor) and meaning.optional):
        return Given(meaning.name)
    raise error(f"'{node.span.text}' is not an optional argument", node.span, "name one that is marked '?'")


def _check_binder(binder: tree.Binder, earlier: tuple[tree.Binder, ...], place: Place) -> None:
    name = binder.index.text
    if not place.is_free(name):
        raise error(f"'{name}' already means something, so it cannot be an index", binder.span, "rename the index")
    if any(other.index.text == name for other in earlier):
        raise error(f"index '{name}' is listed twice", binder.span, "remove one")
    for other in earlier:
        parts = tree.descendants(other)
        rebound = any(isinstance(part, tree.Binder) and part.index.text == name for part in parts)
        if not rebound and any(isinstance(part, tree.Name) and part.text == name for part in parts):
            message = f"the bounds of '{other.index.text}' use '{name}', which comes after it"
            raise error(message, binder.span, f"list '{name}' first")


def _check_let_subscripts(let: tree.Let, use: tree.Name, nodes: Sequence[tree.Node]) -> None:
    if nodes and not let.subscripts:
        hint = f"without them it keeps the indices it was written with; or declare them: let {use.text}[i] = ..."
        raise error(f"'{use.text}' takes no subscripts", use.span, hint)
    _check_subscript_count([name.text for name in let.subscripts], use, nodes)


def _check_subscript_count(names: Sequence[str], use: tree.Name, nodes: Sequence[tree.Node]) -> None:
    if len(nodes) != len(names):
        message = f"'{use.text}' takes {count(len(names), 'subscript')}, not {len(nodes)}"
        raise error(message, use.span, f"write {use.text}[{', '.join(names)}]")


def _check_arity(name: tree.Name, wanted: int, args: tuple[tree.Node, ...], usage: str | None = None) -> None:
    if len(args) != wanted:
        hint = usage or f"give it {wanted}"
        raise error(f"'{name.text}' takes {count(wanted, 'argument')}, not {len(args)}", name.span, hint)
