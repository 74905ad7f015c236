"""`workload` blocks to the cases that they stand for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from kdsl.diagnostics import error, suggest
from kdsl.semantics import static
from kdsl.semantics.body import check_body
from kdsl.semantics.dtypes import Element
from kdsl.semantics.elaborate import Elaborator, Place
from kdsl.semantics.expr import BOOL, F32, Const, Expr, Load, Scalar, Size, Tensor, Variable, walk
from kdsl.semantics.kernel import Case, Equation, Kernel, Value
from kdsl.semantics.legality import check_writes
from kdsl.semantics.names import FunctionChoice, Scope
from kdsl.semantics.printing import show
from kdsl.semantics.prover import Prover
from kdsl.semantics.signature import literal_value
from kdsl.syntax import tree

MOST_CASES = 4096


def expand_workload(node: tree.Workload, kernel: Kernel, scope: Scope) -> list[Case]:
    settings = [line for line in node.lines if isinstance(line, tree.Setting)]
    names = [setting.name.text for setting in settings]
    for position, setting in enumerate(settings):
        if setting.name.text in names[:position]:
            raise error(f"'{setting.name.text}' is set twice", setting.span, "list its values in one line: in {a, b}")
    fills = _fills(node, scope)
    optional = {each.name for each in kernel.inputs if each.optional} | {s.name for s in kernel.scalars if s.optional}
    given = frozenset({*names, *_listed(node, optional), *(fill.target.name for fill in fills)} & optional)
    orders = {line.tensor.text: _order(line, scope) for line in node.lines if isinstance(line, tree.Order)}
    defaults: dict[str, Value] = {variable.name: variable.choices[0] for variable in kernel.type_variables}
    defaults |= {option.name: option.default for option in kernel.options}
    needed = {
        n.name
        for t in kernel.inputs
        if t.name in given or not t.optional
        for n in walk(*t.shape)
        if isinstance(n, Size)
    }
    for size in kernel.sizes:
        if size not in names and size in needed:
            raise error(f"workload '{node.label}' does not set the size {size}", node.span, f"add a line: {size} = ...")
        if size not in names:
            defaults[size] = 1
    points = [{name: value for name, value in defaults.items() if name not in names}]
    for position, setting in enumerate(settings):
        _check_known(setting, scope, node.lines)
        earlier = scope.new_child({name: Size(name) for name in names[:position] if name not in scope})
        points = [
            {**point, setting.name.text: value}
            for point in points
            for value in _values(setting, point, kernel, earlier)
        ]
        if len(points) > MOST_CASES:
            raise error(
                f"this workload has more than {MOST_CASES} shapes", setting.span, "split it, or list fewer values"
            )
    varying = [setting.name.text for setting in settings if len(setting.values) > 1]
    cases = []
    for point in points:
        label = " ".join([node.label, *(f"{name}={show(Const(point[name]))}" for name in varying)])
        cases.append(Case(label, point, given, fills, orders))
        if (fault := size_fault(kernel, cases[-1])) is not None:
            raise error(f"workload '{label}' is not a valid call: {fault}", node.span, "change its sizes")
    return cases


def size_fault(kernel: Kernel, case: Case) -> str | None:
    """Why the kernel cannot be called with these sizes, if it cannot."""
    try:
        for tensor in kernel.tensors:
            exists = static.evaluate(tensor.condition, case.values, case.given)
            if exists and (not tensor.optional or tensor.name in case.given):
                for size in tensor.shape:
                    if static.evaluate(size, case.values, case.given) < 0:
                        return f"{show(size)} is negative"
        for requirement in kernel.requirements:
            if not static.evaluate(requirement.condition, case.values, case.given):
                return requirement.message
    except (ArithmeticError, ValueError) as failure:
        return str(failure)
    return None


def _check_known(setting: tree.Setting, scope: Scope, lines: tuple[tree.Node, ...]) -> None:
    """A name of the workload's own is fine if another line uses it."""
    name = setting.name
    uses = (part for line in lines for part in tree.descendants(line) if isinstance(part, tree.Name))
    if name.text not in scope.maps[0] and not any(use.text == name.text and use is not name for use in uses):
        hint = suggest(name.text, scope.maps[0], "a workload sets the kernel's types, options, scalars and sizes")
        raise error(f"the kernel has no '{name.text}'", name.span, hint)


def _values(setting: tree.Setting, point: dict[str, Value], kernel: Kernel, scope: Scope) -> Iterator[Value]:
    name = setting.name.text
    meaning = scope.maps[1].get(name, Size(name))
    choices = next((option.choices for option in kernel.options if option.name == name), None)
    choices = meaning.choices if isinstance(meaning, Element) else choices
    for node in setting.values:
        if isinstance(meaning, Element | FunctionChoice):
            value: Value = node.span.text
        elif isinstance(meaning, Tensor) and (meaning.shape or meaning.role == "output"):
            raise error(f"'{name}' is a tensor", setting.span, f"give an input by an equation: {name}[i] = ...")
        else:
            wanted = Load(meaning, ()) if isinstance(meaning, Tensor) else meaning
            assert isinstance(wanted, Expr)
            value = _number(node, wanted, point, scope)
        if choices is not None and value not in choices:
            raise error(f"{name} cannot be {node.span.text}", node.span, f"pick from {', '.join(map(str, choices))}")
        yield value


def _number(node: tree.Node, wanted: Expr, point: dict[str, Value], scope: Scope) -> Value:
    expression = Elaborator().number(node, Place(scope))
    for part in walk(expression):
        if isinstance(part, Variable) and part.name not in point:
            raise error(f"'{part.name}' is not set yet", node.span, "a workload's lines may use only earlier ones")
        if not part.is_static and not isinstance(part, Scalar) and all(child.is_static for child in part.children):
            raise error("a setting may use only numbers and earlier lines", node.span, "write the value out")
    try:
        value = static.evaluate(expression, point)
    except (ArithmeticError, ValueError) as failure:
        raise error(f"this has no value: {failure}", node.span, "check the lines that it uses") from None
    if isinstance(value, bool) != (wanted.types == BOOL):
        raise error(
            "this value is of the wrong type",
            node.span,
            f"write {'true or false' if wanted.types == BOOL else 'a number'}",
        )
    if wanted.types == F32:
        return float(value)
    if value != value // 1 or (isinstance(wanted, Size) and value < 0):
        raise error(f"expected a whole number{', 0 or more' * isinstance(wanted, Size)}", node.span, f"this is {value}")
    return value if isinstance(value, bool) else int(value)


def _fills(node: tree.Workload, scope: Scope) -> tuple[Equation, ...]:
    helpers = {line.name.text: Size(line.name.text) for line in node.lines if isinstance(line, tree.Setting)}
    scope = scope.new_child({name: size for name, size in helpers.items() if name not in scope})
    # A workload says which arguments are present, so its equations need no '??'.
    inputs = {name: replace(what, optional=False) for name, what in scope.items() if isinstance(what, Tensor)}
    fills = []
    for line in node.lines:
        if isinstance(line, tree.Equation):
            target = _input(line.target, scope)
            body = check_body(
                (line,), scope.new_child({**inputs, target.name: replace(inputs[target.name], role="output")})
            )
            check_writes(body.equations, body.origins, Prover())
            fills.append(body.equations[0])
    return tuple(fills)


def _listed(node: tree.Workload, optional: set[str]) -> Iterator[str]:
    for name in (name for line in node.lines if isinstance(line, tree.With) for name in line.names):
        if name.text not in optional:
            hint = suggest(name.text, optional, "'with' lists arguments that are marked '?'")
            raise error(f"'{name.text}' is not an optional argument", name.span, hint)
        yield name.text


def _order(line: tree.Order, scope: Scope) -> tuple[int, ...]:
    rank = len(_input(line.tensor, scope).shape)
    order = [literal_value(each, scope, "a dimension") for each in line.dimensions]
    if any(type(each) is not int for each in order) or sorted(map(int, order)) != list(range(rank)):
        raise error("an order lists each dimension once", line.span, f"use the numbers 0 to {rank - 1}")
    return tuple(map(int, order))


def _input(name: tree.Name, scope: Scope) -> Tensor:
    inputs = {each: what for each, what in scope.items() if isinstance(what, Tensor) and what.role != "output"}
    if name.text not in inputs:
        hint = suggest(name.text, inputs, f"the kernel takes {', '.join(inputs)}")
        raise error(f"'{name.text}' is not a tensor parameter", name.span, hint)
    return inputs[name.text]
