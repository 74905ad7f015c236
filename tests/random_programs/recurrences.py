"""Random programs with states and running reducers: any range of steps, any kind of step, and any way to read it."""

from tests.random_programs.writer import Writer


class Recurrences(Writer):
    poisonable, poisoned_percent = ("x", "k"), 20

    def body(self):
        self.size(self.maybe_empty("B"), 2, 1, 3, *(40,) * self.large)
        self.size(self.maybe_empty("L"), 19, 1, 2, 37, *(300, 5000) * self.large)
        self.size(self.maybe_empty("D"), 5, 1, 16, 19, *(64, 128) * self.large)
        self.pick(self._dense, self._packed, self._padded)
        self.is_reversed = self.chance(30)
        self.before = "t + 1" if self.is_reversed else "t - 1"
        self.last = self.lo if self.is_reversed else f"{self.hi} - 1"
        return self.pick(self._running, self._elementwise, self._matrix, self._matrix, self._mixing, self._integer)

    def _dense(self):
        self.steps, (self.lo, self.hi) = [("B", "b"), ("L", "t")], self.pick(("0", "L"), ("0", "L"), ("L // 2", "L"))

    def _padded(self):
        lens = self.tensor("lens", self.pick("i32", "i64"), ("B", "b"), promise="in 0..L + 1")
        self.steps, (self.lo, self.hi) = [("B", "b"), ("L", "t")], self.pick(("0", lens), (lens, "L"))

    def _packed(self):
        self.tensor("cu", "i32", ("B + 1", "b"), promise="splits L")
        self.steps, self.lo, self.hi = [("L", "t")], "cu[b]", "cu[b + 1]"

    def _each_step(self, name, element, *axes, **named):
        return self.tensor(name, element, *self.steps, *axes, shuffle=20, **named)

    def _inside(self, lines, may_skip=False):
        skips = f" if {self._each_step('keep', 'bool')}" if may_skip and self.chance(15) else ""
        return self.under(f"b < B, t in {self.lo}..{self.hi}{skips}", lines)

    def _running(self):
        x = self._each_step("x", self.pick("f32", "bf16", "i32"), ("D", "d")).replace("t", "j")
        own = self.pick("", "", " + 1") if self.is_reversed else self.pick(" + 1", " + 1", "")
        domain = f"j in t{own}..{self.hi}" if self.is_reversed else f"j in {self.lo}..t{own}"
        domain += self.pick("", "", " if j % 3 != 1")
        kind = self.pick("sum", "max", "min", "logsumexp", "mean", "prod")
        value = f"{kind}({domain}: {f'1 + {x} / 64' if kind == 'prod' else x})"
        value = self.pick(value, value, f"{value} - {x.replace('j', 't')}", f"sum(d < D: {value} / 64)")
        axes = [] if value.startswith("sum(d") else [("D", "d")]
        return self._inside([f"{self._each_step('y', 'f32', *axes, role='output')} = {value}"])

    def _state(self, step, axes, element="f32"):
        """Its line and its readers. `step` has `PREVIOUS` for the same element's."""
        names, sizes = ", ".join(index for _, index in axes), (("B", "b"), *axes)
        is_in_place = self.chance(25)
        start = self.pick("", " from 1", lambda: f" from {self.tensor('first', element, *sizes, promise='?')} ?? 0")
        start = f" from {self.tensor('kept', element, *sizes, role='inout')}" if is_in_place else start
        line = f"state s[b, t, {names}] = {step.replace('PREVIOUS', f's[b, {self.before}, {names}]')}{start}"
        end = self.tensor("kept" if is_in_place else "last", element, *sizes, role="inout" if is_in_place else "output")
        ending = [f"{end} = s[b, {self.last}, {names}]"] * (is_in_place or self.chance(60))
        return [*self._inside([line], may_skip=True), *self._inside([self._reader(axes, element)]), *ending]

    def _reader(self, axes, element):
        (_, first), rest = axes[0], "".join(f", {index}" for _, index in axes[1:])
        time = self.pick("t", "t", "t", self.before, self.last, f"({self.lo} + t) // 2")
        read = f"s[b, {time}, {self.pick(*[first] * 5, '(d + 1) % D')}{rest}]"
        if not rest and self.chance(70):
            return f"{self._each_step('y', element, *axes, role='output')} = {read}"
        query = self._each_step("q", "T" if "T" in self.types else "f32", axes[0])
        if self.chance(15):
            return f"{self.tensor('y', 'f32', *axes, role='output')} += {query} * {read}"
        return f"{self._each_step('y', 'f32', *axes[1:], role='output')} = sum(d < D: {query} * {read})"

    def _decay(self, *axes):
        gate = self._each_step("g", "f32", *axes)
        return self.pick(
            f"sigmoid({gate})",
            f"exp(-abs({gate}) * {self.pick(0.1, 30)})",
            f"tanh({gate})",
            "0.75",
            "1",
            f"({gate} > -1)",
        )

    def _elementwise(self):
        axis = ("D", "d")
        x, decay = self._each_step("x", self.type("T", "float"), axis), self._decay(*[axis] * self.chance(60))
        step = self.pick(
            f"{decay} * PREVIOUS + {x}",
            f"PREVIOUS + {decay} * ({x} - PREVIOUS) / 2",
            f"{x} if {x} > 1 else PREVIOUS * {decay} - {x}",
            f"maximum({x}, PREVIOUS)",
            f"tanh(PREVIOUS * {decay} + {x})",
        )
        return self._state(step, [axis])

    def _matrix(self):
        self.size("E", 7, 16, 1, *(64, 128) * self.large)
        rows, columns, element = ("D", "d"), ("E", "e"), self.type("T", "float")
        k, v = self._each_step("k", element, rows), self._each_step("x", element, columns)
        key = self.pick(f"{k} / (D + 1) ** 0.5 / 2", f"{k} * rsqrt(sum(d < D: {k} ** 2) + 1)")
        key, decay = self.let("key", key), self._decay(*self.pick([], [], [rows], [rows], [columns]))
        old = f"({decay} * PREVIOUS)"
        step = self.pick(
            f"{old} + {key} * {v}",
            f"{old} + {key} * ({v} - sum(d < D: {key} * {old}))",
            f"{v} * {key} - sum(d < D: PREVIOUS * {key}) * {key} / 2 + {old} / 2",
            lambda: f"{old} / 2 + {key} * {v} + sigmoid({k}) * sum(d < D: {key} * PREVIOUS) / (2 * D + 1)",
        )
        return self._state(step, [rows, columns])

    def _mixing(self):
        x, before = self._each_step("x", "f32", ("D", "d")), self.before
        other = self.pick(
            lambda: f"sum(j < D: {self.tensor('w', 'f32', ('D', 'd'), ('D', 'j'))} * s[b, {before}, j]) / (D + 1)",
            f"(s[b, {before}, d - 1] if d > 0 else 0) / 2",
            f"s[b, {before}, D - 1 - d] / 2",
            f"max(j <= d: s[b, {before}, j]) / 2",
            f"logsumexp(j < D: s[b, {before}, j]) / 4",
        )
        return self._state(self.pick(f"{other} + {x}", f"tanh({other} + {x}) + PREVIOUS / 4"), [("D", "d")])

    def _integer(self):
        n = self._each_step("n", self.pick("i32", "i64", "u8"), ("D", "d"), promise="in 0..9")
        step = self.pick(
            f"PREVIOUS + {n}",
            f"(PREVIOUS * 31 + {n}) % 1000003",
            f"0 if {n} == 0 else 1 - PREVIOUS",
            f"minimum(PREVIOUS, {n} - t)",
            f"PREVIOUS ^ {n} << 33",
        )
        return self._state(step, [("D", "d")], "i64")
