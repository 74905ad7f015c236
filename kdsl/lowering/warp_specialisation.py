"""What Hopper's warp-specialised kernels are built from: mbarrier rings and asynchronous wgmma."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from kdsl.ir import ops
from kdsl.ir.builder import Builder
from kdsl.ir.values import F32, FALSE, TRUE, Operand, Type, Value, lift


def accumulator_layout(name: str, width: Value, bits: int = 16) -> Value:
    """The layout of the result of a wgmma whose operands have so many bits."""
    return ops.named(name, ops.constexpr("hopper.mma_layout", width, bits))


def allocate(slots: Operand, dtype: Value, rows: Operand, width: Operand) -> Value:
    return ops.effect("hopper.allocate", dtype, slots, rows, width)


class Ring:
    """Slots of shared memory that a producer fills and consumers release in turn. Their uses are numbered from 0."""

    def __init__(
        self,
        builder: Builder,
        name: str,
        slots: Value,
        tiles: Iterable[tuple[Value, Operand, Operand] | Value],
        consumers: Operand,
        by_tma: Value = TRUE,
        has_last: Value = TRUE,
    ) -> None:
        """Each slot has these tiles, each allocated or given by its type, rows and width. Some calls lack the last."""
        self._builder, self._by_tma, self._has_last = builder, by_tma, has_last
        buffers = self._present(tuple(each if isinstance(each, Value) else allocate(slots, *each) for each in tiles))
        self.variable = builder.variable(name, ops.effect("hopper.make_ring", buffers, by_tma, consumers))

    def tma_load(self, number: Operand, descriptors: tuple[Value, ...], coordinates: tuple[Value, ...]) -> None:
        self._builder.call("hopper.tma_load", self.variable, number, *map(self._present, (descriptors, coordinates)))

    def _present(self, for_each_tile: tuple[Value, ...]) -> Value:
        return ops.choose(self._has_last, for_each_tile, for_each_tile[:-1])

    @contextmanager
    def gathering(self, number: Operand, by_tma: Value) -> Iterator[None]:
        """Around the gathers that fill a slot. `by_tma` says whether the ring was made for that."""
        self._builder.call("hopper.wait_free", self.variable, number)
        yield
        self._builder.call("hopper.commit", self.variable, number, by_tma)

    def wait(self, number: Operand, exists: Operand = True) -> None:
        self._builder.call("hopper.wait_full", self.variable, number, self._by_tma, *[exists] * (exists is not True))

    def tile(self, number: Operand, which: int = 0) -> Value:
        return ops.call(Type(), "hopper.slot", self.variable, number, *[which] * bool(which))

    def tiles(self, number: Operand) -> Value:
        return ops.call(Type(), "hopper.tiles", self.variable, number)

    def release(self, number: Operand) -> None:
        self._builder.call("hopper.release", self.variable, number)


def allocate_rows(slots: Operand, rows: Operand) -> Value:
    return ops.effect("hopper.allocate_rows", slots, rows)


class Handoff(Ring):
    """A ring that a warp group fills from its registers. One arrival fills a slot, and its readers fence."""

    def __init__(self, builder: Builder, name: str, buffers: tuple[Value, ...], consumers: Operand) -> None:
        self._builder, self._by_tma = builder, FALSE
        self.variable = builder.variable(name, ops.effect("hopper.make_ring", buffers, TRUE, consumers))

    def hand_over(self, number: Operand, values: tuple[Value, ...]) -> None:
        self._builder.call("hopper.hand_over", self.variable, number, values)

    def rows(self, number: Operand, which: int, count: Value, layout: Value) -> Value:
        """A vector that was handed over, to be laid down a tile of this layout."""
        return ops.effect("hopper.take_rows", self.variable, number, which, layout, type=Type(F32, (count,)))


def in_layout(tile: Value, layout: Value) -> Value:
    return ops.call(tile.type._replace(layout=layout), "gl.convert_layout", tile, layout)


def transposed(tile: Value) -> Value:
    """The transpose of a tile in shared memory."""
    return ops.call(Type(), ".permute", tile, (1, 0))


def wgmma(a: Operand, b: Value, acc: Value | Type) -> Value:
    """Starts `acc + a @ b`, or just `a @ b` if given a type."""
    if isinstance(acc, Type):
        return ops.effect("hopper.wgmma", a, b, type=acc)
    return ops.effect("hopper.wgmma", a, b, acc, type=acc.type)


def wait(started: Operand, pending: Operand, *operands: Operand) -> Value:
    """A wgmma's result, once only `pending` later ones still run. The operands' registers are read until then."""
    return ops.effect("hopper.wait", pending, started, *operands, type=lift(started).type)
