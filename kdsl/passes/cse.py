"""Common subexpression elimination: picks the values that get locals, and computes each just before its first use.

Triton shares equal expressions itself, so a short one is left where it is used. A long one gets a local even if it
is used once, so that its line fits.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from kdsl.ir import ops
from kdsl.ir import statements as ir
from kdsl.ir.printing import name_of, spell
from kdsl.ir.values import BOOL, POINTER, Choice, Dot, Item, Named, Operator, Results, Value, conjuncts
from kdsl.semantics.graph import walk
from kdsl.semantics.printing import Text

_LONGEST_REPEATED, _LONGEST_INLINE = 28, 88  # characters
_WORDS = {"+": "plus", "-": "minus", "*": "times", "/": "over", "//": "div", "%": "mod", "where": "or"}


def eliminate_common_subexpressions(function: ir.Function) -> ir.Function:
    names = _Locals(function.body).names

    def place(block: ir.Block, known: set[Value]) -> ir.Block:
        placed: ir.Block = []
        for statement in block:
            for value in [each for each in walk(*statement.operands, skipping=known) if each in names]:
                known.add(value)
                placed.append(ir.Let(value, names[value], comment=getattr(value, "comment", "")))
            if not isinstance(statement, ir.Let):
                placed.append(statement.map_blocks(lambda inner: place(inner, set(known))))
        return placed

    return replace(function, body=place(function.body, set()))


class _Locals:
    """`names` has each value that gets a local, with the names that would suit it."""

    def __init__(self, body: ir.Block) -> None:
        values, statements = ir.values_in(body), [each for each in ir.statements(body) if not isinstance(each, ir.Let)]
        self._confined, self._texts = set(_confined(statements, values)), dict[Value, Text]()
        self._uses = Counter(value for each in statements for value in each.operands)
        self._goals: dict[Value, Value] = {}  # the nearest named value that each is a step towards
        self._goals |= {each.value: each.targets[0] for each in statements if isinstance(each, ir.Assign)}
        self._users: dict[Value, list[Value]] = defaultdict(list)
        self.names: dict[Value, tuple[str, ...]] = {}
        for value in reversed(values):
            goal = value if isinstance(value, Named) else self._goals.get(value)
            for each in value.args:
                self._users[each].append(value)
                if goal is not None and (each not in self._goals or goal is value):
                    self._goals[each] = goal
        for value in values:
            self._texts[value] = spell(value, self._texts)
            if value.args:
                self._visit(value)
        for operands in (each.operands for each in statements):
            while self._length(operands) > _LONGEST_INLINE and self._split(operands, only_hints=True):
                pass

    def _visit(self, value: Value) -> None:
        goal = self._goals.get(value)
        is_address = isinstance(value, Operator) and goal is not None and goal.type.dtype is POINTER
        is_whole = is_address or isinstance(value, Named | Results)
        # A choice that is too long is printed as an `if`, with a line for each side.
        for line in [(each,) for each in value.args] if isinstance(value, Choice) else [(value,)] * (not is_whole):
            while self._length(line) > _LONGEST_INLINE and self._split(
                line if isinstance(value, Choice) else value.args
            ):
                self._respell(value)
        users = [each for each in self._users[value] if not isinstance(each, Named)]
        is_shared = self._uses[value] + len(users) > 1
        is_prefix = all(isinstance(x, Operator) and x.op in "+&" and x.op == getattr(value, "op", 0) for x in users)
        is_worth_it = self._length([value]) > _LONGEST_REPEATED - 8 * bool(value.shape) and not (users and is_prefix)
        if (
            isinstance(value, Results)
            or (self._may_name(value) and is_shared and is_worth_it)
            or (isinstance(value, Named) and not value.is_hint and value not in self._confined)
        ):
            self._name(value)

    def _length(self, values: Iterable[Value]) -> int:
        return sum(len(self._texts[each].text) + 2 for each in values)

    def _may_name(self, value: Value) -> bool:
        """A static value stays where it is used, since a local would make a tensor of a Python number."""
        is_fixed = value.is_static or value.is_constexpr or value.has_effects or value in self._confined
        is_number = value.type.dtype is not None or isinstance(value, Named)
        return bool(value.args) and is_number and not is_fixed and not isinstance(value, Item)

    def _split(self, values: tuple[Value, ...], only_hints: bool = False) -> bool:
        """Moves a part to a line of its own: the longest that has a name to take, or else the longest of all."""
        parts = [each for each in walk(*values, skipping=self.names) if self._may_name(each)]
        hinted = [each for each in parts if isinstance(each, Named) and self._length([each]) > _LONGEST_REPEATED]
        others = [each for each in parts if _LONGEST_REPEATED < self._length([each]) < self._length(values) - 12]
        if chosen := hinted or others * (not only_hints):
            self._name(max(chosen, key=lambda each: self._length([each])))
            self._respell(*values)
        return bool(chosen)

    def _respell(self, *values: Value) -> None:
        for each in walk(*values, skipping=self.names):
            self._texts[each] = spell(each, self._texts)

    def _name(self, value: Value) -> None:
        """A step towards a named value of the same kind may take its name, as in `x = ...; x = f(x)`."""
        names, goal = [name_of(value) or self._describe(value)], self._goals.get(value)
        if goal and not name_of(value) and goal.shape == value.shape and _kind(goal) == _kind(value):
            names.insert(0, name_of(goal))
        self.names[value], self._texts[value] = tuple(names), Text(names[0])

    def _describe(self, value: Value) -> str:
        """Its operation, with what that is done to: `x_exp`, `x_times_w` or `x_test`."""
        word = value.op if isinstance(value, Operator) else getattr(value, "function", "where").rpartition(".")[2]
        found = (self._subject(each) for each in value.args[word == "where" :])
        subjects = list(dict.fromkeys(name_of(each).lower() for each in found if each)) or ["value"]
        if value.type.dtype is BOOL:
            return "mask" if word == "&" and value.shape else f"{subjects[0]}_test"
        if word in ("to", "cast"):
            return f"{subjects[0]}_{self._texts[value.args[1]].text.removeprefix('tl.').lower()}"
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


def _confined(statements: ir.Block, values: list[Value]) -> list[Value]:
    """Those that cannot be computed ahead: dots, guarded parts of a choice, and what changes in a loop's condition."""
    found: list[Value] = []
    dots: set[Value] = set()
    for value in values:
        if isinstance(value, Dot) or not dots.isdisjoint(value.args):  # the other side of a choice may not fit them
            dots.add(value)
        if isinstance(value, Choice) and (guards := value.args[1].guards & conjuncts(value.args[0])):
            found += [each for each in walk(value.args[1]) if not guards.isdisjoint(each.guards)]
    for loop in (each for each in statements if isinstance(each, ir.While)):
        carried = {each.inner for each in loop.carries}
        found += [each for each in walk(loop.head) if not carried.isdisjoint(each.definitions)]
    return [*found, *dots]
