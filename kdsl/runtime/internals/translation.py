"""Turns Triton functions into plain Python that calls an interpreter's semantics.

Triton's own way is to patch `triton.language`, which breaks whatever another thread compiles meanwhile. Here each
function is compiled again with globals of its own, and values take subclasses whose operators need no compiler.
"""

from __future__ import annotations

import ast
import builtins
import functools
from collections.abc import Callable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_JIT_TYPES = (JITFunction, interpreter.InterpretedFunction)


@functools.cache
def as_jit(function: Any) -> Any:
    """Under TRITON_INTERPRET, `triton.jit` gives a function that knows neither its source nor its parameters."""
    return function if isinstance(function, JITFunction) else JITFunction(function.fn, **function.kwargs)


class Translator:
    def __init__(self, semantic: Any, replacements: Mapping[tuple[ModuleType, str], Any]) -> None:
        self._semantic, self._replacements = semantic, replacements
        self._functions: dict[Any, Function] = {}
        self._subclasses = {
            tl.tensor: self._subclass(
                tl.tensor,
                __index__=lambda tensor: int(tensor.handle.data.item()),
                __bool__=lambda tensor: bool(tensor.handle.data.item()),
                T=property(lambda tensor: tensor.trans()),
            ),
            tl.tensor_descriptor: self._subclass(tl.tensor_descriptor),
        }

    def translate(self, value: Any) -> Any:
        """What a global, or a member of a module, stands for in translated code."""
        if isinstance(value, ModuleType):
            return _Module(functools.partial(self._member, value))
        if isinstance(value, _JIT_TYPES):
            return self._functions.setdefault(value.fn, Function(value, self))
        if not tl.core.is_builtin(builtin := _unpatched(value)):
            return value
        return lambda *args, **kwargs: self.adopt(builtin(*args, **kwargs, _semantic=self._semantic))

    def adopt(self, value: Any) -> Any:
        if (subclass := self._subclasses.get(type(value))) is not None:
            value.__class__ = subclass
        elif isinstance(value, tuple | tl.tuple):
            for each in value:
                self.adopt(each)
        return value

    def compile(self, function: Any) -> Callable[..., Any]:
        """From the source as it was imported, since a rebuild may have replaced the file."""
        jit = as_jit(function)
        tree = ast.parse(jit.src)
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & jit.fn.__globals__.keys()
        scope = vars(interpreter) | {name: each for (at, name), each in self._replacements.items() if at is builtins}
        scope |= {name: self.translate(jit.fn.__globals__[name]) for name in used}
        scope["interpreter_semantic"] = SimpleNamespace(
            to_tensor=lambda *args: self.adopt(self._semantic.to_tensor(*args))  # for every assignment
        )
        tree = ast.fix_missing_locations(interpreter.ASTTransformer().visit(tree))
        ast.increment_lineno(tree, jit.starting_line_number + len(jit.raw_src) - len(jit.src.splitlines()) - 1)
        defined: dict[str, Callable[..., Any]] = {}
        exec(compile(tree, jit.fn.__code__.co_filename, "exec"), scope, defined)
        return defined[jit.fn.__name__]

    def _member(self, module: ModuleType, name: str) -> Any:
        return self._replacements.get((module, name)) or self.translate(getattr(module, name))

    def _subclass(self, base: type, **members: Any) -> type:
        """`x.sum()` is `tl.sum(x)`, so a method that is no builtin may be one of Triton's own functions."""
        for name in dir(base):
            if tl.core.is_builtin(_unpatched(getattr(base, name))):
                members.setdefault(name, self.translate(getattr(base, name)))
            elif isinstance(getattr(tl, name, None), _JIT_TYPES):
                members[name] = functools.partialmethod(self.translate(getattr(tl, name)))
        return type(base.__name__, (base,), members)


class Function:
    """It is translated when it is first called."""

    def __init__(self, original: Any, translator: Translator) -> None:
        self.original, self._translator = original, translator
        self._python: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._python = self._python or self._translator.compile(self.original)
        return self._python(*args, **kwargs)


class _Module:
    def __init__(self, member: Callable[[str], Any]) -> None:
        self.__member = member

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, self.__member(name))


def _unpatched(value: Any) -> Any:
    """Triton's own interpreter wraps the builtins while it runs, and leaves some wrapped for good."""
    while getattr(value, "__module__", None) == interpreter.__name__ and getattr(value, "__kwdefaults__", None):
        value = value.__kwdefaults__["member"]
    return value
