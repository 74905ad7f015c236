import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kdsl
from kdsl.diagnostics import SpecError
from kdsl.runtime import tables
from kdsl.runtime.kernel import kernel_of
from tests.building import table_entry


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "defs.kspec").write_text("def grow(x) = x * 2\n")
    (tmp_path / "my.kspec").write_text('use "defs.kspec"\nkernel k(x: f32[N]) -> (y: f32[N]):\n    y[n] = grow(x[n])\n')
    return tmp_path / "my.kspec"


def test_an_edit_to_a_used_file_gives_a_new_module(spec):
    first, used = kdsl.load(str(spec)), spec.with_name("defs.kspec")
    assert kdsl.load(spec) is first
    times = used.stat()
    used.write_text("def grow(x) = x * 3\n")
    os.utime(used, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert [module.k(torch.ones(1)) for module in (kdsl.load(spec), first)] == [3, 2]
    assert sorted(path.name for path in spec.parent.iterdir()) == ["defs.kspec", "my.kspec"]


def test_tuning_outlasts_edits_but_stays_with_its_paths(spec):
    built, x = kernel_of(kdsl.load(spec).k), torch.ones(8)
    binding = built.bind(built.arrange({"x": x}))
    tables.add_entry(built.folder, binding.gpu, "k", table_entry(built, binding))
    spec.write_text(spec.read_text() + "# a note\n")
    assert kdsl.which(kdsl.load(spec).k, x).reason == "tuned on interpreter for N=8"
    spec.with_name("defs.kspec").write_text("def grow(x) = x * 3\n")
    assert kdsl.which(kdsl.load(spec).k, x).reason.endswith("(stale: measured on other code)")
    assert kdsl.which(kdsl.load(spec.rename(spec.with_name("other.kspec"))).k, x).source == "default"


TEXT = """
    use "defs.kspec"
    kernel k(x: f32[N]) -> (y: f32[N]):
        y[n] = grow(x[n]) + 1
"""


def test_text_is_built_however_it_is_indented(spec, monkeypatch):
    monkeypatch.chdir(spec.parent)
    package = kdsl.loads(TEXT)
    assert kdsl.loads(TEXT.replace("\n", "\r\n")) is package
    with kdsl.checked():  # which reads the package's copy of the text
        assert package.k(torch.ones(1)) == 3
    assert kdsl.loads(TEXT.replace("+ 1", "+ 2")).k(torch.ones(1)) == 4
    assert pickle.loads(pickle.dumps(package.k)) is package.k
    with pytest.raises(SpecError, match="<string>:4:12"):
        kdsl.loads(TEXT.replace("grow(", "glow("))
    with pytest.raises(TypeError, match=r"kdsl\.load takes a path"):
        kdsl.loads(spec)
    with pytest.raises(ValueError, match=r"kdsl\.loads takes a spec's text"):
        kdsl.load(TEXT)


def test_threads_load_one_module(spec):
    with ThreadPoolExecutor(4) as pool:
        (module,) = set(pool.map(kdsl.load, [spec] * 4))
    assert module.k(torch.ones(1)) == 2


def test_a_damaged_cache_is_mended(spec, home):
    kdsl.load(spec)
    next(home.rglob("_k.py")).write_text("def k(")
    assert kdsl.load(spec).k(torch.ones(1)) == 2


def test_faults_say_what_to_do(spec, monkeypatch):
    with pytest.raises(SpecError, match=r"there is no kernel in .*defs\.kspec"):
        kdsl.load(spec.with_name("defs.kspec"))
    with pytest.raises(SpecError, match=r"absent\.kspec"):
        kdsl.load(spec.with_name("absent.kspec"))
    monkeypatch.setenv("KDSL_HOME", str(spec))
    with pytest.raises(SpecError, match="set KDSL_HOME"):
        kdsl.load(spec)


READER = """
import pickle, sys, torch
function, module = pickle.loads(sys.stdin.buffer.read()), torch.load(sys.argv[1], weights_only=False)
assert [each(torch.ones(1)) for each in (function, module.function, module.package.k)] == [2, 2, 2]
"""


def test_a_new_process_reads_what_was_pickled(spec):
    module = torch.nn.Identity()
    module.package, module.function = kdsl.load(spec), kdsl.load(spec).k
    torch.save(module, path := spec.with_name("module.pt"))
    spec.with_name("defs.kspec").write_text("def grow(x) = x * 3\n")
    assert kdsl.load(spec).k(torch.ones(1)) == 3
    subprocess.run([sys.executable, "-c", READER, path], input=pickle.dumps(module.function), check=True)


def test_a_pickle_whose_package_is_gone_says_what_to_do(spec, home):
    pickled = pickle.dumps(package := kdsl.load(spec))
    del sys.modules[package.__name__]
    shutil.rmtree(home / "loaded")
    with pytest.raises(ModuleNotFoundError, match=r"call kdsl\.load on the same specs"):
        pickle.loads(pickled)
