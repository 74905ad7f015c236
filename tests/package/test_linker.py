"""A package's copy of the device helpers is whole, whichever of them its kernels reach."""

import ast
import re
import subprocess
import sys
from collections import Counter

from kdsl.package import linker
from tests.building import ROOT


def test_each_helper_brings_every_global_that_it_uses(tmp_path):
    helpers = [
        (".".join(path.relative_to(ROOT).with_suffix("").parts), node.name)
        for path in (ROOT / "kdsl" / "device").glob("*/*.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.FunctionDef)
    ]
    assert len(helpers) > 50
    for module, name in helpers:
        reached = linker.reached([linker._helper_module(module).definitions[name]])
        used = {(module, name)}.union(*(each.linked.globals for each in reached))
        for file, text in linker.helper_files(used).items():
            (tmp_path / f"{name}_{module}_{file.replace('/', '_')}").write_text(text, encoding="utf-8")
    undefined = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F821", tmp_path]
    result = subprocess.run(undefined, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_no_helper_hides_another_of_its_name():
    for folder in ("language", "hopper"):
        texts = (path.read_text(encoding="utf-8") for path in (ROOT / "kdsl/device" / folder).glob("*.py"))
        names = Counter(name for text in texts for name in re.findall(r"^(?:def )?([A-Za-z]\w*)(?:\(| = )", text, re.M))
        assert names and [name for name, count in names.items() if count > 1] == []
