"""The Jinja templates that generated code is rendered from."""
