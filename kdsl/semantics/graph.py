"""Interned graphs, of a spec's expressions and of the tile IR's values.

Two nodes that mean the same are one object, so `is`, `==` and hashing cost nothing however deep the graph, and a
repeated subexpression is shared.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

N = TypeVar("N", bound="Node")
T = TypeVar("T")
_interned: weakref.WeakValueDictionary[tuple[type, object], Any] = weakref.WeakValueDictionary()


@dataclass_transform(eq_default=False, frozen_default=True)
@dataclass(frozen=True, eq=False, init=False)
class Node:
    """Each subclass is a frozen dataclass too. It has no metaclass, which would slow every `isinstance`."""

    IS_LITERAL: ClassVar[bool] = False  # it goes by its repr, which keeps 1, 1.0, true and the two zeros apart
    __match_args__: ClassVar[tuple[str, ...]]  # its fields

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, init=False)(cls)

    def __new__(cls, *parts: Any, **named: Any) -> Self:
        fields = cls.__match_args__
        if named or len(parts) != len(fields):
            parts += tuple(named.pop(each) if each in named else getattr(cls, each) for each in fields[len(parts) :])
            assert not named and len(parts) == len(fields), f"{cls.__name__} takes {fields}"
        key = cls, repr(parts) if cls.IS_LITERAL else parts
        if (node := _interned.get(key)) is None:
            node = object.__new__(cls)
            node.__dict__.update(zip(fields, parts))  # noqa: B905
            node.__post_init__()
            node = _interned.setdefault(key, node)
        return node  # type: ignore[no-any-return]

    def __post_init__(self) -> None:
        pass

    @cached_property
    def children(self) -> tuple[Any, ...]:
        flat = [item for part in self._parts() for item in (part if isinstance(part, tuple) else (part,))]
        return tuple([item for item in flat if isinstance(item, Node)])

    def map_children(self, change: Callable[[Any], Node]) -> Self:
        def apply(part: Any) -> Any:
            if isinstance(part, tuple):
                return tuple(map(apply, part))
            return change(part) if isinstance(part, Node) else part

        parts = self._parts() if self.children else []
        changed = list(map(apply, parts))
        return self if changed == parts else type(self)(*changed)

    def _parts(self) -> list[Any]:
        return [getattr(self, name) for name in self.__match_args__]


def descend(roots: Iterable[T], below: Callable[[T], Iterable[T]]) -> list[T]:
    """The roots and all that `below` leads to, each once, parents first and from the left."""
    found, pending = dict[T, None](), list(roots)[::-1]
    while pending:
        if (node := pending.pop()) not in found:
            found[node] = None
            pending += list(below(node))[::-1]
    return list(found)


def walk(*roots: N, skipping: Iterable[N] = ()) -> Iterator[N]:
    """Every distinct node under the roots, children first."""
    seen: set[N] = set()
    skipped = skipping if isinstance(skipping, set | dict) else set(skipping)
    parents: list[N] = []
    unvisited = [iter(roots)]
    while unvisited:
        for node in unvisited[-1]:
            if node not in seen and node not in skipped:
                seen.add(node)
                if node.children:
                    parents.append(node)
                    unvisited.append(iter(node.children))
                    break
                yield node
        else:
            unvisited.pop()
            if parents:
                yield parents.pop()
