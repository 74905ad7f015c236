"""Programs that ptxas 12.8 misassembles or that once did not compile, each with the configuration that shows it."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest
import triton

from kdsl.runtime import configs
from kdsl.runtime.internals import assembler, compiler
from kdsl.tuning.packages import built_kernel
from tests.assembly import assembly, stray_descriptors
from tests.random_programs.inputs import StridedTrial
from tests.random_programs.program import Program
from tests.schedules.contract.support import HOPPER

FILES = sorted((Path(__file__).parent / "misassembled").glob("*.kspec"))
UNCOMPILABLE = sorted((Path(__file__).parent / "once_uncompilable").glob("*.kspec"))
with_that_assembler = pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="needs Triton 3.6")


def saved_trial(build, path, device):
    text = path.read_text(encoding="utf-8")
    (config,) = ast.literal_eval(next(line for line in text.splitlines() if line.startswith("# [{"))[2:])
    program = Program.read(text)
    built = build(program.text)
    trial = StridedTrial(program, built.program.kernel("random"), built_kernel(built.folder, "random"), device)
    variant = configs.variant_of(config, trial.built.variants)  # it may have gained knobs since
    return trial, configs.with_defaults(variant, config, replace(trial.binding, gpu=HOPPER).known)


def strays(trial, config):
    steps = trial.built.launches(replace(trial.binding, gpu=HOPPER), config).steps
    step = next(each for each in steps if "_align" not in each.launch.function.__name__)  # copies come first
    return stray_descriptors(assembly(compiler.compile_request(step.request, HOPPER.target)))


@with_that_assembler
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_its_descriptors_are_whole_only_with_the_narrow_sums(build, path, monkeypatch):
    trial, config = saved_trial(build, path, "cpu")
    assert strays(trial, config) == []
    monkeypatch.setattr(compiler, "safer_ptx_file", lambda _: None)
    assert strays(trial, config)


@pytest.mark.parametrize("path", UNCOMPILABLE, ids=lambda path: path.stem)
def test_it_compiles(build, path):
    assert strays(*saved_trial(build, path, "cpu")) == []


@pytest.mark.gpu
@pytest.mark.parametrize("path", FILES + UNCOMPILABLE, ids=lambda path: path.stem)
def test_it_is_right(build, path):
    trial, config = saved_trial(build, path, "cuda")
    assert trial.mismatch(config) is None


PTX = """
.version {version}
add.s64 %rd2, %rd1, {first};
add.s64 %rd3, %rd1, {second};
add.s64 %rd4, %rd1, 17179869184;
wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r1,%r2,%r3,%r4}}, %rd2, %rd3, 0, 1, 1, 0, 0;
"""
WIDE_ROWS, NARROW_ROWS = 0x40000040_00000080, 0xC0000010_00000020 - 2**64


def test_only_descriptors_are_added_by_halves():
    lines = assembler.with_narrow_descriptor_sums(PTX.format(version="8.7", first=WIDE_ROWS, second=NARROW_ROWS))
    _, _, first, second, address, _ = lines.splitlines()
    assert "low, low, 0x80;" in first and "high, high, 0x40000040; mov.b64 %rd2," in first
    assert "low, low, 0x20;" in second and "high, high, 0xc0000010; mov.b64 %rd3," in second
    assert address == "add.s64 %rd4, %rd1, 17179869184;"


@pytest.mark.parametrize(("version", "second"), [("8.7", WIDE_ROWS + 2), ("8.8", NARROW_ROWS), ("9.0", NARROW_ROWS)])
def test_one_layout_or_a_later_assembler_needs_no_second_compile(version, second):
    ptx = PTX.format(version=version, first=WIDE_ROWS, second=second)
    assert assembler.with_narrow_descriptor_sums(ptx) == ptx


def test_a_constant_that_two_dots_read_is_hidden_ahead_of_their_fence():
    dot = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r1,%r2,%r3,%r4}, {%r6,%r5,%r7,%r8}, %rd3, 0, 1, 1, 1;\n"
    once = f"wgmma.fence.sync.aligned;\nmov.b32 %r5, 1006648320;\nmov.b32 %r1, 0;\n{dot}"
    assert assembler.with_opaque_constants(once) == once
    first, rest = assembler.with_opaque_constants(once + dot).split("wgmma.fence.sync.aligned;")
    assert "xor.b32 %r5, zero, 1006648320;" in first
    assert rest == f"\n\nmov.b32 %r1, 0;\n{dot}{dot}"


def test_a_constant_is_hidden_where_each_dot_reads_a_copy_of_it():
    dot = "mov.b32 {0}, %r9;\nwgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r1,%r2}}, {{%r3,{0}}}, %rd3, 0;\n"
    ptx = "mov.b32 %r9, 1006648320;\n" + dot.format("%r5") + dot.format("%r6")
    assert "xor.b32 %r9, zero, 1006648320;" in assembler.with_opaque_constants(ptx)
