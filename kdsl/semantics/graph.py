"""Interned graphs, of a spec's expressions and of the tile IR's values.

Two nodes that mean the same are one object, so `is`, `==` and hashing cost nothing however deep the graph, and a
repeated subexpression is shared.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar, dataclass_transform

N = TypeVar("N", bound="Node")
_NUMBERS = (bool, int, float)


class _Interned(type):
    nodes: ClassVar[weakref.WeakValueDictionary[tuple[Any, ...], Any]] = weakref.WeakValueDictionary()
    __dataclass_fields__: dict[str, Any]

    def __call__(cls, *parts: Any, **named: Any) -> Any:
        if named or len(parts) < len(cls.__dataclass_fields__):
            parts = tuple(super().__call__(*parts, **named)._parts())
        # repr keeps 1, 1.0, true and the two zeros apart.
        key = (cls, *[repr(part) if type(part) in _NUMBERS else part for part in parts])
        if (node := _Interned.nodes.get(key)) is None:
            node = _Interned.nodes.setdefault(key, super().__call__(*parts))
        return node


@dataclass_transform(eq_default=False, frozen_default=True)
@dataclass(frozen=True, eq=False)
class Node(metaclass=_Interned):
    """Each subclass is a frozen dataclass too."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)

    @cached_property
    def children(self) -> tuple[Any, ...]:
        flat = (item for part in self._parts() for item in (part if isinstance(part, tuple) else (part,)))
        return tuple(item for item in flat if isinstance(item, Node))

    def map_children(self: N, change: Callable[[Any], Node]) -> N:
        def apply(part: Any) -> Any:
            if isinstance(part, tuple):
                return tuple(map(apply, part))
            return change(part) if isinstance(part, Node) else part

        parts = self._parts() if self.children else []
        changed = list(map(apply, parts))
        return self if changed == parts else type(self)(*changed)

    def _parts(self) -> list[Any]:
        return [getattr(self, name) for name in self.__dataclass_fields__]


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
