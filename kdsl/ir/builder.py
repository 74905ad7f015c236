"""Appends statements to a function, and keeps its variables in SSA form."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kdsl.ir import ops
from kdsl.ir.statements import Assign, Block, Carry, Evaluate, For, If, Let, Pipeline, Region, Statement, While
from kdsl.ir.values import FALSE, I32, TRUE, Definition, Operand, Type, Value, Variable, lift


class Builder:
    def __init__(self) -> None:
        self.body: Block = []
        self._variables: list[Variable] = []  # those in scope

    def add(self, *statements: Statement) -> None:
        self.body += statements

    def pin(self, *values: Value) -> None:
        """Computes the locals that these values are or use here, and not at their first use."""
        pending, seen = list(reversed(values)), set[Value]()
        while pending:
            if (value := pending.pop()).args and value not in seen:
                seen.add(value)
                if ops.is_local(value) and not value.guards:
                    self.body.append(Let(value))
                else:
                    pending += reversed(value.args)

    def let(self, name: str, value: Operand, comment: str = "") -> Value:
        self.pin(local := ops.named(name, value, comment))
        return local

    def call(self, function: str, *args: Operand, comment: str = "") -> None:
        self.add(Evaluate(ops.effect(function, *args), comment=comment))

    def declare(self, name: str, type: Type) -> Variable:
        """A variable that is assigned later, perhaps on both sides of a branch."""
        self._variables.append(Variable(name, type))
        return self._variables[-1]

    def variable(self, name: str, value: Operand, comment: str = "") -> Variable:
        self.assign(variable := self.declare(name, lift(value).type), value, comment)
        return variable

    def define(self, name: str, value: Operand, comment: str = "") -> Value:
        """Unlike a local, it is computed just here, and a region is passed it."""
        return self.variable(name, value, comment).value

    def variables(self, names: Iterable[str], value: Value, type: Type) -> list[Variable]:
        """For the several results of a call."""
        self.assign(found := [self.declare(name, type) for name in names], value)
        return found

    def assign(self, target: Variable | Sequence[Variable], value: Operand, comment: str = "") -> None:
        value = lift(value)
        defined = [target.define(value.type)] if isinstance(target, Variable) else [each.define() for each in target]
        self.add(Assign(value, tuple(defined), comment=comment))

    @contextmanager
    def _block(self) -> Iterator[tuple[Block, dict[Variable, Definition]]]:
        """Gives its statements, and what it leaves in the outer variables. Those then hold what they did before."""
        outer, before, self.body = self.body, {each: each.value for each in self._variables}, []
        assigned: dict[Variable, Definition] = {}
        yield self.body, assigned
        assigned |= {each: each.value for each in before if each.value is not before[each]}
        for each in assigned:
            each.value = before[each]
        self.body, self._variables = outer, list(before)

    def when(
        self,
        condition: Value,
        then: Callable[[], object],
        otherwise: Callable[[], object] = lambda: None,
        comment: str = "",
    ) -> None:
        if condition in (TRUE, FALSE):
            (then if condition is TRUE else otherwise)()
            return
        with self._block() as (first, assigned):
            then()
        with self._block() as (second, also_assigned):
            otherwise()
        self.add(If(condition, first, second, _merged(also_assigned | assigned), comment=comment))

    @contextmanager
    def only_if(self, condition: Value, comment: str = "") -> Iterator[None]:
        if condition is TRUE:
            yield
            return
        with self._block() as (body, assigned):
            yield
        self.add(If(condition, body, results=_merged(assigned), comment=comment))

    @contextmanager
    def _carrying(self, carried: Iterable[Variable]) -> Iterator[tuple[Block, list[Carry]]]:
        entries = [(each.value, each.define()) for each in carried]
        carries: list[Carry] = []
        with self._block() as (body, _):
            yield body, carries
        carries += [Carry(initial, inner, inner.variable.define()) for initial, inner in entries]

    @contextmanager
    def loop(
        self,
        name: str,
        *bounds: Operand,
        carries: Iterable[Variable] = (),
        hoists: bool = True,
        unroll: bool = False,
        **options: Any,
    ) -> Iterator[Value]:
        """Over Python's `range(*bounds)`. The options are those of `tl.range`."""
        has_options = any(each is not None for each in options.values())
        function = "tl.static_range" if unroll else "tl.range" if has_options else "range"
        head, index = ops.call(Type(), function, *bounds, **options), Variable(name, Type(I32), unroll).value
        with self._carrying(carries) as (body, found):
            yield index
        self.add(For(head, tuple(found), body, index, hoists))

    @contextmanager
    def loop_while(self, condition: Callable[[], Value], carries: Iterable[Variable]) -> Iterator[None]:
        with self._carrying(carries) as (body, found):
            head = condition()
            yield
        self.add(While(head, tuple(found), body))

    @contextmanager
    def region(
        self, name: str, summary: str, results: Sequence[Variable] = (), index: Definition | None = None
    ) -> Iterator[None]:
        """Of the variables that it assigns, its caller sees only `results` change."""
        with self._block() as (body, assigned):
            yield
        for each in results:
            each.value = assigned[each]
        self.add(Region(name, summary, body, tuple(each.value for each in results), index))

    def pipeline(
        self,
        rings: Iterable[Variable],
        producer: tuple[str, Callable[[], None]],
        consumer: tuple[str, Callable[[Value], None]],
        consumers: int,
        registers: Value,
        running: Value | None = None,
    ) -> None:
        """Each role has a summary and a function that builds it. A consumer is given its number."""
        index = Variable("CONSUMER", Type(I32), is_constexpr=True).value
        with self._block() as (roles, _):
            with self.region("producer", producer[0]):
                producer[1]()
            with self.region("consumer", consumer[0], index=index):
                consumer[1](index)
        self.add(Pipeline(tuple(each.value for each in rings), roles, consumers, registers, running))


def _merged(assigned: dict[Variable, Definition]) -> tuple[Definition, ...]:
    """What these variables hold after a branch."""
    return tuple(each.define(last.type) for each, last in assigned.items())
