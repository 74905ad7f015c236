// The extension's own code, with stand-ins for VS Code and its client. The command that it runs is the real one.
const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const Module = require("node:module");
const { test } = require("node:test");
const { contributes } = require("../package.json");

const seen = { command: contributes.configuration.properties["kdsl.command"].default, errors: [] };

function framed(message) {
  const body = JSON.stringify({ jsonrpc: "2.0", ...message });
  return `Content-Length: ${body.length}\r\n\r\n${body}`;
}

class LanguageClient {
  constructor(_name, server) {
    this.server = server;
  }

  async start() {
    const input = framed({ id: 1, method: "initialize", params: { processId: null, capabilities: {} } });
    seen.answer = execFileSync(this.server.command, this.server.args, { input, encoding: "utf8" });
  }
}

const standIns = {
  vscode: {
    workspace: { getConfiguration: () => ({ get: () => seen.command }), createFileSystemWatcher: () => ({}) },
    window: { showErrorMessage: (message) => seen.errors.push(message) },
  },
  "vscode-languageclient/node": { LanguageClient },
};
const load = Module._load;
Module._load = (name, ...rest) => standIns[name] ?? load(name, ...rest);
const extension = require("../extension.js");

test("it starts the server", async () => {
  await extension.activate({ subscriptions: [] });
  assert.deepEqual(seen.errors, []);
  assert.match(seen.answer, /"hoverProvider": ?true/);
});

test("it says what to do if the command is not there", async () => {
  seen.command = "./absent/kdsl";
  await extension.activate({ subscriptions: [] });
  assert.match(seen.errors[0], /Could not run ".\/absent\/kdsl lsp".*set kdsl.command/);
});
