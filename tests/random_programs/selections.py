"""Random programs with `top`, `argtop` and `cutoff`: any key, domain and rank, and the usual uses of the result."""

from tests.random_programs.writer import Writer


class Selections(Writer):
    poisonable, poisoned_percent = ("x",), 30

    def body(self):
        self.size(self.maybe_empty("M"), 3, 1, 5, *(70,) * self.large)
        self.size(self.maybe_empty("N"), 19, 1, 2, 64, 70, 130, *(1000, 5000, 40000) * self.large)
        self.is_transposed = self.chance(15)
        self.is_shared = self.chance(25)  # the rows are ranges of one vector
        usual = self._best, self._sort, self._one_rank, self._filter, self._gather, self._nested
        return self.pick(*usual, self._quantiles, self._window)

    def _row(self, name, element, n="n", **named):
        axes = [("N", n)] if self.is_shared and "role" not in named else [("M", "m"), ("N", n)]
        return self.tensor(name, element, *axes[:: -1 if self.is_transposed else 1], **named)

    def _out(self, name, element, *axes):
        return self.tensor(name, element, ("M", "m"), *axes, role="output")

    def _float_key(self):
        x = self._row("x", self.pick("f32", "bf16", "e4m3", lambda: self.type("T", "float")))
        return self.pick(
            x,
            f"-{x}",
            f"floor({x} * 2)",
            f"relu({x})",
            lambda: f"{x} * {self.tensor('gain', 'f32', ('N', 'n'))}",
            lambda: f"{x} + ({self.tensor('bias', 'f32', ('N', 'n'), promise='?')} ?? 0)",
            f"exp({x} - logsumexp(n < N: {x}))",
            self._score,
        )

    def _score(self):
        self.size("D", 16, 5)
        x, w = self.tensor("q", "f16", ("M", "m"), ("D", "d")), self.tensor("w", "f16", ("N", "n"), ("D", "d"))
        return f"sum(d < D: {x} * {w})"

    def _integer_key(self):
        element = self.pick("i32", "i64", "u8", "u32", lambda: self.type("I", "int"))
        key = self._row("key", element, promise=self.pick("", "in 0..5", "in 0..200"))
        return self.pick(key, f"-{key}", f"{key} % 3", f"{key} * N - n", f"{key} > 2", f"{key} * {key} + n")

    def _domain(self):
        lens = self.tensor("lens", self.pick("i32", "i64"), ("M", "m"), promise="in 0..N + 1")
        return self.pick(
            *["n < N"] * 4,
            f"n < {lens}",
            f"n in {lens}..N",
            "n in 1..N",
            f"n < N if n % 3 != m and n < {lens}",
            lambda: f"n < N if {self._row('keep', 'bool')}",
        )

    def _selection(self):
        """The text between a selection's brackets but for its rank, and a type that holds its values."""
        key, element = self.pick(*[lambda: (self._float_key(), "f32")] * 2, lambda: (self._integer_key(), "i64"))
        return f"{self._domain()}: {self.let('s', key)}", element

    def _one(self):
        k = self.tensor("k", self.pick("i32", "i64"), ("M", "m"), promise="in -1..N + 2")
        return self.pick(k, "0", "2", "N // 2", "N - 1", f"minimum({k}, 7)", "m - 1", lambda: self.option("R", 3, 40))

    def _ranked(self, size, rank):
        (row, element), axis = self._selection(), (size, "r")
        lines = [f"{self._out('places', 'i32', axis)} = argtop({row}, {rank})"]
        lines.append(f"{self._out('values', element, axis)} = top({row}, {rank})")
        return self.under(f"r < {size}", self.pick(lines, lines[:1], lines[1:]))

    def _best(self):
        size = self.pick(lambda: self.option("K", 3, 1, 8, 20, 0), "4")
        return self._ranked(size, self.pick("r", "r", "2 * r + 1", f"{size} - 1 - r", "r - 1"))

    def _sort(self):
        return self._ranked("N", self.pick("r", "r", "N - 1 - r"))

    def _quantiles(self):
        row, element = self._selection()
        return self.under("r < 5", [f"{self._out('least', element, ('5', 'r'))} = {self._cutoff(row, ' * r')}"])

    def _window(self):
        size, kind = self.pick(3, 1, 9, 12), self.pick("top", "argtop")
        key = self._row("x", self.pick("f32", "bf16", "i32", "i64"), "n + j")
        value = f"{kind}(j < {size} if n + j < N: {key}, {self.pick('1', 'n % 4', self._one)})"
        return self.under("", ["for n < N:", f"    {self._row('y', 'f32', role='output')} = {value}"])

    def _cutoff(self, row, times=""):
        weight = self.pick(lambda: f"abs({self._row('mass', 'f32')})", "0.25", "n % 4")
        return f"cutoff({row}, {weight}, {self.pick(self.tensor('p', 'f32', ('M', 'm')) + ' * 4', '3', '0')}{times})"

    def _one_rank(self):
        row, element = self._selection()
        value = self.pick(f"top({row}, {self._one()})", lambda: self._cutoff(row))
        lines = [f"{self._out('value', element)} = {value}"]
        lines.append(f"{self._out('place', 'i64')} = argtop({row}, {self._one()})")
        return self.under("", self.pick(lines[:1], lines[1:], lines))

    def _filter(self):
        row, _ = self._selection()
        key = row.partition(": ")[2]
        least = self.let("least", self.pick(f"top({row}, {self._one()})", lambda: self._cutoff(row)))
        return self.under(
            "",
            self.pick(
                ["for n < N:", f"    {self._row('y', 'f32', role='output')} = n if {key} >= {least} else -1"],
                [f"{self._out('total', 'f32')} = sum(n < N if {key} > {least}: n * 0.5)"],
                [f"{self._out('again', 'i32')} = argtop(n < N if {key} < {least}: {key}, 1)"],
            ),
        )

    def _gather(self):
        place = self.named("place", f"argtop({self._selection()[0]}, r)")
        size, v = self.option("K", 3, 1, 20), self._row("v", "f32", place)
        return self.under(
            "",
            self.pick(
                lambda: [f"{self._out('mixed', 'f32')} = sum(r < {size} if {place} >= 0: {v} / (r + 1))"],
                lambda: [f"for r < {size} if {place} >= 0:", f"    {self._row('y', 'i32', place, role='output')} = r"],
                lambda: [
                    f"for m < M, r < {size} if {place} >= 0:",
                    f"    {self.tensor('counts', 'i32', ('N', place), role='output')} += 1",
                ],
            ),
        )

    def _nested(self):
        inner = f"top({self._selection()[0]}, {self._one()})"
        outer = self.pick(f"top(m < M: {inner}, r)", f"max(m < M if m != r: {inner})", f"argtop(m < M: {inner}, r)")
        return self.under("r < 2", [f"{self.tensor('y', 'f32', ('2', 'r'), role='output')} = {outer}"])
