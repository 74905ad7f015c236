// Starts `kdsl lsp` for .kspec files. Highlighting works without it.
const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = async (context) => {
  const command = vscode.workspace.getConfiguration("kdsl").get("command");
  const fileEvents = vscode.workspace.createFileSystemWatcher("**/*.kspec");
  context.subscriptions.push(fileEvents);
  const documentSelector = ["file", "untitled"].map((scheme) => ({ scheme, language: "kspec" }));
  client = new LanguageClient("kdsl", { command, args: ["lsp"] }, { documentSelector, synchronize: { fileEvents } });
  try {
    await client.start();
  } catch {
    client = undefined;
    const advice = 'Install kdsl with its "lsp" extra, and set kdsl.command to its path.';
    vscode.window.showErrorMessage(`Could not run "${command} lsp". ${advice}`);
  }
};

exports.deactivate = () => client?.stop();
