"""Picks among configurations that tie, so that a table holds few and a server compiles few."""

from collections import Counter
from collections.abc import Sequence

from kdsl.runtime.tables import Entry
from kdsl.tuning.space import key_of


def cover(ties: Sequence[Sequence[Entry]], table: Sequence[Entry]) -> list[Entry]:
    """One of each shape's tied entries, which come fastest first. What the table keeps for other shapes is free."""
    shapes = [tied[0].shape for tied in ties]
    chosen = {key_of(entry.config) for entry in table if all(shape.distance(entry.shape) for shape in shapes)}
    keys = [[key_of(entry.config) for entry in tied] for tied in ties]
    while bare := [own for own in keys if chosen.isdisjoint(own)]:
        # Among equal counts, a Counter gives what it met first, and so the faster.
        chosen.add(Counter(key for own in bare for key in own).most_common(1)[0][0])
    return [next(entry for entry in tied if key_of(entry.config) in chosen) for tied in ties]
