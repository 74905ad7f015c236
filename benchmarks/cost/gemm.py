"""The shapes that the contract schedule's estimate is fitted to: layers of real models, at many counts of rows."""

import itertools
from collections.abc import Iterator
from types import SimpleNamespace

from benchmarks import gemm
from benchmarks.cost.subjects import Subject
from benchmarks.cost.sweep import Effort
from benchmarks.kernel_contest import ROOT
from kdsl import semantics
from kdsl.semantics.kernel import Value

PEERS = SimpleNamespace(**gemm.PEERS)
EFFORT = Effort(candidates=8, climbs=1)
_FORMS = "benchmarks/cost/gemm.kspec"

# Rows, columns and terms.
_DENSE = (
    (600, 4096, 4096), (1, 2560, 9728), (1100, 4096, 4096), (48, 7168, 2048), (272, 3584, 3584), (2500, 3072, 768),
    (7, 12288, 4096), (160, 5120, 5120), (1577, 1152, 4304), (24, 1024, 3584), (100, 18944, 3584), (4000, 768, 768),
    (400, 1536, 8960), (3, 576, 7168), (850, 14336, 2048), (77, 768, 3072), (2048, 128, 7168), (3000, 5120, 1280),
    (200, 2048, 2048), (8192, 320, 320), (512, 50257, 768), (16, 32000, 2048), (5000, 2304, 2304), (333, 256, 2880),
    (128, 8192, 8192), (4096, 16, 4096), (16384, 512, 72), (1300, 2560, 2560), (12, 4096, 4104), (700, 768, 1001),
)  # fmt: skip
_QUANTISED = (
    (600, 4096, 4096), (1, 5120, 5120), (40, 7168, 2048), (2500, 7168, 2048), (130, 12288, 4096), (8, 1536, 7168),
    (300, 2048, 7168), (1100, 5120, 3584), (20, 18432, 7168), (90, 4096, 12288), (4096, 4096, 4096),
)  # fmt: skip
_EXPERTS = (
    (64, 2048, 1408, 8),
    (64, 2048, 1408, 300),
    (32, 2880, 2880, 1000),
    (8, 4096, 4096, 100),
    (128, 1536, 2048, 1200),
)


def _layers(kernel: str, shapes: tuple[tuple[int, int, int], ...], peer: bool = False, **more: Value) -> list[Subject]:
    peers = f"{__name__}:PEERS.{kernel}" * peer
    return [Subject(kernel, dict(zip("MNK", shape, strict=True)) | more, peers=peers) for shape in shapes]


def _families() -> Iterator[list[Subject]]:
    yield _layers("linear", _DENSE[::2], peer=True)
    yield _layers("linear", _DENSE[1::2], peer=True)
    yield _layers("scaled_linear", _QUANTISED, peer=True, fast=False)
    yield _layers("int4_linear", _QUANTISED, peer=True)
    yield _layers("block_scaled_linear", _QUANTISED[:8])
    yield _layers("scaled_linear", _QUANTISED[::2], peer=True, fast=True) + _layers(
        "scaled_linear", _QUANTISED[1:4], Q="i8"
    )
    yield _layers("gated_linear", _QUANTISED[:7]) + _layers("linear", _DENSE[:6], peer=True, T="f32")
    yield [Subject("expert_linear", {"E": e, "N": n, "K": k, "M": m, "P": 6 * m}) for e, n, k, m in _EXPERTS]
    yield [
        *_layers("batched_product", ((197, 64, 208), (512, 512, 64), (16, 512, 128)), peer=True, B=96),
        *_layers("linear_weight_gradient", ((3000, 1024, 1024), (600, 4096, 2048)), peer=True),
        *_layers("linear_input_gradient", ((1100, 4096, 2048), (48, 7168, 2048)), peer=True),
    ]
    yield [
        Subject("awq_linear", {"M": 16, "N": 10240}, spec="examples/contract.kspec"),
        Subject("mxfp4_experts", {"E": 8, "P": 2048, "rows": 256}, spec="examples/contract.kspec"),
        Subject("lightning_indexer", spec="examples/contract.kspec"),
        Subject("awq_linear", {"M": 1024, "N": 10240}, spec="examples/contract.kspec"),
        Subject("mxfp4_experts", spec="examples/contract.kspec"),
    ]
    forms = semantics.load_files([ROOT / _FORMS]).kernels
    yield [Subject(kernel.name, workload=case.label, spec=_FORMS) for kernel in forms for case in kernel.cases]


# The families take turns, so that a sweep that is cut short has some of each.
SUBJECTS = list(filter(None, itertools.chain(*itertools.zip_longest(*_families()))))
