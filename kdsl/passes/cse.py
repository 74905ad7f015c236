"""Common subexpression elimination: picks the values that get locals, and computes each just before its first use.

Triton shares equal expressions itself, so a short one is left where it is used. A long one gets a local even if it
is used once, so that its line fits.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir import statements as ir
from kdsl.ir.printing import Texts, name_of
from kdsl.ir.values import BOOL, F32, POINTER, Choice, Dot, Item, Named, Operator, Parameter, Results, Value, conjuncts
from kdsl.semantics.graph import walk

_LONGEST_REPEATED, _LONGEST_REPEATED_TILE, _LONGEST_INLINE = 26, 18, 86  # characters
_WORDS = {"+": "plus", "-": "minus", "*": "times", "/": "over", "//": "div", "%": "mod", "where": "or"}


def eliminate_common_subexpressions(function: ir.Function) -> ir.Function:
    names = _Locals(function).names

    def place(block: ir.Block, outer: set[Value]) -> ir.Block:
        placed, known = list[ir.Statement](), set(outer)
        for statement in block:
            for value in walk(*statement.operands, skipping=known):
                known.add(value)
                if value in names:
                    placed.append(ir.Let(value, names[value], comment=getattr(value, "comment", "")))
            if not isinstance(statement, ir.Let):
                placed.append(statement.map_blocks(place, known))
        return placed

    return replace(function, body=place(function.body, set()))


class _Locals:
    """`names` has each value that gets a local, with the names that would suit it."""

    def __init__(self, function: ir.Function) -> None:
        statements = [each for each in ir.statements(function.body) if not isinstance(each, ir.Let)]
        self.names: dict[Value, tuple[str, ...]] = {}
        self._confined, self._texts = _confined(statements, function.values), Texts()
        self._short: set[Value] = set()  # those that are named, or have nothing worth naming in them
        self._goals = _goals(statements, function.values)
        uses = Counter([value for each in statements for value in each.operands])
        users: dict[Value, list[Value]] = {each: [] for each in function.values}
        for value in function.values:
            for each in () if isinstance(value, Named) else value.args:
                users[each].append(value)
        for value in function.values:
            length = len(self._texts.add(value))
            if length <= _LONGEST_REPEATED:
                self._short.add(value)
            elif length > _LONGEST_INLINE:
                self._shorten(value)
            is_shared = uses.get(value, 0) + len(users[value]) > 1
            if self._must_name(value) or (is_shared and self._is_worth_naming(value, users[value])):
                self._name(value)
        for operands in (each.operands for each in statements):
            while len(self._texts.join(operands)) > _LONGEST_INLINE and self._split(operands, only_hints=True):
                pass

    def _must_name(self, value: Value) -> bool:
        if isinstance(value, Named):
            return not value.is_hint and value not in self._confined
        return isinstance(value, Results)

    def _may_name(self, value: Value) -> bool:
        """A static value stays where it is used, since a local would make a tensor of a Python number."""
        if not value.args or value.is_static or value.is_constexpr or value.has_effects or value in self._confined:
            return False
        return isinstance(value, Named) or (value.type.dtype is not None and not isinstance(value, Item))

    def _is_worth_naming(self, value: Value, users: list[Value]) -> bool:
        """A sum or a mask that is only ever extended is left in the longer ones."""
        if len(self._texts[value]) <= (_LONGEST_REPEATED_TILE if value.shape else _LONGEST_REPEATED):
            return False
        op = value.op if isinstance(value, Operator) else ""
        is_prefix = op in ("+", "&") and users and all(isinstance(each, Operator) and each.op == op for each in users)
        return not is_prefix and self._may_name(value)

    def _shorten(self, value: Value) -> None:
        """An address stays whole. A choice that is too long is printed as an `if`, with a line for each side."""
        goal = self._goals.get(value)
        is_address = isinstance(value, Operator) and goal is not None and goal.type.dtype is POINTER
        if isinstance(value, Choice):
            for side in value.args:
                while len(self._texts[side]) > _LONGEST_INLINE and self._split([side]):
                    self._texts.add(value)
        elif not is_address and not isinstance(value, Named | Results):
            while len(self._texts[value]) > _LONGEST_INLINE and self._split(value.args):
                self._texts.add(value)

    def _split(self, values: Sequence[Value], only_hints: bool = False) -> bool:
        """Moves a part to a line of its own: the longest that has a name to take, or else the longest of all."""
        length = len(self._texts.join(values))
        parts = list(walk(*values, skipping=self._short))
        long = [each for each in parts if len(self._texts[each]) > _LONGEST_REPEATED and self._may_name(each)]
        chosen: list[Value] = [each for each in long if isinstance(each, Named)]
        if not chosen and not only_hints:
            chosen = [each for each in long if len(self._texts[each]) < length - 12]
        if chosen:
            self._name(max(chosen, key=lambda each: len(self._texts[each])))
            for each in parts:
                if each not in self.names:
                    self._texts.add(each)
        return bool(chosen)

    def _name(self, value: Value) -> None:
        """A step towards a named value of the same kind may take its name, as in `x = ...; x = f(x)`."""
        goal = self._goals.get(value)
        if name := name_of(value):
            self.names[value] = (name,)
        elif goal and goal.shape == value.shape and _kind(goal) == _kind(value):
            self.names[value] = name_of(goal), self._describe(value)
        else:
            self.names[value] = (self._describe(value),)
        self._texts.add(value, self.names[value][0])
        self._short.add(value)

    def _describe(self, value: Value) -> str:
        """By its part in a named integer, as `hi_if_causal` and `lo_from_window`, or else by its operation: `x_exp`."""
        word = value.op if isinstance(value, Operator) else getattr(value, "function", "where").rpartition(".")[2]
        found = (self._subject(each) for each in value.args[word == "where" :])
        subjects = list(dict.fromkeys(name_of(each).lower() for each in found if each)) or ["value"]
        goal = self._goals.get(value)
        is_step = goal and _kind(goal) == _kind(value) and F32 not in (goal.type.dtype, value.type.dtype)
        whole = name_of(goal) if goal and is_step else ""
        if value.type.dtype is BOOL:
            return "mask" if word == "&" and value.shape else f"{subjects[0]}_test"
        if whole and isinstance(value, Choice):
            option = next(filter(None, map(name_of, walk(value.args[0]))), "option")
            return f"{whole}_if_{option.lower().removeprefix('has_')}"
        inputs = walk(value, skipping=self.names) if word in ("+", "*") else ()
        if strides := [each for each in inputs if isinstance(each, Parameter) and each.role == "stride"]:
            return f"{strides[0].source.name}_{'ptrs' if value.type.dtype is POINTER else 'offset'}"
        if word in ("minimum", "maximum") and whole not in ("", *subjects):
            return f"{whole}_from_{subjects[-1]}"
        if word in ("to", "cast"):
            return f"{subjects[0]}_{self._texts[value.args[1]].removeprefix('tl.').lower()}"
        if word in _WORDS and subjects[1:]:
            return f"{subjects[0]}_{_WORDS[word]}_{subjects[1]}"
        return f"{subjects[0]}_{word if word.isidentifier() and word != 'where' else 'term'}"

    def _subject(self, value: Value) -> Value | None:
        """The named value that it is mostly made from."""
        pending, found = [value], list[Value]()
        while pending and not found:
            found = [each for each in pending if name_of(each) and not each.is_static]
            pending = list(dict.fromkeys(part for each in pending for part in each.args))
        return max(
            found, key=lambda each: (each.type.dtype is not BOOL, len(each.shape), ops.is_local(each)), default=None
        )


def _kind(value: Value) -> tuple[bool, bool]:
    return value.type.dtype is BOOL, value.type.dtype is POINTER


def _goals(statements: ir.Block, values: Sequence[Value]) -> dict[Value, Value]:
    """The nearest named value that each is a step towards."""
    goals: dict[Value, Value] = {each.value: each.targets[0] for each in statements if isinstance(each, ir.Assign)}
    for value in reversed(values):
        if isinstance(value, Named):
            goals[value.args[0]] = value
        elif goal := goals.get(value):
            for each in value.args:
                goals.setdefault(each, goal)
    return goals


def _confined(statements: ir.Block, values: Sequence[Value]) -> set[Value]:
    """Those that cannot be computed ahead: dots, guarded parts of a choice, and what changes in a loop's condition.

    Nor can a compile-time test, since a local would make a tensor of it, and both sides would then be compiled.
    """
    found, dots = list[Value](), set[Value]()
    for value in values:
        if isinstance(value, Dot) or not dots.isdisjoint(value.args):  # the other side of a choice may not fit them
            dots.add(value)
        if isinstance(value, Operator) and value.op in ("and", "or", "not", "is not"):
            found += [each for each in (value, *value.args) if isinstance(each, Operator)]
        if isinstance(value, Choice):
            found.append(value.args[0])
            if guards := value.args[1].guards & conjuncts(value.args[0]):
                found += [each for each in walk(value.args[1]) if not guards.isdisjoint(each.guards)]
    for loop in (each for each in statements if isinstance(each, ir.While)):
        found += [each for each in walk(loop.head) if not each.definitions.isdisjoint(loop.binds)]
    return dots.union(found)
