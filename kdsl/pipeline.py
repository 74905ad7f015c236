"""The compiler's stages, in order. `kdsl explain --dump STAGE` shows what each one leaves."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from kdsl.ir.statements import Function
from kdsl.lowering.function import lower_launch
from kdsl.passes.cse import eliminate_common_subexpressions
from kdsl.passes.dead_code import remove_dead_code
from kdsl.passes.licm import hoist_loop_invariants
from kdsl.passes.naming import name_locals
from kdsl.passes.outlining import outline
from kdsl.schedules.plan import Launch, Plan, Variant
from kdsl.transforms.normalise import TRANSFORMS

Pass = Callable[[Function], Function]


def _on_callees_too(run: Pass) -> Pass:
    return lambda function: replace(run(function), callees=tuple(map(_on_callees_too(run), function.callees)))


PASSES: dict[str, Pass] = {
    "dce": remove_dead_code,
    "outline": outline,
    "cse": _on_callees_too(eliminate_common_subexpressions),
    "licm": _on_callees_too(hoist_loop_invariants),
    "names": _on_callees_too(name_locals),
}
STAGES = ("check", *TRANSFORMS, "plan", "lower", *PASSES, "triton")


def launch_name(plan: Plan, variant: Variant, launch: Launch) -> str:
    return "_".join(filter(None, (plan.kernel.name, (launch.owner or variant).name, launch.fusion.purpose)))


def launch_stages(plan: Plan, variant: Variant, launch: Launch, name: str) -> Iterator[tuple[str, Function]]:
    yield "lower", (function := lower_launch(plan, variant, launch, name))
    for stage, run in PASSES.items():
        yield stage, (function := run(function))


def compile_launch(plan: Plan, variant: Variant, launch: Launch, name: str) -> Function:
    *_, (_, function) = launch_stages(plan, variant, launch, name)
    return function
