"""What the analyses claim of random subscripts and domains, against enumeration at small sizes."""

import itertools
import os
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

from kdsl.diagnostics import SpecError
from kdsl.semantics import Case, Kernel, load_text
from kdsl.semantics.accesses import Access, write_of
from kdsl.semantics.aliasing import shared_indices
from kdsl.semantics.expr import ZERO, Expr
from kdsl.semantics.polynomial import polynomial
from kdsl.semantics.prover import Prover
from kdsl.semantics.workloads import size_fault
from tests.semantics.brute_force import Machine, OutOfRangeError, Point

# Raise this after any change to the prover, to aliasing or to extents.
EXAMPLES = int(os.environ.get("KDSL_TEST_EXAMPLES", "40"))
thorough = settings(
    max_examples=EXAMPLES, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
generators = st.integers(0, 2**32).map(random.Random)

SIGNATURE = "kernel f(x: f32[N], w: f32[M], cu: i32[4] splits 5, id: i32[6] unique, const c = 1)"
MEMORY = {
    "cu": {(0,): 0, (1,): 2, (2,): 2, (3,): 5},
    "id": {(at,): value for at, value in enumerate((3, -1, 0, 5, 2, 1))},
    "x": defaultdict(float),
}
SIZES = ("N", "M", "c", "1", "2", "3", "4", "N * M", "N + 1", "cdiv(N, 2)", "N // 2", "2 * M")
SHAPES = (
    "{a} + {b}", "{a} - {b}", "{a} + {s}", "{s} - {a}", "{a} * ({s})", "{a} * ({s}) + {b}", "{a} * ({s}) + {b}",
    "{a} // ({s})", "{a} % ({s})", "{a} // ({s})", "{a} % ({s})", "cdiv({a}, {s})", "minimum({a}, {b})",
    "maximum({a}, {s})", "abs({a})", "{a} * {b}", "{a} ** 2", "{a} >> 1", "{a} & 1", "{a} & {b}", "{a} ^ {b}",
    "{a} << 1 | {b}", "{a} if {b} < {s} else {b}", "{a} if c == 1 else {b}",
)  # fmt: skip


def integer(rng: random.Random, names: str, depth: int) -> str:
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(names) if names and rng.random() < 0.85 else f"({rng.choice(SIZES)})"
    a, b = (integer(rng, names, rng.randrange(depth)) for _ in range(2))
    return f"({rng.choice(SHAPES).format(a=a, b=b, s=rng.choice(SIZES))})"


def condition(rng: random.Random, names: str) -> str:
    a, b = integer(rng, names, 1), integer(rng, names, 1)
    if rng.random() < 0.25:
        return f"{a} % ({rng.choice(SIZES)}) {rng.choice(['==', '!='])} {rng.choice('001')}"
    single = f"{a} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {b}"
    if rng.random() < 0.7:
        return single
    return f"{rng.choice(['', 'not '])}({single} {rng.choice(['and', 'or'])} {condition(rng, names)})"


def domain(rng: random.Random) -> str:
    size = rng.choice(SIZES)
    inner = rng.choice(
        [f"j < {size}", f"j < {size}", "j <= i", f"j in i..{size}", f"j in i * ({size})..(i + 1) * ({size})"]
    )
    ranges = f"i in {rng.choice(['0', '0', '1', '-1', 'M'])}..{rng.choice(SIZES)}, {inner}"
    return ranges + (f" if {condition(rng, 'ij')}" if rng.random() < 0.5 else "")


def load(body: str, rank: int) -> Kernel | None:
    """Subscripts start from a run-time scalar where they are to escape the check of ranges."""
    try:
        return load_text(f"{SIGNATURE[:-1]}, base: i32 = 0) -> (y: f32[{', '.join(['99'] * rank)}]):\n{body}").kernels[
            0
        ]
    except SpecError:
        return None


def machines() -> Iterator[Machine]:
    for n, m, c in itertools.product((0, 1, 2, 3, 5), (0, 1, 2, 3), (-2, 0, 1, 2)):
        yield Machine({"N": n, "M": m, "c": c, "base": 0}, MEMORY)


def visits(machine: Machine, access: Access, parts: tuple[Expr, ...]) -> list[tuple[Point, tuple[int, ...]]]:
    """Each point with the values of `parts`, or nothing if the call would divide by 0 or break a promise."""
    try:
        points = machine.points(access.indices, access.guards, {})
        return [(point, tuple(machine.value(part, point) for part in parts)) for point in points]
    except (ZeroDivisionError, OutOfRangeError):
        return []


@thorough
@given(generators)
def test_what_is_proved_is_true(rng: random.Random) -> None:
    terms = [f"{integer(rng, 'ij', 2)} + base" for _ in range(4)] + [f"{rng.choice(SIZES)} + base", "base"]
    kernel = load(f"    for {domain(rng)}:\n        y[{', '.join(terms)}] += 1", len(terms))
    if kernel is None:
        return
    access = write_of(kernel.equations[0])
    prover = Prover().assuming(access.guards, access.indices)
    sums = [polynomial(subscript) for subscript in access.subscripts]
    proved = [
        (a, b, margin)
        for a, b in itertools.permutations(range(len(terms)), 2)
        for margin in (0, 1)
        if prover.nonnegative(sums[a] - sums[b] - margin)
    ]
    event(f"proved something: {bool(proved)}")
    for machine in machines():
        for point, values in visits(machine, access, access.subscripts):
            for a, b, margin in proved:
                assert values[a] - values[b] >= margin, (kernel.span.text, terms[a], terms[b], machine.values, point)


def scatter(rng: random.Random) -> tuple[str, list[str]]:
    if rng.random() < 0.2:
        ranges = rng.choice(["j in cu[i]..cu[i + 1]", "j < cu[i + 1] - cu[i]", "j in cu[i]..cu[i + 1] + 1", "j < 5"])
        position = rng.choice(["j", "cu[i] + j", "id[j]", "id[j] // 2", "cu[i + 1] - j", "j // 2"])
        return f"i < 3, {ranges}", [position, rng.choice(["0", "id[j] % 2", "j % 2"])]
    value, size = integer(rng, "ij", 1), rng.choice(SIZES)
    digits = [f"{value} // ({size})", f"{value} % ({size})"]
    return domain(rng), digits if rng.random() < 0.25 else [integer(rng, "ij", 2), integer(rng, "ij", rng.randrange(2))]


def _without_base(write: Access) -> Access:
    return replace(write, subscripts=tuple(each.children[1] if each.children else ZERO for each in write.subscripts))


@thorough
@given(generators)
def test_accesses_meet_only_as_claimed(rng: random.Random) -> None:
    first = scatter(rng)
    second = rng.choice([scatter(rng), (domain(rng), first[1]), (first[0], [f"{first[1][0]} + 1", first[1][1]])])
    body = "".join(
        f"    for {ranges}:\n        y[base + ({a}), base + ({b})] += 1\n" for ranges, (a, b) in (first, second)
    )
    if (kernel := load(body, 2)) is None:
        return
    writes = [_without_base(write_of(equation)) for equation in kernel.equations]
    for a, b in itertools.combinations_with_replacement(writes, 2):
        shared = shared_indices(a, b, Prover())
        event(f"shared: {shared and len(shared)}")
        for machine in machines() if shared != frozenset() else ():
            touched = defaultdict(list)
            for point, element in visits(machine, a, a.subscripts):
                touched[element].append(point)
            for point, element in visits(machine, b, b.subscripts):
                for other in touched[element]:
                    assert shared is not None, (body, machine.values, element)
                    assert all(point[index] == other[index] for index in shared), (body, machine.values, element)


@thorough
@given(generators)
def test_a_refused_call_goes_out_of_range(rng: random.Random) -> None:
    read = f"x[{integer(rng, 'ij', 2)}]"
    value = rng.choice([read, f"{read} if {condition(rng, 'ij')} else 0", f"sum(j < {rng.choice(SIZES)}: {read})"])
    text = f"    for {domain(rng)}:\n        y[0] += {value}"
    # With the subscript hidden behind a scalar, the same kernel has no requirements.
    checked, unchecked = load(text, 1), load(text.replace("x[", "x[base + "), 1)
    if unchecked is None:
        return
    for machine in machines():
        if checked is None or size_fault(checked, Case("", machine.values)) is not None:
            try:
                written = machine.run(unchecked)
            except (OutOfRangeError, ZeroDivisionError):
                event("refused")
                continue
            # A build is refused if every call with anything to do would fail.
            assert checked is None, (text, machine.values)
            assert not written["y"] or "sum" in value, (text, machine.values)


@thorough
@given(generators)
def test_a_linear_subscript_that_goes_out_of_range_is_refused(rng: random.Random) -> None:
    a, b, offset = (rng.choice(["1", "2", "-1", "M", "c", "0"]) for _ in range(3))
    text = f"    for i < {rng.choice(SIZES)}, j < {rng.choice(SIZES)}:\n        y[0] += x[{a} * i + {b} * j + {offset}]"
    if (kernel := load(text, 1)) is None:
        return
    for machine in machines():
        try:
            machine.run(kernel)
        except OutOfRangeError:
            assert size_fault(kernel, Case("", machine.values)) is not None, (text, machine.values)
