"""Works out a chunk's factors, which need neither the state nor the values."""

from kdsl.ir import ops
from kdsl.ir.values import F32, I32, Type, Value
from kdsl.lowering import dots, memory
from kdsl.lowering.parameters import element_type
from kdsl.lowering.scan import program
from kdsl.lowering.scope import Scope, spec_line
from kdsl.schedules.scan.bodies import Chunked
from kdsl.schedules.scan.factors import Factor, stored_vectors
from kdsl.semantics import build
from kdsl.semantics.expr import Expr, Index


class Factors:
    """The signs of the decays so far go into the keys and the queries, which leaves the decays positive."""

    def __init__(self, scope: Scope, body: Chunked) -> None:
        self._scope, self._time, self._matrix = scope, body.sweep.time, body.matrix
        matrix = self._matrix
        self._dtype, self.precision = element_type(matrix.element), dots.precision(matrix.log_decay, matrix.log_decay)
        self._stored: dict[Expr, Value] = {}
        for load in stored_vectors(body.sweep, matrix):
            self._stored[load] = ops.named(load.tensor.name, memory.load_as_stored(scope, load))
            scope.define(load, self._stored[load].to(F32))  # so that a norm shares the one load
        along = matrix.rows if matrix.has_row_decays else None
        logs = ops.apply("kl.log2_decays", self.tile(matrix.log_decay, along))
        self._logs = ops.named("logs", logs, spec_line(body.sweep.steps[0].span))
        self._signs: Value | None = None
        if matrix.signed is not None:
            self._signs = ops.named("signs", ops.where(self.tile(matrix.signed, along) < 0, -1.0, 1.0))
        self.scores = {pair: self._scores(*pair) for pair in matrix.pairs}  # in f32

    def __getitem__(self, factor: Factor) -> Value:
        return ops.named(factor.kind, self._value(factor))

    def _value(self, factor: Factor) -> Value:
        matrix, logs = self._matrix, self._logs
        match factor:
            case Factor("sum", (number,)):
                return self._scope(matrix.sums[number])
            case Factor("from_start", (reader,)):
                return ops.call(logs.type, "kl.decay_from_start", logs, matrix.readers[reader].lag)
            case Factor("to_end"):
                return ops.call(logs.type, "kl.decay_to_end", logs)
            case Factor("decay"):
                return ops.transposed(self._signed(ops.apply("tl.exp2", ops.reduce("tl.sum", logs, 0, keep=True))))
            case Factor("query", (reader,)):
                return self._decayed(self._vector(*matrix.readers[reader]), Factor("from_start", (reader,)))
            case Factor("key", (write,)):
                return self._decayed(self._signed(self._vector(matrix.writes[write].key, 0)), Factor("to_end", ()))
            case Factor("scores", (reader, write)):
                return self.rounded(self.scores[reader, write])
        assert matrix.correction is not None
        coupling = ops.named("coupling", self.tile(matrix.correction[0], None) * self.scores[0, 0])
        return self.rounded(ops.call(coupling.type, "kl.invert_unit_lower", coupling, self._dtype, self.precision))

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
        operands = self._vector(vector, lag), self._vector(self._matrix.writes[write].key, 0)
        function, blocks = "kl.decayed_scores", []
        if self._matrix.has_row_decays:
            function, blocks = (
                "kl.scores_by_blocks",
                [ops.named("size", ops.call(Type(I32), "kl.mild_block", self._logs))],
            )
        options = lag, self._dtype, self.precision
        return ops.call(Type(F32, (steps, steps)), function, *operands, self._logs, *blocks, *options)

    def _vector(self, node: Expr, lag: int) -> Value:
        tile = self._stored.get(node) or self.tile(node, self._matrix.rows)
        if self._signs is not None:
            running = ops.named("signs_so_far", ops.call(self._signs.type, "tl.cumprod", self._signs, 0))
            tile = tile * (running * self._signs if lag else running)
        return ops.named(self._scope.name(node, "vector"), tile)

    def tile(self, node: Expr, along: Index | None) -> Value:
        """In f32, with a row for each step, and with 0 in the lanes that are out of range."""
        indices = (self._time, *([along] if along else []))
        value = ops.where(self._scope.mask(indices), self._scope.tensor(build.as_float(node)), 0.0)
        return program.whole(self._scope, value, indices)

    def rounded(self, tile: Value) -> Value:
        return tile if tile.type.dtype is self._dtype else tile.to(self._dtype)
