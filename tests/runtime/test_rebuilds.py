"""Nothing that PyTorch compiled for one version of a spec serves another."""

import importlib
import json
import os
import subprocess
import sys

import torch

import kdsl
from tests.building import build_text

SPEC = """
kernel typed(x: f32[N]) -> (y: {type}[N]):
    y[n] = 2 * x[n]

kernel sized(x: f32[N]) -> (y: f32[{number} * N]):
    y[n] = 1

kernel shifted(x: f32[N], by: f32 = {number}) -> (y: f32[N]):
    y[n] = x[n] + by

kernel times(x: f32[N], by: f32) -> (y: f32[N]):
    y[n] = x[n] * by

kernel lined(x: f32[N]) -> (y: f32[N]):
    y[n] = x[n]

kernel plain(x: f32[N]) -> (y: f32[N]):
    y[n] = x[n]

kernel plain_backward(dy: f32[N], by: f32 = {number}) -> (dx: f32[N]):
    dx[n] = dy[n] * by

grad lined(dy) -> (x) = times(dy, {number})
grad plain(dy) -> (x) = plain_backward(dy)
"""

# Each call is a graph of its own, and starts as a new process would, so that no change covers for another.
COMPILED = """
import json, sys, torch, mine
from torch._dynamo.utils import counters
from torch._inductor import config

def run(kernel):
    torch._dynamo.reset()
    with config.patch(unsafe_marked_cacheable_functions={}):
        x = torch.full((1,), 2.0, device=sys.argv[1], requires_grad=name in ("lined", "plain"))
        y = torch.compile(lambda x: kernel(x), fullgraph=True)(x)
        return (torch.autograd.grad(y, x, torch.ones_like(y))[0] if x.requires_grad else y).tolist()

found = {}
for name in ("typed", "sized", "shifted", "lined", "plain"):
    found[name] = [run(getattr(each, name)) for each in (mine, torch.ops.mine)]
run(mine.plain)
print(json.dumps([found, counters["aot_autograd"]["autograd_cache_hit"]]))
"""


def test_the_disk_caches_follow_a_rebuild(tmp_path, device):
    def compiled(type, number):
        build_text(SPEC.format(type=type, number=number), tmp_path / "mine")
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "TORCHINDUCTOR_VEC_ISA_OK": "1"}
        printed = subprocess.check_output([sys.executable, "-c", COMPILED, device], cwd=tmp_path, env=environment)
        found, hits = json.loads(printed.splitlines()[-1])
        wanted = {"typed": [4], "sized": [1] * number, "shifted": [2 + number], "lined": [number], "plain": [number]}
        assert found == {name: [value] * 2 for name, value in wanted.items()}
        assert hits  # the caches are in use

    compiled("f16", 2)
    compiled("f32", 3)


def test_dynamo_follows_a_spec_that_is_loaded_again(tmp_path):
    torch._dynamo.reset()
    function = torch.compile(lambda x: mine.typed(x).float() + mine.lined(x), backend="aot_eager", fullgraph=True)
    for type, number in (("bf16", 2), ("f16", 3)):
        (tmp_path / "my.kspec").write_text(
            SPEC.format(type=type, number=number).replace("y[n] = 2", f"y[n] = {number}")
        )
        mine = kdsl.load(tmp_path / "my.kspec")
        assert function(torch.ones(1)) == number + 1


def test_a_forward_keeps_the_backward_that_it_was_built_with(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    x, results = torch.ones(1, requires_grad=True), []
    for number in (2, 3):
        build_text(SPEC.format(type="f32", number=number), tmp_path / "imported_twice")
        importlib.invalidate_caches()
        results.append(importlib.import_module("imported_twice").plain(x))
        for name in [name for name in sys.modules if name.startswith("imported_twice")]:
            del sys.modules[name]
    assert [torch.autograd.grad(y, x)[0] for y in results] == [2, 3]


def test_a_compiled_graph_names_the_interface_but_not_the_triton(tmp_path):
    """So an AOTInductor package runs a rebuilt kernel if that still fits, and otherwise does not find its op."""

    def op_name(text, folder):
        typed = build_text(text, tmp_path / folder).module.typed
        module = type("Module", (torch.nn.Module,), {"forward": lambda _, x: typed(x)})()
        graph = torch.export.export(module, (torch.ones(2),)).run_decompositions().graph
        (node,) = (node for node in graph.nodes if node.op == "call_function")
        return node.target.name().partition("::")[2]

    text = SPEC.format(type="f16", number=2)
    assert (
        op_name(text, "a") == op_name(text.replace("2 * x", "3 * x"), "b") != op_name(text.replace("f16", "bf16"), "c")
    )
