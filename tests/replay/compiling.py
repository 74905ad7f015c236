"""Compiles a launch, unless one with the same source, or failing that the same Triton IR, is in the cache."""

import ast
import contextlib
import functools
import inspect
import io
import re
import sys
import textwrap
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import triton
from triton.compiler import make_backend
from triton.runtime.jit import JITCallable

from tests.replay.records import Binary, cached, digest, is_cached

_begun: set[Any] = set()  # the definitions whose digest has been asked for


class _Stopped(BaseException):
    """Ends a compile early, with what it had reached."""


def source_key(compile_launch: Callable[[], Any], rewrites: str) -> str:
    """Of all that the binary depends on. Triton's own key changes with comments and line numbers."""
    source, target, options = _inputs(compile_launch)
    constants = {path: _described(value) for path, value in source.constants.items()}
    function, types = _described(source.fn), list(source.signature.values())
    return digest(function, types, constants, source.attrs, _settings(target, options, rewrites))


def binary(compile_launch: Callable[[], Any], rewrites: str, resources: Callable[[Any], dict[str, int]]) -> Binary:
    source, target, options = _inputs(compile_launch)
    backend, keys = type(make_backend(target)), []
    add_stages = backend.add_stages

    def stop_if_known(module: Any) -> Any:
        """After the first stage, helpers are inlined and dead values dropped. It prints with no names."""
        ir = re.sub(rf"@{source.name}\b", "@kernel", module.str_nodebug())
        keys.append(digest(ir, _settings(target, options, rewrites)))
        return _stop() if is_cached(keys[0]) else module

    def add_watched_stages(self: Any, stages: dict[str, Any], *more: Any) -> None:
        add_stages(self, stages, *more)
        name, first = next(iter(stages.items()))
        stages[name] = lambda *arguments: stop_if_known(first(*arguments))

    def summary() -> Binary:
        assembly = compiled.asm.get("ptx") or compiled.asm["amdgcn"]
        return Binary(assembly.replace(source.name, "kernel"), compiled.asm.get("cubin", b""), resources(compiled))

    with (
        mock.patch.object(backend, "add_stages", add_watched_stages),
        contextlib.redirect_stdout(io.StringIO()),  # Triton prints all the assembly that ptxas refuses
        contextlib.suppress(_Stopped),
    ):
        compiled = compile_launch()
    return cached(keys[0], summary)


def _stop(*reached: Any) -> None:
    raise _Stopped(*reached)


def _inputs(compile_launch: Callable[[], Any]) -> tuple[Any, ...]:
    """The source, target and options that it gives Triton."""
    try:
        with mock.patch.object(triton, "compile", lambda source, target, options: _stop(source, target, options)):
            compile_launch()
    except _Stopped as stopped:
        return stopped.args
    raise AssertionError("the launch was compiled without triton.compile")


def _settings(target: Any, options: dict[str, Any], rewrites: str) -> str:
    return digest(target, sorted(options.items()), _parsed(rewrites)[0])


def _described(value: Any) -> str:
    """A function or class by its code and all that it reaches, unless it is Triton's own."""
    plain: Any = value.fn if isinstance(value, JITCallable) else value
    is_definition = inspect.isfunction(plain) or inspect.isclass(plain)
    if not is_definition:
        return value.__name__ if isinstance(value, ModuleType) else repr(value)
    if plain.__module__.partition(".")[0] in ("triton", *sys.stdlib_module_names):
        return f"{plain.__module__}.{plain.__qualname__}"
    return _code_digest(plain)


@functools.cache
def _code_digest(definition: Any) -> str:
    if definition in _begun:
        return "recursion"
    _begun.add(definition)
    text, names = _parsed(inspect.getsource(definition))
    reached = []
    for first, *attributes in names:
        value = vars(sys.modules[definition.__module__]).get(first)
        while attributes and isinstance(value, ModuleType):
            value = getattr(value, attributes.pop(0), None)
        reached.append("" if isinstance(value, ModuleType) else _described(value))
    return digest(text, reached)


@functools.cache
def _parsed(code: str) -> tuple[str, list[list[str]]]:
    """The code without comments or docstrings, and the dotted names in it."""
    tree, names = ast.parse(textwrap.dedent(code)), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            del node.body[0]
        elif isinstance(node, ast.Name | ast.Attribute):
            names.add(node.id if isinstance(node, ast.Name) else ast.unparse(node))
    return ast.dump(tree), [name.split(".") for name in sorted(names)]
