"""A function as typed SSA text, for `kdsl explain --dump`."""

import itertools
from collections.abc import Iterable, Iterator

from kdsl.ir import statements as ir
from kdsl.ir.printing import Texts, name_of
from kdsl.ir.values import Definition, Item, Named, Results, Type, Value
from kdsl.semantics.graph import walk


def dump(function: ir.Function) -> Iterator[str]:
    """A value is listed before its first use, wherever it is computed. `let` shows where a pass has put it."""
    texts, numbers = Texts(), itertools.count()

    def lines(block: ir.Block, listed: set[Value], indent: str) -> Iterator[str]:
        for statement in block:
            values = list(walk(*statement.operands, skipping=listed))
            listed.update(values)
            named = (each.args[0] for each in values if isinstance(each, Named | Results))
            inline = {each for each in named if not name_of(each) and each not in function.names}
            for value in values:
                if not value.args or value.is_static or value.has_effects or value in inline:
                    texts.add(value, _versions([value]) if isinstance(value, Definition) else "")
                    continue
                name = function.names.get(value) or name_of(value)
                label = texts.add(value, f"%{name}{'.' * bool(name)}{next(numbers)}")
                text = f"{texts[value.args[0]]}[{value.at}]" if isinstance(value, Item) else texts.spell(value)[0]
                yield f"{indent}{label}{_type(value.type)} = {text}"
            yield indent + _head(statement, texts)
            for side, inner in enumerate(statement.blocks):
                yield from [f"{indent}else"] if side and inner else []
                yield from lines(inner, set(listed), indent + "  ")

    for callee in function.callees:
        yield from dump(callee)
    yield f"function {function.name}({_versions(function.arguments)}):"
    yield from lines(function.body, set(), "  ")


def _versions(definitions: Iterable[Definition], separator: str = ", ") -> str:
    return separator.join(f"{each.variable.name}.{each.number}" for each in definitions)


def _type(type: Type) -> str:
    texts = Texts(walk(*filter(None, (type.dtype, *type.shape, type.layout))))
    shape = f"[{texts.join(type.shape)}]" if type.shape else ""
    layout = f" in {texts[type.layout]}" if type.layout else ""
    return f": {texts[type.dtype]}{shape}{layout}" if type.dtype else layout


def _head(statement: ir.Statement, texts: Texts) -> str:
    subject = statement.name if isinstance(statement, ir.Region) else texts.join(statement.operands)
    text = f"{type(statement).__name__.lower()} {subject}"
    if isinstance(statement, ir.For | ir.Region) and statement.index:
        text += f", index {_versions([statement.index])}"
    if isinstance(statement, ir.Loop):
        text += "".join(f", carry {_versions(each[:2], ' -> ')}" for each in statement.carries)
    return f"{_versions(statement.defines)} = {text}" if statement.defines else text
