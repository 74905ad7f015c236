"""A variant's digest, by which tuned tables and the store know the code that was measured.

It covers the Triton that the launches reach and what they pass to it. It does not cover names, comments, or the
knobs' ranges and defaults, so a wider space keeps its measurements.
"""

import functools
import hashlib
import re
from typing import Any

from kdsl.package.linker import Source, reached
from kdsl.package.printing import Call


def variant_digest(variant: Call, source: Source) -> str:
    """Of a variant's description, and the module that has its functions."""
    fields: dict[str, Any] = {"checks": [], "scratch": [], "terms": [], **variant.keywords}
    launches, terms = fields["checks"] + fields["launches"], dict(fields["terms"])
    scratch = {each.args[0]: f"#{number}" for number, each in enumerate(fields["scratch"])}

    @functools.cache
    def word(name: str) -> str:
        return short_digest(formula(terms[name])) if name in terms else scratch.get(name, name)

    @functools.cache
    def formula(text: str) -> str:
        return " ".join(map(word, re.findall(r"[\w.]+|\S", text)))

    def normal(value: object) -> object:
        if isinstance(value, Call):
            return [(key, normal(each)) for key, each in value.arguments]
        if isinstance(value, tuple | list):
            return list(map(normal, value))
        return formula(value) if isinstance(value, str) else value

    roots = [source.definitions[launch.args[0]] for launch in launches]
    numbers = {each: number for number, each in enumerate(reached(roots))}
    code = [(each.linked.text, [numbers[callee] for callee in each.linked.callees]) for each in numbers]
    passed = [(numbers[root], normal(Call("", (), each.keywords))) for root, each in zip(roots, launches, strict=True)]
    return short_digest(ascii((code, passed, normal(fields["scratch"]))))


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
