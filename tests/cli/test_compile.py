from contextlib import closing

from kdsl.tuning.assembly import instructions_in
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


def test_a_whole_space_is_compiled_and_kept(kdsl_json, tmp_path):
    (tmp_path / "narrow.kspec").write_text(NARROW)
    compiled = kdsl_json("compile narrow.kspec --target gfx950 --space --store kept")[1]["compiled"]
    assert [(each["config"]["tile.n"], each["default"]) for each in compiled] == [(512, True), (1024, False)]
    assert all(0 < each["footprint"]["distinct_instructions"] <= each["footprint"]["instructions"] for each in compiled)
    with closing(Store(tmp_path / "kept")) as store:
        assert [(problem.gpu, vars(kept)) for problem, _, _, kept in store.footprints_of("narrow")] == [
            ("gfx950", each["footprint"]) for each in compiled
        ]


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
