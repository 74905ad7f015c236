"""Checks a kernel's statements into equations, each with its whole domain."""

from collections.abc import Callable
from dataclasses import replace

from kdsl.diagnostics import ErrorList, Span, error, suggest
from kdsl.semantics import build, casts
from kdsl.semantics.elaborate import Elaborator
from kdsl.semantics.expr import FALSE, TRUE, Expr, Given, Load, Size, axes_in_order, conjuncts
from kdsl.semantics.kernel import Equation, Origin, Requirement
from kdsl.semantics.names import Let, Place, Scope
from kdsl.semantics.printing import show
from kdsl.semantics.prover import Prover
from kdsl.semantics.signature import static_value
from kdsl.syntax import habits, tree

_Statements = tuple[tree.Node, ...]


class _NotYetKnown(Size):
    """An index's range in the survey. It is named after the let whose own index that is, if any."""


class Body:
    """A kernel's checked statements. `range_of` gives the range of an index that has no bounds."""

    def __init__(self, statements: _Statements, scope: Scope, prover: Prover, range_of: Callable[[tree.Name], Expr]):
        self.elaborator = Elaborator(prover)
        self.equations: tuple[Equation, ...] = ()
        self.requirements: tuple[Requirement, ...] = ()
        self._mentions: dict[Span, dict[Expr, Span]] = {}  # by the span of the equation
        self._lets: list[tuple[tree.Let, Place]] = []
        self._errors = ErrorList()
        parts = tree.descendants(*statements)
        accesses = (part for part in parts if isinstance(part, tree.Subscript | tree.Equation | tree.Let))
        names = frozenset(each.text for part in accesses for each in part.subscripts if isinstance(each, tree.Name))
        self._block(statements, Place(scope, range_of=range_of, subscripts=names), TRUE)
        self._errors.raise_if_any()
        self.requirements += tuple(self.elaborator.divisions.requirements(self.equations))

    def locate(self, node: Expr, equation: Equation) -> Span:
        """Where the equation uses an index or load. Equal nodes are one object, so a node's origin may be elsewhere."""
        origin = self.elaborator.origins.get(node, Origin(equation.span))
        return self._mentions[equation.span].get(node, origin.span)

    def check_unused_lets(self) -> None:
        for let, place in self._lets:
            if let not in self.elaborator.used_lets:
                with self._errors.attempt(let.span):
                    self.elaborator.value(tree.Subscript(let.span, let.name, let.subscripts), place)
        self._errors.raise_if_any()

    def _block(self, statements: _Statements, place: Place, predicate: Expr) -> None:
        place = replace(place, scope=place.scope.new_child())
        lets = [statement for statement in statements if isinstance(statement, tree.Let)]
        for let in lets:
            name = let.name.text
            if place.index_named(name) or not place.is_free(name):
                raise error(f"'{name}' is already defined", let.name.span, "a name keeps one meaning; pick another")
            place.scope[name] = Let(let, place.scope)
            self._lets.append((let, place))
        for let in lets:
            _check_subscript_names(let, place)
        # Requirements come first, because they can make a power an integer.
        for statement in sorted(statements, key=lambda each: not isinstance(each, tree.Require)):
            with self._errors.attempt(statement.span):
                match statement:
                    case tree.Equation():
                        self.equations += (self._equation(statement, place, predicate),)
                    case tree.For():
                        self._for(statement, place, predicate)
                    case tree.Require():
                        self._require(statement, place, predicate)

    def _require(self, node: tree.Require, place: Place, predicate: Expr) -> None:
        condition = self.elaborator.condition(node.condition, replace(place, range_of=None))
        static_value(condition, node.condition, "a require")
        applies = build.all_of(part for part in conjuncts(predicate) if part.is_static)
        if (condition := ~applies | condition) is FALSE:
            raise error("this can never hold", node.condition.span, "no call could meet it; correct or remove it")
        self.requirements += (Requirement(condition, f"it requires {node.condition.span.one_line}", node.span),)
        self.elaborator.prover = self.elaborator.prover.assuming([condition])

    def _for(self, node: tree.For, place: Place, predicate: Expr) -> None:
        taken = {index.name for index in axes_in_order(*place.indices, predicate)}
        for binder in node.domain.binders:
            if binder.index.text in taken:
                message = f"index '{binder.index.text}' is already in use by an enclosing for"
                raise error(message, binder.span, "rename it, or add the condition to that for")
        _, condition, inside = self.elaborator.domain(node.domain, place)
        self._block(node.body, inside, predicate & condition)

    def _equation(self, node: tree.Equation, place: Place, predicate: Expr) -> Equation:
        target = place.writable(node.target)
        self.elaborator.take_mentions()
        subscripts = self.elaborator.subscripts(node.target, target, node.subscripts, place)
        value = casts.bound_for(target.element, self.elaborator.number(node.value, place))
        self._mentions[node.span] = {Load(target, subscripts): node.span} | self.elaborator.take_mentions()
        if node.accumulates and "bool" in target.element.choices:
            raise error("cannot accumulate into bool", node.span, "count in i32, or write true with '='")
        mentioned = axes_in_order(*subscripts, value, predicate, *place.indices)
        indices = (*(index for index in mentioned if index not in place.indices), *place.indices)
        equation = Equation(target, subscripts, value, indices, predicate, node.accumulates, node.span)
        present = conjuncts(target.condition)
        for part in equation.expressions:
            for name, use in part.optionals.items():
                if Given(name) not in present:
                    hint = f"say what to use without it: ({show(use)} ?? 0)"
                    raise error(f"optional '{name}' is used outside any '??'", self.locate(use, equation), hint)
        return equation


def _check_subscript_names(let: tree.Let, place: Place) -> None:
    for position, name in enumerate(let.subscripts):
        if not place.is_free(name.text):
            raise error(f"'{name.text}' already means something, so it cannot be an index", name.span, "rename it")
        if any(other.text == name.text for other in let.subscripts[:position]):
            raise error(f"index '{name.text}' is listed twice", name.span, "rename one")


def check_body(statements: _Statements, scope: Scope, prover: Prover) -> Body:
    """Reads the statements twice: to see which dimensions each index addresses, then with the ranges that gives."""
    parts = tree.descendants(*statements)
    # A let with subscripts is like a tensor of its own, so the indices that it reduces are its own too.
    owners = {
        binder.index: f"{let.name.text} at {let.span.start}"
        for let in parts
        if isinstance(let, tree.Let) and let.subscripts
        for binder in tree.descendants(let)
        if isinstance(binder, tree.Binder)
    }
    survey = Body(statements, scope, prover, lambda name: _NotYetKnown(owners.get(name, "")))
    ranges = _infer_ranges(survey.elaborator)
    survey.check_unused_lets()
    lets = {part.name.text: part for part in parts if isinstance(part, tree.Let)}

    def range_of(name: tree.Name) -> Expr:
        for owner in (owners.get(name, ""), ""):
            if (owner, name.text) in ranges:
                return ranges[owner, name.text]
        if name.text in lets:
            hint = f"it is known only inside the block of line {lets[name.text].span.line}; move it out"
            raise error(f"let '{name.text}' is not known here", name.span, hint)
        bound_it = f"write {name.text} < N in a for or a reducer, or use it as a whole subscript"
        habit = habits.for_value(name.text) or habits.for_type(name.text)
        hint = habit or suggest(name.text, [*scope, *lets] if len(name.text) > 1 else [], bound_it)
        raise error(f"'{name.text}' is not a known name, and as an index it has no range", name.span, hint)

    return Body(statements, scope, prover, range_of)


def _infer_ranges(survey: Elaborator) -> dict[tuple[str, str], Expr]:
    first_uses: dict[tuple[str, str], tuple[Expr, tree.Node]] = {}
    for index, size, node, is_offsets in sorted(survey.whole_subscripts, key=lambda use: use[-1]):
        if not isinstance(index.hi, _NotYetKnown):
            continue
        first_size, first_node = first_uses.setdefault((index.hi.name, index.name), (size, node))
        if is_offsets and survey.prover.equal(size, first_size + 1):
            continue  # the index runs over the segments, and there is one more offset than those
        if size is not first_size and not survey.prover.equal(size, first_size):
            message = f"index '{index.name}' runs over {show(size)} here, but over {show(first_size)}"
            hint = f"give both dimensions one size, or bound the index: for {index.name} < {show(first_size)}"
            raise error(f"{message} on line {first_node.span.line}", node.span, hint)
    return {name: size for name, (size, _) in first_uses.items()}
