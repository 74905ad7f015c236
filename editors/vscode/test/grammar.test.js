// The grammar, through the tokenizer that VS Code uses. The Pygments lexer is held to the same styles.
const assert = require("node:assert/strict");
const fs = require("node:fs");
const { test } = require("node:test");
const oniguruma = require("vscode-oniguruma");
const textmate = require("vscode-textmate");
const { contributes } = require("../package.json");
const { spec, styles } = require("./styles.json");

async function loadGrammar() {
  await oniguruma.loadWASM(fs.readFileSync(require.resolve("vscode-oniguruma/release/onig.wasm")));
  const { path, scopeName } = contributes.grammars[0];
  const loadRaw = async () => textmate.parseRawGrammar(fs.readFileSync(`${__dirname}/../${path}`, "utf8"), path);
  return new textmate.Registry({ onigLib: Promise.resolve(oniguruma), loadGrammar: loadRaw }).loadGrammar(scopeName);
}

test("each word of a spec gets its scope", async () => {
  const grammar = await loadGrammar();
  const found = {};
  let stack = textmate.INITIAL;
  for (const line of spec) {
    const { tokens, ruleStack } = grammar.tokenizeLine(line, stack);
    stack = ruleStack;
    let previous;
    for (const { startIndex, endIndex, scopes } of tokens) {
      const scope = scopes.at(-1).replace(/\.kspec$/, "");
      const words = (found[scope] ??= []);
      const continued = scope === "string.quoted" && scope === previous ? words.pop() : "";
      words.push(continued + line.slice(startIndex, endIndex));
      previous = scope;
    }
  }
  const { source, punctuation, ...styled } = found;
  assert.deepEqual(styled, styles);
});
