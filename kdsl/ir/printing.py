"""Values as Triton text."""

from collections.abc import Hashable, Iterable, Mapping

from kdsl.ir.values import Call, Choice, Constant, Definition, Guarded, Named, Operator, Results, Syntax, Value
from kdsl.semantics import printing
from kdsl.semantics.printing import Text

_ATOM = printing.PRECEDENCE["atom"]


def spell(value: Value, texts: Mapping[Value, Text]) -> Text:
    """In terms of its arguments' texts. A leaf has the name that it was built with."""
    args = [texts[each] for each in value.args]
    match value:
        case Operator(op="is not"):
            return Text(f"{args[0]} is not {args[1]}", printing.PRECEDENCE["=="])
        case Operator():
            return printing.apply(value.op, *args)
        case Call() if value.function[0] == ".":
            return printing.call(args[0].at_least(_ATOM) + value.function, *args[1:])
        case Call():
            return printing.call(value.function, *args)
        case Constant():
            return printing.literal(value.text)
        case Named() | Results() | Guarded():
            return args[0]
        case Choice():
            return printing.conditional(*args)
        case Syntax():
            first = args[0].at_least(_ATOM) if value.pattern[0] == "{" else args[0] if args else ""
            return Text(value.pattern.format(first, *args[1:]))
    return Text(name_of(value))


def name_of(value: Value) -> str:
    """Empty if it was built with none."""
    return value.variable.name if isinstance(value, Definition) else getattr(value, "name", "")


def key_of(value: Value) -> Hashable:
    """What a function's table of names lists it under. A variable's definitions share its name."""
    return value.variable if isinstance(value, Definition) else value


def texts_of(values: Iterable[Value], names: Mapping[Hashable, str]) -> dict[Value, Text]:
    """How each is written where it is used. Arguments come before their users."""
    texts: dict[Value, Text] = {}
    for value in values:
        name = names.get(key_of(value))
        texts[value] = spell(value, texts) if name is None else Text(name)
    return texts
