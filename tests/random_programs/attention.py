"""Random attention: how rows, heads and keys are laid out, what the score and mask are, and what is made of them."""

from tests.random_programs.nesting import normalised, statistic
from tests.random_programs.writer import Writer


class Attention(Writer):
    """`batch`, `rows`, `heads` and `key_heads` are lists of (size, subscript), which may be empty."""

    poisonable, poisoned_percent = ("k", "v", "kv"), 30

    def body(self):
        # Operands that are read as they are stored, which is what the Hopper variant takes.
        self.is_plain = self.chance(45 if self.large else 15)
        self.is_tidy |= self.is_plain
        self.element = self.pick(lambda: self.type("T", "half"), "f16", "bf16", self._any_float)
        self.shuffle = 0 if self.is_plain else 12
        widths = (16, 32, 48, 64, 80) if self.is_tidy else (8, 17, 24, 33, 40, 72, 5, 1)
        widths = (64, 48, 80, 128) + (96, 128, 192, 256) * self.large if self.is_plain else widths
        self.size("D", *widths)
        self.width = self.pick("D", lambda: self.size("E", *widths))
        self.domain, self.requirements = [], []
        self._rows()
        self._heads()
        self._keys()
        self._storage()
        equations = self._equations()
        return [*self.requirements, *self.under(", ".join(self.domain), equations)]

    def layout(self):
        return self.pick("contiguous", "contiguous", "padded") if self.is_plain else super().layout()

    def _any_float(self):
        return "f16" if self.is_plain else self.type("T", "float")

    def _length(self, name):
        return self.size(
            name, *((129, 64, 200, 256, 301, 420, 1, 17) if self.large else (19, 1, 5, 16, 33, 37, 50, 70))
        )

    def _rows(self):
        """`place` is a row's place in its sequence, and `count` is how many rows that has."""
        self.form = self.pick("single", "dense", "dense", "decode", "ragged", "ragged", "padded")
        self.batch = [] if self.form == "single" else [(self.size("B", 2, 1, 2, 3, *(5, 9) * self.large), "b")]
        self.domain += [self.index("b", "B")] * len(self.batch)
        if self.form == "decode":
            self.rows, self.place, self.count = self.batch, "0", "1"
        elif self.form == "ragged":
            self.first, end = (self._offset("cu", self._length(self.maybe_empty("N")), at) for at in ("b", "b + 1"))
            self.count = f"({end} - {self.first})"
            if self.chance(35):
                self.domain.append(f"i < {self.count}")
                self.rows, self.place = [("N", f"{self.first} + i")], "i"
            else:
                self.domain.append(f"t in {self.first}..{end}")
                self.rows, self.place = [("N", "t")], f"(t - {self.first})"
        else:
            self.rows, self.place, self.count = [*self.batch, (self._length(self.maybe_empty("I")), "i")], "i", "I"
            if self.form == "padded":
                self.count = self.tensor("rows", "i32", *self.batch, promise="in 0..I + 1")
            self.domain.append(self.index("i", "I") if self.count == "I" else f"i < {self.count}")

    def _offset(self, name, total, at):
        return self.tensor(name, self.pick("i32", "i32", "i64"), ("B + 1", at), promise=f"splits {total}")

    def _heads(self):
        form = self.pick("none", "own", "quotient", "quotient", "remainder", "two", "shared", "ratio")
        groups, each = self.size("G", 2, 1, 2), self.size("R", 2, 1, 3, *(4, 7, 8) * self.large)
        self.values["H"] = self.values[groups] * self.values[each] if form == "ratio" else self.pick(2, 1, 3)
        self.heads, self.key_heads = {
            "none": ([], []),
            "own": ([("H", "h")], [("H", "h")]),
            "quotient": ([("G * R", "h")], [("G", "h // R")]),
            "remainder": ([("G * R", "h")], [("G", "h % G")]),
            "two": ([("G", "g"), ("R", "r")], [("G", "g")]),
            "shared": ([("H", "h")], []),
            "ratio": ([("H", "h")], [("G", self.pick("h // (H // G)", "h // (H // G)", "h * G // H"))]),
        }[form]
        self.requirements += ["require H % G == 0"] * (form == "ratio")
        self.domain += [self.index(name, size) for size, name in self.heads]

    def _keys(self):
        """`column` is a key's place in its sequence, below `most`. `last` is where the sequence ends."""
        forms = ["dense", "dense", "gathered", "ring"] + ["lengths", "paged", "paged", "pages"] * len(self.batch)
        forms += ["ragged"] * 2 * len(self.batch) + ["own"] * 3 * (self.form != "decode")
        form, self.column, self.streamed = self.pick(*forms), "j", None
        self.key_form = form
        if form == "own" and self.form == "ragged":
            self._packed_keys("cu", "N")
        elif form == "ragged":
            self._packed_keys("cu_k", self._length(self.maybe_empty("L")))
        elif form in ("paged", "pages"):
            self.size("S", 16, 1, 4, 7, 32, *(64, 128) * self.large), self.size("P", 5, 1, 9)
            self.size("W", *(max(1, keys // self.values["S"]) for keys in (40, 20, 70, *(300, 400) * self.large)))
            self.most = "W * S"
            self.last = self.tensor("lens", "i32", *self.batch, promise="in 0..W * S + 1")
            slot, within = ("j // S", self.pick("j % S", "j - j // S * S")) if form == "paged" else ("w", "u")
            page = self.tensor("table", self.pick("i32", "i64"), *self.batch, ("W", slot), promise="in 0..P")
            page = self.let("page", page)
            self.keys = self.pick([("P", page), ("S", within)], [("P * S", f"{page} * S + {within}")])
            if form == "pages":
                self.column, self.streamed = "(w * S + u)", f"{self.index('w', 'W')}, {self.index('u', 'S')}"
        else:
            if form != "ring":
                self.maybe_empty("J")
            self.most = self.last = "I" if form == "own" else self._length("J")
            self.keys = [*self.batch, (self.most, "j")]
            if form == "lengths":
                self.last = self.tensor("lens", self.pick("i32", "i64"), *self.batch, promise="in 0..J + 1")
            elif form == "gathered":
                chosen = self.tensor("chosen", "i32", *self.keys, promise=f"in 0..{self._length('L')}")
                self.keys = [("L", chosen)]
            elif form == "ring":
                self.keys = [
                    *self.batch,
                    ("J", f"(j + {self.tensor('head', 'i32', *self.batch, promise='in 0..J')}) % J"),
                ]

    def _packed_keys(self, name, total):
        first, end = (self._offset(name, total, at) for at in ("b", "b + 1"))
        self.most, self.last, self.keys = total, f"({end} - {first})", [(total, f"{first} + j")]
        if self.chance(60):
            self.streamed, self.column, self.keys = f"j in {first}..{end}", f"(j - {first})", [(total, "j")]

    def _storage(self):
        self.is_flat = len(self.heads) == 1 and self.chance(12)
        self.heads_first = self.chance(50)
        self.sharing = self.pick(*["apart"] * 5, *["stacked", "joined", "same"] * (self.width == "D"), "latent")
        if self.sharing == "latent" and self.values[self.width] > self.values["D"]:
            self.sharing = "apart"
        self.requirements += ["require E <= D"] * (self.sharing == "latent" and self.width == "E")
        is_quantised = not self.is_plain and self.chance(25)
        self.stored = self.pick(lambda: self.type("C", "fp8"), "i8", "e4m3") if is_quantised else self.element
        self.scaled_by = self.pick([], self.key_heads, self.keys, [*self.keys, *self.key_heads])

    def _axes(self, tokens, heads, width, feature):
        if self.is_flat and heads:
            ((size, head),) = heads
            return *tokens, (f"{size} * {width}", f"({head}) * {width} + {feature}")
        *outer, token = tokens
        return *outer, *([*heads, token] if self.heads_first else [token, *heads]), (width, feature)

    def _cached(self, name, feature):
        """A key or a value, dequantised if need be."""
        width, is_value = self.width if name == "v" else "D", int(name == "v")
        axes = self._axes(self.keys, self.key_heads, width, feature)
        if self.sharing == "stacked":
            axes = ("2", str(is_value)), *axes
        elif self.sharing == "joined":
            axes = self._axes(self.keys, self.key_heads, "2 * D", "D + " * is_value + feature)
        elif self.sharing == "latent":
            axes = self._axes(self.keys, self.key_heads, "D", feature)
        load = self.tensor(name if self.sharing == "apart" else "kv", self.stored, *axes, shuffle=self.shuffle)
        if self.stored == self.element:
            if self.is_plain or self.sharing != "apart" or not self.chance(10):
                return load
            return f"({load} if {self.column} < 21 else {self.tensor(f'later_{name}', self.stored, *axes)})"
        scale = self.tensor(
            f"{name}_scale", "f32", *self.scaled_by, promise="in 0.01..0.03" if self.stored == "i8" else "in 0.3..1"
        )
        cast = f"{self.element}({load})"
        return self.pick(f"{self.element}({load} * {scale})", f"{cast} * {scale}", f"{load} * {scale}", cast)

    def _query(self, name):
        def load(feature):
            axes = self._axes(self.rows, self.heads, "D", feature)
            return self.tensor(name, self.element, *axes, shuffle=self.shuffle)

        form = "plain" if self.is_plain else self.pick(*["plain"] * 6, "scaled", "normed", "rotated", "biased")
        if form == "rotated" and self.values["D"] % 2 == 0:
            self.requirements += ["require D % 2 == 0"]
            angle = self.tensor("angle", "f32", self.rows[-1], ("D // 2", self.pick("d % (D // 2)", "d // 2")))
            other = self.pick(
                f"(-{load('d + D // 2')} if d < D // 2 else {load('d - D // 2')})",
                f"({load('d - 1')} if d % 2 == 1 else -{load('d + 1')})",
            )
            return self.let("turned", f"{self.element}({load('d')} * cos({angle}) + {other} * sin({angle}))")
        if form == "normed":
            norm = f"rsqrt(mean({self.index('d', 'D')}: {load('d')} ** 2) + 1e-6)"
            return self.let("unit", f"{self.element}({load('d')} * {norm} * {self.tensor('gain', 'f32', ('D', 'd'))})")
        if form == "biased":
            return f"{self.element}({load('d')} + {self.tensor('q_bias', self.element, *self.heads, ('D', 'd'))})"
        return f"{self.element}({load('d')} * 0.5)" if form == "scaled" else load("d")

    def _score(self, query):
        term, d = " * ".join(self.shuffled([self._query(query), self._cached("k", "d")])), self.index("d", "D")
        scale = self.pick("0.125", "D ** -0.5", "rsqrt(D)", "(-0.2)", lambda: self.scalar("scale", "f32 = D ** -0.5"))
        score = self.pick(f"{scale} * sum({d}: {term})", f"sum({d}: {term}) / sqrt(D)", f"sum({d}: {term} * {scale})")
        if not self.is_plain and self.chance(10):
            sides = (("q_rest", self.rows + self.heads), ("k_rest", self.keys))
            term = " * ".join(self.tensor(name, self.element, *axes, ("F", "f")) for name, axes in sides)
            score = f"{score} + 0.1 * sum({self.index('f', self.size('F', 16, 7, 32))}: {term})"
        for _ in range(self.pick(0, 0, 1, 1, 2)):
            score = self._changed(self.let("z", score))
        return self.let("s", score)

    def _changed(self, z):
        j, distance = self.column, f"{self.position} - {self.column}"
        slope = self.tensor("slope", "f32", *self.heads, promise="in 0..0.5")
        pair = (*self.pick([], self.heads), *self.rows, (self.most, j))
        near = ("17", f"minimum(maximum({distance}, -8), 8) + 8")
        return self.pick(
            f"5 * tanh({z} / 5)",
            f"{self.scalar('cap', 'f32?')} * tanh({z} / cap) ?? {z}",
            f"{z} - {slope} * abs({distance})",
            f"{z} + {slope} * ({j} - {self.position})",
            lambda: f"{z} + {self._once('bias', self.pick(self.element, 'f32'), pair)}",
            lambda: f"{z} + ({self._once('extra', self.element, pair, '?')} ?? 0)",
            f"{z} + {self.tensor('near', 'f32', *self.heads, near)}",
            f"{z} * {self.tensor('heat', 'f32', *self.rows)}",
            f"{z} * {slope}",
            f"{z} + {self.tensor('key_bias', 'f32', *self.keys)}",
            f"{z} * log(2 + abs({self.position}))",
            f"clamp({z}, 2)",
            f"log1p(abs({z})) * pi",
        )

    def _once(self, name, element, axes, promise=""):
        return self.tensor(f"{name}{len(self.shapes)}", element, *axes, promise=promise, shuffle=20)

    def _condition(self):
        i, j = self.position, self.column
        window = self.pick("9", "1", "20", lambda: self.scalar("window", "i32", 7, 0, 1, 25, 100, -3, 2**20))
        chunk = self.pick("8", "16", "5", lambda: self.option("chunk", 16, 3, 32))
        causal = self.pick(f"{j} <= {i}", f"{i} >= {j}", f"{j} < {i} + 1", f"not {j} > {i}", f"{i} - {j} >= 0")
        if self.chance(35):
            return self.pick(causal, causal, f"({causal} or not {self.option('causal', True, False)})", f"{j} < {i}")
        keys = (*self.batch, (self.most, j))
        row_part = self.tensor("row_part", "i32", *self.rows, promise="in 0..3")
        key_part = self.tensor("key_part", "i32", *keys, promise="in 0..3")
        return self.pick(
            f"{causal} and {j} > {i} - {window}",
            f"0 <= {i} - {j} < {window}",
            f"abs({i} - {j}) <= {window}",
            f"({j} >= {i} - {self.scalar('behind', 'i32?', 5, 0, 40)} ?? true)",
            f"{causal} and ({j} < 4 or {i} - {j} < {window})",
            f"({causal} or {j} < {self.tensor('prefix', 'i32', *self.batch, promise='in 0..30')})",
            f"{j} >= {self.tensor('start', 'i32', *self.batch, promise='in 0..25')}",
            f"{j} // {chunk} {self.pick('==', '<=')} {i} // {chunk}",
            f"{j} >= {i} - {i} % {chunk}",
            f"{j} >= ({i} // {chunk} - 1) * {chunk}",
            f"({j} + 1) * 4 <= {i} + 1",
            f"({i} - {j}) % {self.pick(2, 3)} == 0",
            f"{j} != {i}",
            f"{i} - {j} < {self.tensor('reach', 'i32', *self.heads, promise='in 0..30')}",
            f"{j} < {self.tensor('ends', 'i32', *self.rows, promise='in 0..60')}",
            f"{row_part} {self.pick('==', '>=', '!=')} {key_part}",
            self.tensor("valid", "bool", *keys),
            f"({self.tensor('kept', 'u8', *keys, promise='? in 0..2')} != 0 ?? true)",
            self.tensor("mask", "bool", *self.rows, keys[-1]),
            f"({self.tensor('allowed', 'bool', *self.rows, keys[-1], promise='?')} ?? true)",
            self.tensor("blocks", "bool", *self.heads, (f"cdiv({self.most}, 16)", f"{j} // 16")),
            *[lambda: self._kept(*self.pick((16, 16), (64, 64), (32, 128), (5, 24)))] * 2,
        )

    def _kept(self, height, length):
        (size, row), heads = self.rows[-1], self.pick([], self.heads, self.key_heads)
        rows = f"cdiv({size}, {height})", f"({row}) // {height}"
        return self._once(
            "kept", "bool", (*heads, rows, (f"cdiv({self.most}, {length})", f"{self.column} // {length}"))
        )

    def _mask(self):
        """The reducers' domain, and a condition that is left for the terms."""
        conditions = [self._condition() for _ in range(self.pick(0, 1, 1, 1, 2))]
        if len(conditions) == 2 and self.chance(25):
            conditions = [f"({conditions[0]} or {conditions[1]})"]
        inner = self.let("seen", conditions.pop()) if conditions and self.chance(25) else None
        domain = self.streamed
        if self.key_form == "pages":
            conditions.insert(0, f"{self.column} < {self.last}")
        elif domain is None:
            end = self.pick(*[self.last] * 5, f"minimum({self.last}, {self.position} + 1)")
            start = self.pick(*["0"] * 7, f"maximum({self.position} - 11, 0)")
            domain = self.index("j", end) if (start, end) == ("0", self.most) else f"j in {start}..{end}"
        return domain + (f" if {' and '.join(conditions)}" if conditions else ""), inner

    def _equations(self):
        aligned = f"{self.place} + {self.last} - {self.count}"
        self.position = self.let("pos", self.pick(self.place, aligned, aligned))
        (over, inner), raw = self._mask(), self._score("q")
        spellings = (f"({raw} if {inner} else -inf)", f"({raw} + (0 if {inner} else -inf))")
        s = raw if inner is None else self.pick(*spellings, f"(-inf if not {inner} else {raw})")
        if inner is not None:  # a kernel may leave such keys out, where the reference has 0 * NaN
            self.poisonable = ()
        lse, top = f"logsumexp({over}: {s})", f"max({over}: {s})"
        statistics = [
            f"{self._statistic('lse', self.pick('', 'if ' + self.option('with_lse', True, False)))} = {lse}",
            f"{self._statistic('top')} = {top}",
        ]
        if not self.is_plain and inner is None and self.chance(15):
            z = normalised(self, s, lambda: over, self.pick(1, 1, 2))
            if self.chance(60):
                value, element = statistic(self, z, over, self.key_form != "pages")
                return [f"{self.tensor('stat', element, *self.rows, *self.heads, role='output')} = {value}"]
            raw = s = z
        if not self.is_plain and self.chance(10):
            return statistics[: self.pick(1, 2)] if "if" not in self.outputs["lse"] else statistics
        self.domain.append(self.index("e", self.width))
        result = self._finished(self.let("mixed", self._mixed(over, inner, raw, s)))
        axes = self._axes(self.rows, self.heads, self.width, "e")
        element = self.pick(self.element, self.element, self.element, "f32", "f32", "e4m3")
        adds = element != "e4m3" and not self.is_plain and self.chance(8)
        target = self.tensor("o", element, *axes, role="inout" if adds else "output", shuffle=self.shuffle)
        equation = f"{target} {'+=' if adds else '='} {result}"
        if not (extra := statistics[: self.pick(0, 0, 0, 1, 1, 2)]):
            return [equation]
        return [f"for {self.domain.pop()}:", f"    {equation}", *extra]

    def _statistic(self, name, condition=""):
        return self.tensor(name, "f32", *self.rows, *self.heads, role="output", promise=condition, shuffle=40)

    def _mixed(self, over, inner, raw, s):
        v = self._cached("v", "e")
        plain, lse = f"attend({over}: {s}, {v})", f"logsumexp({over}: {s})"
        sink = self.tensor("sink", "f32", *self.heads)
        form = self.pick(*["attend"] * 7, "sink", "weights", *() if self.is_plain else ("spelled", "passes", "two"))
        if form == "sink":
            return self.pick(f"{plain} * sigmoid({lse} - {sink})", f"{plain} / (1 + exp({sink} - {lse}))")
        if form == "weights":
            decay = f"{raw} * exp(-0.1 * abs({self.position} - {self.column}))"
            w = self.pick(f"sigmoid({raw} - 2)", f"relu({raw}) ** 2", f"silu({raw})", decay, raw)
            w = w if inner is None else f"{w} if {inner} else 0"
            w = self.let("weight", self.pick(f"{self.element}({w})", f"{self.element}({w})", w))
            total = f"sum({over}: {w} * {v})"
            return self.pick(total, f"{total} / {self.most}", f"{total} / (1 + sum({over}: abs({w})))")
        if form == "spelled":
            w = self.let("weight", f"exp({s} - max({over}: {s}))")
            return f"sum({over}: {w} * {v}) / (sum({over}: {w}){self.pick('', ' + 1e-6')})"
        if form == "passes":
            return f"sum({over}: {self.element}(exp({s} - {lse})) * {v})"
        if form == "two":
            other = self._score("q2")
            return f"{plain} - 0.4 * attend({over}: {other if inner is None else f'{other} if {inner} else -inf'}, {v})"
        return plain

    def _finished(self, mixed):
        axes = self._axes(self.rows, self.heads, self.width, "e")
        return self.pick(
            *[mixed] * 6,
            f"{mixed} * sigmoid({self.tensor('gate', self.element, *axes)})",
            f"{self.element}({mixed}) + {self.tensor('residual', self.element, *axes)}",
            f"{mixed} * ({self.tensor('out_scale', 'f32', promise='?')} ?? 1)",
            f"{mixed} * rsqrt(mean({self.index('e', self.width)}: {mixed} ** 2) + 0.01)",
            f"{mixed} if {self.tensor('live', 'bool', *self.rows)} else 0",
        )
