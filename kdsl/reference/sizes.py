"""Searches for small, awkward sizes that a kernel accepts."""

import itertools
import math
import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from kdsl.semantics import Case, Kernel, build, static
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.expr import ONE, ZERO, Const, Expr, Op, Option, Size, conjuncts, walk
from kdsl.semantics.kernel import Value, expressions_of
from kdsl.semantics.workloads import size_fault

# A kernel with many sizes needs the even ones too, or their product would not be small.
_SMALL = (3, 5, 7, 11, 2, 9, 13, 4, 6, 15, 17, 8, 10)
_PAST_A_TILE = (37, 19, 21)
_ATTEMPTS, _REPAIRS = 4, 24
# Sizes rank by how far their dimension is from the last. These two kinds rank above all others.
_SEGMENT_COUNT, _FACTOR = 3, 4


def small_sizes(kernel: Kernel, case: Case, number: int) -> dict[str, int] | None:
    """Sizes to go with the case's types and options. Each `number` gives others, and odd ones give wider rows."""
    rng = random.Random(f"{kernel.name} {number}")
    wide = number % 2 == 1
    search = _Search(kernel, case, wide)
    for attempt in range(_ATTEMPTS):
        if (sizes := search.repair(_first_guess(kernel, wide, rng), rng if attempt else None)) is not None:
            return {name: sizes[name] for name in kernel.sizes}
    return None


def mended_sizes(kernel: Kernel, case: Case, kept: Collection[str]) -> dict[str, int] | None:
    """The case's sizes, with those that are not `kept` changed as little as it takes for the kernel to accept them."""
    return _Search(kernel, case, False, kept).repair({name: int(case.values[name]) for name in kernel.sizes}, None)


def _first_guess(kernel: Kernel, wide: bool, rng: random.Random) -> dict[str, int]:
    """Starting sizes. The least values go to those that multiply the number of rows."""
    depth = dict.fromkeys(kernel.sizes, 0)
    for tensor in kernel.tensors:
        for position, size in enumerate(tensor.shape):
            names = _sizes_in(size)
            is_product = isinstance(size, Op) and size.op == "*" and len(names) > 1
            from_last = min(2, len(tensor.shape) - 1 - position)
            rank = _FACTOR if is_product else _SEGMENT_COUNT if tensor.splits else from_last
            for name in names:
                depth[name] = max(depth[name], rank)
    for tensor in kernel.inputs:
        depth |= dict.fromkeys(_sizes_in(tensor.splits or ZERO), 0)
    names = sorted(kernel.sizes, key=lambda name: (-depth[name], rng.random()))
    # Of two segments one is made empty, which would leave nothing ragged.
    least = 3 if max(depth.values(), default=0) == _SEGMENT_COUNT else 2
    pool = [value for value in _SMALL if value >= least]
    values = sorted(itertools.islice(itertools.chain(pool, itertools.count(23, 2)), len(names)))
    if len(names) <= 3 and names:
        values[-1] = rng.choice(_PAST_A_TILE if wide else (7, 9, 11, 13))
    return dict(zip(names, values, strict=True))


def _sizes_in(node: Expr) -> list[str]:
    return [each.name for each in walk(node) if isinstance(each, Size)]


def _conditions(kernel: Kernel, case: Case, wide: bool) -> tuple[list[Expr], list[Expr]]:
    """What must hold, and what makes for a better test."""
    needs = [part for requirement in kernel.requirements for part in conjuncts(requirement.condition)]
    exact: list[Expr] = []  # these go first, since the others have no value until they hold
    wishes: list[Expr] = []
    for tensor in kernel.tensors:
        if tensor.optional and tensor.name not in case.given:
            continue
        absent = build.negate(tensor.condition)
        for size in tensor.shape:
            exact += [build.op("or", absent, each) for each in _exactness(size)]
            needs.append(build.op("or", absent, build.op(">=", size, ZERO)))
            wishes.append(build.op(">=", size, ONE))
        for node in walk(*tensor.shape):
            if isinstance(node, Op) and (node.op == "exact_div" or (wide and node.op in ("cdiv", "//"))):
                wishes.append(build.op(">", node, ONE))
        if tensor.drawn_from is not None:
            low, high = tensor.drawn_from
            needs.append(build.op("<", low, high))
            if tensor.unique:
                count = build.product(tensor.shape)
                enough = build.op("<=", count, build.op("-", high, low))
                needs.append(build.op("or", build.op("<", low, ZERO), enough))
                wishes.append(build.op("<=", count, high))
        elif tensor.unique:  # it scatters, so whatever it addresses had better have room
            targets = (each for each in kernel.tensors if each.role != "input" and each.shape)
            wishes += [build.op("<=", build.product(tensor.shape), each.shape[0]) for each in targets]
    for node in walk(*expressions_of(kernel.equations)):  # as in h // (H // G), which means nothing otherwise
        if isinstance(node, Op) and node.op == "//" and all(isinstance(each, Size) for each in node.args):
            wishes.append(build.op("==", build.op("%", *node.args), ZERO))
    return exact + needs, wishes


def _exactness(node: Expr) -> Iterator[Expr]:
    """A condition for each division to be exact, inner ones first, since a change of size mends only one."""
    for child, guards in guarded_children(node):
        skipped = build.negate(build.all_of(guards))
        yield from (build.op("or", skipped, each) for each in _exactness(child))
    if isinstance(node, Op) and node.op == "exact_div":
        yield build.op("==", build.op("%", *node.args), ZERO)


class _Search:
    """Changes one size at a time, to mend the first condition that fails."""

    def __init__(self, kernel: Kernel, case: Case, wide: bool, kept: Collection[str] = ()) -> None:
        self._kernel, self._case, self._kept = kernel, case, kept
        self._needs, self._wishes = (list(dict.fromkeys(each)) for each in _conditions(kernel, case, wide))

    def repair(self, sizes: dict[str, int], rng: random.Random | None) -> dict[str, int] | None:
        for _ in range(_REPAIRS):
            if not (broken := self._failing(self._needs, sizes)):
                break
            moves = sorted(self._moves(broken[0], sizes), key=lambda move: self._badness(move, sizes))
            if not moves:
                return None
            sizes = moves[0] if rng is None else rng.choice(moves[:8])
        for wish in self._failing(self._wishes, sizes):
            start = sizes
            sizes = min([start, *self._moves(wish, start)], key=lambda move: self._badness(move, start))
        case = replace(self._case, values={**self._case.values, **sizes})
        return None if self._failing(self._needs, sizes) or size_fault(self._kernel, case) is not None else sizes

    def _failing(self, conditions: list[Expr], sizes: Mapping[str, int]) -> list[Expr]:
        values = {**self._case.values, **sizes}
        return [each for each in conditions if not self._holds(each, values)]

    def _holds(self, condition: Expr, values: Mapping[str, Value]) -> bool:
        return bool(static.evaluate_or(False, condition, values, self._case.given))

    def _moves(self, condition: Expr, sizes: dict[str, int]) -> Iterator[dict[str, int]]:
        """The changes to one size that make the condition hold."""
        values = {**self._case.values, **sizes}
        leaves = (n for n in walk(condition, *self._needs) if isinstance(n, Const | Option | Size) and n.is_integer)
        units = {abs(static.evaluate(leaf, values)) for leaf in leaves}
        bases = units | {a * b for a in units for b in units} | self._common_multiples(values)
        candidates = {*range(1, 24), *(base * times + extra for base in bases for times in (1, 2) for extra in (0, 1))}
        for name in (each for each in _sizes_in(condition) if each not in self._kept):
            fitting = (value for value in sorted(candidates - {0}) if self._holds(condition, {**values, name: value}))
            yield from ({**sizes, name: value} for value in itertools.islice(fitting, 16))

    def _common_multiples(self, values: Mapping[str, Value]) -> set[int]:
        """For each size, a value that everything it must be a multiple of divides."""
        multiples: dict[str, int] = {}
        for node in walk(*self._needs):
            if isinstance(node, Op) and node.op == "%" and node.is_integer:
                quotients = (n for n in walk(node.args[0]) if isinstance(n, Op) and n.op in ("exact_div", "//"))
                divisor = build.product((node.args[1], *(each.args[1] for each in quotients)))
                if self._holds(build.op(">", divisor, ZERO), values):
                    for name in _sizes_in(node.args[0]):
                        multiples[name] = math.lcm(multiples.get(name, 1), static.evaluate(divisor, values))
        return set(multiples.values())

    def _badness(self, sizes: dict[str, int], start: dict[str, int]) -> tuple[int, ...]:
        changed = [value for name, value in sizes.items() if value != start[name]]
        return (
            len(self._failing(self._needs, sizes)),
            len(self._failing(self._wishes, sizes)),
            -len(set(sizes.values()) - {1}),
            sum(value * (1 if value % 2 else 2) for value in changed),
        )
