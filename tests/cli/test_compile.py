import os
import struct
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from kdsl.cli import compile as command
from kdsl.tuning import binaries
from kdsl.tuning.assembly import code_bytes, instructions_in
from kdsl.tuning.store import Store

NARROW = """
kernel narrow(x: f32[N]) -> (y: e4m3[N]):
    y[n] = x[n]

workload narrow one:
    N = 4096

tune narrow:
    tile.n in {512, 1024}
    warps in {4}
    cache in {default}
"""


def test_the_default_is_compiled_and_its_assembly_written(kdsl, tmp_path):
    status, printed = kdsl(
        "compile mine.kspec --kernel peak --workload M=4 --target sm80 --target gfx942 --assembly out"
    )
    assert status == 0
    rows = {line.split()[0]: line.split() for line in printed.splitlines() if line.startswith(("sm80", "gfx942"))}
    assert [(int(row[1]) > 0, row[2], row[4]) for row in rows.values()] == [(True, "0", "row")] * 2
    assert "M=512" not in printed
    assert ".target sm_80" in (tmp_path / "out/peak/wide-M=4/sm80/0-peak_row.ptx").read_text()
    assert "s_endpgm" in (tmp_path / "out/peak/wide-M=4/gfx942/0-peak_row.amdgcn").read_text()


def test_it_compiles_where_triton_is_set_to_interpret(tmp_path):
    (tmp_path / "narrow.kspec").write_text(NARROW)
    line = [sys.executable, "-m", "kdsl", "compile", "narrow.kspec", "--target", "sm90", "--assembly", "out"]
    subprocess.run(line, cwd=tmp_path, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    assert ".target sm_90" in next(tmp_path.glob("out/**/*.ptx")).read_text()


def test_a_type_that_the_target_lacks_is_refused(kdsl, kdsl_json, tmp_path):
    (tmp_path / "narrow.kspec").write_text(NARROW)
    status, printed = kdsl("compile narrow.kspec --target sm80")
    assert status == 1
    assert "cannot compile narrow one: 'y' is e4m3, a type that sm80 lacks" in printed
    status, printed = kdsl_json("compile narrow.kspec --target sm80 --target sm89")
    assert (status, [[each["target"] for each in printed[key]] for key in ("refused", "compiled")]) == (
        0,
        [["sm80"], ["sm89"]],
    )


def test_a_tune_block_that_leaves_no_default_is_named(kdsl, tmp_path):
    (tmp_path / "k.kspec").write_text(
        "kernel k(q: f16[I, 64], c: f16[J, 64]) -> (o: f16[I, 64]):\n"
        "    o[i, e] = attend(j: sum(d: q[i, d] * c[j, d]), c[j, e])\n"
        "tune k:\n    variant in {hopper}\n"
    )
    status, printed = kdsl("build k.kspec")
    assert status == 0 and "'hopper' is not portable" in printed and "list 'stream' too" in printed
    status, printed = kdsl("compile k.kspec --target sm80")
    assert status == 1 and "its tune block leaves no default" in printed and "widen the block" in printed


def test_a_whole_space_is_compiled_and_kept(kdsl_json, tmp_path):
    (tmp_path / "narrow.kspec").write_text(NARROW)
    compiled = kdsl_json("compile narrow.kspec --target gfx950 --space --store kept")[1]["compiled"]
    assert [(each["config"]["tile.n"], each["default"]) for each in compiled] == [(512, True), (1024, False)]
    assert all(0 < each["footprint"]["distinct_instructions"] <= each["footprint"]["instructions"] for each in compiled)
    with closing(Store(tmp_path / "kept")) as store:
        assert [(problem.gpu, vars(kept)) for problem, _, _, kept in store.footprints_of("narrow")] == [
            ("gfx950", each["footprint"]) for each in compiled
        ]


def test_a_sample_is_the_default_and_the_same_others_each_time():
    configs = [{"warps": number} for number in range(100)]
    sample = binaries.sample_of(configs, 5)
    assert (sample[0], len({each["warps"] for each in sample})) == (configs[0], 5)
    assert sample == binaries.sample_of(configs, 5) != configs[:5]
    assert (binaries.sample_of(configs, 1), len(binaries.sample_of(configs, 500))) == (configs[:1], 100)


def test_a_sample_is_kept_as_it_comes(kdsl, tmp_path, monkeypatch):
    def interrupted(*arguments):
        results = binaries.compile_configs(*arguments)
        yield next(results)
        raise KeyboardInterrupt

    def kept():
        with closing(Store(tmp_path / "kept")) as store:
            return len(store.footprints_of("peak"))

    monkeypatch.setattr(binaries, "_AHEAD", 2)
    request = command.Request(["sm80"], "M=4", False, None, tmp_path / "kept", sample=3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(command, "compile_configs", interrupted)
        command.run([Path("mine.kspec")], ["peak"], request, as_json=True)
    assert kept() == 1
    command.run([Path("mine.kspec")], ["peak"], request, as_json=True)
    assert kept() == 3


def test_an_unlisted_gpu_is_told_what_it_counts_as(kdsl):
    status, printed = kdsl("compile mine.kspec --target sm86")
    assert status == 1
    assert "counts as 'sm80'" in printed


def test_a_binarys_size_is_that_of_its_code(kdsl_json):
    sizes = {b".text.first": 128, b".debug_line": 5000, b".text": 32, b".rela.text.first": 24, b".shstrtab": 0}
    names = b"\0".join([*sizes, b""])
    header = b"\x7fELF".ljust(40, b"\0") + struct.pack("<Q10xHHH", 64 + len(names), 64, len(sizes), len(sizes) - 1)
    sections = (struct.pack("<I20xQQ24x", names.index(name + b"\0"), 64, size) for name, size in sizes.items())
    assert code_bytes(b"".join([header, names, *sections])) == 160
    for each in kdsl_json("compile mine.kspec --kernel double --target sm90 --target gfx942")[1]["compiled"]:
        assert 4 <= each["footprint"]["binary_bytes"] / each["footprint"]["instructions"] <= 64


def test_a_default_that_does_not_fit_fails(kdsl, tmp_path):
    forced = "tune peak:\n    variant in {looped}\n    tile.n in {16384}\n    tile.m in {1}\n    stages in {3}\n"
    (tmp_path / "mine.kspec").write_text((tmp_path / "mine.kspec").read_text().replace("3000", "32768") + forced)
    status, printed = kdsl("compile mine.kspec --kernel peak --workload M=4 --target sm89")
    assert status == 1
    assert "shared memory, of 101376" in " ".join(printed.split())


def test_instructions_are_told_from_labels_directives_and_comments():
    ptx = """
    .visible .entry add(
        .param .u64 .ptr .global add_param_0,
    )
    {
    $L__BB0_1:  // mov.b32 %r1, 0;
        @!%p1 ld.global.L1::evict_first.v4.b32 { %r1, %r2 }, [ %rd1 + 0 ];
        { .reg .pred p; setp.ne.b32 p, %r2, 0; @p prefetch.global.L2 [%rd1]; }
    waitLoop:
        ret;
    }
    """
    assert instructions_in(ptx, "ptx") == [
        "ld.global.L1::evict_first.v4.b32",
        "setp.ne.b32",
        "prefetch.global.L2",
        "ret",
    ]
    amdgcn = "add:  ; s_nop 0\n\t.p2align 8\n\tv_add_f32_e32 v0, v1, v2 ; s_nop\n.LBB0_1:\n\ts_endpgm\n"
    assert instructions_in(amdgcn, "amdgcn") == ["v_add_f32_e32", "s_endpgm"]
