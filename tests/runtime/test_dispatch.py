"""Which configuration a call gets, and how it is launched."""

import json
import threading
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import triton
from triton.runtime.errors import PTXASError

import kdsl
from kdsl import kernels
from kdsl.runtime import configs, controls, places, tables
from kdsl.runtime.choice import tuned_choices
from kdsl.runtime.internals.gpu import typical
from kdsl.runtime.targets import TARGETS
from kdsl.runtime.tuned_calls import contiguous_call, tuned_bindings
from kdsl.tuning.packages import built_kernel
from tests.building import ROOT, build_text, failing, stock, table_entry
from tests.runtime.hopper import as_on_an_h100, empty
from tests.targets import nvidia_target

SPEC = """
kernel centre<T: float>(x: T[M, N]) -> (y: T[M, N]):
    y[m, n] = x[m, n] - mean(n: x[m, n])
"""
LOOPED = {"variant": "looped", "tile.n": 64, "tile.m": 2, "warps": 1, "stages": 1, "cache": "stream", "overlap": "none"}


@pytest.fixture
def package(tmp_path):
    return build_text(SPEC, tmp_path)


def choice(package, x):
    return kdsl.which(package.module.centre, x)


def tune(package, x, config, code=None, **gpu):
    trial = package.trial("centre", {"x": x})
    entry = table_entry(trial.built, trial.binding, config, **({"code": code} if code else {}))
    return tables.add_entry(package.folder, replace(trial.binding.gpu, **gpu), "centre", entry)


def test_the_nearest_entry_serves_nearby_shapes(package, monkeypatch):
    monkeypatch.setattr(configs, "estimate", lambda *_: 1.0)  # so that only distances decide
    tune(package, torch.ones(8, 256), LOOPED)
    tune(package, torch.ones(64, 256), LOOPED | {"tile.m": 4})
    assert choice(package, torch.ones(8, 256)).config == LOOPED
    assert choice(package, torch.ones(11, 200).half()).config == LOOPED
    assert choice(package, torch.ones(40, 256)).config["tile.m"] == 4
    assert choice(package, torch.ones(8, 8192)).source == "default"
    assert choice(package, torch.ones(256, 8).T).source == "default"
    x = torch.randn(9, 250)
    torch.testing.assert_close(package.module.centre(x), x - x.mean(1, keepdim=True))


def test_an_entry_that_does_not_extend_serves_only_the_class_of_its_sizes(package):
    path = tune(package, torch.ones(512, 256), LOOPED)
    path.write_text(path.read_text().replace('"extends": true', '"extends": false'))
    sources = [choice(package, torch.ones(rows, 256).half()).source for rows in (480, 481, 512, 513)]
    assert sources == ["default", "tuned", "tuned", "default"]


def test_an_entry_serves_its_own_sizes_whole_though_they_are_not_round(package):
    for rows, tile in ((1000, 2), (1024, 4)):
        tune(package, torch.ones(rows, 256), LOOPED | {"tile.m": tile})
    assert [choice(package, torch.ones(rows, 256)).config["tile.m"] for rows in (1000, 1001, 1024)] == [2, 4, 4]


def test_a_knob_that_was_left_at_its_default_follows_the_shape(package):
    narrow, wide = torch.ones(8, 256), torch.ones(8, 512)
    trial = package.trial("centre", {"x": narrow})
    tuned = configs.with_defaults(configs.variant_of(LOOPED, trial.built.variants), {"stages": 2}, trial.binding.known)
    tune(package, narrow, dict(tuned))
    chosen = [choice(package, x).config for x in (narrow, wide)]
    assert [(each["tile.n"], each["stages"]) for each in chosen] == [(256, 2), (512, 2)]


@pytest.mark.parametrize(("rows", "serves"), [(200, True), (256, True), (300, False), (400, False)])
def test_tiles_that_filled_the_gpu_once_are_not_kept_for_a_second_wave(tmp_path, rows, serves):
    built, gpu = built_kernel(ROOT / "generated", "linear"), typical(TARGETS["sm90"])
    options = {"T": "bf16", "act": "none", "bias": False}
    tuned, call = (contiguous_call(built, options, {"M": m, "N": 4096, "K": 4096}, "cpu", gpu) for m in (256, rows))
    config = configs.with_defaults(built.variants[0], {"tile.m": 64, "tile.n": 128}, tuned.known)
    tables.add_entry(tmp_path, gpu, "linear", table_entry(built, tuned, config, triton="any"))
    choices = tuned_choices("linear", tmp_path, built.variants, call, built.shape(call))
    assert any((each.config["tile.m"], each.config["tile.n"]) == (64, 128) for each in choices) == serves


@pytest.mark.parametrize(
    ("tuned_rows", "overlap", "rows", "served"),
    [
        (256, "prefetch", 528, ["prefetch"]),
        (256, "prefetch", 529, ["late"]),
        (2048, "early", 1057, ["early"]),
        (2048, "early", 1056, ["late"]),
        (700, "prefetch", 900, ["prefetch"]),
    ],
)
def test_an_early_start_is_not_extended_to_a_grid_that_would_crowd(tmp_path, tuned_rows, overlap, rows, served):
    built, gpu = built_kernel(ROOT / "generated", "softmax"), typical(TARGETS["sm90"])
    tuned, call = (contiguous_call(built, {"T": "bf16"}, {"M": m, "N": 4096}, "cpu", gpu) for m in (tuned_rows, rows))
    row = configs.variant_of({"variant": "row"}, built.variants)
    config = configs.with_defaults(row, {"overlap": overlap}, tuned.known)
    tables.add_entry(tmp_path, gpu, "softmax", table_entry(built, tuned, config))
    choices = tuned_choices("softmax", tmp_path, built.variants, call, built.shape(call))
    assert [each.config["overlap"] for each in choices] == served


def test_a_fresh_entry_beats_a_stale_one_that_the_user_tuned(package):
    path = tune(package, torch.ones(8, 256), LOOPED | {"tile.m": 4}, code="older")
    places.stand_in(package.folder).mkdir(parents=True)
    path.parent.rename(places.stand_in(package.folder) / "tuned")
    tune(package, torch.ones(8, 256), LOOPED)
    assert choice(package, torch.ones(8, 256)).config == LOOPED


@pytest.mark.parametrize("change", [{"variant": "gone"}, {"tile.n": 48}, {"warps": True}, {"overlap": "early"}])
def test_an_entry_that_is_not_legal_is_passed_over(package, change):
    tune(package, torch.ones(8, 256), LOOPED | change)
    assert choice(package, torch.ones(8, 256)).source == "default"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: text.replace('"format": 1', '"format": 99'),
        lambda text: text.replace('"M": 8', '"M": "eight"'),
        lambda text: text.replace('"config"', '"other"'),
        lambda _: "[]",
    ],
)
def test_a_damaged_table_is_one_warning(package, damage):
    path = tune(package, torch.ones(8, 256), LOOPED)
    path.write_text(damage(path.read_text()))
    with pytest.warns(RuntimeWarning, match="cannot use the tuned table") as caught:
        assert all(package.module.centre(torch.ones(rows, 256)).eq(0).all() for rows in (8, 9))
    assert len(caught) == 1


def test_committed_tables_are_legal():
    paths = list(ROOT.glob("generated/tuned/*.json"))
    assert paths
    for path in paths:
        assert json.loads(path.read_text())["format"] == 1
        for name, entries in tables.read_table(path).kernels.items():
            built = built_kernel(ROOT / "generated", name)
            for entry in entries:
                sizes = entry.other_sizes | entry.shape.sizes
                call = contiguous_call(built, entry.shape.options, sizes, torch.device("cpu"), typical(TARGETS["sm90"]))
                assert configs.is_legal(configs.variant_of(entry.config, built.variants), entry.config, call.known)


def test_a_sibling_serves_until_this_gpu_has_its_own(package):
    x = torch.ones(8, 256)
    tune(package, x, LOOPED | {"warps": 2}, name="stranger", target=nvidia_target(80))
    assert choice(package, x).source == "default"
    path = tune(package, x, LOOPED, name="cousin")
    path.write_text(path.read_text().replace('"family": "cousin"', '"family": "interpreter"'))
    assert (choice(package, x).source, choice(package, x).reason) == ("sibling", "tuned on cousin for M=8 N=256")
    tune(package, torch.ones(16, 256), LOOPED | {"tile.m": 4})
    assert (choice(package, x).source, choice(package, x).config["tile.m"]) == ("tuned", 4)


def test_an_entry_for_other_code_serves_and_says_so(package):
    tune(package, torch.ones(8, 256), LOOPED, code="older")
    assert choice(package, torch.ones(8, 256)).reason.endswith("(stale: measured on other code)")


def test_a_pin_replaces_even_a_warm_call(package, monkeypatch):
    centre, x, prepared = package.module.centre, torch.randn(3, 50), []
    centre(x)
    kernel = controls.kernel_of(centre)
    prepare = kernel.prepare
    monkeypatch.setattr(kernel, "prepare", lambda binding, config: prepared.append(config) or prepare(binding, config))
    kdsl.pin(centre, {"variant": "looped", "tile.n": 16})
    torch.testing.assert_close(centre(x), x - x.mean(1, keepdim=True))
    assert (prepared[0]["variant"], prepared[0]["tile.n"]) == ("looped", 16)
    assert choice(package, x).source == "pinned"
    kdsl.pin(centre, None)
    assert choice(package, x).source == "default"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"warps": 4}, "needs a 'variant', one of"),
        ({"variant": "row", "tile.n": 16}, "has no knob 'tile.n'"),
        ({"variant": "row", "warps": 3}, "'warps' must be one of"),
        ({"variant": "row", "warps": 4.0}, r"'warps' must be one of .*, got 4\.0"),
        ({"variant": "row", "warps": True}, "'warps' must be one of .*, got True"),
        ({"variant": "row", "tile.m": 64}, "is not legal for M=2 N=4096"),
    ],
)
def test_a_bad_pin_says_why(package, config, message):
    with pytest.raises(ValueError, match=message):
        kdsl.pin(package.module.centre, config)
        package.module.centre(torch.ones(2, 4096))


def assert_precompiled(package, shapes):
    trial = package.trial("centre", {"x": torch.ones(1, 1)})

    def binaries(binding):
        steps = trial.built.launches(binding, trial.built.choose(binding).config).steps
        return {step.request.key(nvidia_target(90)) for step in steps}

    ahead = set().union(*map(binaries, tuned_bindings(trial.built, trial.binding.device, trial.binding.gpu)))
    for shape in shapes:
        assert binaries(package.trial("centre", {"x": torch.ones(shape)}).binding) <= ahead


def test_precompiling_covers_the_shapes_between_tuned_ones(package):
    for rows in (16, 128):
        tune(package, torch.ones(rows, 256), LOOPED | {"tile.m": rows // 16})
    assert_precompiled(package, [(rows, 256) for rows in range(4, 512, 7)])


def test_precompiling_varies_equal_sizes_together(package):
    for length in (64, 256):
        tune(package, torch.ones(length, length), LOOPED)
    assert_precompiled(package, [(length, length) for length in range(32, 512, 7)])


def test_precompiling_varies_each_size_if_none_varies_alone(package):
    for shape in ((16, 1024), (128, 256)):
        tune(package, torch.ones(shape), LOOPED)
    assert_precompiled(package, [(17, 1024), (16, 1001), (127, 256), (128, 301)])


def test_precompiling_keeps_to_the_tuned_widths_where_the_rows_vary(package):
    for shape in ((16, 64), (128, 64), (128, 256)):
        tune(package, torch.ones(shape), LOOPED)
    trial = package.trial("centre", {"x": torch.ones(1, 1)})
    ahead = tuned_bindings(trial.built, trial.binding.device, trial.binding.gpu)
    assert {each.values["N"] for each in ahead} == {64, 256}
    assert_precompiled(package, [(rows, 256) for rows in range(32, 512, 7)])


@pytest.mark.gpu
def test_a_call_after_precompiling_compiles_nothing(package, monkeypatch):
    x = torch.randn(64, 256, device="cuda")
    tune(package, x, LOOPED)
    assert kdsl.precompile(package.module) == 1
    monkeypatch.setattr(triton, "compile", None)
    torch.testing.assert_close(package.module.centre(x[:50]), x[:50] - x[:50].mean(1, keepdim=True))


@pytest.mark.gpu
def test_precompiling_gets_past_an_entry_that_triton_breaks_on(package, monkeypatch):
    tune(package, torch.ones(64, 256, device="cuda"), LOOPED)
    tried = failing(monkeypatch, PTXASError("no registers"), lambda config: config["variant"] == "looped")
    assert kdsl.precompile(package.module) == 1
    assert tried[0] == LOOPED and [config["variant"] != "looped" for config in tried].count(True) == 1


def test_a_tune_block_binds_the_default(build):
    narrowed = build(SPEC + "tune centre:\n    variant in {looped}\n    require tile.n * 4 <= N and warps == 2\n")
    config = choice(narrowed, torch.ones(3, 100)).config
    assert (config["variant"], config["warps"]) == ("looped", 2)
    assert config["tile.n"] <= 25
    with pytest.raises(ValueError, match="its tune block leaves no configuration for M=3 N=2"):
        narrowed.module.centre(torch.ones(3, 2))


def test_few_compiles_serve_every_number_of_rows(monkeypatch):
    monkeypatch.setattr(tables, "table_paths", lambda _: [])
    requests = []
    with as_on_an_h100(requests.extend):
        kdsl.precompile(kernels.rms_norm, args=(empty(1, 4096), empty(4096)), sizes={"M": range(1, 4097, 3)})
    assert (
        len({each.key(nvidia_target(90)) for each in requests}) <= 4
    )  # the warps, the cache policy and an early start follow the rows


def test_threads_on_a_cold_kernel(package, device):
    inputs = [torch.randn(3, 50 + at % 2, device=device) for at in range(4)]
    results, centre = {}, package.module.centre
    threads = [threading.Thread(target=lambda at=at: results.update({at: centre(inputs[at])})) for at in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for at, x in enumerate(inputs):
        torch.testing.assert_close(results[at], x - x.mean(1, keepdim=True))


@pytest.mark.gpu
def test_alignment_is_part_of_the_key():
    room, w = torch.randn(4 * 256 + 1, device="cuda"), torch.randn(256, device="cuda")
    for x in (room[:-1].view(4, 256), room[1:].view(4, 256)):
        torch.testing.assert_close(stock().module.rms_norm(x, w, 1e-6), F.rms_norm(x, (256,), w, 1e-6))


@pytest.mark.gpu
def test_the_first_call_can_be_captured(package):
    x, graph = torch.zeros(2, 40000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = package.module.centre(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, x - x.mean(1, keepdim=True))


@pytest.mark.gpu
def test_a_call_runs_on_the_current_stream(package):
    x, stream = torch.zeros(4, 64, device="cuda"), torch.cuda.Stream()
    package.module.centre(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x[:, 0] = 64
        y = package.module.centre(x)
    stream.synchronize()
    assert y[:, 0].eq(63).all()


@pytest.mark.gpu
@pytest.mark.parametrize("overlap", ["late", "early", "prefetch"])
@pytest.mark.parametrize("rows", [2, 300, 5000])
def test_overlapped_launches_see_what_came_before(build, overlap, rows):
    step = build(
        f"""
        kernel step(x: i32[M, N]) -> (y: i32[M, N]):
            y[m, n] = x[M - 1 - m, n] + 1
        tune step:
            overlap in {{{overlap}}}
        """
    ).module.step
    a, b = torch.zeros(2, rows, 2048, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(100):
            step(step(a, y=b), y=a)
    for _ in range(5):
        graph.replay()
    assert a.eq(1000).all()


@pytest.mark.gpu
@pytest.mark.parametrize("overlap", ["within", "late", "early", "prefetch"])
def test_an_overlapped_merge_sees_its_partial_results(build, overlap):
    step = build(
        f"""
        kernel step(x: i32[M, N], last: i32[N]) -> (y: i32[N]):
            y[n] = max(m: x[m, n] + last[N - 1 - n])
        tune step:
            variant in {{split}}
            overlap in {{{overlap}}}
        """
    ).module.step
    x, y = torch.ones(3000, 512, dtype=torch.int32, device="cuda"), torch.zeros(512, dtype=torch.int32, device="cuda")
    graph, start = torch.cuda.CUDAGraph(), y
    with torch.cuda.graph(graph):
        for _ in range(200):
            y = step(x, y)
    graph.replay()
    assert (y - start).eq(200).all()


@pytest.mark.gpu
def test_a_call_allocates_only_its_output():
    x, w = torch.randn(8, 64, 512, device="cuda").transpose(0, 1), torch.randn(1024, device="cuda")[::2]
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    y = stock().module.rms_norm(x, w)
    assert torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before == y.nbytes


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_runs_on_its_tensors_device(package):
    x = torch.randn(3, 50, device="cuda:1")
    with torch.cuda.device(0):
        torch.testing.assert_close(package.module.centre(x), x - x.mean(1, keepdim=True))


@pytest.mark.parametrize("failure", [RuntimeError("PassManager::run failed"), PTXASError("no registers")])
def test_a_call_gets_past_configurations_that_triton_breaks_on(package, monkeypatch, failure):
    x = torch.randn(8, 256)
    default = choice(package, x).config
    tune(package, x, LOOPED)
    tried = failing(monkeypatch, failure, lambda config: config in (LOOPED, default))
    torch.testing.assert_close(package.module.centre(x), x - x.mean(1, keepdim=True))
    assert tried[:2] == [LOOPED, default] and len(tried) == 3


@pytest.mark.parametrize(
    ("is_pinned", "message"), [(True, "PassManager::run failed"), (False, "CUDA error: illegal memory access")]
)
def test_but_not_past_a_pin_or_another_error(package, monkeypatch, is_pinned, message):
    kdsl.pin(package.module.centre, LOOPED if is_pinned else None)
    tried = failing(monkeypatch, RuntimeError(message), lambda _: True)
    with pytest.raises(RuntimeError, match=message):
        package.module.centre(torch.ones(8, 256))
    assert len(tried) == 1
