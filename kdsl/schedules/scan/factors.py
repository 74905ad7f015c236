"""The factors of a chunk: the tiles that need neither the state nor the values, and so can be worked out ahead."""

from collections.abc import Iterable
from typing import NamedTuple

from kdsl.schedules.scan.matrix import Matrix
from kdsl.schedules.scan.sweep import Sweep
from kdsl.semantics.expr import Expr, Index, Load


class Factor(NamedTuple):
    kind: str
    numbers: tuple[int, ...] = ()  # among the matrix's readers, its writes, both of those, or its scalars

    def sides(self, sweep: Sweep, matrix: Matrix) -> tuple[Index | None, Index | None]:
        """The indices whose tiles are as long as its rows and its columns."""
        if self.kind == "decay":
            return matrix.rows if matrix.has_row_decays else None, None
        columns = {"query": matrix.rows, "key": matrix.rows, "scores": sweep.time, "inverse": sweep.time}
        return sweep.time, columns.get(self.kind)


def stored_vectors(sweep: Sweep, matrix: Matrix) -> list[Load]:
    """The keys and queries that can go from memory to the tensor cores as they are."""
    loads = loads_along(matrix.vectors, {sweep.time, matrix.rows})
    return [each for each in loads if each.tensor.element == matrix.element]


def unprepared_vectors(sweep: Sweep, matrix: Matrix) -> list[Load]:
    return [] if matrix.has_row_decays or matrix.signed else list(dict.fromkeys(stored_vectors(sweep, matrix)))


def loads_along(vectors: Iterable[Expr], indices: set[Index]) -> list[Load]:
    return [each for each in vectors if isinstance(each, Load) and not each.optionals and each.axes >= indices]


def factors_worth_keeping(sweep: Sweep, matrix: Matrix) -> list[Factor]:
    """In an order that frees the widest tiles early."""
    readers, writes = range(len(matrix.readers)), range(len(matrix.writes))
    as_stored = unprepared_vectors(sweep, matrix)
    found = [Factor("decay"), *(Factor("scalar", (number,)) for number in range(len(matrix.scalars)))]
    if not matrix.has_row_decays:
        found += [*(Factor("from_start", (each,)) for each in readers), Factor("to_end")]
    found += [Factor("query", (each,)) for each in readers if matrix.readers[each].vector not in as_stored]
    found += [Factor("key", (each,)) for each in writes if matrix.writes[each].key not in as_stored]
    for pair in reversed(matrix.pairs):
        is_coupling = matrix.correction is not None and pair == (0, 0)
        found += [Factor("scores", pair)] * (not is_coupling or matrix.readers[0] in matrix.readouts.values())
    return found + [Factor("inverse")] * (matrix.correction is not None)
