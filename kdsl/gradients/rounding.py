"""An adjoint that enters a dot is rounded to the type that the forward's dot had, and so keeps the tensor cores."""

from kdsl.analysis.contraction import flatten_summand, is_matmul, summand_of, widest
from kdsl.analysis.operands import element_in_dot, is_zero, without_tf32
from kdsl.gradients.algebra import factors_of, is_scale, product, times
from kdsl.schedules.stream.factors import split_value
from kdsl.semantics.dtypes import TYPE_CLASSES, Element
from kdsl.semantics.expr import Cast, Expr, Index, Op, Reduce, Select

TF32 = Element("tf32", ("f32",))


def dot_type(node: Expr) -> Element | None:
    """The narrow type in which the forward's dot takes its operands. A mask that multiplies one does not count."""
    match node:
        case Reduce("attend", value=Expr() as value):
            features = value.axes - node.body.reach
            factors = flatten_summand(split_value(value, features).operand, features).factors
        case Reduce() if is_matmul(node):
            factors = summand_of(node).factors
        case _:
            return None
    operands = [each for each in factors if not (isinstance(each, Op) and each.op == "float")]
    if operands and all(without_tf32(each) is not each for each in operands):
        return TF32
    elements = set(map(element_in_dot, operands))
    narrow = (each for each in elements if each.choices != ("f32",) and set(each.choices) <= {*TYPE_CLASSES["float"]})
    return next(narrow, None) if len(elements) == 1 else None


def rounded_operands(body: Expr, indices: tuple[Index, ...], element: Element | None) -> Expr:
    """A matmul's term as a product of two operands of the type. A factor that both span goes with the computed one."""
    summand = flatten_summand(body, indices)
    sides = widest(each.axes.difference(indices) for each in summand.factors)
    if element is None or len(sides) != 2:
        return body
    own = [[each for each in summand.factors if not each.axes <= other.union(indices)] for other in sides[::-1]]
    computed = min(own, key=lambda side: len(side) == 1 and element_in_dot(side[0]) == element)
    computed += [each for each in summand.factors if each not in own[0] + own[1]]
    left, right = (rounded(product(side), element) for side in own)
    return summand.signed(product((times(left, right), *summand.scales)))


def rounded_adjoint(value: Expr, element: Element | None) -> Expr:
    """A dot's adjoint, as the one operand that the dots of both its factors' gradients share."""
    constant, factors = factors_of(value)
    own = [each for each in factors if not is_scale(each)]
    if element is None or not own:
        return value
    return product((rounded(product(own), element), *filter(is_scale, factors)), constant)


def rounded(value: Expr, element: Element) -> Expr:
    """Under an option, a value that has the type already stays as it was loaded."""
    if element == TF32:
        return Op("tf32", (without_tf32(value),))
    if element_in_dot(value) == element or is_zero(value):
        return value
    if isinstance(value, Select) and value.condition.is_static and element_in_dot(value.then) == element:
        return Select(value.condition, value.then, rounded(value.otherwise, element))
    return Cast(element, value)
