"""Finds the steps that a block-sparse mask leaves to a tile of rows."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from kdsl.ir import ops
from kdsl.ir.values import BOOL, FALSE, I32, ONE, Operand, Type, Value, Variable, symbol
from kdsl.lowering.attention import rows
from kdsl.lowering.attention.keys import KeyRange
from kdsl.lowering.parameters import INT, constant
from kdsl.lowering.scope import Scope
from kdsl.schedules.stream.geometry import row_run
from kdsl.schedules.stream.spans import BlockMask


class BlockTests:
    """Tests a chunk of steps at once, with a lane for each. In Gluon those lanes need a layout."""

    def __init__(
        self, outer: Scope, keys: KeyRange, blocks: BlockMask, tile: tuple[Value, Value], layout: Value | None = None
    ) -> None:
        scope, stream = outer.inner(), keys.stream
        self._scope, self._builder, self._keys, self._blocks, self._layout = scope, scope.builder, keys, blocks, layout
        self._run = scope.builder.let("run", ops.maximum(ops.minimum(scope(blocks.length), keys.block), 1).to(INT))
        height = constant("ROW_RUN", row_run(stream, scope.launch.tiles[stream.rows.each]))
        row = tile[0] + scope.lanes(blocks.row, layout) * height
        row = ops.named(blocks.row.name, ops.minimum(row, rows.tile_end(scope, stream.rows.each, *tile) - 1))
        scope.bind(blocks.row, row, row >= 0)

    def count(self, end: Value) -> Value:
        """How many of the steps before `end` some row may see."""
        total = self._builder.variable("visits", 0)
        with self._chunks(0, end, [total]) as (_, some, _):
            self._builder.assign(total, total + _how_many(some))
        return total.value

    @contextmanager
    def visiting(
        self, first: Operand, end: Value, carries: list[Variable], **options: Any
    ) -> Iterator[tuple[Value, Value]]:
        """A loop over those steps. Gives each one's number, and whether only some of its blocks are seen."""
        builder, places = self._builder, self._scope.lanes(self._blocks.column, self._layout)
        with self._chunks(first, end, carries) as (chunk, some, every):
            wanted = builder.variable("wanted", ops.call(Type(symbol("tl.uint64")), "kl.as_bits", some, places))
            whole = builder.let("whole", ops.call(wanted.value.type, "kl.as_bits", every, places))
            visits = builder.let("visits", _how_many(some))
            with builder.only_if(visits > 0), builder.loop("visit", visits, carries=[*carries, wanted], **options):
                bit = builder.declare("bit", Type(I32))
                builder.assign((bit, wanted), ops.call(Type(), "kl.take_lowest", wanted))
                is_partial = (ops.apply(">>", whole, bit) & 1).eq(0) if self._blocks.is_all else FALSE
                yield ops.named("step", chunk + bit), is_partial

    @contextmanager
    def _chunks(
        self, first: Operand, end: Value, carries: Iterable[Variable]
    ) -> Iterator[tuple[Value, Variable, Variable]]:
        """Gives each chunk's first step, which of its steps some row may see, and which all see whole."""
        scope, builder, keys, blocks = self._scope.inner(), self._builder, self._keys, self._blocks
        with builder.loop("chunk", first, end, ahead := scope.block(blocks.column), carries=carries) as chunk:
            steps = builder.let("steps_ahead", chunk + scope.lanes(blocks.column, self._layout))
            exists, (starts, ends) = builder.let("exists", steps < end), keys.tile_at(scope, steps)
            some = builder.variable("some", ops.full((ONE, ahead), False, BOOL, self._layout))
            every = builder.variable("every", exists)
            with builder.loop("offset", 0, keys.block + self._run - 1, self._run, carries=(some, every)) as offset:
                sample = ops.minimum(starts + ops.minimum(offset, keys.block - 1), ends - 1)
                scope.bind(blocks.column, ops.named(blocks.column.name, sample), exists)
                holds = ops.hinted("holds", scope.mask([blocks.row, blocks.column], [blocks.condition]))
                builder.assign((some, every), ops.call(Type(), "kl.some_and_every", some, every, holds))
            yield chunk, some, every


def _how_many(flags: Variable) -> Value:
    return ops.reduce("tl.sum", ops.reduce("tl.sum", flags.to(I32), 1), 0)
