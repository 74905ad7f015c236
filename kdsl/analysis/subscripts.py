"""Integer arithmetic on subscripts."""

from kdsl.semantics import build
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.expr import ZERO, Const, Expr, Index, Load, Op, Reduce, Select, Tensor, loads_in, rewrite, walk
from kdsl.semantics.polynomial import Polynomial, polynomial, sort_key


def expression_of(terms: Polynomial) -> Expr | None:
    """None if it has fractions."""
    if not terms.is_integral:
        return None
    result: Expr = ZERO
    ordered = {
        tuple(sorted((atom for atom, power in monomial for _ in range(power)), key=sort_key)): int(factor)
        for monomial, factor in terms.terms.items()
    }
    for atoms, factor in sorted(ordered.items(), key=lambda term: (term[1] < 0, [*map(sort_key, term[0])])):
        result = build.op("+" if factor > 0 else "-", result, build.product((Const(abs(factor)), *atoms)))
    return result


def linear_in(node: Expr, index: Index) -> tuple[Polynomial, Polynomial] | None:
    """(a, b) such that the node is `a * index + b`, where neither uses the index."""
    terms = polynomial(node)
    if not terms.powers_of(index) <= {1} or any(index in atom.axes for atom in terms.atoms - {index}):
        return None
    return terms.split(index)


def replaced(root: Expr, changes: dict[Expr, Expr]) -> Expr:
    """With any nodes replaced, and constants folded."""

    def step(old: Expr, new: Expr) -> Expr:
        if old in changes or new is old:
            return changes.get(old, old)
        return build.op(new.op, *new.args) if isinstance(new, Op) and new.is_integer else new

    return rewrite(root, step)


def as_division(node: Expr) -> tuple[str, Expr, Expr] | None:
    """The operator, dividend and divisor of `//` or `%` by a static value, however it is spelt."""
    if isinstance(node, Op) and node.is_integer and node.op in ("//", "%", ">>", "&"):
        atom = next(iter(polynomial(node).atoms), node)
        if isinstance(atom, Op) and atom.op in ("//", "%") and atom.args[1].is_static:
            return atom.op, atom.args[0], atom.args[1]
    return None


def flattened(root: Expr, outer: Index, inner: Index, whole: Index) -> Expr:
    """With `whole` in place of `inner.hi * outer + inner`, in the subscripts that have those two in no other way."""
    loads = loads_in(root)
    subscripts = {each for load in loads for each in load.subscripts if {outer, inner} <= each.axes}
    changes = {each: flat for each in subscripts if (flat := _in_terms_of(each, outer, inner, whole))}
    return rewrite(root, changes.get)


def _in_terms_of(subscript: Expr, outer: Index, inner: Index, whole: Index) -> Expr | None:
    if (linear := linear_in(subscript, inner)) is None:
        return None
    slope, rest = linear
    flat = expression_of(slope * (Polynomial.atom(whole) - polynomial(inner.hi) * Polynomial.atom(outer)) + rest)
    return flat if flat is not None and outer not in flat.axes else None


def steps_by_one(subscript: Expr, index: Index) -> bool:
    """Under some setting of the options, at least."""
    if isinstance(subscript, Select) and subscript.condition.is_static:
        return steps_by_one(subscript.then, index) or steps_by_one(subscript.otherwise, index)
    expanded = polynomial(subscript)
    return expanded.powers_of(index) == {1} and expanded.split(index)[0] == Polynomial.constant(1)


def block_length(condition: Expr, index: Index) -> Expr | None:
    """If it sees the index only through one quotient, as `kept[i // 64, j // 64]` does, what that divides by."""
    match [node for node in walk(condition, skipping=condition.axes) if index in node.children]:
        case [Op("//", (dividend, length))] if dividend is index and not length.axes:
            return length
        case [Op(">>", (dividend, Const(int(bits))))] if dividend is index and 0 < bits < 31:
            return Const(1 << bits)
    return None


def inside_range(whole: Index, index: Index) -> list[Expr]:
    """The conditions under which `whole`, which starts at 0, is one of the values of `index`."""
    return [build.op("<", whole, index.hi), *([build.op(">=", whole, index.lo)] if index.lo is not ZERO else [])]


def load_along(body: Expr, index: Index) -> Load | None:
    """A load that every point of the body makes, with this index as a whole subscript."""
    pending, seen = [body], {body}
    while pending:
        node = pending.pop()
        if isinstance(node, Load) and index in node.subscripts:
            return node
        if not isinstance(node, Reduce | Index):
            certain = [child for child, needed in guarded_children(node) if not needed and child not in seen]
            seen.update(certain)
            pending += certain
    return None


def every_element(tensor: Tensor) -> tuple[Index, ...]:
    return tuple(Index(f"i{position}", ZERO, size) for position, size in enumerate(tensor.shape))


def is_dense(subscripts: tuple[Expr, ...], tensor: Tensor) -> bool:
    return len(set(subscripts)) == len(subscripts) and all(
        isinstance(index, Index) and index.lo is ZERO and index.hi is size
        for index, size in zip(subscripts, tensor.shape, strict=True)
    )
