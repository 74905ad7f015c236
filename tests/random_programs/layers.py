"""Random layers of the kinds that get plans of their own: convolutions, routed and nested matmuls, computed keys."""

from tests.random_programs.writer import Writer


class Layer(Writer):
    """Axes are lists of (size, subscript). Every range is written out, since many subscripts are not whole."""

    def __init__(self, draw, large, schedule):
        super().__init__(draw, large)
        self.schedule = schedule

    def body(self):
        self.element = self.pick("bf16", "f16", lambda: self.type("T", "half"))
        return self.pick(
            *{
                "map": (self._tokens, self._tokens, self._short_rows, self._append),
                "reduce": (
                    self._token_convolution,
                    self._channel_norm,
                    self._pooling,
                    self._padded_rows,
                    self._combine,
                ),
                "contract": (self._convolution, self._convolution, self._routed, self._nested, self._pairs),
                "stream": (self._computed_keys, self._computed_keys, self._projected),
            }[self.schedule]
        )

    def _float(self, name, *axes, **named):
        return self.tensor(name, self.element, *axes, **named)

    def _out(self, name, *axes, role="output"):
        return self.tensor(name, self.pick(self.element, "f32"), *axes, role=role)

    def _features(self, name):
        widths = (16, 32, 48) if self.is_tidy else (10, 3, 1, 17, 24, 40)
        return self.size(self.maybe_empty(name), *widths, *((64, 144) if self.is_tidy else (72, 197)) * self.large)

    def _count(self, name):
        return self.size(self.maybe_empty(name), 19, 1, 5, 33, 40, *(130, 300) * self.large)

    def _over(self, *axes):
        return ", ".join(self.shuffled(f"{index} < {size}" for size, index in axes))

    def _segments(self):
        """The domain, a token's row, and the ends of its sequence."""
        self.size("B", 3, 1, 2, 9), self._count("N")
        element = self.pick("i32", "i64")
        first, end = (self.tensor("cu", element, ("B + 1", at), promise="splits N") for at in ("b", "b + 1"))
        domain, row = self.pick(*[(f"t in {first}..{end}", "t")] * 3, (f"t < {end} - {first}", f"{first} + t"))
        return f"b < B, {domain}", row, first, end

    def _tokens(self):
        (domain, row, first, end), c = self._segments(), (self._features("C"), "c")
        x, after = (self._float("x", ("N", at), c) for at in (row, f"{row} + 1"))
        own, place = self._float("own", ("B", "b"), c), f"({row} - {first})"
        value, condition = self.pick(
            (f"{x} * cos({place} * 0.1) + {own}", ""),
            (f"{after} - {x}", f" if {row} < {end} - 1"),
            (f"({after} if {row} + 1 < {end} else {own}) * {x}", ""),
            (f"{x} / ({end} - {first}) + b", self.pick("", f" if {place} % 2 == 0", f" if {place} < 3")),
        )
        target = self._out("y", ("N", row), c, role=self.pick("output", "output", "inout"))
        lines = [f"{target} = {value}", f"{self.tensor('owner', 'i32', ('N', row), role='output')} = b"]
        return self.under(domain + condition, lines[: self.pick(1, 1, 2)])

    def _short_rows(self):
        axes = [(self.size("B", 2, 1, 5), "b"), (self._count("P"), "p"), (self._features("C"), "c")]
        x = self._float("x", *axes, role=self.pick("input", "input", "inout"))
        gain = self._float("gain", *self.pick(axes, axes[1:], axes[2:], axes[:1], axes[1:2], [axes[0], axes[2]]))
        target = x if "inout" in self.parameters["x"] else self._out("y", *axes)
        return self.under(
            self.pick("", self._over(*axes)), [f"{target} = silu({x}) * {gain} + {self.pick('1', 'p', 'c')}"]
        )

    def _append(self):
        self.size("B", 2, 1, 3), self.size("S", 3, 1, 8)
        self.values["L"], c = self.values["S"] + self.pick(9, 0, 40), (self._features("C"), "c")
        at = self.tensor("at", self.pick("i32", "i64"), ("B", "b"), promise="in 0..L - S + 1")
        domain, source, place = self.pick(
            ("t < S", "t", f"{at} + t"),
            (f"t in {at}..{at} + S", f"t - {at}", "t"),
            (f"t < L if {at} <= t < {at} + S", f"t - {at}", "t"),
            (f"t < {self.tensor('new', 'i32', ('B', 'b'), promise='in 0..S + 1')}", "t", f"{at} + t"),
        )
        target = self._float("cache", ("B", "b"), ("L", place), c, role="inout")
        return self.under(f"b < B, {domain}", [f"{target} = {self._float('x', ('B', 'b'), ('S', source), c)}"])

    def _token_convolution(self):
        (domain, row, first, end), c = self._segments(), (self._features("C"), "c")
        taps = self.pick("4", lambda: self.size("W", 4, 2, 3))

        def signal(at):
            before = self._float("state", ("B", "b"), (f"{taps} - 1", f"{at} - {first} + {taps} - 1"), c)
            return f"({self._float('x', ('N', at), c)} if {at} >= {first} else {self.pick(before, '0')})"

        at, w = f"({row} - ({taps} - 1) + j)", self._float("w", c, (taps, "j"), shuffle=40)
        total = self.pick(
            f"sum(j < {taps}: {w} * {signal(at)})",
            f"sum(j < {taps} if {at} >= {first}: {w} * {self._float('x', ('N', at), c)})",
        )
        lines = self.under(domain, [f"{self._out('y', ('N', row), c)} = silu({total})"])
        last = f"{self._out('last', ('B', 'b'), (f'{taps} - 1', 'j'), c)} = {signal(f'({end} - ({taps} - 1) + j)')}"
        return lines + self.under(f"b < B, j < {taps} - 1", [last]) * self.chance(50)

    def _channel_norm(self):
        b, p = (self.size("B", 2, 1, 3), "b"), (self._count("P"), "p")
        self.size("G", 3, 1, 4), self.size("Z", 10, 1, 4, 8, 5)
        own, each, member = self.pick(
            ([("G", "g"), ("Z", "c")], [("G", "g"), ("Z", "i")], ("Z", "i")),
            ([("G * Z", "g * Z + c")], [("G * Z", "g * Z + i")], ("Z", "i")),
            ([("G * Z", "c")], [("G * Z", "c // Z * Z + i")], ("Z", "i")),
        )
        is_last = self.chance(70)
        x, other = (self._float("x", *([b, p, *at] if is_last else [b, *at, p])) for at in (own, each))
        over, other = self.pick((self._over(p, member), other), (self._over(p, b), x), (self._over(p), x))
        mean = self.let("mu", f"mean({over}: {other})")
        variance = self.pick(f"mean({over}: ({other} - {mean}) ** 2)", f"mean({over}: {other} * {other})")
        target = self._out("y", *([b, p, *own] if is_last else [b, *own, p]))
        domain = "g < G, c < Z" if "g" in x else "c < G * Z"
        return self.under(domain, [f"{target} = ({x} - {mean}) / sqrt({variance} + 0.01) * {self._float('w', *own)}"])

    def _windows(self):
        """For one or two dimensions of an image: the axes of the input, the filter and the output, and the padding."""
        stride, pad = self.pick(1, 1, 2, lambda: self.option("stride", 1, 2, 3)), self.pick(1, 0, 2)
        image, taps, results, inside = [], [], [], []
        for size, length, at, tap in (("H", "R", "i", "r"), ("W", "S", "j", "s"))[: self.pick(2, 1)]:
            self.size(size, 7, 4, 9, *(14, 30) * self.large)
            length = self.pick("3", lambda length=length: self.size(length, 3, 1, 2, 4))
            place = f"{at} * {stride} + {tap} - {pad}"
            image.append((size, place)), taps.append((length, tap))
            results.append((f"({size} + {2 * pad} - {length}) // {stride} + 1", at))
            inside += [self.pick(f"0 <= {place} < {size}", f"{place} >= 0 and {size} > {place}")] * (pad > 0)
        return image, taps, results, " and ".join(inside)

    def _image(self, b, channels, pixels, is_last):
        return [b, *pixels, channels] if is_last else [b, channels, *pixels]

    def _pooling(self):
        (image, taps, results, inside), is_last = self._windows(), self.chance(60)
        b, c = (self.size("B", 2, 1), "b"), (self._features("C"), "c")
        x, w = self._float("x", *self._image(b, c, image, is_last)), self._float("w", c, *taps, shuffle=40)
        over = self._over(*taps) + f" if {inside}" * bool(inside)
        value = self.pick(f"sum({over}: {x} * {w})", f"max({over}: {x})", f"mean({over}: {x})")
        return self.under(self._over(*results), [f"{self._out('y', *self._image(b, c, results, is_last))} = {value}"])

    def _padded_rows(self):
        axes = (self.size("B", 3, 1, 2), "b"), (self._count("L"), "t"), (self._features("C"), "c")
        x, length = self._float("x", *axes), self.tensor("lens", "i32", axes[0], promise="in 0..L + 1")
        live = self.pick(f"t < {length}", f"t < L if {length} > t", f"t in {length}..L", f"t < L if t >= {length} - 2")
        normed = f"{x} * rsqrt(mean(c < C: {x} ** 2) + 0.01)"
        pooled = self.pick(f"mean({live}: {x})", f"sum({live}: {normed})", f"sum(t < L: {x} if t < {length} else 0)")
        if self.chance(50):
            return [f"{self._out('pooled', axes[0], axes[2])} = {pooled}"]
        return self.under(f"b < B, {live}", [f"{self._out('y', *axes)} = {normed}"])

    def _combine(self):
        m, a, c = (self._count("M"), "m"), (self.size("A", 2, 1, 8, 10), "a"), (self._features("C"), "c")
        row = self.tensor("rows", "i32", m, a, promise=f"in -1..{self.size('P', 9, 1, 50)}")
        term = f"{self.tensor('gate', 'f32', m, a)} * {self._float('x', ('P', row), c)}"
        return [f"{self._out('y', m, c)} = sum(a < A if {row} >= 0: {term})"]

    def _convolution(self):
        (image, taps, results, inside), is_last = self._windows(), self.chance(50)
        b, c, o = (self.size("B", 2, 1), "b"), (self._features("C"), "c"), (self._features("O"), "o")
        read = c
        if self.chance(15):
            o, read = (f"{self.size('G', 2, 3)} * O", "o"), ("G * C", "o // O * C + c")
        x = self._float("x", *self._image(b, read, image, is_last))
        w = self._float("w", *self._image(o, c, taps, self.chance(40)))
        over, condition = self._over(c, *taps), f" if {inside}" * bool(inside)
        total = self.pick(
            *[f"sum({over}{condition}: {x} * {w})"] * 2,
            f"sum({over}: ({x}{condition}{' else 0' * bool(inside)}) * {w})",
            f"sum({self._over(*taps)}{condition}: sum(c < C: {w} * {x}))",
            f"sum({over}{condition}: {self.element}(silu({x})) * {w})",
        )
        target = self._out("y", *self._image(b, o, results, is_last))
        return self.under(self._over(*results), [f"{target} = relu({total} + {self._float('bias', o)})"])

    def _routed(self):
        """Rows in blocks of one expert, with padding."""
        block = self.pick("16", "8", lambda: self.option("block", 16, 64, 4))
        self.values["P"] = self.values.get("block", 16) * self.pick(3, 1, 5, *(9,) * self.large)
        self.size("M", 20, 3, 90), self.size("E", 3, 1)
        used = self.tensor("used", "i32", promise="in 0..P + 1")
        domain, p, z = self.pick(
            (f"p < {used}", "p", f"p // {block}"),
            ("p < P", "p", f"p // {block}"),
            (f"z < {used} // {block}, i < {block}", f"z * {block} + i", "z"),
        )
        slot = self.tensor("ids", self.pick("i32", "i64"), ("P", p), promise="unique in -1..2 * M")
        e = self.tensor("expert", "i32", (f"P / {block}", z), promise="in 0..E")
        k, n = (self._features("K"), "k"), (self._features("N"), "n")
        x = self._float("x", ("M", f"{slot} // 2"), k)
        first, second = (f"sum(k < K: {x} * {self._float(w, ('E', e), n, k, shuffle=20)})" for w in ("w", "w2"))
        value = self.pick(first, f"silu({first}) * {second}")
        target, sign = self.pick(([("2 * M", slot), n], "="), ([("P", p), n], "="), ([("M", f"{slot} // 2"), n], "+="))
        return self.under(f"{domain} if {slot} >= 0", [f"{self._out('y', *target)} {sign} {value}"])

    def _nested(self):
        k, r, n = ((self._features(name), name.lower()) for name in "KRO")
        domain, row, batch = "", (self._count("N"), "t"), []
        if self.chance(40):
            domain, at, *_ = self._segments()
            row = ("N", at)
            batch = [(self.size("L", 2, 1), self.tensor("adapter", "i32", ("B", "b"), promise="in 0..L"))]
        x = self._float("x", row, k)
        down, up = self._float("down", *batch, r, k, shuffle=20), self._float("up", *batch, n, r, shuffle=20)
        low = f"sum(k < K: {x} * {down})"
        hidden = self.let("hidden", self.pick(low, f"{self.element}({low})", f"{self.element}(gelu({low}))"))
        value = self.pick(*[f"sum(r < R: {hidden} * {up})"] * 3, f"sum({self._over(k, r)}: {x} * {down} * {up})")
        return self.under(domain, [f"{self._out('y', row, n)} = {value} + {self._float('base', row, n)}"])

    def _pairs(self):
        """Each row against each, through one `let`."""
        rows, k = self._count("N"), (self._features("K"), "k")
        batch = [(self.size("C", 3, 1, 8, 16), "c")] * self.chance(60)
        x = self._float("x", (rows, "t"), k, *batch, shuffle=50)
        computed = self.pick(
            f"{x} * rsqrt(sum(k < K: {x} ** 2) + 0.01)", f"{x} - mean(k < K: {x})", f"sigmoid({x}) * t"
        )
        u = self.named("u", self.pick(x, computed, f"{self.element}({computed})"), "[t, k]")
        domain = self.pick("i < N, j < N", "i < N, j <= i", "j < N, i in j..N", "i < N, j < N if abs(i - j) < 9")
        target = self._out("y", (rows, "i"), (rows, "j"), *batch)
        return self.under(domain, [f"{target} = sum(d < K: {u}[i, d] * {u}[j, d])"])

    def _heads(self):
        """The domain, the keys' domain, and the axes of a token."""
        self.size("H", 2, 1, 3)
        if self.chance(50):
            domain, row, first, end = self._segments()
            keys = self.pick(f"j in {first}..{end}", f"j in {first}..{row} + 1")
            return domain, keys, row, lambda at: [("N", at)]
        self.size("B", 2, 1), self._count("N")
        length = self.tensor("lens", "i32", ("B", "b"), promise="in 0..N + 1")
        domain = self.pick("b < B, t < N", "b < B, t < N", f"b < B, t < {length}")
        keys = self.pick("j < N", "j <= t", f"j < {length}", "j in maximum(t - 9, 0)..t + 1")
        return domain, keys, "t", lambda at: [("B", "b"), ("N", at)]

    def _computed_keys(self):
        domain, keys, row, token = self._heads()
        self.size("R", 8, 36, 20, 4, 12, *(40, 44, 48, 64) * self.large)

        def stored(at, part, feature):
            return self._float("kv", *token(at), ("3", part), ("H", "h"), ("2 * R", feature))

        x, other = (stored("at", "part", each) for each in ("d", "d + R if d < R else d - R"))
        cos, sin = (self.tensor(name, "f32", ("N", "at"), ("R", "d % R")) for name in ("cos", "sin"))
        computed = self.pick(
            f"{x} * {cos} + (-1 if d < R else 1) * {other} * {sin}",
            f"{x} * rsqrt(mean(d < 2 * R: {x} ** 2) + 0.01)",
            f"{x} + {self._float('offset', ('H', 'h'), ('2 * R', 'd'))}",
        )
        u = self.named("u", self.pick(f"{self.element}({computed})", x), "[at, part, d]")
        s = self.let("s", f"sum(d < 2 * R: {u}[{row}, 0, d] * {u}[j, 1, d]) / sqrt(2 * R)")
        return self._attended(domain, keys, s, stored("j", "2", "e"), [*token(row), ("H", "h"), ("2 * R", "e")])

    def _projected(self):
        domain, keys, row, token = self._heads()
        k, d = (self._features("K"), "k"), self._features("D")
        w = self._float("w", ("3", "part"), ("H", "h"), (d, "d"), k)
        u = self.named(
            "u", f"{self.element}(sum(k < K: {self._float('x', *token('at'), k)} * {w}) / 4)", "[at, part, d]"
        )
        s = self.let("s", f"sum(d < D: {u}[{row}, 0, d] * {u}[j, 1, d]) * 0.1")
        return self._attended(domain, keys, s, f"{u}[j, 2, e]", [*token(row), ("H", "h"), (d, "e")])

    def _attended(self, domain, keys, s, value, axes):
        p = f"exp({s} - max({keys}: {s}))"
        mixed = self.pick(
            *[f"attend({keys}: {s}, {value})"] * 4,
            f"sum({keys}: exp({s} - logsumexp({keys}: {s})) * {value})",
            f"sum({keys}: {p} / sum({keys}: {p}) * {value})",
        )
        return self.under(f"{domain}, {self._over(*axes[-2:])}", [f"{self._out('o', *axes)} = {mixed}"])
