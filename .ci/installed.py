"""Run by .ci/install with an installed kdsl, beside a package that it has just built. Takes the checkout's path."""

import sys
from pathlib import Path

import my_kernels
import torch

import kdsl
from kdsl import kernels
from kdsl.runtime import tables

checkout, installed = Path(sys.argv[1]), Path(kdsl.__file__).parent
assert installed.is_relative_to(sys.prefix), installed
for source, target in (("kdsl", ""), ("templates", "templates"), ("generated", "kernels")):
    files = (path for path in (checkout / source).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    missing = [path for path in files if not (installed / target / path.relative_to(checkout / source)).exists()]
    assert not missing, missing
assert any("rms_norm" in tables.read_table(path).kernels for path in tables.table_paths(installed / "kernels"))

x = torch.randn(3, 37)
torch.testing.assert_close(my_kernels.centre(x), x - x.mean(1, keepdim=True))
torch.testing.assert_close(kernels.softmax(x), x.softmax(1))
