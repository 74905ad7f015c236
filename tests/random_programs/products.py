"""Random matrix products: their rows, columns and sum, how each factor is stored, and what is made of the result."""

from tests.random_programs.nesting import normalised, statistic
from tests.random_programs.writer import Writer


class Product(Writer):
    """Axes are lists of (size, subscript). `rows` are the result's, and `sources` the left factor's."""

    def body(self):
        # One product of fp8 factors as they are stored, which is what the Hopper variant takes.
        self.is_plain = self.chance(15 if self.large else 5)
        self.kind = self.pick(*["float"] * 5, "bytes", "packed", "packed", "fp8", "int8", "tf32")
        self.kind = "fp8" if self.is_plain else self.kind
        self.is_tidy |= self.is_plain
        floats = [lambda: self.type("T", "float")] * (self.kind == "float")
        self.element = self.pick(lambda: self.type("T", "half"), "f16", "bf16", *floats)
        self.shuffle = 0 if self.is_plain else 40
        self.domain, self.condition, self.count = [], "", 0
        self.maybe_empty("M"), self.maybe_empty("N"), self.maybe_empty("K")
        self._rows()
        self._columns()
        self._sum()
        equations = self._equations(self.let("acc", self._products()))
        return self.under(", ".join(self.domain) + self.condition, equations)

    def layout(self):
        return self.pick("contiguous", "contiguous", "padded") if self.is_plain else super().layout()

    def _length(self, name):
        if self.large:
            return self.size(name, *((128, 16, 80, 272, 400) if self.is_tidy else (129, 1, 7, 65, 200, 301)))
        return self.size(name, *((16, 32, 48, 80) if self.is_tidy else (19, 1, 3, 17, 33, 40, 70)))

    def _axis(self, size, index, *values):
        self.size(size, *values) if values else self._length(size)
        self.domain.append(self.index(index, size))
        return size, index

    def _rows(self):
        forms = ("tokens", "batched", "grouped", "chosen", "experts", "experts", "padded", "gathered", "folded")
        self.form = "plain" if self.is_plain else self.pick(*["plain"] * 5, *forms)
        self.batch, self.sources = [], None  # `batch` is what the right factor sees of the rows
        if self.form == "experts":
            self.batch = [self._axis("E", "e", 3, 1, 2, 5)]
            ends = (f"splits {self._length('M')}", self.pick("i32", "i64"))
            first, end = (self.tensor("starts", ends[1], ("E + 1", at), promise=ends[0]) for at in ("e", "e + 1"))
            is_relative = self.chance(25)
            self.domain.append(f"m < {end} - {first}" if is_relative else f"m in {first}..{end}")
            self.rows = [("M", f"{first} + m" if is_relative else "m")]
        elif self.form == "padded":
            self.batch = [self._axis("E", "e", 3, 1, 2)]
            self.domain.append(f"m < {self.tensor('count', 'i32', *self.batch, promise='in 0..M + 1')}")
            self.rows = [*self.batch, (self._length("M"), "m")]
        elif self.form == "grouped":
            self.size("G", 2, 1), self.size("R", 2, 1, 3)
            self.domain.append(self.index("b", "G * R"))
            self.rows, self.batch = [("G * R", "b"), self._axis("M", "m")], [("G", self.pick("b // R", "b % G"))]
        elif self.form in ("tokens", "batched", "chosen"):
            self.rows = [self._axis("B", "b", 2, 1, 3), self._axis("M", "m")]
            pick = self.tensor("pick", "i32", ("B", "b"), promise=f"in 0..{self.size('E', 3, 1)}")
            self.batch = {"tokens": [], "batched": self.rows[:1], "chosen": [("E", pick)]}[self.form]
        else:
            self.rows = [self._axis("M", "m")]
        if self.form == "gathered" or (self.form == "experts" and self.chance(40)):
            token = self.tensor("token", self.type("X", "int"), *self.rows, promise=f"in 0..{self._length('V')}")
            self.sources = [("V", self.pick(token, token, f"{token} // 2"))]
        self.sources = self.sources or self.rows
        if self.form == "folded":
            self.sources = [("*M", "m")]

    def _columns(self):
        if self.kind in ("float", "bytes") and self.chance(12):
            self.columns = [self._axis("H", "h", 2, 1, 3), self._axis("N", "n", 16, 5, 24)]
        elif self.kind == "packed":
            self.columns = [self._axis("N", "n", 16, 32, 48, 80, *(144, 272) * self.large)]
        else:
            self.columns = [self._axis("N", "n")]

    def _sum(self):
        """`k` is the place along the sum, `block` that of its group of `Z`, and `left` and `right` each factor's."""
        self.k, self.over, self.block = "k", self.index("k", "K"), None
        self.left = self.right = [("K", "k")]
        if self.kind == "packed" or (self.kind in ("bytes", "fp8", "int8") and self.chance(45)):
            size = self.pick(32, 16, 64, 128)
            self.group = self.pick(str(size), lambda: self.size("Z", size))
            self.values["K"] = size * self.pick(2, 1, 3, *(5, 8) * self.large)
            self.block = (f"K / {self.group}", f"k // {self.group}")
            if self.kind != "packed" and not self.is_tidy and self.chance(50):
                self.values["K"] -= 5
                self.block = (f"cdiv(K, {self.group})", self.block[1])
            elif self.chance(20):
                self.k, self.block = f"(c * {self.group} + k)", (self.block[0], "c")
                self.left = self.right = [("K", self.k)]
                self.over = f"c < K // {self.group}, k < {self.group}"
            return
        self.size("K", *((32, 16, 64, 96, 144) if self.is_tidy else (17, 1, 5, 33, 70, 131)), *(528, 720) * self.large)
        form = "plain" if self.is_plain else self.pick(*["plain"] * 8, "two", "taps", "bounded", "masked", "ragged")
        row = self.rows[-1]
        if form == "two":
            self.left = self.right = [(self.size("C", 2, 1, 3), "c"), ("K", "k")]
            self.left = self.pick(self.left, [("C * K", "c * K + k")])
            self.over = f"{self.index('c', 'C')}, {self.over}"
        elif form == "taps" and self.sources is self.rows:
            at = self.pick(f"{row[1]} - c", f"{row[1]} + c - 1", f"2 * ({row[1]}) + c", f"{row[1]} - 2 * c")
            self.sources = [*self.rows[:-1], (row[0], at)]
            self.right = [(self.size("C", 3, 1, 2), "c"), ("K", "k")]
            self.over = f"{self.index('c', 'C')}, {self.over} if 0 <= {at} < {row[0]}"
        elif form == "bounded":
            depth = self.tensor("depth", "i32", *self.pick(self.batch, self.rows), promise="in 0..K + 1")
            self.over = self.pick(f"k < {depth}", f"k in {depth}..K", f"k < minimum({row[1]} + 1, K)", "k in 1..K")
        elif form == "masked":
            keep = self.tensor("keep", "bool", *self.pick([], self.rows, self.columns), ("K", "k"))
            self.over += f" if {self.pick(keep, 'k % 3 != 1', f'k <= {row[1]}', 'k >= n')}"
        elif form == "ragged" and self.form == "batched":
            first, end = (self.tensor("cu", "i32", ("B + 1", at), promise="splits K") for at in ("b", "b + 1"))
            self.over, self.sources, self.batch = f"k in {first}..{end}", self.rows[1:], []

    def _scale(self, *axes, small=False):
        self.count += 1
        element, promise = self.pick("f32", self.element), "in 0.01..0.03" if small else "in 0.5..1.5"
        return self.tensor(f"scale{self.count}", element, *axes, promise=promise, shuffle=30)

    def _left(self):
        """The factor, and the scales that go with it."""
        element = {"fp8": lambda: self.type("Q", "fp8"), "int8": "i8", "tf32": "f32"}.get(self.kind, self.element)
        element, shuffle = self.pick(element), self.shuffle // 2 * (self.form != "folded")
        x = self.tensor("x", element, *self.sources, *self.left, shuffle=shuffle)
        if self.kind == "tf32":
            return f"tf32({x})", []
        if self.kind in ("fp8", "int8"):
            axes = [*self.pick([], self.rows), *[self.block] * (self.block is not None and self.chance(70))]
            return x, [self._scale(*axes, small=self.kind == "int8")] * self.pick(1, 1, 1, 0)
        gain, other = self.tensor("gain", "f32", *self.left), self.tensor("x2", element, *self.sources, *self.left)
        is_whole = self.over == "<k>"
        computed = self.pick(
            *[None] * 10,
            f"{x} * {gain}",
            f"silu({x}) * {other}",
            f"{x} + {other}",
            f"{x} if {other} > 0 else 0",
            f"{x} * rsqrt(mean(<k>: {x} ** 2) + 1e-6) * {gain}" if is_whole else None,
            f"{x} - mean(<k>: {x})" if is_whole else None,
        )
        return x if computed is None else self.let("a", self.pick(*[f"{element}({computed})"] * 3, computed)), []

    def _right(self, name, columns):
        axes = (*self.batch, *columns)
        blocks = [self.block] * (self.block is not None)
        if self.kind == "packed":
            code, scale = self._unpacked(name, columns), self._scale(*axes, *blocks)
            return self.pick((f"{self.element}({code} * {scale})", []), (code, [scale]))
        element = {"fp8": "Q", "int8": "i8", "tf32": "f32", "float": self.element}.get(self.kind)
        element = element or self.type("Q", "i8 | fp8")
        w = self.tensor(name, element, *axes, *self.right, shuffle=self.shuffle)
        if self.kind == "tf32":
            return f"tf32({w})", []
        if self.kind == "float":
            delta = self.tensor(f"{name}_delta", element, *axes, *self.right, promise="?")
            sparse = self.tensor(f"{name}_kept", "bool", *axes, *self.right)
            return self.pick(*[w] * 10, f"{element}({w} + ({delta} ?? 0))", f"({w} if {sparse} else 0)"), []
        size, n = columns[-1]
        coarse = (*self.batch, (f"cdiv({size}, {(tile := self.pick(16, 128))})", f"({n}) // {tile}"))
        scale = self._scale(*self.pick(axes, axes, self.batch, coarse), *blocks, small=self.kind != "fp8")
        if self.kind == "bytes":
            return self.pick((w, [scale]), (f"{self.element}({w})", [scale]), (f"{self.element}({w} * {scale})", []))
        return w, [scale]

    def _unpacked(self, name, columns):
        if name not in self.shapes:
            self.packing = self.pick(("u8", 4), ("i32", 4), ("u8", 2), ("i8", 4), ("i32", 2), ("i32", 8))
            self.order, self.is_along_sum = self.pick("up", "up", "down", "woven", "turns"), not self.chance(25)
        (element, bits), ((size, n),) = self.packing, columns
        fields, top = (32 if element == "i32" else 8) // bits, 2**bits - 1
        at = self.k if self.is_along_sum else f"({n})"
        word, field = f"{at} // {fields}", f"{at} % {fields}"
        if self.order == "down":
            field = f"{fields - 1} - {field}"
        elif self.order == "woven":
            field = f"{field} // 2 + {at} % 2 * {fields // 2}"
        elif self.order == "turns":
            word, field = f"{at} // 16 * {16 // fields} + {at} % {16 // fields}", f"{at} % 16 // {16 // fields}"
        axes = (
            [(size, n), (f"K / {fields}", word)] if self.is_along_sum else [(f"{size} / {fields}", word), *self.right]
        )
        promise = f"in {-(2**31)}..{2**31}" if element == "i32" else ""
        w = self.tensor(name, element, *self.batch, *axes, promise=promise, shuffle=40)
        spellings = [f"({w} >> {bits} * ({field})) & {top}"] * 3 + [f"({w} >> ({field}) * {bits}) % {top + 1}"]
        spellings += [f"{w} & 15 if {field} == 0 else ({w} >> 4) & 15"] * (fields == 2)
        code, middle = self.let("code", self.pick(*spellings)), 2 ** (bits - 1)
        zeros = (*self.batch, (size, n), self.block)
        return self.pick(
            f"({code} - {middle})",
            f"(({code} ^ {middle}) - {middle})",
            f"({code} - {self.tensor(f'{name}_zero', 'u8', *zeros, promise=f'in 0..{top + 1}')})",
            f"({code} - {self.tensor(f'{name}_low', self.element, *zeros)})",
            self.tensor(f"book{top + 1}", self.element, (str(top + 1), code)),
            code,
        )

    def _product(self, left, name, columns):
        (a, row_scales), (b, column_scales) = left, self._right(name, columns)
        scales = row_scales + column_scales
        reducer = self.pick("sum", "sum", "fast_sum") if self.kind == "fp8" and not self.is_plain else "sum"
        if self.block is not None and self.block[1] == "c" and scales and self.chance(70):
            outer, inner = self.over.split(", ")
            return f"sum({outer}: {' * '.join(scales)} * {reducer}({inner}: {a} * {b}))"
        if self.block is not None or self.chance(30):
            return f"{reducer}({self.over}: {' * '.join(self.shuffled([a, b, *scales]))})"
        return " * ".join(self.shuffled([f"{reducer}({self.over}: {' * '.join(self.shuffled([a, b]))})", *scales]))

    def _products(self):
        left = self._left()
        form = "one" if self.is_plain else self.pick(*["one"] * 7, "two", "stacked", "woven", "adapter", "chained")
        *outer, (size, n) = self.columns
        if form in ("two", "stacked", "woven"):
            places = {"two": (n, n), "stacked": (n, f"{size} + {n}"), "woven": (f"2 * {n}", f"2 * {n} + 1")}[form]
            names, size = (("w", "w2"), size) if form == "two" else (("w", "w"), f"2 * {size}")
            gate, up = (self._product(left, w, [*outer, (size, at)]) for w, at in zip(names, places, strict=True))
            return self.pick(f"silu({gate}) * {up}", f"{gate} * gelu({up})", f"{gate} - {up}")
        product = self._product(left, "w", self.columns)
        if form == "one":
            return product
        rank = (self.size("A", 8, 1, 16, 20), "r")
        up, u = self.tensor("up", self.element, *self.batch, *self.columns, rank, shuffle=30), None
        if form == "chained" and self.kind == "float":
            down = self.tensor("down", self.element, *self.batch, rank, *self.right, shuffle=30)
            u = self.let("low", f"{self.element}(sum({self.over.replace('k >= n', 'k >= 2')}: {left[0]} * {down}))")
        if u is None or "keep" in self.over:
            u = self.tensor("u", self.element, *self.rows, rank, promise=self.pick("", "?"))
        adapter = f"{self.scalar('alpha', 'f32 = 0.5')} * sum({self.index('r', 'A')}: {u} * {up})"
        return f"{product} + ({adapter} ?? 0)" if "?" in self.parameters.get("u", "") else f"{product} + {adapter}"

    def _finished(self, z):
        whole = (*self.rows, *self.columns)
        return self.pick(
            f"{z} + {self.tensor('bias', self.element, *self.batch, *self.columns)}",
            f"{z} + ({self.tensor('offset', 'f32', *self.columns, promise='?')} ?? 0)",
            f"{self.option('act', 'relu', 'silu', 'gelu', 'tanh')}({z})",
            f"{self.element}({z}) + {self.tensor('residual', self.element, *whole, shuffle=20)}",
            f"{z} * {self.tensor('weight', 'f32', *self.rows)}",
            f"{z} / {self.tensor('out_scale', 'f32')}",
            f"{self.scalar('cap', 'f32?')} * tanh({z} / cap) ?? {z}",
            f"{z} if {self.tensor('live', 'bool', *self.rows)} else 0",
            f"{z} if n <= {self.rows[-1][1]} else -1",
            f"relu({z}) ** 2",
            f"log(1 + exp(minimum({z}, 9)))",
        )

    def _equations(self, z):
        for _ in range(self.pick(0, 0, 1, 1, 2)):
            z = self.let("z", self._finished(z))
        forms = ["="] * 9 + ["adds", "updates", "scatters", "collides", "triangle", "both"]
        forms += ["rows", "rows", "columns", "normed"] * (self.form not in ("experts", "padded"))
        form = "=" if self.is_plain else self.pick(*forms, *["nested"] * 6)
        if form == "nested":
            return self._nested(z)
        element = self.pick(*[self.element] * 3, "f32", "f32", *("e4m3", "i8") * (form == "="))
        rows, role, sign = self.rows, "output", "+=" if form in ("adds", "collides") else "="
        if form in ("scatters", "collides") and len(rows) == 1:
            self.values["S"] = self.values["M"] + 3 if form == "scatters" else 7
            rows = [("S", self.tensor("slot", "i32", *rows, promise="unique " * (form == "scatters") + "in 0..S"))]
        if form in ("adds", "updates", "scatters") or (form == "collides" and self.chance(50)):
            role = "inout"
        columns = self.columns
        if len(columns) == 2 and self.chance(40):
            columns = [("H * N", "h * N + n")]
        y = self.tensor("y", element, *rows, *columns, role=role, shuffle=self.shuffle // 3)
        self.condition = f" if n <= {self.rows[-1][1]}" * (form == "triangle")
        if form == "normed":
            z = self.pick(f"{z} * rsqrt(mean(<n>: {z} ** 2) + 1e-6)", f"exp({z} - logsumexp(<n>: {z}))")
        equation = f"{y} {sign} {z}" + f" + 0.5 * {y}" * (form == "updates")
        if form == "both":
            return [equation, f"{self.tensor('y2', 'f32', *self.rows, *self.columns, role='output')} = sigmoid({z})"]
        return self._with_statistic(equation, z, form) if form in ("rows", "columns") else [equation]

    def _nested(self, z):
        """Up to three reducers deep, mostly along one side of the product."""
        sides = [self.columns] * 2 + [self.rows] * (self.form not in ("experts", "padded"))
        gone, depth = self.pick(*sides), self.pick(1, 1, 2)
        kept, over = self.rows if gone is self.columns else self.columns, self._over(gone)
        if 0 < self.values[size := gone[-1][0]] < 48:  # a reducer that stays in one tile is the easy case
            self.values[size] = 80 if self.is_tidy or self.kind == "packed" else 70
        is_whole, indices = self.chance(25), [f"<{index}>" for _, index in gone]
        z = normalised(self, z, lambda: self._over(self.pick(*sides)) if self.chance(15) else over, depth + is_whole)
        whole = f"{self.tensor('y', self.pick('f32', self.element), *self.rows, *self.columns, role='output')} = {z}"
        if is_whole:
            return [whole]
        self.domain = [each for each in self.domain if each not in indices]
        value, element = statistic(self, z, over, len(gone) == 1)
        line = f"{self.tensor('stat', element, *kept, role='output')} = {value}"
        return self.pick([line], [line], [line], [f"for {', '.join(indices)}:", f"    {whole}", line])

    def _over(self, axes):
        """A domain along the rows or the columns, which may depend on the other side."""
        *outer, (size, index) = axes
        others, side = (self.rows, "column") if axes is self.columns else (self.columns, "row")
        kept = (*self.pick([], others), axes[-1])
        last = self.pick(
            *[f"<{index}>"] * 8,
            f"{index} in 1..{size}",
            f"{index} < {self.tensor(f'{side}_count', 'i32', *others, promise=f'in 0..{size} + 1')}",
            f"<{index}> if {self.tensor(f'{side}_kept{len(kept)}', 'bool', *kept)}",
            f"<{index}> if {index} {self.pick('<=', '!=')} {others[-1][1]}",
        )
        return ", ".join([*(f"<{each}>" for _, each in outer), last])

    def _with_statistic(self, equation, z, form):
        """A reducer over the result, which is often not stored itself."""
        kept, gone = (self.rows, self.columns) if form == "rows" else (self.columns, self.rows)
        over = ", ".join(f"<{index}>" for _, index in gone)
        self.domain = [each for each in self.domain if each not in over]
        name = self.pick("sum", "max", "mean", "min", "logsumexp", *["argmax", "argmin"] * (len(gone) == 1))
        target = self.tensor("stat", "i32" if name.startswith("arg") else "f32", *kept, role="output")
        statistic = f"{target} = {name}({over}: {self.pick(z, z, f'abs({z})', f'{z} ** 2')})"
        return self.pick([statistic], [f"for {over}:", f"    {equation}", statistic])
