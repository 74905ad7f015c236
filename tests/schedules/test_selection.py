from dataclasses import replace

from kdsl.schedules import plan_kernel, selection
from kdsl.schedules.nest.knobs import make_variant
from kdsl.schedules.nest.variants import fallback_arrangement
from kdsl.semantics import load_text
from kdsl.semantics.expr import Size
from kdsl.semantics.formula import text

ROW_SUM = "kernel f(x: f32[M, N]) -> (y: f32[M]):\n    y[m] = sum(n: x[m, n])"
GEMM = "kernel f(x: f16[M, K], w: f16[N, K]) -> (y: f32[M, N]):\n    y[m, n] = sum(k: x[m, k] * w[n, k])"


def few_rows(equations, rewriter):
    return [replace(make_variant(fallback_arrangement(equations, rewriter)), name="few", applies=Size("M") < 4)]


def test_the_general_schedule_takes_the_calls_that_a_new_one_leaves(monkeypatch):
    monkeypatch.setitem(selection.SCHEDULES, "new", few_rows)
    plan = plan_kernel(load_text(ROW_SUM).kernel("f"))
    assert plan.schedule == "new"
    assert [(each.name, text(each.applies)) for each in plan.variants] == [("few", "M < 4"), ("looped", "M >= 4")]


def test_every_schedule_is_asked_so_that_the_estimate_can_pick(monkeypatch):
    monkeypatch.setitem(selection.SCHEDULES, "new", few_rows)
    assert {"product", "few"} <= {each.name for each in plan_kernel(load_text(GEMM).kernel("f")).variants}
