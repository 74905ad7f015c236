"""The estimate's search over a variant's knobs, as one Python function with a loop for each knob that has alternatives.

Whatever an inner loop does not change is worked out outside it, and a condition is tested as soon as its knobs are set.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from kdsl.runtime.description import Knob, Value, Variant
from kdsl.runtime.formula import NOMINAL, Values, parse
from kdsl.runtime.transcription import Code, Transcriber

Rated = tuple[float, dict[str, Value]]  # microseconds, and a configuration


def rated_candidates(variant: Variant, values: Values) -> list[Rated]:
    """The legal configurations in which each knob has its default or an alternative, with their estimates.

    Groups of knobs take turns. Meanwhile those of earlier groups keep their best values, and later ones their defaults.
    """
    found: list[Rated] = []
    settled: dict[str, Value] = {}
    for search, names in _compiled(variant, frozenset(variant.term_formulas.keys() & values.keys())):
        rated, are_others_legal = search(values, settled)
        if are_others_legal:
            found += [each for each in rated if each not in found] if found else rated
        if rated:
            best = min(rated, key=operator.itemgetter(0))[1]
            settled |= {name: best[name] for name in names}
    return found


def nearest(knob: Knob, wanted: Any) -> Value:
    if isinstance(wanted, str):
        return wanted if wanted in knob.values else knob.values[0]
    return min(knob.values, key=lambda value: abs(math.log(int(value) / wanted)))


@functools.lru_cache(maxsize=1024)
def _compiled(variant: Variant, shadowed: frozenset[str]) -> list[tuple[Callable[..., Any], list[str]]]:
    """Each group's search, and the knobs that it settles."""
    groups: dict[str, list[str]] = {}
    for knob in variant.knobs:
        if knob.alternatives:
            groups.setdefault(knob.group, []).append(knob.name)
    return [(_Search(variant, shadowed).write(names), names) for names in groups.values() or [[]]]


class _Search(Transcriber):
    """A value that is hoisted may be in a branch that is not taken. So if it fails, its name is just left unbound."""

    def __init__(self, variant: Variant, shadowed: frozenset[str]) -> None:
        super().__init__()
        self._variant = variant
        self._terms = {name: text for name, text in variant.term_formulas.items() if name not in shadowed}
        self._variables: dict[str, Code] = {}
        self._locals: dict[str, Code] = {}  # by the text that they hold
        self._bodies: list[list[str]] = [[]]  # of the function, then of each loop within the one before

    def write(self, searched: list[str]) -> Callable[..., Any]:
        """It returns its candidates, and whether the conditions that none of their knobs affects all hold."""
        variant = self._variant
        self._require(variant.applies, "return [], False")
        loops = []
        for knob in variant.knobs:
            if knob.name in searched:
                loops.append(self._loop_over(knob))
            else:
                self._follow_default(knob)
        for condition in variant.legal:
            self._require(condition, "holds = False")
        estimate = self.operand(self.transcribe(parse(variant.estimate)), len(loops))
        knobs = "".join(f", {knob.name!r}: {self._variables[knob.variable].text}" for knob in variant.knobs)
        self._bodies[-1] += [
            f"try: estimate = float({estimate.text})",
            "except (ArithmeticError, ValueError, NameError): estimate = float('inf')",
            f"try: found.append((estimate, {{'variant': {variant.name!r}{knobs}}}))",
            "except NameError: pass",
        ]
        lines = ["found, holds = [], True"]
        for depth, (body, header) in enumerate(zip(self._bodies, [*loops, None], strict=True)):
            lines += ["    " * depth + line for line in (*body, *(header or ()))]
        return self.define("values, settled", [*lines, "return found, holds"])

    def variable(self, name: str) -> Code:
        if name not in self._variables:
            passed = Code(f"values[{name!r}]", float if name.startswith(("rate.", "fitted.")) else None)
            self._variables[name] = self._local(
                self.transcribe(parse(self._terms[name])) if name in self._terms else passed
            )
        return self._variables[name]

    def may_round(self) -> Code:
        return self._local(Code(f"({NOMINAL!r} in values)"))

    def operand(self, code: Code, depth: int) -> Code:
        return self._local(code) if code.depth < depth else code

    def _local(self, code: Code) -> Code:
        if code.is_constant or code.text.isidentifier():
            return code
        if code.text not in self._locals:
            name = self.new_name()
            self._bodies[code.depth] += [f"try: {name} = {code.text}", f"except Exception: {name} = None; del {name}"]
            self._locals[code.text] = Code(name, code.kind, code.depth)
        return self._locals[code.text]

    def _choices(self, knob: Knob, formulas: Sequence[str]) -> list[Code]:
        rounder = self.constant(functools.lru_cache(256)(functools.partial(nearest, knob))).text
        wanted = (self.transcribe(parse(each)) for each in formulas)
        return [self._local(Code(f"{rounder}({each.text})", depth=each.depth)) for each in wanted]

    def _follow_default(self, knob: Knob) -> None:
        (own,) = self._choices(knob, [knob.default])
        if knob.alternatives:  # another group's
            text = f"(settled[{knob.name!r}] if {knob.name!r} in settled else {own.text})"
            own = self._local(Code(text, depth=own.depth))
        self._variables[knob.variable] = own

    def _loop_over(self, knob: Knob) -> list[str]:
        distinct = ", ".join(f"{each.text}: 0" for each in self._choices(knob, (knob.default, *knob.alternatives)))
        self._variables[knob.variable] = own = Code(self.new_name(), depth=len(self._bodies))
        self._bodies.append([])
        return [f"try: choices = {{{distinct}}}", "except NameError: choices = ()", f"for {own.text} in choices:"]

    def _require(self, condition: str, outside_loops: str) -> None:
        code = self.transcribe(parse(condition))
        otherwise = "continue" if code.depth else outside_loops
        test = f"    if not {code.text}: {otherwise}"
        self._bodies[code.depth] += ["try:", test, f"except (ArithmeticError, NameError): {otherwise}"]
