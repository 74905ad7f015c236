"""`kdsl lsp`, through a real client over standard input and output."""

import re

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.uris import to_fs_path

from benchmarks import editing
from benchmarks.editor_client import Editor
from kdsl.diagnostics import SpecError
from kdsl.semantics import load_text
from tests.building import ROOT
from tests.package.test_estimates import SCATTERED

DEFS = "def grow(x) = x * 2\n"
SPEC = '''\
use "defs.kspec"

def half_of(x) = x / 2

kernel norm<T: float>(x: T[M, N], w: T[N]?, eps: f32 = 1e-6) -> (y: T[M, N]):
    """Scales rows.
use it well."""
    let r = rsqrt(mean(n: x[m, n] ** 2) + eps)  # r and x
    y[m, n] = grow(x[m, n]) * r * (w[n] ?? 1)

workload norm wide:
    T = bf16
    N = 4096
    M = 2 * N
    with w

tune norm:
    tile.m in {1, 2}
    require tile.m * N < 100000

kernel running(x: f32[L], cu: i32[B + 1] splits L) -> (y: f32[L], z: f32[B]):
    for b < B, t in cu[b]..cu[b + 1]:
        let r = half_of(x[t])
        y[t] = sum(j in cu[b]..t + 1: x[j]) + r
    for b < B:
        let r = cu[b]
        let cos = cos(r)
        z[b] = cos
'''
SLOW = """
kernel slow(x: f32[M, K], w: f32[N, K]) -> (y: f32[M, N]):
    y[m, n] = sum(k: x[m, k] * w[n, k])

tune slow:
    tiles = 4
"""


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    editor = Editor(root := tmp_path_factory.mktemp("workspace"))
    editor.root = root
    yield editor
    assert editor.close() == 0


class Buffer:
    def __init__(self, editor, path):
        self.editor, self.path, self.document = editor, path, types.TextDocumentIdentifier(path.as_uri())

    def type(self, text):
        self.text = text
        return self.editor.edit(self.path, text)

    def at(self, marked):
        """`marked` is a piece of the text, with ^ for the cursor."""
        before = self.text[: self.text.index(marked.replace("^", "")) + marked.index("^")]
        *lines, last = re.split(r"\r\n?|\n", before)
        return types.Position(len(lines), len(last.encode("utf-16-le")) // 2)

    def hover(self, marked):
        found = self.editor.request(types.TEXT_DOCUMENT_HOVER, types.HoverParams(self.document, self.at(marked)))
        return found and found.contents.value

    def complete(self, marked):
        params = types.CompletionParams(self.document, self.at(marked))
        return {each.label for each in self.editor.request(types.TEXT_DOCUMENT_COMPLETION, params)}

    def definition(self, marked):
        return self.editor.request(
            types.TEXT_DOCUMENT_DEFINITION, types.DefinitionParams(self.document, self.at(marked))
        )

    def rename(self, marked, name):
        """The new text of each file that changes, by the file's name."""
        params = types.RenameParams(self.document, self.at(marked), name)
        texts = {}
        for uri, edits in self.editor.request(types.TEXT_DOCUMENT_RENAME, params).changes.items():
            path = type(self.path)(to_fs_path(uri))
            texts[path.name] = applied(self.text if path == self.path else path.read_text(), edits)
        return texts


def applied(text, edits):
    lines = [each.encode("utf-16-le") for each in re.split(r"(?<=\n)", text)]

    def offset(position):
        return sum(map(len, lines[: position.line])) + 2 * position.character

    data = b"".join(lines)
    for edit in sorted(edits, key=lambda each: -offset(each.range.start)):
        data = data[: offset(edit.range.start)] + edit.new_text.encode("utf-16-le") + data[offset(edit.range.end) :]
    return data.decode("utf-16-le")


@pytest.fixture
def buffer(editor, tmp_path):
    (folder := editor.root / f"a {tmp_path.name}").mkdir()
    (folder / "defs.kspec").write_text(DEFS)
    buffer = Buffer(editor, folder / "mine.kspec")
    assert buffer.type(SPEC) == []
    yield buffer
    editor.notify(types.TEXT_DOCUMENT_DID_CLOSE, types.DidCloseTextDocumentParams(buffer.document))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("grow(x[m, n])", "glow(x[m, n])"),
        ("half_of(x[t])", "half_off(x[t])"),
        ("x / 2", "y / 2"),
        ("(w[n] ?? 1)", "(w[n] ?? 1"),
        ("(w[n] ?? 1)", "(w[m] ?? 1)"),
        ("    N = 4096\n", ""),
        ("tune norm", "tune nrom"),
        ("kernel running", "kernl running"),
        ("kernel running(", "kernel norm("),
        ("z[b] = cos", "z[b] = cos\n        z[b] = 1"),
        ('"defs.kspec"', '"absent.kspec"'),
        ('use "defs', 'kspec 2\nuse "defs'),
    ],
)
def test_errors_are_the_compilers(buffer, old, new):
    found = buffer.type(text := "# moved\n" + SPEC.replace(old, new))
    with pytest.raises(SpecError) as caught:
        load_text(text, buffer.path)
    wanted = [(e.span.line - 1, e.span.column - 1, f"{e.message}\nhelp: {e.hint}") for e in caught.value.diagnostics]
    assert [(each.range.start.line, each.range.start.character, each.message) for each in found] == wanted
    assert buffer.type(SPEC) == []


def test_an_item_that_does_not_parse_hides_nothing_in_the_others(buffer):
    found = buffer.type(SPEC.replace("* r *", "* * r *").replace("z[b] = cos", "z[b] = cu[q]"))
    assert [each.range.start for each in found] == [buffer.at("* ^* r"), buffer.at("cu[^q]")]
    assert buffer.definition("+ ^eps)").range.start == buffer.at("^eps: f32")


def test_a_used_file_is_read_again_when_it_is_saved(buffer):
    buffer.path.with_name("defs.kspec").write_text("def grow(x) = x *\n")
    buffer.editor.notify(types.TEXT_DOCUMENT_DID_SAVE, types.DidSaveTextDocumentParams(buffer.document))
    (found,) = buffer.editor.diagnostics(buffer.path, bool)
    assert found.range.start == buffer.at("^use")
    assert "defs.kspec:1:18: did not expect" in found.message


def test_warnings_follow_the_errors_and_move_with_their_kernel(buffer):
    assert [each.severity for each in buffer.type(SPEC.replace("* r *", "* q *") + SLOW)] == [1]
    _, later = buffer.editor.diagnostics(buffer.path, lambda found: len(found) > 1)
    assert (later.severity, later.range.start) == (2, buffer.at("^tiles"))
    (moved,) = buffer.type("\n\n" + SPEC + SLOW)
    assert (moved.message, moved.range.start) == (later.message, buffer.at("^tiles"))


def test_a_derived_backward_is_planned_and_renamed_with_its_kernel(buffer):
    text = "kernel k(x: f32[N], i: i32[N]) -> (y: f32[N]):\n    y[n] = x[n] * x[n]\ngrad k -> (x)\n"
    assert buffer.type(text) == []
    assert "k_backward: the map schedule" in buffer.hover("grad ^k")
    assert buffer.rename("-> (^x)", "z") == {"mine.kspec": text.replace("x", "z")}
    buffer.type(text.replace("x: f32", "x: i32").replace(" -> (x)", ""))
    (found,) = buffer.editor.diagnostics(buffer.path, bool)
    assert (found.range.start, found.severity) == (buffer.at("^grad"), 1)


def test_a_state_is_known_in_the_whole_kernel(buffer):
    text = (
        "kernel k(x: f32[N]) -> (y: f32[]):\n    y = s[N - 1]\n    for t < N:\n        state s[t] = s[t - 1] + x[t]\n"
    )
    assert buffer.type(text) == []
    assert buffer.definition("= ^s[N").range.start == buffer.at("state ^s")
    assert buffer.hover("state ^s").endswith("f32, over `t < N`")


def test_a_slow_plan_is_warned_of(buffer):
    buffer.type(SPEC + SCATTERED)
    (found,) = buffer.editor.diagnostics(buffer.path, bool)
    assert "'pick' is slow on large" in found.message
    assert found.range.start.line == buffer.at("^y[m] = max").line


@pytest.mark.parametrize(
    ("marked", "wanted"),
    [
        ("let ^r = rsqrt", "```kspec\nlet r = rsqrt(mean(n: x[m, n] ** 2) + eps)\n```\n\nf32, over `m < M`"),
        ("grow(^x[m", "```kspec\nx: T[M, N]\n```\n\nf32, from `T`, over `m < M`, `n < N`"),
        ("2) ^+ eps", "f32, over `m < M`"),
        ("^mean", "`mean`: reducer, written mean(j: term)\n\nf32, over `m < M`"),
        ("^grow", "```kspec\ndef grow(x) = x * 2\n```\n\nf32, over `m < M`, `n < N`"),
        ("mean(^n", "index `n < N`"),
        ("x[^j]", "index `j in cu[b]..t + 1`"),
        ("cos(^r)", "```kspec\nlet r = cu[b]\n```\n\ninteger, from `i32`, over `b < B`"),
        ("^N = 4096", "```kspec\nsize N\n```"),
        ("# ^r and", None),
    ],
)
def test_hover(buffer, marked, wanted):
    buffer.type("# moved\n" + SPEC)
    assert buffer.hover(marked) == wanted


def test_hover_on_a_kernel_has_its_plan(buffer):
    shown = buffer.hover("workload ^norm")
    assert "-> (y: T[M, N]):\n```" in shown
    assert re.search(r"(?s)Scales rows.*norm: the reduce schedule.*wide: row, about [\d.]+ µs", shown)


@pytest.mark.parametrize(
    ("old", "typed", "offered", "withheld"),
    [
        ("+ r\n", "+ (^\n", "r t b cu L half_of grow exp attend top f16 inf", "eps M let kernel _"),
        ("z[b] = cos", "z[b] = 1 + c^", "cos r", "eps"),
        ("* r *", "* r ^*", "if and", "r exp"),
        ("    y[m, n] = grow", "    ^\n    y[m, n] = grow", "let for require state y", "with order const kernel"),
        ("    with w", "    ^", "with order eps", "let r"),
        ("    with w", "    with ^", "w", "r"),
        ("\ntune norm", "\n^\ntune norm", "kernel def workload grad", "let x"),
        ("tune norm:", "tune ^", "norm running", "x"),
        ("tile.m in {1, 2}", "tile.^", "m n", "x"),
        ("tile.m in {1, 2}", "^", "warps tile.m variant require", "x"),
        ("tile.m in {1, 2}", "variant in {^", "row looped", "x"),
        ("* r *", "* T.^ *", "max min", "r"),
        ("w: T[N]?", "w: ^", "T bf16", "exp"),
        ("# r and", "# r ^and", "", "r if"),
    ],
)
def test_completion_in_text_that_is_half_typed(buffer, old, typed, offered, withheld):
    buffer.type((marked := SPEC.replace(old, typed)).replace("^", ""))
    found = buffer.complete(marked)
    assert set(offered.split()) <= found
    assert not set(withheld.split()) & found


@pytest.mark.parametrize(
    ("use", "definition"),
    [
        ("* ^r *", "let ^r = rsqrt"),
        ("cos(^r)", "let ^r = cu"),
        ("2 * ^N", "x: T[M, ^N]"),
        ("with ^w", "^w: T"),
        ("tile.^m in", "x[^m, n] **"),
        ("x[^j]", "sum(^j"),
        ("tune ^norm", "kernel ^norm"),
        ("= ^half_of", "def ^half_of"),
        ("= ^x / 2", "half_of(^x) ="),
    ],
)
def test_definition(buffer, use, definition):
    found = buffer.definition(use)
    assert (found.uri, found.range.start) == (buffer.path.as_uri(), buffer.at(definition))


def test_definition_in_a_used_file_and_of_a_built_in(buffer):
    found = buffer.definition("^grow")
    assert (found.uri, found.range.start) == (buffer.path.with_name("defs.kspec").as_uri(), types.Position(0, 4))
    assert buffer.definition("= ^cos(") is None


@pytest.mark.parametrize(
    ("marked", "old", "times"),
    [
        ("^N = 4096", "N", 6),
        ("* ^r *", "r", 2),
        ("grow(^x", "x", 3),
        ("y[^m", "m", 5),
        ("let ^cos", "cos", 2),
        ("kernel ^norm", "norm", 3),
        ("<^T", "T", 5),
    ],
)
def test_rename_changes_each_use_and_nothing_else(buffer, marked, old, times):
    renamed = buffer.rename(marked, "fresh")["mine.kspec"]
    assert (renamed.count("fresh"), renamed.replace("fresh", old)) == (times, SPEC)
    assert "# r and x" in renamed
    assert buffer.type(renamed) == []
    params = types.ReferenceParams(types.ReferenceContext(True), buffer.document, buffer.at("^fresh"))
    assert len(buffer.editor.request(types.TEXT_DOCUMENT_REFERENCES, params)) == times


def test_renaming_a_def_reaches_the_files_that_use_it(buffer):
    (inner := buffer.path.with_name("inner")).mkdir()
    (inner / "user.kspec").write_text('use "../defs.kspec"\ndef more(x) = grow(x)\n')
    (inner / "apart.kspec").write_text(DEFS)
    assert buffer.rename("^grow", "swell") == {
        "defs.kspec": DEFS.replace("grow", "swell"),
        "mine.kspec": SPEC.replace("grow", "swell"),
        "user.kspec": 'use "../defs.kspec"\ndef more(x) = swell(x)\n',
    }


@pytest.mark.parametrize(
    ("marked", "name", "message"),
    [
        ("* ^r *", "n", "already used"),
        ("def ^half_of", "rsqrt", "already used"),
        ("kernel ^norm", "running", "already used"),
        ("* ^r *", "2r", "cannot be a name"),
        ("* ^r *", "true", "a word of the language"),
        ("* ^r *", "not", "a word of the language"),
    ],
)
def test_a_rename_that_could_change_the_meaning_is_refused(buffer, marked, name, message):
    with pytest.raises(JsonRpcException, match=message):
        buffer.rename(marked, name)


def test_a_rename_is_refused_while_a_use_may_be_hidden(buffer):
    buffer.type(SPEC.replace("M = 2 * N", "M = 2 * N *"))
    with pytest.raises(JsonRpcException, match="does not parse"):
        buffer.rename("x: T[M, ^N]", "width")


def test_places_allow_for_wide_characters_accents_and_line_endings(buffer):
    text = "# \f\u2028\r\nkernel k(e\u0301: f32[N]) -> (\U0001d466: f32[N]):\r\n  \U0001d466[n]=e\u0301[n]+q[n]"
    (found,) = buffer.type(text)
    assert found.range == types.Range(buffer.at("^q"), buffer.at("q^"))
    assert buffer.rename("=^e", "x")["mine.kspec"] == text.replace("e\u0301", "x")
    params = types.DocumentFormattingParams(buffer.document, types.FormattingOptions(2, True))
    edits = buffer.editor.request(types.TEXT_DOCUMENT_FORMATTING, params)
    assert applied(text, edits) == text.replace("  ", "    ").replace("=", " = ").replace("+", " + ") + "\r\n"
    buffer.type(text + "+")
    assert buffer.editor.request(types.TEXT_DOCUMENT_FORMATTING, params) is None


def test_the_benchmark_runs(buffer):
    text = (ROOT / "specs/masked_attention.kspec").read_text(encoding="utf-8")
    assert [row["Edit"] for row in editing.measure(buffer.editor, buffer.path, text, 1)] == list(editing.EDITS)
