"""Expands `workload` blocks into cases."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from kdsl.diagnostics import error, suggest
from kdsl.semantics import expr, static
from kdsl.semantics.body import check_body
from kdsl.semantics.dtypes import Element, ValueType
from kdsl.semantics.elaborate import Elaborator
from kdsl.semantics.expr import BOOL, F32, Const, Expr, Index, Load, Option, Size, Tensor, Variable, walk
from kdsl.semantics.kernel import Case, Equation, Kernel, Value
from kdsl.semantics.legality import check_writes
from kdsl.semantics.names import Meaning, Place, Scope
from kdsl.semantics.printing import show
from kdsl.semantics.prover import Prover
from kdsl.semantics.signature import literal_value
from kdsl.syntax import tree

_Point = dict[str, Value]
_Reader = Callable[[_Point], Value]


def expand_workload(node: tree.Workload, kernel: Kernel, scope: Scope) -> list[Case]:
    settings = [line for line in node.lines if isinstance(line, tree.Setting)]
    _check_settings(settings, node, scope)
    names = [setting.name.text for setting in settings]
    scope = scope.new_child({each.name.text: _helper(each) for each in settings if each.name.text not in scope.maps[0]})
    fills = _fills(node, kernel, scope)
    optional = set(kernel.optional_names)
    given = frozenset({*names, *_listed(node, optional), *(fill.target.name for fill in fills)} & optional)
    orders = {line.tensor.text: _order(line, scope) for line in node.lines if isinstance(line, tree.Order)}
    points = [{name: value for name, value in _defaults(node, kernel, names, given).items() if name not in names}]
    for setting in settings:
        values = [_reader(setting, value, kernel, scope, points[0]) for value in setting.values]
        name = setting.name.text
        points = [{**point, name: value} for point in points for value in dict.fromkeys(read(point) for read in values)]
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


def _check_settings(settings: list[tree.Setting], node: tree.Workload, scope: Scope) -> None:
    uses = Counter(part.text for part in tree.descendants(*node.lines) if isinstance(part, tree.Name))
    seen: set[str] = set()
    for setting in settings:
        name = setting.name.text
        if name in seen:
            raise error(f"'{name}' is set twice", setting.span, "list its values in one line: in {a, b}")
        seen.add(name)
        # A name of the workload's own is fine if another line uses it.
        if name not in scope.maps[0] and uses[name] == 1:
            hint = suggest(name, scope.maps[0], "a workload sets the kernel's types, options, scalars and sizes")
            raise error(f"the kernel has no '{name}'", setting.name.span, hint)


def _helper(setting: tree.Setting) -> Variable:
    """The variable for a name of the workload's own: a size, unless it is written with a float."""
    numbers = (part.value for part in tree.descendants(setting) if isinstance(part, tree.Number))
    is_float = any(isinstance(number, float) for number in numbers)
    return Option(setting.name.text, ValueType.F32) if is_float else Size(setting.name.text)


def _defaults(node: tree.Workload, kernel: Kernel, names: list[str], given: frozenset[str]) -> dict[str, Value]:
    present = [size for tensor in kernel.inputs if tensor.name in given or not tensor.optional for size in tensor.shape]
    for size in walk(*present):
        if isinstance(size, Size) and size.name not in names:
            message = f"workload '{node.label}' does not set the size {size.name}"
            raise error(message, node.span, f"add a line: {size.name} = ...")
    defaults: dict[str, Value] = {variable.name: variable.choices[0] for variable in kernel.type_variables}
    return defaults | {option.name: option.default for option in kernel.options} | dict.fromkeys(kernel.sizes, 1)


def _reader(setting: tree.Setting, node: tree.Node, kernel: Kernel, scope: Scope, known: Collection[str]) -> _Reader:
    """A function from the earlier lines' values to one of this line's."""
    name, meaning = setting.name.text, scope[setting.name.text]
    if isinstance(meaning, Tensor) and (meaning.shape or meaning.role == "output"):
        raise error(f"'{name}' is a tensor", setting.span, f"give an input by an equation: {name}[i] = ...")
    wanted = Load(meaning, ()) if isinstance(meaning, Tensor) else meaning
    choices = next((option.choices for option in kernel.options if option.name == name), None)
    choices = meaning.choices if isinstance(meaning, Element) else choices
    expression = _expression(node, scope, known) if isinstance(wanted, Expr) else None

    def read(point: _Point) -> Value:
        if isinstance(wanted, Expr) and expression is not None:
            value = _number(node, expression, wanted, point)
        else:  # a choice, or an earlier line that holds one, as in W = T
            earlier = point.get(node.span.text)
            value = earlier if isinstance(earlier, str) else node.span.text
        if choices is not None and value not in choices:
            raise error(f"{name} cannot be {node.span.text}", node.span, f"pick from {', '.join(map(str, choices))}")
        return value

    return read


def _expression(node: tree.Node, scope: Scope, known: Collection[str]) -> Expr:
    expression = Elaborator().number(node, Place(scope))
    for part in walk(expression):
        if isinstance(part, Variable) and part.name not in known:
            raise error(f"'{part.name}' is not set yet", node.span, "a workload's lines may use only earlier ones")
        if isinstance(part, Index | Load | expr.Cast | expr.Bitcast):
            raise error("a setting may use only numbers and earlier lines", node.span, "write the value out")
    return expression


def _number(node: tree.Node, expression: Expr, wanted: Expr, point: _Point) -> Value:
    try:
        value = static.evaluate(expression, point, given=point)
    except (ArithmeticError, ValueError) as failure:
        raise error(f"this has no value: {failure}", node.span, "check the lines that it uses") from None
    if isinstance(value, bool) != (wanted.types == BOOL):
        hint = f"write {'true or false' if wanted.types == BOOL else 'a number'}"
        raise error("this value is of the wrong type", node.span, hint)
    if wanted.types == F32:
        return float(value)
    least = 0 if isinstance(wanted, Size) else -(2**63)
    if not least <= value < 2**63 or value % 1:
        raise error(f"expected a whole number{', 0 or more' if least == 0 else ''}", node.span, f"this is {value}")
    return value if isinstance(value, bool) else int(value)


def _fills(node: tree.Workload, kernel: Kernel, scope: Scope) -> tuple[Equation, ...]:
    # A workload says which arguments are present, so its equations need no '??'.
    present: dict[str, Meaning] = {}
    for name in (each.name for each in (*kernel.parameters, *kernel.outputs)):
        if isinstance(meaning := scope[name], Tensor):
            present[name] = replace(meaning, optional=False)
        elif isinstance(meaning, expr.OptionalScalar):
            present[name] = expr.Scalar(meaning.name, meaning.type)
    scope = scope.new_child(present)
    lines = [line for line in node.lines if isinstance(line, tree.Equation)]
    fills: list[Equation] = []
    for position, line in enumerate(lines):
        target = Place(scope).parameter(line.target)
        if any(fill.target.name == target.name for fill in fills):
            raise error(f"'{target.name}' is set twice", line.span, "join the two with 'a if condition else b'")
        unset = {later.target.text for later in lines[position:]}
        for part in tree.descendants(line.value, *line.subscripts):
            if isinstance(part, tree.Name) and part.text in unset:
                raise error(f"'{part.text}' is not set yet", part.span, "a workload's lines may use only earlier ones")
        body = check_body((line,), scope.new_child({target.name: replace(target, role="output")}), Prover())
        check_writes(body, Prover())
        fills += body.equations
    return tuple(fills)


def _listed(node: tree.Workload, optional: set[str]) -> Iterator[str]:
    for name in (name for line in node.lines if isinstance(line, tree.With) for name in line.names):
        if name.text not in optional:
            hint = suggest(name.text, optional, "'with' lists arguments that are marked '?'")
            raise error(f"'{name.text}' is not an optional argument", name.span, hint)
        yield name.text


def _order(line: tree.Order, scope: Scope) -> tuple[int, ...]:
    rank = len(Place(scope).parameter(line.tensor).shape)
    order = [literal_value(each, scope, "a dimension") for each in line.dimensions]
    if any(type(each) is not int for each in order) or sorted(map(int, order)) != list(range(rank)):
        raise error("an order lists each dimension once", line.span, f"use the numbers 0 to {rank - 1}")
    return tuple(map(int, order))
