"""The least memory traffic and arithmetic that a call needs."""

import math
from dataclasses import dataclass

from kdsl.runtime.binding import Binding
from kdsl.schedules.reducers import is_matrix_product
from kdsl.semantics import Case, Kernel, static
from kdsl.semantics.accesses import Access, reads_of, write_of
from kdsl.semantics.expr import TRUE, Index, Reduce, walk
from kdsl.semantics.kernel import expressions_of
from kdsl.semantics.names import python_name


@dataclass(frozen=True)
class Work:
    read: int
    written: int
    operations: int | None  # in sums of products; None where there are none, or the data decides how many

    @property
    def moved(self) -> int:
        return self.read + self.written


def work_of(kernel: Kernel, case: Case, binding: Binding) -> Work:
    """Each element that an access can reach counts once. Ranges that depend on the data reach the whole tensor."""

    def points(indices: frozenset[Index]) -> float:
        if not all(index.is_rectangular for index in indices):
            return math.inf
        bounds = ([static.evaluate(bound, case.values, case.given) for bound in (i.lo, i.hi)] for i in indices)
        return math.prod(max(hi - lo, 0) for lo, hi in bounds)

    def traffic(accesses: list[Access]) -> int:
        total = 0
        for tensor in kernel.tensors:
            if (layout := binding.layouts.get(python_name(tensor.name))) is not None:
                reached = sum(points(load.reach) for load in {each.load for each in accesses if each.tensor == tensor})
                total += int(min(reached, layout.count)) * layout.dtype.itemsize
        return total

    nodes = list(walk(*expressions_of(kernel.equations)))
    reducers = [node for node in nodes if isinstance(node, Reduce)]
    products = {
        (each.reach.union(each.indices), each.body)
        for each in reducers
        if is_matrix_product(each) or each.kind == "attend"
    }
    operations = 2 * sum(points(indices) for indices, _ in products)
    counted = 0 < operations < math.inf and all(each.predicate is TRUE for each in reducers)
    reads = [read for equation in kernel.equations for read in reads_of(equation)]
    return Work(traffic(reads), traffic(list(map(write_of, kernel.equations))), int(operations) if counted else None)
