"""The examples in docs/language.md."""

import re
from pathlib import Path

import pytest

from kdsl.diagnostics import SpecError
from kdsl.semantics import load_text

PAGE = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")


def examples(fence: str) -> dict[str, str]:
    blocks = re.findall(rf"^```{fence}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
    return {re.findall(r"kernel (\w+)", block)[0]: block for block in blocks}


@pytest.mark.parametrize("name", examples("kspec"))
def test_example_loads(name: str) -> None:
    assert load_text(examples("kspec")[name]).kernel(name).equations


@pytest.mark.parametrize("name", examples("kspec-error"))
def test_faulty_example_gives_the_error_in_its_comment(name: str) -> None:
    text = examples("kspec-error")[name]
    with pytest.raises(SpecError) as caught:
        load_text(text)
    assert f"# error: {caught.value.diagnostics[0].message}\n" in text
