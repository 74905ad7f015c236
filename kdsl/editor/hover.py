"""What an editor says of the text under the pointer, in Markdown."""

import re
from collections.abc import Iterator, Sequence

from kdsl.editor.symbols import Symbol
from kdsl.editor.units import Unit
from kdsl.editor.vocabulary import BUILT_IN, NAME
from kdsl.semantics.dtypes import ValueType
from kdsl.semantics.expr import Expr, Index, axes_in_order, element_of
from kdsl.semantics.printing import show_domain
from kdsl.syntax import tree

_TYPE_NAMES = {ValueType.BOOL: "bool", ValueType.INT: "integer", ValueType.I64: "integer", ValueType.F32: "f32"}


def describe(unit: Unit, offset: int, symbol: Symbol | None, plan: Sequence[str] = ()) -> str:
    """`symbol` is what the name at the offset refers to. A value is described only if its kernel has no errors."""
    value = _value_at(unit, offset, symbol)
    if isinstance(value, Index):
        return f"index {_quoted(show_domain((value,)))}"
    parts = [_block(declaration(symbol), "kspec")] if symbol else list(_built_in(unit, offset))
    if symbol is not None and isinstance(symbol.node, tree.Kernel) and symbol.node.doc:
        parts.append(_block(symbol.node.doc))
    parts += [_block("\n".join(plan))] if plan else []
    return "\n\n".join([*parts, *([_type_and_axes(value)] if value else [])])


def declaration(symbol: Symbol) -> str:
    node = symbol.node
    if isinstance(node, tree.Name):
        return f"{symbol.kind} {symbol.name}"
    if isinstance(node, tree.Kernel):
        last = (node.name, *node.type_variables, *node.parameters, *node.outputs)[-1].span.end - node.span.start
        return node.span.text[: node.span.text.index(":", last) + 1]
    return node.span.one_line


def _value_at(unit: Unit, offset: int, symbol: Symbol | None) -> Expr | None:
    if (kernel := unit.kernel) is None:
        return None
    at, source = unit.from_document(offset), kernel.span.source
    if symbol is not None and symbol.start <= offset <= symbol.span.end and symbol.kind in ("let", "state"):
        assert isinstance(symbol.node, tree.Let | tree.State)
        start = unit.from_document(symbol.start) + symbol.node.value.span.start - symbol.node.name.span.start
        end = start + len(symbol.node.value.span.text)
    else:
        start, end = at, at + 1
    around = [node for node in kernel.written if node.span.start <= start and end <= node.span.end]
    inner = min((node for node in around if node.span.source is source), key=lambda n: len(n.span.text), default=None)
    return None if inner is None else kernel.written[inner]


def _type_and_axes(value: Expr) -> str:
    kind = " or ".join(sorted({_TYPE_NAMES.get(each, "choice") for each in value.types}))
    if (element := element_of(value)) is not None and element.name != kind:
        kind += f", from {_quoted(element.name)}"
    axes = [_quoted(show_domain((index,))) for index in axes_in_order(value) if index in value.axes]
    return f"{kind}, over {', '.join(axes)}" if axes else f"{kind}, with no axes"


def _built_in(unit: Unit, offset: int) -> Iterator[str]:
    at = unit.document.span(offset, offset)
    code = at.source.line(at.line).partition("#")[0]
    for found in re.finditer(NAME, code):
        if found.start() < at.column <= found.end() and found[0] in BUILT_IN and not re.search("[\"']", code):
            yield f"{_quoted(found[0])}: {BUILT_IN[found[0]]}"


def _quoted(code: str) -> str:
    return f"`{code}`"


def _block(text: str, language: str = "") -> str:
    """The fence is longer than any in the text, so that a docstring stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
