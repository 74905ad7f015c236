"""Values as Triton text."""

from collections.abc import Hashable, Iterable, Mapping

from kdsl.ir.values import Call, Choice, Constant, Definition, Guarded, Named, Operator, Results, Syntax, Value
from kdsl.semantics.printing import PRECEDENCE

_LEVELS = PRECEDENCE | {"is not": PRECEDENCE["=="]}
_ATOM, _NEGATIVE, _COMPARISON, _CHOICE = (_LEVELS[each] for each in ("atom", "neg", "==", "if"))


class Texts(dict[Hashable, str]):
    """How each value is written where it is used: by its name, or else in terms of its arguments."""

    def __init__(self, values: Iterable[Value] = (), names: Mapping[Hashable, str] | None = None) -> None:
        """Arguments come before their users."""
        super().__init__(names or {})
        self._levels: dict[Value, int] = {}  # how tightly each text's outermost operator binds
        for value in values:
            if value not in self:
                self[value], self._levels[value] = self.spell(value)

    def add(self, value: Value, name: str = "") -> str:
        text, self._levels[value] = (name, _ATOM) if name else self.spell(value)
        self[value] = text
        return text

    def join(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.__getitem__, values))

    def spell(self, value: Value) -> tuple[str, int]:
        """With its precedence. A leaf has the name that it was built with."""
        args, operand = value.args, self._operand
        if isinstance(value, Operator):
            op, level = value.op, _LEVELS[value.op]
            if len(args) == 1:
                return {"neg": "-", "not": "not "}.get(op, op) + operand(args[0], level + (op != "not")), level
            return f"{operand(args[0], level + (level == _COMPARISON))} {op} {operand(args[1], level + 1)}", level
        if isinstance(value, (Named, Results, Guarded)):
            return self[args[0]], self._levels.get(args[0], _ATOM)
        if isinstance(value, Call):
            if value.function[0] == ".":
                return f"{operand(args[0], _ATOM)}{value.function}({self.join(args[1:])})", _ATOM
            return f"{value.function}({self.join(args)})", _ATOM
        if isinstance(value, Constant):
            return value.text, _NEGATIVE if value.text.startswith("-") else _ATOM
        if isinstance(value, Syntax):
            first = [operand(args[0], _ATOM if value.pattern[0] == "{" else _CHOICE)] if args else []
            return value.pattern.format(*first, *map(self.__getitem__, args[1:])), _ATOM
        if isinstance(value, Choice):
            return f"{operand(args[1], _CHOICE + 1)} if {operand(args[0], _CHOICE + 1)} else {self[args[2]]}", _CHOICE
        return self.get(key_of(value)) or name_of(value), _ATOM

    def _operand(self, value: Value, level: int) -> str:
        return self[value] if self._levels.get(value, _ATOM) >= level else f"({self[value]})"


def name_of(value: Value) -> str:
    """Empty if it was built with none."""
    return value.variable.name if isinstance(value, Definition) else getattr(value, "name", "")


def key_of(value: Value) -> Hashable:
    """What a function's table of names lists it under. A variable's definitions share its name."""
    return value.variable if isinstance(value, Definition) else value
