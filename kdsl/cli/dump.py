"""`kdsl explain --dump STAGE`: what one stage of the compiler leaves."""

from collections.abc import Iterator
from pathlib import Path

from kdsl.cli import specs
from kdsl.cli.explain import describe_plan
from kdsl.codegen.printer import print_functions
from kdsl.codegen.wrapping import wrap
from kdsl.diagnostics import error
from kdsl.ir.dump import dump
from kdsl.ir.verifier import verify
from kdsl.pipeline import STAGES, launch_name, launch_stages
from kdsl.schedules import plan_kernel
from kdsl.schedules.contract.wave_tail import TailLaunch
from kdsl.semantics import Kernel
from kdsl.semantics.expr import Expr, Index, Reduce, Variable, rewrite
from kdsl.semantics.kernel import Equation
from kdsl.semantics.printing import show, show_domain
from kdsl.transforms.normalise import equation_stages
from kdsl.transforms.rewriter import Rewriter

_LONGEST_INLINE = 12  # nodes


def run(paths: list[Path], names: list[str] | None, stage: str) -> None:
    if stage not in STAGES:
        raise error(f"there is no stage '{stage}'", None, f"the stages are {', '.join(STAGES)}")
    for kernel in specs.load(paths, names)[1]:
        print(f"# {kernel.name}, after {stage}", *_after(stage, kernel), "", sep="\n")


def _after(stage: str, kernel: Kernel) -> Iterator[str]:
    for name, equations in equation_stages(kernel.equations, Rewriter(kernel)):
        if name == stage:
            yield from _equations(equations)
            return
    plan = plan_kernel(kernel)
    if stage == "plan":
        yield from describe_plan(plan)
        return
    for variant in plan.variants:
        for launch in (each for each in (*variant.checks, *variant.launches) if not isinstance(each.body, TailLaunch)):
            for name, function in launch_stages(plan, variant, launch, launch_name(plan, variant, launch)):
                verify(function)
                yield from dump(function) if name == stage else ()
            yield from map(wrap, print_functions(function)) if stage == "triton" else [""]


def _equations(equations: tuple[Equation, ...]) -> list[str]:
    """Each reducer and each long value has a line and a number, so that what is shared is shown once."""
    lines: list[str] = []
    done: dict[Expr, Expr] = {}

    def number(_: Expr, node: Expr) -> Expr:
        if isinstance(node, Reduce):
            arguments = ", ".join(show(each) for each in node.children[len(node.indices) + 1 :])
            lines.append(f"%{len(lines)} = {node.kind}({show_domain(node.indices, node.predicate)}: {arguments})")
        elif node.length > _LONGEST_INLINE and not isinstance(node, Index):
            lines.append(f"%{len(lines)} = {show(node)}")
        else:
            return node
        return Variable(f"%{len(lines) - 1}")

    for each in equations:
        *subscripts, value, predicate = (
            rewrite(x, number, done) for x in (*each.subscripts, each.value, each.predicate)
        )
        target = f"{each.target.name}[{', '.join(map(show, subscripts))}]"
        domain = show_domain(each.indices, predicate) or "one point"
        lines.append(f"{target} {'+=' if each.accumulates else '='} {show(value)} for {domain}")
    return lines
