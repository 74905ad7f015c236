"""The Hopper GEMM, in Gluon. A producer fills a ring of operand tiles, and two consumers multiply them."""

from functools import partial

from kdsl.ir.values import Value, lift
from kdsl.lowering.gemm.hopper.consumer import consume
from kdsl.lowering.gemm.hopper.producer import produce
from kdsl.lowering.gemm.hopper.shared import Shared
from kdsl.lowering.gemm.packed import lower_packed
from kdsl.lowering.parameters import constant
from kdsl.lowering.scope import Scope
from kdsl.schedules.contract.hopper.model import CONSUMERS, HopperGemm
from kdsl.schedules.contract.packing import Repeat
from kdsl.semantics.expr import Expr


def lower_scales(scope: Scope, node: Expr) -> Value:
    """A scale's run of columns covers the subtile."""
    gemm = scope.launch.body
    assert isinstance(gemm, HopperGemm)
    if type(node) is Repeat and node.fine in gemm.contraction.columns.members:
        return scope.tensor(node.value)
    return lower_packed(scope, node)


def lower_hopper_gemm(scope: Scope, gemm: HopperGemm) -> None:
    shared = Shared(scope, gemm)
    scope.wait_for_previous_launch()
    registers = constant("REGISTERS", gemm.consumer_registers)
    producer = "Keeps the ring full.", partial(produce, shared)
    consumer = "Works out half of each tile, or every second tile.", partial(consume, shared)
    scope.builder.pipeline([shared.ring], producer, consumer, CONSUMERS, lift((registers,) * CONSUMERS))
