"""Each spec of the gallery and of the page on migrating, against the code that stands beside it."""

import os
import re
import shlex
import subprocess
import sys

import pytest
import torch

from kdsl.cli import main
from kdsl.cli.peer import compare, peer_of
from kdsl.reference import make_inputs, small_cases
from kdsl.runtime.autograd import as_results
from kdsl.tuning.trial import copy_inputs
from tests.building import on
from tests.test_docs import COMPARED, blocks

GALLERY, MIGRATING = COMPARED
SPECS = {re.search(r"kernel (\w+)", text)[1]: (page, text) for page in COMPARED for text in blocks(page, "kspec")}


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("name", [name for name in SPECS if name not in ("softmax", "dynamic_tanh")])
def test_a_spec_gives_what_its_pytorch_gives(name, build, device):
    page, text = SPECS[name]
    exec("\n".join(blocks(page, "python")), namespace := {})
    built = build(text)
    kernel = built.program.kernel(name)
    inputs = on(device, make_inputs(kernel, next(iter(small_cases(kernel)))))
    own, theirs = copy_inputs(inputs), copy_inputs(inputs)
    leaves = [each.name for each in kernel.inputs if "\ngrad " in text and inputs[each.name].is_floating_point()]
    for tensor in (each[leaf] for each in (own, theirs) for leaf in leaves):
        tensor.requires_grad_()
    results, wanted = getattr(built.module, name)(**own), peer_of(namespace[name], kernel)(theirs)
    written = {each.name: own[each.name] for each in kernel.inputs if each.role == "inout"}
    written |= {each.name: value.detach() for each, value in zip(kernel.outputs, as_results(results), strict=False)}
    assert compare(kernel, written, wanted, theirs).fault is None
    if leaves:
        for each in (results, wanted):
            sum(value.sin().sum() for value in as_results(each)).backward()
        gradients = ({leaf: each[leaf].grad for leaf in leaves} for each in (own, theirs))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_the_triton_kernel_gives_what_its_spec_gives(build, tmp_path):
    (text,) = blocks(MIGRATING, "py")
    x = torch.randn(37, 3).T
    torch.save(x, tmp_path / "x")
    (tmp_path / "by_hand.py").write_text(text + "torch.save(softmax(torch.load('x')), 'y')\n")
    subprocess.run([sys.executable, "by_hand.py"], cwd=tmp_path, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    torch.testing.assert_close(build(SPECS["softmax"][1]).module.softmax(x), torch.load(tmp_path / "y"))


def test_the_first_question_is_one_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.kspec").write_text(SPECS["dynamic_tanh"][1])
    (tmp_path / "model.py").write_text(blocks(MIGRATING, "python")[0])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", shlex.split(blocks(MIGRATING, "sh")[0]))
    with pytest.raises(SystemExit) as ended:
        main()
    del sys.modules["model"]
    assert ended.value.code == 0
    assert " yes " in capsys.readouterr().out
