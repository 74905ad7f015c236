"""Tools for writing specs: the formatter, the language server and highlighting."""
