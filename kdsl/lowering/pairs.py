"""Loads and stores of even and odd elements, made as one access to a tile that is twice as wide."""

import itertools
from collections.abc import Iterable

from kdsl.ir import ops
from kdsl.ir.statements import If, Statement, Store
from kdsl.ir.values import ZERO, Type, Value
from kdsl.lowering import memory, stores
from kdsl.lowering.parameters import INT, constant, pointer, stride
from kdsl.lowering.scope import Rule, Scope
from kdsl.schedules.nest.alignment import common_multiple, row_strides
from kdsl.schedules.nest.pairs import Pair, find_pairs
from kdsl.schedules.tma import stride_of
from kdsl.semantics import build, expr
from kdsl.semantics.expr import Expr, Index, Load
from kdsl.semantics.formula import equal
from kdsl.semantics.kernel import Equation


def lower_paired(pairs: list[Pair], otherwise: Rule, scope: Scope, node: Expr) -> Value:
    pair = next((each for each in pairs if node in (each.even, each.odd)), None)
    if pair is None or not isinstance(node, Load):
        return otherwise(scope, node)
    name, shape = node.tensor.name, scope.shape(node.reach)
    pointers, mask = _access(scope, pair, node.reach)  # unless they pair up, another program may be writing there
    both = ops.named(f"{name}_pairs", memory.load_from(scope, pair.even, pointers, mask & scope(pair.condition)))
    split = ops.call(Type(), "tl.split", ops.call(Type(), "tl.reshape", both, (*shape, 2)))
    halves = ops.results(split, [(f"{name}_{each}", Type(both.type.dtype, shape)) for each in ("even", "odd")])
    value = ops.choose(scope(pair.condition), halves[node is pair.odd], memory.load(scope, node))
    return ops.named(memory.name_of(scope, node), value, scope.comment(node))


def paired_stores(scope: Scope, equations: tuple[Equation, ...]) -> list[Statement]:
    """The stores of these equations, in pairs where they can be."""
    domains: dict[object, dict[Load, Equation]] = {}
    for each in (each for each in equations if not each.accumulates):
        domains.setdefault((frozenset(each.indices), each.predicate), {})[each.destination] = each
    together: list[Statement] = []
    unless: dict[Equation, Expr] = dict.fromkeys(equations, expr.FALSE)
    for domain in domains.values():
        for pair in find_pairs(domain, scope.launch.tiling, scope.plan.prover):
            even, odd = domain[pair.even], domain[pair.odd]
            if pair.even.reach == set(even.indices) and pair.index not in even.predicate.reach:
                together.append(stores.only_if(scope(pair.condition), _store(scope, pair, even, odd)))
                unless[even] = unless[odd] = pair.condition
    apart: list[Statement] = []
    for condition, group in itertools.groupby(equations, unless.__getitem__):
        if condition is not expr.TRUE:
            made = [stores.store(scope, each) for each in group]
            apart += made if condition is expr.FALSE else [If(scope(build.negate(condition)), made)]
    return [*apart, *together]


def _store(scope: Scope, pair: Pair, even: Equation, odd: Equation) -> Store:
    pointers, mask = _access(scope, pair, even.indices, even.predicate)
    halves = (scope.spanning(stores.rounded(scope, each), each.indices) for each in (even, odd))
    value = ops.call(Type(None, pointers.shape), "tl.interleave", *halves)
    return Store(pointers, value, mask, eviction=stores.eviction(scope, even), comment=stores.comment(even))


def _access(scope: Scope, pair: Pair, indices: Iterable[Index], predicate: Expr = expr.TRUE) -> tuple[Value, Value]:
    tensor, index, tiling = pair.even.tensor, pair.index, scope.launch.tiling
    row, row_mask = memory.access(scope, pair.row, set(indices) - {index}, predicate)
    lanes = ops.lanes(2 * scope.block(index), INT, tiling.dimensions[index], tiling.rank)
    start = scope.tile_starts[index]
    lanes = ops.named(f"{index.name}_pairs", lanes if start is ZERO else 2 * start + lanes)
    mask = ops.named(f"{index.name}_pairs_mask", lanes < 2 * scope(index.hi))
    if pair.is_own_dimension:
        pointers = _of_components(scope, pair, lanes, set(indices) - {index})
    else:
        pointers = row + (scope(pair.base) + lanes) * stride(tensor, len(tensor.shape) - 1)
    return ops.hinted(f"{tensor.name}_pair_ptrs", pointers), ops.hinted(f"{tensor.name}_pair_mask", row_mask & mask)


def _of_components(scope: Scope, pair: Pair, lanes: Value, rows: set[Index]) -> Value:
    """Where the last two dimensions are packed, Triton is shown that they make one row, and what it is aligned to."""
    tensor, name, along = pair.even.tensor, pair.even.tensor.name.upper(), len(pair.row.subscripts)
    numbers = Load(tensor, pair.even.subscripts[:-1])
    multiple = constant(f"{name}_PAIRS_ALIGN", common_multiple(row_strides(numbers, along)))
    start = pointer(tensor)
    if (offset := memory.row_offset(scope, numbers)) is not ZERO:
        start += ops.elementwise("kl.multiple_of", offset, multiple)
    is_packed = constant(
        f"{name}_IS_PACKED", equal(stride_of(tensor, along), 2) & equal(stride_of(tensor, along + 1), 1)
    )
    apart = lanes // 2 * stride(tensor, along) + lanes % 2 * stride(tensor, along + 1)
    return scope.spanning(start, rows) + ops.choose(is_packed, lanes, apart)
