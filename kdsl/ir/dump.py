"""A function as typed SSA text, for `kdsl explain --dump`."""

from collections.abc import Iterator

from kdsl.ir import statements as ir
from kdsl.ir.printing import name_of, spell, texts_of
from kdsl.ir.values import Definition, Type, Value
from kdsl.semantics.graph import walk
from kdsl.semantics.printing import Text


def dump(function: ir.Function) -> Iterator[str]:
    for callee in function.callees:
        yield from dump(callee)
    yield f"function {function.name}({', '.join(map(_definition, function.arguments))}):"
    yield from _Dumper(function).block(function.body, set())


def _definition(each: Definition) -> str:
    return f"{each.variable.name}.{each.number}"


def _type(type: Type) -> str:
    parts = [each for each in (type.dtype, *type.shape, type.layout) if each is not None]
    texts = texts_of(walk(*parts), {})
    shape = f"[{', '.join(str(texts[each]) for each in type.shape)}]" if type.shape else ""
    return (f": {texts[type.dtype]}{shape}" if type.dtype else "") + (
        f" in {texts[type.layout]}" if type.layout else ""
    )


class _Dumper:
    """A value is listed before its first use, wherever it is computed. `let` shows where a pass has put it."""

    def __init__(self, function: ir.Function) -> None:
        self._texts: dict[Value, Text] = {}
        self._names = function.names

    def block(self, block: ir.Block, listed: set[Value]) -> Iterator[str]:
        for statement in block:
            for value in list(walk(*statement.operands, skipping=listed)):
                listed.add(value)
                text = Text(_definition(value)) if isinstance(value, Definition) else spell(value, self._texts)
                if not value.args or value.is_static:
                    self._texts[value] = text
                    continue
                name = self._names.get(value) or name_of(value)
                self._texts.setdefault(value, Text(f"%{name}{'.' * bool(name)}{len(self._texts)}"))
                yield f"  {self._texts[value]}{_type(value.type)} = {text}"
            yield f"  {self._head(statement)}"
            for at, inner in enumerate(statement.blocks):
                yield from ["  else"] if at and inner else []
                yield from (f"  {line}" for line in self.block(inner, set(listed)))

    def _head(self, statement: ir.Statement) -> str:
        text = f"{type(statement).__name__.lower()} {', '.join(str(self._texts[each]) for each in statement.operands)}"
        if isinstance(statement, ir.Loop):
            carries = (" -> ".join(map(_definition, vars(each).values())) for each in statement.carries)
            text += "".join(f", carry {each}" for each in carries)
        if isinstance(statement, ir.Region):
            text += statement.name
        defined = [*getattr(statement, "targets", ()), *getattr(statement, "results", ())]
        defined += filter(None, [getattr(statement, "index", None)])
        return f"{', '.join(map(_definition, defined))} = {text}" if defined else text
