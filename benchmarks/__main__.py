"""Runs the benchmarks, stores their results, and writes the manual's figures from them.

With no PART it runs examples, attention, decode, gemm, rows, gradients, selection, defaults, decoder, recurrences,
whole_models, training, build, editing and calls. The rest run only when named: tuner, helion, study, study-race and
study-code. `tables` only writes the manual from stored results, and needs no GPU.
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import triton

from benchmarks import results, tables, workers
from benchmarks.study.subjects import read_timed
from kdsl.tuning.store import default_store

# Modules of cases, with the distributions of their optional peers. `defaults` searches while the earlier ones run.
_RACES: dict[str, dict[str, str]] = {
    "examples": {},
    "attention": {"FlashAttention-3": "flash_attn_3", "vLLM": "vllm"},
    "decode": {"FlashMLA": "sgl-flash-mla", "vLLM": "vllm"},
    "gemm": {"DeepGEMM": "sgl-deep-gemm", "Humming": "humming-kernels"},
    "rows": {"Liger-Kernel": "liger-kernel"},
    "gradients": {"FlashAttention-3": "flash_attn_3"},
    "row_gradients": {},
    "selection": {"FlashInfer": "flashinfer-python"},
    "defaults": {},
    "decoder": {},
    "recurrences": {"flash-linear-attention": "fla-core", "FlashInfer": "flashinfer-python"},
    "whole_models": {"vLLM": "vllm"},
    "training": {"Liger-Kernel": "liger-kernel"},
}
# Functions that need the whole machine, and write their own results into a folder.
_EXPERIMENTS = {
    "build": "benchmarks.build:run",
    "editing": "benchmarks.editing:run",
    "calls": "benchmarks.calls:run",
    "tuner": "benchmarks.tuner:run",
    "helion": "benchmarks.against_helion:run",
    "study": "benchmarks.study.parts:run",
    "study-race": "benchmarks.study.parts:race_again",
    "study-code": "benchmarks.study.parts:survey_code",
}
_DEFAULT, _WITHOUT_GPU = (*_RACES, "build", "editing", "calls"), ("build", "editing", "study-code", "tables")


def _race(parts: Sequence[str], out: Path, settings: workers.Settings) -> Iterator[tuple[str, bool]]:
    """Each part as it ends, and whether every case did."""
    card, release = torch.cuda.get_device_name(), ".".join(triton.__version__.split(".")[:2])
    for part, cases in zip(parts, workers.run_parts([f"benchmarks.{each}" for each in parts], settings), strict=True):
        run = results.setting(card, _RACES[part]) | {"tune": settings.tune, "cases": cases}
        succeeded = ["failure" not in case for case in cases]
        if any(succeeded):
            results.write(out, part, f"{card} with Triton {release}", run)
        print(tables.overview([run]), *tables.problems(run), sep="\n", flush=True)
        yield part, all(succeeded)


def _run(parts: Sequence[str], out: Path, settings: workers.Settings) -> Iterator[tuple[str, bool]]:
    if races := [part for part in _RACES if part in parts]:
        yield from _race(races, out, settings)
    yield from ((part, workers.run_alone(_EXPERIMENTS[part], out)) for part in _EXPERIMENTS if part in parts)


def _write_manual() -> None:
    for page in tables.PAGES:
        page.write_text(tables.rewritten(page.read_text(encoding="utf-8")), encoding="utf-8")
    from benchmarks.study.page import write_page  # only its plots need matplotlib

    code = results.read(results.FOLDER, "code", results.CPU) or {}
    write_page(read_timed(results.FOLDER), code, tables.ROOT / "docs/portability.md")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", default=_DEFAULT)
    parser.add_argument("--out", type=Path, help="write the results to this folder, and leave the manual alone")
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="first tune each shape, for its tuned figure")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases with this in their group or label")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*_RACES, *_EXPERIMENTS, "tables"}:
        parser.error(f"there is no part '{min(unknown)}', only {', '.join([*_RACES, *_EXPERIMENTS])} and tables")
    if not set(arguments.parts) <= set(_WITHOUT_GPU) and not torch.cuda.is_available():
        parser.error(f"PyTorch finds no GPU, and only {', '.join(_WITHOUT_GPU)} run without one")
    if arguments.only and arguments.out is None:
        parser.error("--only needs --out, or a few cases would replace the stored results of their whole part")
    settings = workers.Settings("cuda", default_store(), arguments.tune, arguments.out, arguments.only)
    started, outcomes = time.monotonic(), {}
    for part, succeeded in _run(arguments.parts, arguments.out or results.FOLDER, settings):
        outcomes[f"{part} {'ended' if succeeded else 'FAILED'} at {time.monotonic() - started:.0f} s"] = succeeded
        print(*outcomes, sep="; ", flush=True)
    if arguments.out is None or "tables" in arguments.parts:
        _write_manual()
    sys.exit(not all(outcomes.values()))


if __name__ == "__main__":
    main()
