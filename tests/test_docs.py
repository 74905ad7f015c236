"""The manual's examples run as written."""

import re
import shlex
import sys

import pytest
import torch

import kdsl
from kdsl.cli import main
from kdsl.kernels import linear
from kdsl.reference import make_inputs, small_cases
from tests.building import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
WALKTHROUGHS = {"README.md": "my.kspec", "docs/tutorial.md": "gated.kspec"}
COMPILED = "docs/pytorch.md"  # its examples take seconds, and run with the drop-ins' tests
COMPARED = ("docs/gallery.md", "docs/migrating.md")  # test_gallery.py runs their specs against the code beside them


def fences(page):
    return re.findall(r"^```([\w-]+)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [text for each, text in fences(page) if each == language]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where the reader works: the current folder, from which packages are imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("page", "spec"), WALKTHROUGHS.items())
def test_walkthrough(page, spec, folder, monkeypatch, capsys):
    """In the page's order, as on a machine with no GPU. A text block quotes the command before it."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    namespace, printed = {}, ""
    for language, text in fences(page):
        if language == "kspec":
            with (folder / spec).open("a") as file:
                file.write(text)
        elif language == "python":
            exec(text, namespace)
        elif language == "text":
            assert {line.strip() for line in text.splitlines()} - {"..."} <= set(map(str.strip, printed.splitlines()))
        for line in re.findall(r"^kdsl .*", text, re.MULTILINE) if language == "sh" else ():
            monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
            with pytest.raises(SystemExit) as ended:
                main()
            printed = "".join(capsys.readouterr())
            assert "needs a GPU" in printed if sys.argv[1] in ("tune", "bench") else not ended.value.code, printed
    assert namespace["y"].isfinite().all()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in (*WALKTHROUGHS, COMPILED)]
)
def test_python_examples(page, folder):
    (folder / "my.kspec").write_text(blocks("README.md", "kspec")[0])
    taken_as_known = {"kdsl": kdsl, "torch": torch, "linear": linear, "x": torch.randn(3, 40), "w": torch.randn(5, 40)}
    exec("\n".join(blocks(page, "python")), taken_as_known if page == "docs/products.md" else {})


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=f"{page}-{number}")
        for page in PAGES
        if page not in (*WALKTHROUGHS, *COMPARED)
        for number, text in enumerate(blocks(page, "kspec"))
    ],
)
def test_spec_examples(text, build):
    built = build(text)
    for kernel in built.program.kernels:
        trial = built.trial(kernel.name, make_inputs(kernel, next(iter(small_cases(kernel)))))
        assert trial.mismatch(trial.built.choose(trial.binding).config) is None


def test_links_lead_somewhere():
    for page in (ROOT / each for each in (*PAGES, "CHANGELOG.md")):
        for target, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            text = (page.parent / target if target else page).read_text(encoding="utf-8")
            headings = {
                re.sub(r"[^\w -]", "", line).strip().lower().replace(" ", "-")
                for line in re.findall(r"^#+ .*", text, re.M)
            }
            assert not anchor or anchor in headings, (page.name, target, anchor)
