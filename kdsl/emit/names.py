"""Unique Python names that stay as close as they can to the spec's own."""

import itertools
import keyword
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


def ascii_name(name: str) -> str:
    """Symbols in GPU assembly, and portable file names, are ASCII."""
    plain = re.sub(r"\W", "", unicodedata.normalize("NFKD", name), flags=re.ASCII)
    return plain if plain.isidentifier() else f"v{plain}"


class Namer:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._live = {*reserved, *keyword.kwlist, "__debug__"}
        self._ever = set(self._live)
        self._borrowed: list[str] = []
        self._searched: dict[tuple[str, bool], int] = {}  # every lower suffix is taken

    def claim(self, wanted: str, reusing: bool = False) -> str:
        """With `reusing`, a name that was released may be given out again."""
        wanted = ascii_name(wanted)
        taken = self._live if reusing else self._ever
        first = self._searched.get((wanted, reusing), 1)
        candidates = ((n, f"{wanted}_{n}" if n > 1 else wanted) for n in itertools.count(first))
        self._searched[wanted, reusing], name = next(each for each in candidates if each[1] not in taken)
        self._live.add(name)
        self._ever.add(name)
        self._borrowed += [name] * reusing
        return name

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For one of several functions: the others may reuse the names that it claims with `reusing`."""
        outer, self._borrowed = self._borrowed, []
        yield
        self.release(self._borrowed)
        self._borrowed = outer

    def release(self, names: Iterable[str]) -> None:
        self._live.difference_update(names)
        self._searched.clear()
