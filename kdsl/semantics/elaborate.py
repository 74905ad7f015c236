"""Expression trees to the typed graph: looks up names, inlines `let` and `def`, and binds indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from kdsl.diagnostics import SpecError, error, suggest
from kdsl.semantics import build, operators
from kdsl.semantics.dtypes import DTYPES, TYPE_CLASSES, Element, ValueType
from kdsl.semantics.expr import CHOICE, FALSE, TRUE, ZERO, Cast, Const, Expr, Index, Load, Option, Reduce, Tensor
from kdsl.semantics.kernel import Origin
from kdsl.semantics.names import (
    BUILTIN_ARITY,
    REDUCER_ARITY,
    Ambiguous,
    Builtin,
    Def,
    FunctionChoice,
    Let,
    Meaning,
    Scope,
)
from kdsl.syntax import tree

CONSTANTS = {"true": TRUE, "false": FALSE, "inf": Const(math.inf)}
_FROM_PYTHON = {"True": "true", "False": "false", "max": "maximum", "min": "minimum", "ln": "log", "pow": "**"}


@dataclass(frozen=True)
class Place:
    """Where an expression stands. Names are found where it was written, and indices where it is used."""

    scope: Scope
    indices: tuple[Index, ...] = ()
    # Gives the range of an index that has no bounds. None where an unknown name cannot be an index.
    range_of: Callable[[tree.Name], Expr] | None = None
    # Indices that the arguments of a def carry in, which its own must not capture.
    hidden: frozenset[Index] = frozenset()

    def index_named(self, name: str) -> Index | None:
        return next((index for index in reversed(self.indices) if index.name == name), None)


class Elaborator:
    def __init__(self) -> None:
        self.origins: dict[Expr, Origin] = {}
        self.used_lets: set[tree.Let] = set()
        # Each subscript that is a bare index, with the dimension that it addresses.
        self.whole_subscripts: list[tuple[Index, Expr, tree.Node]] = []
        self._expanded: dict[object, Expr] = {}
        self._expanding: list[Let | Def] = []

    def value(self, node: tree.Node, place: Place) -> Expr:
        result = self._value(node, place)
        self.origins.setdefault(result, Origin(node.span))
        return result

    def number(self, node: tree.Node, place: Place) -> Expr:
        return operators.number(self.value(node, place), node.span)

    def integer(self, node: tree.Node, place: Place, what: str) -> Expr:
        return operators.integer(self.value(node, place), node.span, what)

    def condition(self, node: tree.Node, place: Place) -> Expr:
        if isinstance(node, tree.Operation) and node.operator in ("and", "or", "not"):
            return build.op(node.operator, *(self.condition(operand, place) for operand in node.operands))
        return operators.truth(self.value(node, place), node.span)

    def subscripts(
        self, name: tree.Name, tensor: Tensor, nodes: tuple[tree.Node, ...], place: Place
    ) -> tuple[Expr, ...]:
        if len(nodes) != len(tensor.shape):
            message = (
                f"'{name.text}' has {_count(len(tensor.shape), 'dimension')} but {_count(len(nodes), 'subscript')}"
            )
            raise error(message, name.span, "give one subscript for each dimension; a *M counts as one")
        subscripts = tuple(self.integer(node, place, "a subscript") for node in nodes)
        for subscript, size, node in zip(subscripts, tensor.shape, nodes, strict=True):
            if isinstance(subscript, Index):
                self.whole_subscripts.append((subscript, size, node))
        return subscripts

    def domain(self, node: tree.Domain, place: Place) -> tuple[tuple[Index, ...], Expr, Place]:
        """The domain's indices and predicate, and the place inside it."""
        outer_count = len(place.indices)
        for position, binder in enumerate(node.binders):
            _check_binder(binder, node.binders[:position], place)
            lo = ZERO if binder.lo is None else self.integer(binder.lo, place, "a bound")
            if binder.hi is not None:
                hi = self.integer(binder.hi, place, "a bound")
            elif place.range_of is not None:
                hi = place.range_of(binder.index)
            else:
                raise error(f"index '{binder.index.text}' has no range", binder.span, f"write {binder.span.text} < N")
            index = Index(binder.index.text, lo, hi)
            # An index that another's bounds depend on keeps its identity when its name is bound again.
            needed = place.hidden.union(*(each.reach - {each} for each in place.indices))
            while index in needed:
                index = replace(index, tag=index.tag + 1)
            place = replace(place, indices=(*place.indices, index))
        predicate = TRUE if node.predicate is None else self.condition(node.predicate, place)
        return place.indices[outer_count:], predicate, place

    def meaning(self, name: tree.Name, place: Place) -> Meaning | None:
        found = place.scope.get(name.text)
        if isinstance(found, Ambiguous):
            where = f"{found.first.node.span} and {found.second.node.span}"
            raise error(f"'{name.text}' is defined in two used files", name.span, f"see {where}; rename one")
        if found is None and name.text in DTYPES:
            return Element.fixed(name.text)
        return CONSTANTS.get(name.text) if found is None else found

    def callee(self, name: tree.Name, place: Place) -> Element | Builtin | Def | FunctionChoice:
        found = self.meaning(name, place)
        if found is None and name.text in BUILTIN_ARITY:
            return Builtin(name.text)
        if isinstance(found, Element | Builtin | Def | FunctionChoice):
            return found
        if found is not None:
            hint = (
                f"subscript a tensor with brackets: {name.text}[...]"
                if isinstance(found, Tensor)
                else "remove the call"
            )
            raise error(f"'{name.text}' is not a function", name.span, hint)
        if name.text in REDUCER_ARITY:
            also = f", or {_FROM_PYTHON[name.text]}(a, b) for two values" if name.text in _FROM_PYTHON else ""
            raise error(f"'{name.text}' needs the indices to reduce", name.span, f"write {name.text}(k: ...){also}")
        if name.text in TYPE_CLASSES:
            hint = f"cast to one of {', '.join(TYPE_CLASSES[name.text])}, or to a type variable"
            raise error(f"'{name.text}' is a class of types, not a type", name.span, hint)
        hint = suggest(name.text, [*BUILTIN_ARITY, *DTYPES, *place.scope], f"define it: def {name.text}(x) = ...")
        raise error(f"unknown function '{name.text}'", name.span, hint)

    def _value(self, node: tree.Node, place: Place) -> Expr:
        match node:
            case tree.Number(_, value):
                return Const(value)
            case tree.Name():
                return self._name(node, place)
            case tree.Attribute():
                return self._limit(node, place)
            case tree.Subscript(_, name, subscripts):
                tensor = self._readable(name, place)
                return Load(tensor, self.subscripts(name, tensor, subscripts, place))
            case tree.Call():
                return self._call(self.callee(node.function, place), node, place)
            case tree.Reduction():
                return self._reduction(node, place)
            case tree.Conditional(_, then, condition, otherwise):
                return build.select(
                    self.condition(condition, place), self.number(then, place), self.number(otherwise, place)
                )
            case tree.Operation(_, "??", (value, fallback)):
                return operators.fall_back(self.number(value, place), self.number(fallback, place))
            case tree.Operation(_, "not"):
                return self.condition(node, place)
            case tree.Operation(_, "==" | "!=") if (comparison := self._compare_choices(node, place)) is not None:
                return comparison
            case tree.Operation(_, operator, operands):
                return operators.operate(operator, [(self.value(each, place), each.span) for each in operands])
        raise TypeError(type(node).__name__)

    def _name(self, name: tree.Name, place: Place) -> Expr:
        if (index := place.index_named(name.text)) is not None:
            return index
        match self.meaning(name, place):
            case Expr() as value:
                return value
            case Let() as let:
                return self._let(let, name, place)
            case Tensor() as tensor:
                return Load(self._readable(name, place), self.subscripts(name, tensor, (), place))
            case None if place.range_of is not None and name.text not in ("True", "False"):
                return Index(name.text, ZERO, place.range_of(name))
            case None:
                raise unknown_name(name, place.scope)
        raise error(f"'{name.text}' is a function or type, not a number", name.span, "call it, or compare it with ==")

    def _readable(self, name: tree.Name, place: Place) -> Tensor:
        found = self.meaning(name, place)
        if isinstance(found, Tensor) and found.role == "output":
            raise error(f"output '{name.text}' cannot be read", name.span, "name its value with let, and use that")
        if isinstance(found, Tensor):
            return found
        if found is None:
            tensors = [each for each, meaning in place.scope.items() if isinstance(meaning, Tensor)]
            raise error(
                f"unknown tensor '{name.text}'", name.span, suggest(name.text, tensors, "add it to the signature")
            )
        hint = (
            "a let keeps the indices that it was written with" if isinstance(found, Let) else "only tensors have them"
        )
        raise error(f"'{name.text}' takes no subscripts", name.span, hint)

    def _let(self, let: Let, use: tree.Name, place: Place) -> Expr:
        key = (let, frozenset(place.indices), frozenset({index.name: index for index in place.indices}.values()))
        if key not in self._expanded:
            self.used_lets.add(let.node)
            with self._expanding_once(let, use):
                value = self._expanded[key] = self.value(let.node.value, replace(place, scope=let.scope))
            if self.origins[value].let_name is None:
                self.origins[value] = Origin(self.origins[value].span, use.text, let.node.span)
        return self._expanded[key]

    def _call(self, callee: Element | Builtin | Def | FunctionChoice, node: tree.Call, place: Place) -> Expr:
        if isinstance(callee, FunctionChoice):
            *others, (_, last) = callee.functions
            result = self._call(last, node, place)
            for name, function in reversed(others):
                chosen = build.op("==", callee.option, Const(name))
                result = build.select(chosen, self._call(function, node, place), result)
            return result
        if isinstance(callee, Element):
            _check_arity(node.function, 1, node.args)
            return Cast(callee, self.number(node.args[0], place))
        if isinstance(callee, Builtin):
            _check_arity(node.function, BUILTIN_ARITY[callee.name], node.args)
            return operators.operate(callee.name, [(self.value(arg, place), arg.span) for arg in node.args])
        _check_arity(node.function, len(callee.node.parameters), node.args)
        args = tuple(self.number(arg, place) for arg in node.args)
        if (callee, args) not in self._expanded:
            scope = callee.scope.new_child({p.text: arg for p, arg in zip(callee.node.parameters, args, strict=True)})
            inside = Place(scope, hidden=frozenset().union(*(arg.reach for arg in args)))
            with self._expanding_once(callee, node.function):
                self._expanded[callee, args] = self.value(callee.node.body, inside)
        return self._expanded[callee, args]

    @contextmanager
    def _expanding_once(self, definition: Let | Def, use: tree.Name) -> Iterator[None]:
        if definition in self._expanding:
            raise error(f"'{use.text}' is defined in terms of itself", use.span, "a let or def cannot be recursive")
        self._expanding.append(definition)
        try:
            yield
        finally:
            self._expanding.pop()

    def _reduction(self, node: tree.Reduction, place: Place) -> Expr:
        kind = node.reducer.text
        if kind not in REDUCER_ARITY:
            hint = suggest(kind, REDUCER_ARITY, f"the reducers are {', '.join(REDUCER_ARITY)}")
            raise error(f"unknown reducer '{kind}'", node.span, hint)
        _check_arity(node.reducer, REDUCER_ARITY[kind], node.args)
        indices, predicate, inside = self.domain(node.domain, place)
        if kind == "argmax" and len(indices) > 1:
            raise error("argmax takes one index", node.domain.span, "run one index over both, with // and %")
        convert = build.as_float if kind in ("mean", "logsumexp", "attend") else build.as_number
        return Reduce(kind, indices, predicate, *(convert(self.number(arg, inside)) for arg in node.args))

    def _limit(self, node: tree.Attribute, place: Place) -> Expr:
        element = self.meaning(node.owner, place)
        if not isinstance(element, Element) or node.member.text not in ("max", "min"):
            if isinstance(knob := place.scope.get(f"{node.owner.text}.{node.member.text}"), Expr):
                return knob
            hint = suggest(node.span.text, place.scope, "a type T has T.max and T.min")
            raise error(f"unknown name '{node.span.text}'", node.span, hint)
        *others, last = element.choices
        result: Expr = Const(getattr(DTYPES[last], node.member.text))
        for name in reversed(others):
            chosen = build.op("==", Option(element.name, ValueType.CHOICE), Const(name))
            result = build.select(chosen, Const(getattr(DTYPES[name], node.member.text)), result)
        return result

    def _compare_choices(self, node: tree.Operation, place: Place) -> Expr | None:
        """`act == gelu` or `T != f32`, if that is what the node is."""
        left, right = (self._choice(operand, place) for operand in node.operands)
        if left is None and right is None:
            named = [self.meaning(each, place) if isinstance(each, tree.Name) else None for each in node.operands]
            choices_named = [each for each in named if isinstance(each, Expr) and each.types == CHOICE]
            return build.op(node.operator, *choices_named) if len(choices_named) == 2 else None
        variable, choices = left or right or (TRUE, ())
        other_node = node.operands[1 if left else 0]
        if left and right and not isinstance(left[0], Const) and not isinstance(right[0], Const):
            return build.op(node.operator, left[0], right[0])
        if left and right and isinstance(variable, Const):
            (variable, choices), other_node = right, node.operands[0]
        if other_node.span.text not in choices:
            hint = f"the choices are {', '.join(choices)}"
            raise error(f"'{other_node.span.text}' is not one of the choices", other_node.span, hint)
        return build.op(node.operator, variable, Const(other_node.span.text))

    def _choice(self, node: tree.Node, place: Place) -> tuple[Expr, tuple[str, ...]] | None:
        match self.meaning(node, place) if isinstance(node, tree.Name) else None:
            case Element(name, choices) as element:
                return (Const(name) if element.is_fixed else Option(name, ValueType.CHOICE)), choices
            case FunctionChoice(option, functions):
                return option, tuple(name for name, _ in functions)
        return None


def unknown_name(name: tree.Name, scope: Scope) -> SpecError:
    if name.text in _FROM_PYTHON:
        return error(f"unknown name '{name.text}'", name.span, f"write {_FROM_PYTHON[name.text]}")
    hint = suggest(name.text, [*scope, *CONSTANTS], "it is not a parameter, size or option that is known here")
    return error(f"unknown name '{name.text}'", name.span, hint)


def _check_binder(binder: tree.Binder, earlier: tuple[tree.Binder, ...], place: Place) -> None:
    name = binder.index.text
    if name in CONSTANTS or not isinstance(place.scope.get(name), Def | Ambiguous | None):
        raise error(f"'{name}' already means something, so it cannot be an index", binder.span, "rename the index")
    if any(other.index.text == name for other in earlier):
        raise error(f"index '{name}' is listed twice", binder.span, "remove one")
    for other in earlier:
        if any(isinstance(part, tree.Name) and part.text == name for part in tree.descendants(other)):
            message = f"the bounds of '{other.index.text}' use '{name}', which comes after it"
            raise error(message, binder.span, f"list '{name}' first")


def _check_arity(name: tree.Name, wanted: int, args: tuple[tree.Node, ...]) -> None:
    if len(args) != wanted:
        hint = "write attend(j: score, value)" if name.text == "attend" else f"give it {wanted}"
        raise error(f"'{name.text}' takes {_count(wanted, 'argument')}, not {len(args)}", name.span, hint)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
