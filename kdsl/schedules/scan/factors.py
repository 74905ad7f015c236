"""The factors of a chunk: the tiles that need neither the state nor the values, and so can be worked out ahead."""

from typing import NamedTuple

from kdsl.schedules.scan.matrix import Matrix
from kdsl.schedules.scan.sweep import Sweep
from kdsl.semantics.expr import Index, Load


class Factor(NamedTuple):
    kind: str
    numbers: tuple[int, ...] = ()  # among the matrix's readers, its writes, both of those, or its sums

    def sides(self, sweep: Sweep, matrix: Matrix) -> tuple[Index | None, Index | None]:
        """The indices whose tiles are as long as its rows and its columns."""
        if self.kind == "decay":
            return matrix.rows if matrix.has_row_decays else None, None
        columns = {"query": matrix.rows, "key": matrix.rows, "scores": sweep.time, "inverse": sweep.time}
        return sweep.time, columns.get(self.kind)


def stored_vectors(sweep: Sweep, matrix: Matrix) -> list[Load]:
    """The keys and queries that can go from memory to the tensor cores as they are."""
    loads = (each for each in matrix.vectors if isinstance(each, Load) and not each.optionals)
    return [each for each in loads if each.tensor.element == matrix.element and each.axes >= {sweep.time, matrix.rows}]


def factors_worth_keeping(sweep: Sweep, matrix: Matrix) -> list[Factor]:
    """In an order that frees the widest tiles early."""
    readers, writes = range(len(matrix.readers)), range(len(matrix.writes))
    as_stored = [] if matrix.has_row_decays or matrix.signed else stored_vectors(sweep, matrix)
    found = [*(Factor("sum", (number,)) for number in range(len(matrix.sums))), Factor("decay")]
    if not matrix.has_row_decays:
        found += [*(Factor("from_start", (each,)) for each in readers), Factor("to_end")]
    found += [Factor("query", (each,)) for each in readers if matrix.readers[each].vector not in as_stored]
    found += [Factor("key", (each,)) for each in writes if matrix.writes[each].key not in as_stored]
    for pair in reversed(matrix.pairs):
        found.append(Factor("inverse") if matrix.correction and pair == (0, 0) else Factor("scores", pair))
    return found
