"""The manual's Python examples run as written."""

import re
import sys

import pytest

from tests.building import ROOT, build_text


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "name", "shape"),
    [("README.md", "y", (3, 4096)), ("docs/calling.md", "lse", (1, 2, 5)), ("docs/tuning.md", "x", (8, 100))],
)
def test_examples(page, name, shape, tmp_path, monkeypatch):
    build_text(blocks("README.md", "kspec")[0], tmp_path / "my_kernels")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    namespace = {}
    exec("\n".join(blocks(page, "python")), namespace)
    assert namespace[name].shape == shape


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\(([\w/.]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            text = (page.parent / target if target else page).read_text(encoding="utf-8")
            headings = {
                re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-")
                for line in re.findall(r"^#+ .*", text, re.M)
            }
            assert not anchor or anchor in headings, (page.name, target, anchor)
