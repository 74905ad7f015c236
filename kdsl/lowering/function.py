"""A launch as a function of the tile IR."""

from collections.abc import Callable
from typing import Any

from kdsl.ir.ops import tensor_parameters
from kdsl.ir.statements import Function
from kdsl.lowering.attention.backward import lower_hopper_backward, lower_redo
from kdsl.lowering.attention.hopper import lower_hopper_attention
from kdsl.lowering.attention.latent import lower_latent_attention
from kdsl.lowering.attention.portable import lower_attention
from kdsl.lowering.attention.rows import lower_bounds
from kdsl.lowering.gemm.hopper import lower_hopper_gemm, lower_scales
from kdsl.lowering.gemm.packed import lower_packed
from kdsl.lowering.gemm.portable import lower_gemm, lower_split_k_merge
from kdsl.lowering.nest import lower_nest
from kdsl.lowering.scan.chunks import lower_chunk_redo, lower_chunked, lower_preparation
from kdsl.lowering.scan.hopper import lower_hopper_chunks
from kdsl.lowering.scan.hopper_loop import lower_hopper_loop
from kdsl.lowering.scan.loop import lower_loop, lower_stepwise
from kdsl.lowering.scan.rows import lower_row_redo, lower_row_sums
from kdsl.lowering.scan.scan import lower_scan
from kdsl.lowering.scope import Rule, Scope
from kdsl.lowering.values import lower_value
from kdsl.schedules.contract.hopper import HopperGemm
from kdsl.schedules.contract.model import Contraction, SplitKMerge
from kdsl.schedules.plan import Launch, Plan, Variant
from kdsl.schedules.scan.bodies import (
    Chunked,
    ChunkRedo,
    HopperChunks,
    HopperLoop,
    Loop,
    Preparation,
    RowRedo,
    RowSums,
    Scan,
    Stepwise,
)
from kdsl.schedules.stream.backward_body import HopperBackward, RedoStream
from kdsl.schedules.stream.body import GluonStream, HopperStream, LatentStream, PortableStream

# By the type of a launch's body: how its expressions are lowered, and what builds its statements.
_LOWERINGS: dict[type, tuple[Rule, Callable[[Scope, Any], None]]] = {
    type(None): (lower_value, lower_nest),
    Contraction: (lower_packed, lower_gemm),
    SplitKMerge: (lower_packed, lower_split_k_merge),
    HopperGemm: (lower_scales, lower_hopper_gemm),
    PortableStream: (lower_bounds, lower_attention),
    HopperStream: (lower_bounds, lower_hopper_attention),
    LatentStream: (lower_bounds, lower_latent_attention),
    HopperBackward: (lower_bounds, lower_hopper_backward),
    RedoStream: (lower_bounds, lower_redo),
    Loop: (lower_value, lower_loop),
    HopperLoop: (lower_value, lower_hopper_loop),
    Stepwise: (lower_value, lower_stepwise),
    Scan: (lower_value, lower_scan),
    Chunked: (lower_value, lower_chunked),
    HopperChunks: (lower_value, lower_hopper_chunks),
    ChunkRedo: (lower_value, lower_chunk_redo),
    Preparation: (lower_value, lower_preparation),
    RowSums: (lower_value, lower_row_sums),
    RowRedo: (lower_value, lower_row_redo),
}
_PURPOSES = {
    "merge": "Merges the partial results.",
    "copy": "Copies what will be overwritten.",
    "align": "Copies an operand, so that its rows are contiguous and aligned.",
    "redo": "Does the flagged tiles again, keeping NaN and infinity out of the dots.",
    "totals": "Combines each part's steps into one.",
    "early": "Works out what a later launch needs whole.",
}


def lower_launch(plan: Plan, variant: Variant, launch: Launch, name: str) -> Function:
    rule, build = _LOWERINGS[type(launch.body)]
    build(scope := Scope(plan, launch, rule), launch.body)
    is_gluon = isinstance(launch.body, HopperGemm | GluonStream | HopperChunks | HopperLoop)
    is_gluon |= isinstance(launch.body, Preparation | RowSums) and launch.body.fetched is not None
    minor = scope.variables.specialisation.minor_tensors
    plain = (stride for each in minor for stride in tensor_parameters(each)[1:-1])
    summary = _summary(launch.owner or variant, launch)
    return Function(name, summary, scope.builder.body, is_gluon, tuple(plan.kernel.tensors), frozenset(plain))


def _summary(variant: Variant, launch: Launch) -> str:
    written = (each.target for each in launch.fusion.equations)
    targets = dict.fromkeys(each.name for each in written if each.role not in ("check", "state"))
    if not targets:
        return "Asserts that the subscripts are in range."
    is_main = launch.body is not None or all(each.body is None for each in variant.launches if not each.owner)
    if isinstance(launch.body, Preparation):
        return "Works out each chunk's factors, which need neither the state nor the values."
    purpose = _PURPOSES.get(launch.fusion.purpose, f"{variant.summary[0].upper()}{variant.summary[1:]}." * is_main)
    return f"{purpose} Writes {', '.join(targets)}.".strip()
