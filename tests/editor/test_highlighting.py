"""The Pygments lexer. .ci/editors runs the TextMate grammar through VS Code's tokenizer."""

import json
import pkgutil
import tomllib

from pygments.token import Token

from kdsl.editor.highlighting import KspecLexer, _Style, textmate_grammar
from tests.building import ROOT

EXTENSION = ROOT / "editors/vscode"


def test_each_word_gets_its_style():
    sample = json.loads((EXTENSION / "test/styles.json").read_text(encoding="utf-8"))
    scopes, found = dict(each.value for each in _Style), {}
    for token, text in KspecLexer().get_tokens("\n".join(sample["spec"])):
        if scopes[token] not in (None, "punctuation"):
            found.setdefault(scopes[token], []).extend(text.splitlines())
    assert found == sample["styles"]


def test_the_stock_specs_have_no_character_that_it_does_not_know():
    for path in ROOT.glob("specs/*.kspec"):
        tokens = list(KspecLexer().get_tokens(text := path.read_text(encoding="utf-8")))
        assert "".join(word for _, word in tokens) == text
        assert Token.Error not in dict(tokens)


def test_pygments_is_told_of_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert pkgutil.resolve_name(project["entry-points"]["pygments.lexers"]["kspec"]) is KspecLexer


def test_the_extension_has_the_current_grammar():
    path = "editors/vscode/syntaxes/kspec.tmLanguage.json"
    advice = f"run python -m kdsl.editor.highlighting > {path}"
    assert (ROOT / path).read_text(encoding="utf-8") == textmate_grammar() + "\n", advice
