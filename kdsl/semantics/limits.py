"""How large a spec may be. Each limit bounds something that costs more than linear time, or that Python limits."""

import math
from collections.abc import Sequence

from kdsl.diagnostics import Span, SpecError, error
from kdsl.semantics.expr import Expr, Index, walk
from kdsl.semantics.kernel import Equation, expressions_of
from kdsl.syntax import tree

# These count what `let` and `def` inline. Later stages recurse over the graph, and rely on the first.
MOST_DEPTH = 128
MOST_OPERATIONS = 20_000
MOST_WRITTEN_OUT = 2_000
MOST_INDICES = 64  # each brings knobs
MOST_LOOPS = 16  # Python compiles no more than 20, and a template may add its own

MOST_PARAMETERS = 256
MOST_ARGUMENTS = 64  # of an op in PyTorch's dispatcher, which takes a buffer for each output too
MOST_DIMENSIONS = 16
MOST_CHOICES = 64
MOST_EARLIER_STAGES = 8  # of a plan; a kernel that would need more has no such plan
MOST_EQUATIONS = 128  # every pair of them is checked for overlap
MOST_REQUIRES = 128
MOST_WORKLOAD_LINES = 128
MOST_SHAPES = 16_384
MOST_CONFIGURATIONS = 1_000_000


def check_kernel(node: tree.Kernel) -> None:
    declared = (*node.type_variables, *node.parameters, *node.outputs)
    _at_most(MOST_PARAMETERS, declared, "a kernel", "parameters", "join similar tensors along a dimension")
    arguments = (*node.parameters, *node.outputs)
    _at_most(MOST_ARGUMENTS, arguments, "a kernel", "parameters and outputs", "join similar tensors along a dimension")
    for each in declared:
        if isinstance(each, tree.Argument | tree.Output):
            _at_most(MOST_DIMENSIONS, each.shape or (), "a tensor", "dimensions", "fold the leading ones: [*M, N]")
        elif isinstance(each, tree.Option):
            _at_most(MOST_CHOICES, each.choices or (), "an option", "choices", "a number needs no list of choices")
    parts = tree.descendants(*node.body)
    equations, requires = ([each for each in parts if isinstance(each, kind)] for kind in (tree.Equation, tree.Require))
    _at_most(MOST_EQUATIONS, equations, "a kernel", "equations", "join similar ones with an index")
    _at_most(MOST_REQUIRES, requires, "a kernel", "require lines", "remove those that others imply")


def check_indices(equations: tuple[Equation, ...], span: Span) -> None:
    if len({node.name for node in walk(*expressions_of(equations)) if isinstance(node, Index)}) > MOST_INDICES:
        raise error(f"a kernel may have at most {MOST_INDICES} index names", span, "separate reducers may share one")


def check_workloads(workloads: Sequence[tree.Workload]) -> None:
    shapes = 0
    for node in workloads:
        _at_most(MOST_WORKLOAD_LINES, node.lines, "a workload", "lines", "join some of them")
        shapes += math.prod(len(line.values) for line in node.lines if isinstance(line, tree.Setting))
        if shapes > MOST_SHAPES:
            raise error(f"a file's workloads may have at most {MOST_SHAPES} shapes", node.span, "list fewer values")


def check_tune(node: tree.Tune) -> None:
    _at_most(MOST_REQUIRES, node.lines, "a tune block", "lines", "remove those that others imply")
    configurations = 1
    for line in (line for line in node.lines if isinstance(line, tree.Setting)):
        _at_most(MOST_CHOICES, line.values, "a knob", "values", "list fewer")
        configurations *= len(line.values)
        if configurations > MOST_CONFIGURATIONS:
            message = f"a tune block may list at most {MOST_CONFIGURATIONS} configurations"
            raise error(message, line.span, "list fewer values; the tuner tries only some hundreds")


def check_written_out(value: Expr, span: Span | None = None) -> None:
    """Limits a host formula, which has no variables, so that a shared part is written again at each use."""
    if value.length > MOST_WRITTEN_OUT:
        message = f"written out in full, this arithmetic on sizes and options passes {MOST_WRITTEN_OUT} operations"
        raise error(message, span, "work it out in Python, and pass it as a const")


def too_deep(span: Span) -> SpecError:
    message = f"with every let and def inlined, this is nested more than {MOST_DEPTH} deep"
    return error(message, span, "write a long sum as a reducer, or bracket it into shorter ones")


def _at_most(limit: int, nodes: Sequence[tree.Node], owner: str, what: str, hint: str) -> None:
    if len(nodes) > limit:
        raise error(f"{owner} may have at most {limit} {what}", nodes[limit].span, hint)
