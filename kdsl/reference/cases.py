"""Small cases that cover a kernel's types, options and optional arguments."""

import itertools
import random
from collections.abc import Mapping
from dataclasses import replace

from kdsl.diagnostics import error
from kdsl.reference.sizes import mended_sizes, small_sizes
from kdsl.semantics import Case, Kernel
from kdsl.semantics.kernel import Value

_Setting = tuple[str, Value]
_CANDIDATES = 24


def small_cases(kernel: Kernel, count: int | None = None) -> list[Case]:
    """Small cases, the first with the defaults. Without a `count`, enough of them to cover every choice."""
    choices = choices_of(kernel) | dict.fromkeys(kernel.optional_names, (False, True))
    uncovered = {(name, value) for name, values in choices.items() for value in values}
    fewest = count if count is not None else 4 if len(uncovered) > 3 else 2
    rng = random.Random(kernel.name)
    pairs: set[tuple[_Setting, _Setting]] = set()
    cases: list[Case] = []
    while len(cases) < fewest or (count is None and uncovered):
        candidates = [_draw(choices, uncovered, rng) for _ in range(_CANDIDATES)]
        candidates += [_draw(choices, set(), rng) for _ in range(_CANDIDATES)]  # in case a `require` forbids those
        candidates.sort(key=lambda c: (-len(uncovered.intersection(c)), -len({*itertools.combinations(c, 2)} - pairs)))
        if not cases:
            candidates.insert(0, tuple((name, values[0]) for name, values in choices.items()))
        if len(cases) >= fewest:
            candidates = [each for each in candidates if uncovered.intersection(each)]
        made = ((each, _case(kernel, dict(each), len(cases))) for each in dict.fromkeys(candidates))
        settings, case = next((pair for pair in made if pair[1] is not None), ((), None))
        if case is None:
            break
        cases.append(case)
        uncovered.difference_update(settings)
        pairs.update(itertools.combinations(settings, 2))
    if not cases and fewest:
        raise error(f"found no small sizes that '{kernel.name}' accepts", kernel.span, "give it a workload")
    return cases


def changed(kernel: Kernel, case: Case, values: Mapping[str, Value]) -> Case | None:
    """The case with these values, and its other sizes adjusted to suit. None if the kernel accepts no such call."""
    case = replace(case, values={**case.values, **values})
    sizes = mended_sizes(kernel, case, values)
    return None if sizes is None else labelled(kernel, replace(case, values={**case.values, **sizes}))


def labelled(kernel: Kernel, case: Case) -> Case:
    words = [f"{name}={str(v).lower() if isinstance(v, bool) else v}" for name, v in case.values.items()]
    words += [f"+{name}" for name in kernel.optional_names if name in case.given]
    words += [f"{name}.mT" for name in case.orders]
    return replace(case, label=" ".join(words))


def choices_of(kernel: Kernel) -> dict[str, tuple[Value, ...]]:
    """The values of each type variable and option, the default first."""
    choices: dict[str, tuple[Value, ...]] = {each.name: each.choices for each in kernel.type_variables}
    for option in kernel.options:
        others = option.choices or ((False, True) if isinstance(option.default, bool) else ())
        choices[option.name] = tuple(dict.fromkeys((option.default, *others)))
    return choices


def _draw(choices: dict[str, tuple[Value, ...]], preferred: set[_Setting], rng: random.Random) -> tuple[_Setting, ...]:
    return tuple(
        (name, rng.choice([value for value in values if (name, value) in preferred] or values))
        for name, values in choices.items()
    )


def _case(kernel: Kernel, settings: dict[str, Value], number: int) -> Case | None:
    given = [name for name in kernel.optional_names if settings.pop(name)]
    sizes = small_sizes(kernel, Case("", settings, frozenset(given)), number)
    if sizes is None:
        return None
    case = labelled(kernel, Case("", {**settings, **sizes}, frozenset(given)))
    return replace(case, label=f"small {case.label}".strip())
