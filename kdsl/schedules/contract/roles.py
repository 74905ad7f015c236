"""The roles of a GEMM launch's indices: rows, columns, and the batch, of which a program takes one point."""

from collections.abc import Sequence
from dataclasses import dataclass

from kdsl.schedules.contract.matmul import Matmul, matmuls_in
from kdsl.schedules.nest.fusion import outermost_reducers
from kdsl.schedules.plan import Missed
from kdsl.semantics.expr import Expr, Index, Load, Reduce, walk
from kdsl.semantics.kernel import Equation


@dataclass(frozen=True)
class Roles:
    batch: tuple[Index, ...]
    rows: tuple[Index, ...]
    columns: tuple[Index, ...]

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.batch + self.rows + self.columns

    def sides(self, matmul: Matmul) -> tuple[Expr, Expr] | None:
        """The matmul's operand for the rows and its operand for the columns, if it fits these roles."""
        if any(not index.reach.isdisjoint(self.rows + self.columns) for index in matmul.indices):
            return None
        for left, right in (matmul.factors, matmul.factors[::-1]):
            if left.axes.isdisjoint(self.columns) and right.axes.isdisjoint(self.rows):
                spans = not left.axes.isdisjoint(self.rows) and not right.axes.isdisjoint(self.columns)
                return (left, right) if spans else None
        return None


def blocks_of(node: Expr) -> list[Matmul]:
    """The matmuls that a sum computes anew at each of its points, as a sum over block-scaled matmuls does."""
    if not isinstance(node, Reduce) or isinstance(node, Matmul) or node.kind != "sum" or len(node.indices) > 1:
        return []
    inner = [each for each in outermost_reducers(node.body) if node.indices[0] in each.reach]
    found = [each for each in inner if isinstance(each, Matmul)]
    return found if all(each.has_rows_and_columns(node.indices) for each in found) else []


def main_matmul(node: Expr) -> Matmul | None:
    return node if isinstance(node, Matmul) else next(iter(blocks_of(node)), None)


def roles_of(equation: Equation, total: Reduce) -> Roles:
    """The roles for a matmul. Its columns are the side that is contiguous in the target, unless only that is ragged."""
    matmul = main_matmul(total)
    assert matmul is not None
    bounded = [*equation.indices, *total.indices, *(index for each in matmuls_in(total) for index in each.indices)]
    fixed = frozenset().union(*(index.reach - {index} for index in bounded), total.indices)
    left, right = (each - fixed for each in matmul.free)
    rows, columns = ([index for index in equation.indices if index in side] for side in (left - right, right - left))
    if not rows or not columns:
        raise Missed(total, "the range of one of its indices depends on its row or its column")
    last = [node for node in walk(*equation.subscripts[-1:]) if node in rows + columns]
    if _ragged(columns) or (not _ragged(rows) and last and last[-1] in rows):
        rows, columns = columns, rows
    rows = _ragged(rows)[:1] or rows
    batch = tuple(index for index in equation.indices if index not in rows + columns)
    if stray := _ragged([*batch, *columns]):
        raise Missed(total, f"only its rows may have a range that is not known on the host, but '{stray[0].name}' does")
    if len(rows[0].reach) > 2:
        raise Missed(total, f"the range of '{rows[0].name}' depends on more than one index")
    return Roles(batch, tuple(rows), tuple(columns))


def with_contiguous_axes(roles: Roles, accesses: Sequence[Load]) -> Roles:
    """An axis that memory runs along keeps only the indices that are neighbours there, and the rest join the batch."""

    def run_of(axis: tuple[Index, ...]) -> tuple[Index, ...]:
        along = [each.subscripts for each in accesses if each.subscripts[-1:] == axis[-1:] and each.axes >= {*axis}]
        runs = (axis[start:] for start in range(len(axis)))
        return next(run for run in runs if all(subscripts[-len(run) :] == run for subscripts in along))

    rows, columns = run_of(roles.rows), run_of(roles.columns)
    return Roles(tuple(index for index in roles.indices if index not in rows + columns), rows, columns)


def _ragged(indices: list[Index]) -> list[Index]:
    return [index for index in indices if not index.is_rectangular]
