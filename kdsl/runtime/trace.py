"""Records what the runtime works out from a call's sizes, as straight-line Python that serves other sizes too.

The usual code runs on symbols in place of integers. Each operation adds a line, and each branch a guard.
"""

from __future__ import annotations

import functools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from kdsl.runtime.formula import NOMINAL, Values, parse
from kdsl.runtime.transcription import Code, Transcriber, tuple_text

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NAME = re.compile(r"\bt\d+\b(?!')")
_LONGEST_INLINED = 200  # characters
_UNDEFINED = (ArithmeticError, ValueError)


def _operation(symbol: str, function: Callable[[Any, Any], Any], neutral: int | None = None) -> tuple[Any, Any]:
    """The method for a symbol on the left, and the one for a symbol on the right."""

    def method(self: Symbol, other: Any, is_reflected: bool = False) -> Any:
        if type(other) is int and other == neutral:
            return self
        return self.trace.apply(f"{{}} {symbol} {{}}", function, *((other, self) if is_reflected else (self, other)))

    return method, functools.partialmethod(method, is_reflected=True)


class Symbol:
    """A value that follows from the sizes. `value` is what it is in the call that is being traced."""

    def __init__(self, trace: Trace, code: Code, value: Any) -> None:
        self.trace, self.code, self.value = trace, code, value
        self.equates: tuple[Any, Any] | None = None  # the sides of the equation that it tests

    __add__, __radd__ = _operation("+", operator.add, neutral=0)
    __sub__, __rsub__ = _operation("-", operator.sub)
    __mul__, __rmul__ = _operation("*", operator.mul, neutral=1)
    __floordiv__, __rfloordiv__ = _operation("//", operator.floordiv)
    __mod__, __rmod__ = _operation("%", operator.mod)
    __rshift__, __rrshift__ = _operation(">>", operator.rshift)
    __lt__, __gt__ = _operation("<", operator.lt)
    __le__, __ge__ = _operation("<=", operator.le)

    def __neg__(self) -> Any:
        return self.trace.apply("-{}", operator.neg, self)

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Symbol) and other.code == self.code:
            return True
        test = self.trace.apply("{} == {}", operator.eq, self, other)
        if isinstance(test, Symbol):
            test.equates = self, other
        return test

    def __bool__(self) -> bool:
        if type(self.value) is not bool:
            return not self.trace.apply("not {}", operator.not_, self)
        if not self.code.is_constant:
            self.trace.guard(f"({self.code.text})" if self.value else f"(not {self.code.text})")
            self.code = self.trace.constant(self.value)
            if self.value and self.equates:
                self.trace.merge(*self.equates)
        return self.value

    def __index__(self) -> int:
        """Whatever needs the number itself makes the trace hold for that number alone."""
        bool(self == self.value)
        return int(self.value)

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, style: str) -> str:
        return format(self.value, style)

    def __repr__(self) -> str:
        return repr(self.value)


class Trace(Transcriber):
    def __init__(self) -> None:
        super().__init__()
        self.globals |= {"partial": functools.partial, "fails": _fails, "throw": _throw}
        self._inputs: list[str] = []  # the lines that come first
        self._lines: list[tuple[str | None, str]] = []  # a name and its value, or a guard
        self._symbols: dict[str, Symbol] = {}  # by their text
        self._examples: dict[str, Any] = {}  # by name, in the order of their making
        self._values: Values = {}

    def inputs(self, source: str, numbers: Sequence[int], may_vary: Sequence[bool]) -> tuple[Any, ...]:
        """For a tuple that the function takes from its parameter, `views`. It holds only if the rest stay the same."""
        if not any(may_vary):
            self._inputs.append(f"if {source} != {tuple(numbers)}: return")
            return tuple(numbers)
        names = [self.new_name() for _ in numbers]
        self._examples.update(zip(names, numbers, strict=True))
        self._inputs.append(f"[{', '.join(names)}] = {source}")
        described = list(zip(names, numbers, may_vary, strict=True))
        self._inputs += [f"if {name} != {number}: return" for name, number, varies in described if not varies]
        return tuple(Symbol(self, Code(name), number) if varies else number for name, number, varies in described)

    def apply(self, pattern: str, function: Callable[..., Any], *operands: Any) -> Any:
        value, codes = function(*map(example, operands)), list(map(self._code, operands))
        if all(each.is_constant for each in codes):
            return value
        return self._symbol(Code(f"({pattern.format(*(each.text for each in codes))})"), value)

    def evaluate(self, formula: str, values: Values) -> Any:
        """A whole formula is one line, so its branches need no guards."""
        outer, self._values = self._values, values
        try:
            code = self.transcribe(parse(formula))
        finally:
            self._values = outer
        if code.is_constant:
            return code.value
        if isinstance(own := values.get(formula), Symbol):
            return own
        try:
            return self._symbol(code, eval(code.text, self.globals, self._examples))
        except _UNDEFINED:  # which the caller may go on from
            self.guard(f"fails(lambda: {code.text})")
            raise

    def variable(self, name: str) -> Code:
        try:
            return self._code(self._values[name])
        except (KeyError, *_UNDEFINED) as failure:  # it may be in a branch that is not taken
            return Code(f"throw({self.constant(failure).text})")

    def may_round(self) -> Code:
        return self.constant(NOMINAL in self._values)

    def guard(self, condition: str) -> None:
        self._lines.append((None, condition))

    def merge(self, *equal: Any) -> None:
        """From here on one code stands for both, so what follows from them is worked out once."""
        order = list(self._examples)
        first = min(map(self._code, equal), key=lambda code: -1 if code.is_constant else order.index(code.text))
        for each in equal:
            if isinstance(each, Symbol) and type(each.value) is type(example(equal[0])) is type(example(equal[1])):
                each.code = first

    def assume_guards(self) -> None:
        """Leaves out the guards so far, for a function that is called only where they are known to hold."""
        self._lines = [line for line in self._lines if line[0] is not None]

    def function(self, result: Any) -> Callable[[Any], Any]:
        """It gives the result for other sizes, or None where a guard fails or a formula has no value."""
        returned = self._source(result)
        uses, lines = Counter(_NAME.findall(returned)), []
        for name, text in reversed(self._lines):
            if name is None or uses[name]:
                uses.update(_NAME.findall(text) * (2 if "lambda" in text else 1))
                lines.append((name, text))
        inlined: dict[str, str] = {}

        def written(text: str) -> str:
            return _NAME.sub(lambda found: inlined.get(found[0], found[0]), text)

        body = list(self._inputs)
        for name, text in ((name, written(text)) for name, text in reversed(lines)):
            if name is not None and uses[name] == 1 and len(text) < _LONGEST_INLINED:
                inlined[name] = text
            else:
                body.append(f"if not {text}: return" if name is None else f"{name} = {text}")
        body.append(f"return {written(returned)}")
        return self.define("views", ["try:", *(f"    {line}" for line in body), "except Exception: return"])

    def _code(self, value: Any) -> Code:
        return value.code if isinstance(value, Symbol) else self.constant(value)

    def _symbol(self, code: Code, value: Any) -> Symbol:
        if code.text not in self._symbols:
            self._lines.append((name := self.new_name(), code.text))
            self._examples[name] = value
            self._symbols[code.text] = Symbol(self, Code(name, code.kind), value)
        return self._symbols[code.text]

    def _source(self, value: Any) -> str:
        if isinstance(value, Symbol) or not _has_symbols(value):
            return self._code(value).text
        if isinstance(value, dict):
            fixed = self.constant({key: each for key, each in value.items() if not _has_symbols(each)})
            items = (f"{key!r}: {self._source(each)}" for key, each in value.items() if key not in fixed.value)
            return f"({fixed.text} | {{{', '.join(items)}}})"
        if isinstance(value, functools.partial):
            keywords = [f"{name}={self._source(each)}" for name, each in value.keywords.items()]
            return f"partial({', '.join([*map(self._source, (value.func, *value.args)), *keywords])})"
        return tuple_text(map(self._source, value))


def opaque(function: _Function) -> _Function:
    """A trace records a call to it, rather than its branches."""

    @functools.wraps(function)
    def wrapper(argument: Any) -> Any:
        if not isinstance(argument, Symbol):
            return function(argument)
        argument.trace.globals[function.__name__] = function
        return argument.trace.apply(f"{function.__name__}({{}})", function, argument)

    return cast(_Function, wrapper)


def is_among(numbers: Sequence[Any], known: frozenset[tuple[int, ...]]) -> bool:
    """With one guard, where hashing would tie a trace to each number."""
    symbol = next(_symbols_in(tuple(numbers)), None)
    if symbol is None or not known:
        return bool(known) and tuple(numbers) in known
    pattern = f"({'{}, ' * len(numbers)}) in {symbol.trace.constant(known).text}"
    return bool(symbol.trace.apply(pattern, lambda *examples: examples in known, *numbers))


def example(value: Any) -> Any:
    return value.value if isinstance(value, Symbol) else value


def varying(value: Any) -> tuple[Symbol, ...]:
    """The distinct symbols in nested tuples and dictionaries. Where these are equal, so is all of it."""
    return tuple({each.code.text: each for each in _symbols_in(value) if not each.code.is_constant}.values())


def _has_symbols(value: Any) -> bool:
    return next(_symbols_in(value), None) is not None


def _symbols_in(value: Any) -> Iterator[Symbol]:
    if isinstance(value, Symbol):
        yield value
    elif isinstance(value, dict | functools.partial | tuple):
        parts = value if isinstance(value, tuple) else value.values() if isinstance(value, dict) else value.args
        for part in parts:
            yield from _symbols_in(part)


def _fails(compute: Callable[[], Any]) -> bool:
    try:
        compute()
    except _UNDEFINED:
        return True
    return False


def _throw(failure: Exception) -> None:
    raise failure.with_traceback(None)
