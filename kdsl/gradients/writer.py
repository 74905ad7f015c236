"""Writes a kernel as the text of a spec, with a `let` for each value that is shared, named or long."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from kdsl.analysis.operands import is_zero
from kdsl.gradients.rewriting import Names
from kdsl.semantics import build
from kdsl.semantics.dtypes import DTYPES, TYPE_CLASSES, Element, ValueType
from kdsl.semantics.expr import (
    BOOL,
    FALSE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Given,
    Index,
    Load,
    Op,
    OptionalScalar,
    Reduce,
    Select,
    Tensor,
    axes_in_order,
    conjuncts,
    walk,
)
from kdsl.semantics.kernel import Equation, Kernel, OptionParameter, Parameter, expressions_of, map_equation
from kdsl.semantics.names import CONSTANTS
from kdsl.semantics.printing import PRECEDENCE, Text, apply, spelled
from kdsl.semantics.states import State, is_step

_WIDTH, _LONGEST_VALUE = 120, 72  # in characters
_SHORTEST_LET = 4  # in nodes
_ARITHMETIC = PRECEDENCE["|"]
_SCALAR_TYPES = {ValueType.F32: "f32", ValueType.BOOL: "bool", ValueType.INT: "i32", ValueType.I64: "i64"}
_KEYWORDS = ("if", "else", "in", "and", "or", "not", *CONSTANTS, *DTYPES)


def write_kernel(kernel: Kernel, names: Names, reserved: Iterable[str]) -> str:
    """`reserved` has the names that no index or `let` may take."""
    body = _Body([_with_fallbacks(each, names) for each in kernel.equations], names, {*reserved, *_KEYWORDS})
    # The forward's call has met them all, so only those that help a proof are repeated.
    requirements = [f"require {_static(each.condition)}" for each in kernel.requirements if _is_a_fact(each.condition)]
    lines = [f'"{kernel.doc}"', *requirements, *body.lines()]
    return "\n".join([*_signature(kernel), *(f"    {line}" for line in lines)]) + "\n"


def _is_a_fact(condition: Expr) -> bool:
    return not (isinstance(condition, Op) and condition.op == "or")


def _signature(kernel: Kernel) -> list[str]:
    types = ", ".join(f"{each.name}: {_choices(each)}" for each in kernel.type_variables)
    start = f"kernel {kernel.name}" + (f"<{types}>" if types else "") + "("
    parameters, outputs = (list(map(_declaration, each)) for each in (kernel.parameters, kernel.outputs))
    end = f") -> ({', '.join(outputs)}):"
    if len(line := start + ", ".join(parameters) + end) <= _WIDTH:
        return [line]
    return [start, *_filled(parameters), *([end] if len(end) <= _WIDTH else [") -> (", *_filled(outputs), "):"])]


def _filled(items: list[str]) -> list[str]:
    """Indented lines that each have as many of the items as fit."""
    lines = ["   "]
    for item in items:
        lines += ["   "] * (len(lines[-1]) + len(item) + 2 > _WIDTH)
        lines[-1] += f" {item},"
    return [*lines[:-1], lines[-1].removesuffix(",")]


def _choices(element: Element) -> str:
    return next((name for name, own in TYPE_CLASSES.items() if own == element.choices), " | ".join(element.choices))


def _declaration(parameter: Parameter) -> str:
    if isinstance(parameter, Tensor):
        return _tensor(parameter)
    if isinstance(parameter, OptionParameter):
        choices = ", ".join(_static(Const(each)) for each in parameter.choices or ())
        return f"const {parameter.name}{f' in {{{choices}}}' if choices else ''} = {_static(Const(parameter.default))}"
    default = "" if parameter.default is None else f" = {_static(parameter.default)}"
    return f"{parameter.name}: {_SCALAR_TYPES[parameter.type]}{'?' * parameter.optional}{default}"


def _tensor(tensor: Tensor) -> str:
    shape = ", ".join(_static(size, is_size=True) for size in tensor.shape)
    words = [f"{tensor.name}: {tensor.element.name}[{'*' * tensor.folded}{shape}]{'?' * tensor.optional}"]
    words += ["unique"] * tensor.unique
    if tensor.splits is not None:
        words.append(f"splits {_static(tensor.splits, _ARITHMETIC, is_size=True)}")
    if tensor.drawn_from is not None:
        words.append("in " + "..".join(_static(each, _ARITHMETIC) for each in tensor.drawn_from))
    if tensor.role == "output" and tensor.condition is not TRUE:
        words.append(f"if {_static(tensor.condition)}")
    return " ".join(words)


def _static(root: Expr, precedence: int = 0, is_size: bool = False) -> str:
    def text(node: Expr, is_exact: bool) -> Text:
        return _spelled(node, lambda child: text(child, is_exact and child.is_integer), is_exact)

    return text(root, is_size).at_least(precedence)


def _spelled(node: Expr, inner: Callable[[Expr], Text], is_size: bool = False) -> Text:
    """Only in a size does `/` give an integer."""
    match node:
        case Const(float(value)) if value != value:
            return Text("inf - inf", PRECEDENCE["-"])
        case Op("exact_div", args) if not is_size:
            return apply("//", *map(inner, args))
        case Op("detach", (value,)):
            return inner(value)
        case Load(tensor, ()):
            return Text(tensor.name)
        case Select(condition, then, otherwise) if set(conjuncts(condition)) == set(map(Given, then.optionals)):
            return Text(f"{inner(then).at_least(1)} ?? {inner(otherwise).at_least(1)}", PRECEDENCE["if"])
    return spelled(node, inner)


def _with_fallbacks(equation: Equation, names: Names) -> Equation:
    """Gives a `?? 0` to each use of an optional argument that the checker could not tell to be present."""

    @functools.cache
    def visit(node: Expr, present: frozenset[Expr]) -> Expr:
        if present.issuperset(map(Given, node.optionals)):
            return node
        if isinstance(node, Select) and node.condition.is_static:
            then = visit(node.then, present.union(conjuncts(node.condition)))
            return names.moved(node, Select(node.condition, then, visit(node.otherwise, present)))
        new = node.map_children(lambda child: visit(child, present))
        name = node.tensor.name if isinstance(node, Load) else node.name if isinstance(node, OptionalScalar) else None
        if name in node.optionals and Given(name) not in present:
            return build.select(Given(name), new, FALSE if node.types == BOOL else ZERO)
        return names.moved(node, new)

    def part(root: Expr) -> Expr:
        bounded = names.rewritten(root, lambda _, new: visit(new, frozenset()) if isinstance(new, Index) else new)
        return visit(bounded, frozenset(conjuncts(equation.target.condition)))

    return map_equation(equation, part)


class _Body:
    def __init__(self, equations: list[Equation], names: Names, taken: set[str]) -> None:
        self._equations, self._taken = equations, taken
        destinations = [each.destination for each in equations]
        nodes = list(walk(*destinations, *expressions_of(equations)))
        self._inferred = _inferred(nodes)
        self._texts: dict[Expr, Text] = {}
        self._lets: list[str] = []
        indices = dict.fromkeys((*axes_in_order(*destinations), *(each for each in nodes if isinstance(each, Index))))
        self._texts |= {index: Text(self._claim(index.name)) for index in indices}
        whole = Counter(each.value for each in equations)
        uses = Counter(child for node in nodes for child in node.children) + whole
        for node in (each for each in nodes if each not in self._texts):
            text = self._texts[node] = self._text(node)
            if node.is_static or _size(node) < _SHORTEST_LET or uses[node] == whole[node] == 1:
                continue
            if uses[node] > 1 or node in names or len(text.text) > _LONGEST_VALUE:
                self._texts[node] = Text(self._claim(names.get(node, "c" if node.types == BOOL else "t")))
                self._lets.append(f"let {self._texts[node]} = {text}")

    def lines(self) -> Iterator[str]:
        yield from self._lets
        lines = [each for each in self._equations if is_step(each) or not isinstance(each.target, State)]
        for domain, equations in itertools.groupby(lines, self._for):
            yield from [f"for {domain}:"] if domain else []
            yield from ("    " * bool(domain) + self._line(each) for each in equations)

    def _line(self, equation: Equation) -> str:
        operator = "+=" if equation.accumulates else "="
        line = f"{self._texts[equation.destination]} {operator} {self._texts[equation.value]}"
        if not is_step(equation):
            return line
        start = next(each.value for each in self._equations if each.target == equation.target and not is_step(each))
        return f"state {line}" + ("" if is_zero(start) else f" from {self._texts[start]}")

    def _claim(self, name: str) -> str:
        numbered = itertools.chain([name], (f"{name}{number}" for number in itertools.count(2)))
        self._taken.add(name := next(each for each in numbered if each not in self._taken))
        return name

    def _text(self, node: Expr) -> Text:
        if not isinstance(node, Reduce):
            return _spelled(node, self._texts.__getitem__)
        arguments = ", ".join(self._texts[each].text for each in node.children[len(node.indices) + 1 :])
        return Text(f"{node.kind}({self._domain(node.indices, node.predicate)}: {arguments})")

    def _for(self, equation: Equation) -> str:
        mentioned = equation.destination.axes | equation.value.axes
        listed = tuple(each for each in equation.indices if each not in self._inferred & mentioned)
        if equation.predicate is TRUE or listed or equation.indices:
            is_needed = equation.predicate is not TRUE
            return self._domain(listed or equation.indices[:is_needed], equation.predicate)
        return f"{self._claim('once')} < 1{self._domain((), equation.predicate)}"

    def _domain(self, indices: tuple[Index, ...], predicate: Expr) -> str:
        condition = "" if predicate is TRUE else f" if {self._texts[predicate].at_least(1)}"
        return ", ".join(map(self._binder, indices)) + condition

    def _binder(self, index: Index) -> str:
        lo, hi = (self._texts[each].at_least(_ARITHMETIC) for each in index.children)
        if isinstance(index.hi, Op) and index.hi.op == "exact_div":
            hi = _static(index.hi, is_size=True)
        name = self._texts[index].text
        return name if index in self._inferred else f"{name} < {hi}" if index.lo is ZERO else f"{name} in {lo}..{hi}"


def _size(node: Expr) -> int:
    """In nodes, with a load or an index as one."""
    if isinstance(node, Load | Index) or node.length > 64:
        return 1 if isinstance(node, Load | Index) else node.length
    return 1 + sum(map(_size, node.children))


def _inferred(nodes: Iterable[Expr]) -> set[Index]:
    """The indices whose ranges the checker would infer."""
    loads = [each for each in nodes if isinstance(each, Load)]
    agreeing, others = set[Index](), set[Index]()
    for load in loads:
        for index, size in zip(load.subscripts, load.tensor.shape, strict=True):
            if isinstance(index, Index) and (index.lo is not ZERO or index.hi is not size):
                others.add(index)
            elif isinstance(index, Index) and not isinstance(load.tensor, State):
                agreeing.add(index)
    return agreeing - others
