"""Works out a chunk's factors, which need neither the state nor the values."""

from typing import NamedTuple

from kdsl.ir import ops
from kdsl.ir.values import F32, I32, Type, Value
from kdsl.lowering import dots
from kdsl.lowering.parameters import DTYPES, element_type
from kdsl.lowering.scan import program
from kdsl.lowering.scan.scopes import ChunkScope, rounded
from kdsl.lowering.scope import spec_line
from kdsl.schedules.scan.bodies import Chunked
from kdsl.schedules.scan.factors import Factor, stored_vectors
from kdsl.schedules.scan.matrix import Matrix
from kdsl.schedules.scan.sweep import Sweep
from kdsl.semantics.expr import Expr, Index, Load


class SplitDecays(NamedTuple):
    """As `kl.split_decays` gives them."""

    late: Value
    early: Value
    from_start: Value
    to_end: Value


class Operands:
    """A matrix's keys and decays, with a row for each step.

    The signs of the decays so far go into the keys and the queries, which leaves the decays positive.
    """

    def __init__(self, scope: ChunkScope, sweep: Sweep, matrix: Matrix, by_rows: bool, is_reversed: bool) -> None:
        self._scope, self._time, self._matrix, self.is_reversed = scope, sweep.time, matrix, is_reversed
        self.dtype, self.precision = element_type(matrix.element), dots.precision(matrix.log_decay, matrix.log_decay)
        self._stored: dict[Expr, Value] = {}
        self._keep_as_stored(stored_vectors(sweep, matrix))
        along = matrix.rows if by_rows else None
        logs = ops.apply("kl.log2_decays", self.tile(matrix.log_decay, along))
        self.logs = ops.named("logs", logs, spec_line(sweep.steps[0].span))
        self._signs: Value | None = None
        if matrix.signed is not None:
            self._signs = ops.named("signs", ops.where(self.tile(matrix.signed, along) < 0, -1.0, 1.0))

    def _keep_as_stored(self, loads: list[Load]) -> None:
        for load in loads:
            self._stored[load] = self._scope.as_stored(load)
            self._scope.define(load, self._stored[load].to(F32))  # so that a norm shares the one load

    def vector(self, node: Expr, lag: int) -> Value:
        tile = self._stored.get(node) or self.tile(node, self._matrix.rows)
        return ops.named(self._scope.name(node, "vector"), self.with_signs(tile, lag))

    def with_signs(self, tile: Value, lag: int) -> Value:
        """Those of the decays up to each step, or with a `lag` of 1 up to the one before."""
        if self._signs is None:
            return tile
        running = ops.call(self._signs.type, "kl.running_signs", self._signs, self.is_reversed)
        running = ops.named("signs_so_far", running)
        return tile * (running * self._signs if lag else running)

    @property
    def mild_block(self) -> Value:
        return ops.named("size", ops.call(Type(I32), "kl.mild_block", self.logs, self.dtype))

    def split_decays(self, size: Value, is_whole: Value, lag: int, is_reversed: bool) -> SplitDecays:
        ones = self.triangle(0, is_reversed, "f16")
        found = ops.call(Type(), "kl.split_decays", self.logs, size, is_whole, ones, lag, is_reversed, self.dtype)
        return SplitDecays(*ops.results(found, [(name, self.logs.type) for name in SplitDecays._fields]))

    def triangle(self, lag: int, is_reversed: bool, dtype: str) -> Value:
        return ops.named("ones", ops.call(Type(), "kl.triangle", self.logs, lag, is_reversed, DTYPES[dtype]))

    def decays_between(self, lag: int) -> Value:
        square = Type(F32, self.logs.shape[:1] * 2)
        return ops.named("decays", ops.call(square, "kl.decays_between", self.logs, lag, self.is_reversed))

    def tile(self, node: Expr, along: Index | None) -> Value:
        return program.padded(self._scope, node, (self._time, *([along] if along else [])))

    def rounded(self, tile: Value) -> Value:
        return rounded(tile, self.dtype)

    def dot(self, a: Value, b: Value, total: Value | None = None) -> Value:
        return self._scope.dot(a, b, total, self.precision, self.dtype)


class Factors(Operands):
    def __init__(self, scope: ChunkScope, body: Chunked) -> None:
        super().__init__(scope, body.sweep, body.matrix, body.matrix.has_row_decays, body.sweep.is_reversed)
        self.scores = {pair: self._scores(*pair) for pair in body.matrix.pairs}  # in f32

    def __getitem__(self, factor: Factor) -> Value:
        return ops.named(factor.kind, self._value(factor))

    def _value(self, factor: Factor) -> Value:
        matrix, logs = self._matrix, self.logs
        match factor:
            case Factor("scalar", (number,)):
                return self.tile(matrix.scalars[number], None)
            case Factor("from_start", (reader,)) if matrix.has_row_decays:
                return self._split(matrix.readers[reader].lag).from_start
            case Factor("to_end") if matrix.has_row_decays and matrix.readers:
                return self._split(matrix.readers[0].lag).to_end
            case Factor("from_start", (reader,)):
                return ops.call(logs.type, "kl.decay_from_start", logs, matrix.readers[reader].lag, self.is_reversed)
            case Factor("to_end"):
                return ops.call(logs.type, "kl.decay_to_end", logs, self.is_reversed)
            case Factor("decay"):
                return self._scope.transposed(
                    self._signed(ops.apply("tl.exp2", ops.reduce("tl.sum", logs, 0, keep=True)))
                )
            case Factor("query", (reader,)):
                return self._decayed(self.vector(*matrix.readers[reader]), Factor("from_start", (reader,)))
            case Factor("key", (write,)):
                return self._decayed(self._signed(self.vector(matrix.writes[write].key, 0)), Factor("to_end", ()))
            case Factor("scores", (reader, write)):
                return self.rounded(self._seen(reader, write))
        assert matrix.correction is not None
        coupling = ops.named("coupling", self.tile(matrix.correction[0], None) * self._seen(0, 0))
        return self.rounded(ops.call(coupling.type, "kl.invert_unit_triangular", coupling, self.dtype, self.precision))

    def _decayed(self, vector: Value, decays: Factor) -> Value:
        """One decay for all the rows goes on the dot's other side, so that a vector can stay as it was loaded."""
        return self.rounded(vector * self[decays] if self._matrix.has_row_decays else vector)

    def _signed(self, value: Value) -> Value:
        """With the sign of the whole chunk's decay."""
        if self._signs is None:
            return value
        return value * ops.named("chunk_sign", ops.reduce("kl.prod", self._signs, 0, keep=True))

    def _scores(self, reader: int, write: int) -> Value:
        (vector, lag), steps = self._matrix.readers[reader], self._scope.block(self._time)
        operands = self.vector(vector, lag), self.vector(self._matrix.writes[write].key, 0)
        if not self._matrix.has_row_decays:
            return self.dot(operands[0], ops.transposed(operands[1])) * self.decays_between(lag)
        square, options = Type(F32, (steps, steps)), (lag, self.is_reversed, self.dtype, self.precision)
        decays = *self._split(lag)[:2], self.logs, self.mild_block
        return ops.call(square, "kl.scores_by_blocks", *operands, *decays, *options)

    def _split(self, lag: int) -> SplitDecays:
        return self.split_decays(self.mild_block, self.mild_block.eq(self.logs.shape[0]), lag, self.is_reversed)

    def _seen(self, reader: int, write: int) -> Value:
        scores, lag = self.scores[reader, write], self._matrix.readers[reader].lag
        return (
            ops.call(scores.type, "kl.only_seen", scores, lag, self.is_reversed)
            if self._matrix.has_row_decays
            else scores
        )
