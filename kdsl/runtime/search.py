"""The estimate's search over a variant's knobs, as one Python function with a loop for each knob that has alternatives.

Whatever an inner loop does not change is worked out outside it, and a condition is tested as soon as its knobs are set.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from kdsl.runtime.description import Knob, Value, Variant
from kdsl.runtime.formula import NOMINAL, Values, parse
from kdsl.runtime.transcription import Code, Transcriber

Rated = tuple[float, dict[str, Value]]  # microseconds, and a configuration


def rated_candidates(variant: Variant, values: Values) -> list[Rated]:
    """The legal configurations in which each knob has its default or an alternative, with their estimates.

    Groups of knobs take turns. Meanwhile those of earlier groups keep their best values, and later ones their defaults.
    """
    search, groups = _compiled(variant, frozenset(variant.term_formulas.keys() & values.keys()))
    found: list[Rated] = []
    settled: dict[str, tuple[Value]] = {}
    for group, names in groups.items():
        found += [each for each in search(values, group, settled) if each not in found]
        if found and len(groups) > 1:
            best = min(found, key=lambda each: each[0])[1]
            settled |= {name: (best[name],) for name in names}
    return found


def nearest(knob: Knob, wanted: Any) -> Value:
    if isinstance(wanted, str):
        return wanted if wanted in knob.values else knob.values[0]
    return min(knob.values, key=lambda value: abs(math.log(int(value) / wanted)))


@functools.lru_cache(maxsize=1024)
def _compiled(variant: Variant, shadowed: frozenset[str]) -> tuple[Callable[..., list[Rated]], dict[str, list[str]]]:
    groups: dict[str, list[str]] = {}
    for knob in variant.knobs:
        if knob.alternatives:
            groups.setdefault(knob.group, []).append(knob.name)
    return _Search(variant, shadowed).write(), groups or {"": []}


class _Search(Transcriber):
    """A value that is hoisted may be in a branch that is not taken. So if it fails, its name is just left unbound."""

    def __init__(self, variant: Variant, shadowed: frozenset[str]) -> None:
        super().__init__()
        self._variant = variant
        self._terms = {name: text for name, text in variant.term_formulas.items() if name not in shadowed}
        self._variables: dict[str, Code] = {}
        self._locals: dict[str, Code] = {}  # by the text that they hold
        self._bodies: list[list[str]] = [[]]  # of the function, then of each loop within the one before

    def write(self) -> Callable[..., list[Rated]]:
        variant = self._variant
        self._require(variant.applies)
        loops = [header for knob in variant.knobs for header in self._set(knob)]
        for condition in variant.legal:
            self._require(condition)
        estimate = self.operand(self.transcribe(parse(variant.estimate)), len(loops))
        knobs = "".join(f", {knob.name!r}: {self._variables[knob.variable].text}" for knob in variant.knobs)
        self._bodies[-1] += [
            f"try: estimate = float({estimate.text})",
            "except (ArithmeticError, ValueError, NameError): estimate = float('inf')",
            f"try: found.append((estimate, {{'variant': {variant.name!r}{knobs}}}))",
            "except NameError: pass",
        ]
        lines = ["found = []"]
        for depth, (body, header) in enumerate(zip(self._bodies, [*loops, None], strict=True)):
            lines += ["    " * depth + line for line in (*body, *(header or ()))]
        return self.define("values, group, settled", [*lines, "return found"])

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

    def _set(self, knob: Knob) -> list[list[str]]:
        """The head of its loop, if it needs one."""
        rounder = self.constant(functools.lru_cache(256)(functools.partial(nearest, knob))).text
        wanted = (self.transcribe(parse(each)) for each in (knob.default, *knob.alternatives))
        choices = [self._local(Code(f"{rounder}({each.text})", depth=each.depth)) for each in wanted]
        if not knob.alternatives:
            self._variables[knob.variable] = choices[0]
            return []
        self._variables[knob.variable] = own = Code(self.new_name(), depth=len(self._bodies))
        self._bodies.append([])
        distinct, waiting = ", ".join(f"{each.text}: 0" for each in choices), f"({choices[0].text},)"
        return [[
            f"try: choices = {{{distinct}}} if group == {knob.group!r} else settled.get({knob.name!r}, {waiting})",
            "except NameError: choices = ()",
            f"for {own.text} in choices:",
        ]]  # fmt: skip

    def _require(self, condition: str) -> None:
        code = self.transcribe(parse(condition))
        leave = "continue" if code.depth else "return found"
        self._bodies[code.depth] += [
            "try:",
            f"    if not {code.text}: {leave}",
            f"except (ArithmeticError, NameError): {leave}",
        ]
