"""Subscripts and ranges: their linear forms, their divisions, and the dimensions that they run along."""

from collections.abc import Iterable, Iterator

from kdsl.semantics import build, expr
from kdsl.semantics.accesses import guarded_children
from kdsl.semantics.dtypes import Element
from kdsl.semantics.expr import ZERO, Cast, Const, Expr, Index, Load, Op, Select, Tensor, loads_in, rewrite, walk
from kdsl.semantics.polynomial import Polynomial, polynomial, sort_key
from kdsl.semantics.prover import Prover


def expression_from(terms: Polynomial, widens: bool = True) -> Expr:
    """An integral polynomial as an expression. With `widens`, an atom that may be huge is taken to 64 bits first."""
    multiplied = {atom for monomial in terms.terms if len(monomial) > 1 for atom, _ in monomial if atom.is_static}
    alone = terms.atoms - multiplied if widens else set()
    added: list[Expr] = []
    taken: list[Expr] = []
    ordered = sorted(terms.terms.items(), key=lambda term: (not term[0], sorted(sort_key(atom) for atom, _ in term[0])))
    for monomial, factor in ordered:
        atoms = [atom for atom, power in sorted(monomial, key=lambda each: sort_key(each[0])) for _ in range(power)]
        widened = (Cast(Element.fixed("i64"), atom) if atom in alone and _may_be_huge(atom) else atom for atom in atoms)
        (added if factor > 0 else taken).append(build.product((Const(abs(int(factor))), *widened)))
    result = build.total(sorted(added, key=lambda each: not isinstance(each, Cast)))
    for each in taken:
        result = result - each
    return result


def expression_of(terms: Polynomial) -> Expr | None:
    """None if the polynomial has fractions."""
    return expression_from(terms, widens=False) if terms.is_integral else None


def _may_be_huge(atom: Expr) -> bool:
    """A caller may give the largest i32 for a window without limit, and moving it across a comparison could wrap."""
    is_data = isinstance(atom, expr.Scalar | expr.Option) or (isinstance(atom, Load) and atom.tensor.splits is None)
    return is_data and atom.types == expr.INT


def linear_in(node: Expr, index: Index) -> tuple[Polynomial, Polynomial] | None:
    """(a, b) such that the node is `a * index + b`, where neither uses the index."""
    terms = polynomial(node)
    if not terms.powers_of(index) <= {1} or any(index in atom.axes for atom in terms.atoms - {index}):
        return None
    return terms.split(index)


def parted(subscript: Expr, indices: Iterable[Index]) -> tuple[Expr, Expr] | None:
    """The subscript as a sum of two: what has none of these indices, and what has no other."""
    own, rest, wanted = Polynomial({}), Polynomial({}), frozenset(indices)
    for term in polynomial(subscript).summands():
        axes = frozenset().union(*(atom.axes for atom in term.atoms))
        if axes & wanted and axes - wanted:
            return None
        own, rest = (own + term, rest) if axes & wanted else (own, rest + term)
    first, second = expression_of(rest), expression_of(own)
    return None if first is None or second is None else (first, second)


def as_division(node: Expr) -> tuple[str, Expr, Expr] | None:
    """The operator, dividend and divisor of `//` or `%` by a static value, however it is spelt."""
    if isinstance(node, Op) and node.is_integer and node.op in ("//", "%", ">>", "&"):
        atom = next(iter(polynomial(node).atoms), node)
        if isinstance(atom, Op) and atom.op in ("//", "%") and atom.args[1].is_static:
            return atom.op, atom.args[0], atom.args[1]
    return None


def flattened(root: Expr, outer: Index, inner: Index, whole: Index) -> Expr:
    """The root with `whole` for `inner.hi * outer + inner`, in each subscript that has those two in no other way."""
    remainder = Polynomial.atom(whole) - polynomial(inner.hi) * Polynomial.atom(outer)
    changes: dict[Expr, Expr] = {}
    for subscript in {each for load in loads_in(root) for each in load.subscripts if {outer, inner} <= each.axes}:
        linear = linear_in(subscript, inner)
        if linear and (flat := expression_of(linear[0] * remainder + linear[1])) and outer not in flat.axes:
            changes[subscript] = flat
    return rewrite(root, changes.get)


def steps_by_one(subscript: Expr, index: Index) -> bool:
    """Whether the subscript has unit stride in the index, under some setting of the options."""
    if isinstance(subscript, Select) and subscript.condition.is_static:
        return steps_by_one(subscript.then, index) or steps_by_one(subscript.otherwise, index)
    expanded = polynomial(subscript)
    return expanded.powers_of(index) == {1} and expanded.split(index)[0] == Polynomial.constant(1)


def block_length(condition: Expr, index: Index) -> Expr | None:
    """The divisor, if the condition has the index only in one quotient, as `kept[i // 64, j // 64]` does."""
    match [node for node in walk(condition, skipping=condition.axes) if index in node.children]:
        case [Op("//", (dividend, length))] if dividend is index and not length.axes:
            return length
        case [Op(">>", (dividend, Const(int(bits))))] if dividend is index and 0 < bits < 31:
            return Const(1 << bits)
    return None


def exact_quotient(size: Expr, divisor: Expr) -> Expr | None:
    """The other factor, if the size is written as a multiple of the divisor."""
    is_multiple = isinstance(size, Op) and size.op == "*" and divisor in size.args
    return size.children[size.children[0] is divisor] if is_multiple else None


def count_blocks(length: Expr, run: Expr, loads: Iterable[Load], prover: Prover) -> tuple[Expr, bool]:
    """How many runs cover a length, and whether the last is whole, as a product or the shape of a load may show."""
    if (count := exact_quotient(length, run)) is not None:
        return count, True
    exact = Op("exact_div", (length, run))
    if any(exact in load.tensor.shape for load in loads if not load.tensor.optional):
        return exact, True
    # The host works it out even under options that skip the sum, where the run may be 0.
    is_defined = expr.TRUE if prover.less(ZERO, run) else build.op("!=", run, ZERO)
    return build.select(is_defined, build.op("cdiv", length, run), ZERO), False


def whole_dimension(index: Index, load: Load, tag: int = 0) -> Index:
    """An index of the same name, over all of the dimension that this one subscripts."""
    return Index(index.name, ZERO, load.tensor.shape[load.subscripts.index(index)], tag)


def inside_range(whole: Index, index: Index) -> list[Expr]:
    """The conditions under which `whole`, which starts at 0, is one of the values of `index`."""
    return [whole < index.hi, *([whole >= index.lo] if index.lo is not ZERO else [])]


def certain_loads(body: Expr) -> Iterator[Load]:
    """The loads that every point of the body makes, the outermost first."""
    made = [body]
    for node in made:
        if isinstance(node, Load):
            yield node
        if not isinstance(node, expr.Reduce | Index):
            made += dict.fromkeys(part for part, guards in guarded_children(node) if not guards and part not in made)


def load_along(body: Expr, index: Index) -> Load | None:
    """The outermost of them that has this index as a whole subscript."""
    return next((load for load in certain_loads(body) if index in load.subscripts), None)


def every_element(tensor: Tensor) -> tuple[Index, ...]:
    return tuple(Index(f"i{position}", ZERO, size) for position, size in enumerate(tensor.shape))


def is_dense(subscripts: tuple[Expr, ...], tensor: Tensor) -> bool:
    return len(set(subscripts)) == len(subscripts) and all(
        isinstance(index, Index) and index.lo is ZERO and index.hi is size
        for index, size in zip(subscripts, tensor.shape, strict=True)
    )
