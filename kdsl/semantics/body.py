"""Checks a kernel's statements into equations, each with its whole domain."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kdsl.diagnostics import ErrorList, Span, SpecError, error, suggest
from kdsl.semantics import build, casts
from kdsl.semantics.elaborate import Elaborator
from kdsl.semantics.expr import FALSE, TRUE, ZERO, Expr, Given, Index, Load, axes_in_order, conjuncts
from kdsl.semantics.kernel import Equation, Origin, Requirement
from kdsl.semantics.names import Let, Place, Scope
from kdsl.semantics.printing import show
from kdsl.semantics.prover import Prover
from kdsl.semantics.ranges import NotYetKnown, infer_ranges
from kdsl.semantics.recurrences import Definition, Form, check_states, infer_timings
from kdsl.semantics.signature import static_value
from kdsl.semantics.states import State
from kdsl.syntax import habits, tree

_Statements = tuple[tree.Node, ...]
_Subscripted = tree.Subscript | tree.Equation | tree.Let | tree.State


class Body:
    """A kernel's checked statements. `range_of` gives the range of an index that has no bounds.

    `forms` has what is known of each state so far. With `only_states`, the equations are passed over.
    """

    def __init__(
        self,
        statements: _Statements,
        scope: Scope,
        prover: Prover,
        range_of: Callable[[tree.Name], Expr],
        forms: Mapping[str, Form] | None = None,
        only_states: bool = False,
    ):
        self.elaborator = Elaborator(prover)
        self.equations: tuple[Equation, ...] = ()
        self.requirements: tuple[Requirement, ...] = ()
        self.definitions: list[Definition] = []
        self._forms, self._only_states = forms or {}, only_states
        self._mentions: dict[Span, dict[Expr, Span]] = {}  # by the span of the equation
        self._lets: list[tuple[tree.Let, Place]] = []
        self._errors = ErrorList()
        parts = tree.descendants(*statements)
        accesses = (part for part in parts if isinstance(part, _Subscripted))
        names = frozenset(each.text for part in accesses for each in part.subscripts if isinstance(each, tree.Name))
        place = Place(scope.new_child(), range_of=range_of, subscripts=names)
        if self._forms:
            self._declare_states(statements, place, place.scope)
        self._block(statements, place, TRUE)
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

    def _declare_states(self, statements: _Statements, place: Place, kernel_scope: Scope) -> None:
        """A state is known in the whole kernel, so all are declared before any line is read."""
        place = _with_lets(statements, place)
        for node in statements:
            if isinstance(node, tree.State):
                _check_new_name(node.name, place)
                _check_subscript_names(node, place)
                form = self._forms[node.name.text]
                names = (*(tree.Name(node.span, each) for each in form.implicit), *node.subscripts)
                indices = tuple(self._index(each, place) for each in names)
                kernel_scope[node.name.text] = form.state(node.name.text, indices)
            elif isinstance(node, tree.For) and _states_in(node.body):
                binders = tree.descendants(*node.domain.binders)
                for name in (each for each in binders if isinstance(each, tree.Name) and each.text in self._forms):
                    hint = "step over the longest range, and keep the previous value once the work is done"
                    raise error(f"a range around a state cannot depend on state '{name.text}'", name.span, hint)
                _, _, inside = self.elaborator.domain(replace(node.domain, predicate=None), place)
                self._declare_states(node.body, inside, kernel_scope)

    def _index(self, name: tree.Name, place: Place) -> Index:
        index = self.elaborator.value(name, place)
        if not isinstance(index, Index):
            raise _not_an_index(name)
        return index

    def _block(self, statements: _Statements, place: Place, predicate: Expr) -> None:
        place = _with_lets(statements, place)
        self._lets += [(each, place) for each in statements if isinstance(each, tree.Let)]
        # Requirements come first, because they can make a power an integer.
        for statement in sorted(statements, key=lambda each: not isinstance(each, tree.Require)):
            with self._errors.attempt(statement.span):
                match statement:
                    case tree.Equation() if not self._only_states:
                        self.equations += (self._equation(statement, place, predicate),)
                    case tree.State():
                        self._state(statement, place, predicate)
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
        self._check_optionals(equation, *equation.expressions)
        return equation

    def _state(self, node: tree.State, place: Place, predicate: Expr) -> None:
        state = place.scope[node.name.text]
        assert isinstance(state, State)
        self.elaborator.take_mentions()
        value = self.elaborator.number(node.value, place)
        start = ZERO if node.start is None else self.elaborator.number(node.start, place)
        self._mentions[node.span] = self.elaborator.take_mentions()
        step = Equation(state, state.indices, value, axes_in_order(*state.indices), predicate, False, node.span)
        self._check_optionals(step, *step.expressions, start)
        self.definitions.append(Definition(step, start))
        if self._forms[state.name].timing is not None:
            self.equations += self.definitions[-1].equations()

    def _check_optionals(self, equation: Equation, *parts: Expr) -> None:
        present = conjuncts(equation.target.condition)
        for part in parts:
            for name, use in part.optionals.items():
                if Given(name) not in present:
                    hint = f"say what to use without it: ({show(use)} ?? 0)"
                    raise error(f"optional '{name}' is used outside any '??'", self.locate(use, equation), hint)


def _states_in(statements: _Statements) -> list[tree.State]:
    return [each for each in tree.descendants(*statements) if isinstance(each, tree.State)]


def _with_lets(statements: _Statements, place: Place) -> Place:
    place = replace(place, scope=place.scope.new_child())
    lets = [statement for statement in statements if isinstance(statement, tree.Let)]
    for let in lets:
        _check_new_name(let.name, place)
        place.scope[let.name.text] = Let(let, place.scope)
    for let in lets:
        _check_subscript_names(let, place)
    return place


def _check_new_name(name: tree.Name, place: Place) -> None:
    if place.index_named(name.text) or not place.is_free(name.text):
        raise error(f"'{name.text}' is already defined", name.span, "a name keeps one meaning; pick another")


def _not_an_index(name: tree.Name) -> SpecError:
    return error(f"'{name.text}' already means something, so it cannot be an index", name.span, "rename it")


def _check_subscript_names(let: tree.Let | tree.State, place: Place) -> None:
    for position, name in enumerate(let.subscripts):
        if not place.is_free(name.text):
            raise _not_an_index(name)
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

    def unknown(name: tree.Name) -> Expr:
        return NotYetKnown(owners.get(name, ""))

    forms, earlier = {each.name.text: Form() for each in _states_in(statements)}, dict[str, Form]()
    while forms != earlier:  # a state that one pass finds to be a float may make a float of another
        found = Body(statements, scope, prover, unknown, forms, only_states=True).definitions
        forms, earlier = {each.state.name: each.form(forms[each.state.name]) for each in found}, forms
    survey = Body(statements, scope, prover, unknown, forms)
    ranges = infer_ranges(survey.elaborator)
    survey.check_unused_lets()
    timings = infer_timings(survey.definitions, survey.equations, survey.locate)
    forms = {name: replace(form, timing=timings[name]) for name, form in forms.items()}
    lets = {part.name.text: part for part in parts if isinstance(part, tree.Let)}

    def range_of(name: tree.Name) -> Expr:
        for owner in (owners.get(name, ""), ""):
            if (owner, name.text) in ranges:
                return ranges[owner, name.text]
        if name.text in lets:
            hint = f"it is known only inside the block of line {lets[name.text].span.line}; move it out"
            raise error(f"let '{name.text}' is not known here", name.span, hint)
        otherwise = f"write {name.text} < N in a for or a reducer, or use it as a whole subscript"
        if not _is_used_as_index(name.text, parts):
            otherwise = f"add it to the signature, or define it with let; for an index, {otherwise}"
        habit = habits.for_value(name.text) or habits.for_type(name.text)
        hint = habit or suggest(name.text, [*scope, *lets] if len(name.text) > 1 else [], otherwise)
        raise error(f"'{name.text}' is not a known name, and as an index it has no range", name.span, hint)

    body = Body(statements, scope, prover, range_of, forms)
    check_states(body.definitions, body.locate)
    return body


def _is_used_as_index(name: str, parts: Sequence[tree.Node]) -> bool:
    """Whether a domain lists the name, or a subscript uses it."""
    listed = [part.index for part in parts if isinstance(part, tree.Binder)]
    subscripts = [each for part in parts if isinstance(part, _Subscripted) for each in part.subscripts]
    return any(isinstance(each, tree.Name) and each.text == name for each in tree.descendants(*listed, *subscripts))
