import ast
import re

from kdsl.codegen.wrapping import WIDTH
from kdsl.ir import ops
from kdsl.ir.builder import Builder
from kdsl.ir.values import I32
from tests.building import ROOT
from tests.ir.functions import FLAG, N, X, body_of, load, store

STOCK = {path.name: path.read_text(encoding="utf-8") for path in sorted((ROOT / "generated").glob("*.py"))}


def test_brackets_are_kept_only_where_they_matter():
    builder = Builder()
    store(builder, (N - (N - 1)) * ops.apply("neg", N + 2) + N * 3)
    store(builder, ((N < 3).eq(N > 4) & ~(N < 5)).to(I32))
    assert body_of(builder) == [
        "tl.store(y, (n - (n - 1)) * -(n + 2) + n * 3)",
        "tl.store(y, (((n < 3) == (n > 4)) & ~(n < 5)).to(tl.int32))",
    ]


def test_updates_and_chains_of_branches_read_as_python():
    builder = Builder()
    total = builder.variable("total", load(X), comment="The first.")
    builder.assign(total, ops.choose(FLAG, total * 2, total))
    builder.when(N > 0, lambda: store(builder, total), lambda: builder.when(N < 0, lambda: store(builder, 0)))
    assert body_of(builder) == [
        "# The first.",
        "total = tl.load(x)",
        "if FLAG:",
        "    total *= 2",
        "if n > 0:",
        "    tl.store(y, total)",
        "elif n < 0:",
        "    tl.store(y, 0)",
    ]


def test_no_stock_line_is_too_wide():
    assert len(STOCK) > 20
    assert [(name, line) for name, text in STOCK.items() for line in text.splitlines() if len(line) > WIDTH] == []


def test_no_stock_local_goes_unread():
    """But for a loop's index."""
    unread = []
    for function in (node for text in STOCK.values() for node in ast.parse(text).body if hasattr(node, "args")):
        nodes = list(ast.walk(function))
        read = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}
        for statement in (each for each in nodes if isinstance(each, ast.Assign | ast.AnnAssign)):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            unread += [(function.name, name) for name in re.findall(r"\w+", ast.unparse(target)) if name not in read]
    assert [each for each in unread if each[1] != "_"] == []


def test_no_helper_unpacks_nested_tuples():
    """Triton 3.6 cannot hash a function with such a statement. A comprehension may have them."""
    nodes = [node for path in (ROOT / "kdsl/device").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    assigned = (each for node in nodes if isinstance(node, ast.Assign) for each in node.targets)
    looped = (node.target for node in nodes if isinstance(node, ast.For))
    targets = [each for each in (*assigned, *looped) if isinstance(each, ast.Tuple)]
    assert targets
    assert [ast.unparse(each) for each in targets if any(isinstance(part, ast.Tuple) for part in each.elts)] == []
