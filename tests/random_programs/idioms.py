"""Random map and reduce specs in the shapes that models have: caches, rotations, groups, windows and segments."""

from tests.random_programs.nesting import normalised
from tests.random_programs.writer import Writer


class Idiom(Writer):
    def __init__(self, draw, large, reduces):
        super().__init__(draw, large)
        self.reduces = reduces

    def body(self):
        self.element = self.pick(lambda: self.type("T", "float"), "f32", "bf16")
        self.size("M", 3, 1, 2, 5, 9, *(70, 257) * self.large), self.size("H", 2, 1, 3)
        self.size("N", 12, 1, 7, 16, 33, 40, *(128, 1000) * self.large)
        if self.reduces:
            return self.pick(
                self._norm, self._groups, self._segments, self._window, self._loss, self._gradients, self._integers
            )
        return self.pick(self._rotation, self._cache, self._rearrangement, self._packing, self._positions, self._step)

    def _float(self, name, *axes, **named):
        return self.tensor(name, self.element, *axes, **named)

    def _out(self, name, *axes, element=None, role="output"):
        return self.tensor(name, element or self.pick(self.element, "f32"), *axes, role=role)

    def _activated(self, x):
        return self.pick(x, x, f"silu({x})", f"{self.option('act', 'relu', 'gelu')}({x})", f"clamp({x}, 1)")

    def _reduced(self, over, x):
        name = self.pick("sum", "mean", "max", "min", "logsumexp", "attend", "variance")
        if name == "variance":
            return f"mean({over}: ({x} - mean({over}: {x})) ** 2)"
        return f"attend({over}: 2 * {x}, {x})" if name == "attend" else f"{name}({over}: {x})"

    def _rotation(self):
        self.size("R", 4, 1, 3, 8, 20)
        self.values["D"] = 2 * self.values["R"] + self.pick(0, 0, 3, 8)
        role = self.pick("input", "inout")
        first, second = self.pick(("i", "R + i"), ("2 * i", "2 * i + 1"), ("D - 2 * R + i", "D - R + i"))
        a, b, rest = (self._float("x", ("M", "t"), ("H", "h"), ("D", at), role=role) for at in (first, second, "d"))
        position = self.tensor("position", self.pick("i32", "i64"), ("M", "t"), promise="in 0..N")
        cos, sin = self.pick(
            [self.tensor("table", "f32", ("N", position), ("2 * R", at)) for at in ("i", "R + i")],
            [f"{name}({position} * 100 ** (-i / R))" for name in ("cos", "sin")],
        )
        targets = [a, b, rest]
        if role == "input":
            targets = [self._out("y", ("M", "t"), ("H", "h"), ("D", at)) for at in (first, second, "d")]
        lines = self.under(
            "i < R", [f"{targets[0]} = {a} * {cos} - {b} * {sin}", f"{targets[1]} = {b} * {cos} + {a} * {sin}"]
        )
        kept = "d < D - 2 * R" if first.startswith("D") else "d in 2 * R..D"
        return ["require 2 * R <= D", *lines, *self.under(kept, [f"{targets[2]} = {rest}"]) * (role == "input")]

    def _cache(self):
        self.size("S", 4, 1, 3, 16)
        self.values["P"] = self.values["M"] // self.values["S"] + 2
        is_padded, stored = self.chance(50), self.pick(self.element, "e4m3", "i8")
        slot = self.tensor("slot", self.pick("i64", "i32"), ("M", "t"), promise=f"unique in {-is_padded}..P * S")
        places = self.pick([("P", f"{slot} // S"), ("S", f"{slot} % S")], [("P * S", slot)])
        features = self.pick([("N", "d")], [("cdiv(N, 8)", "d // 8"), ("8", "d % 8")])
        lines = []
        for name in ("k", "v")[: self.pick(1, 2)]:
            target = self.tensor(f"{name}_cache", stored, *places, ("H", "h"), *features, role="inout", shuffle=40)
            scale = self.tensor(f"{name}_scale", "f32", promise="?")
            lines.append(f"{target} = {self._float(name, ('M', 't'), ('H', 'h'), ('N', 'd'))} / ({scale} ?? 1)")
        return self.under(f"t if {slot} >= 0" * is_padded, lines)

    def _rearrangement(self):
        x = self._float("x", ("M", "m"), ("H", "h"), ("N", "n"), shuffle=40)
        other = self._float("z", ("M", "m"), ("H", "h"), ("N", "n"))
        places = self.pick(
            [[("M", "m"), ("H * N", "h * N + n")]],
            [[("N", "n"), ("H", "H - 1 - h"), ("M", "m")]],
            [[("M * H", "m * H + h"), ("N", f"(n + {self.scalar('shift', 'i32', 3, 0, -5)}) % N")]],
            [[("M", "m"), ("H", "h"), ("N * stride", f"n * {self.option('stride', 2, 1, 3)}")]],
            [[("M", "m"), ("H", "h"), ("2 * N", at)] for at in ("2 * n", "2 * n + 1")],
            [[("M", "m"), ("H", "h"), ("2 * N + 3", at)] for at in ("n + 1", "N + 2 + n")],
            [[("2 * M", at), ("H", "h"), ("N", "n")] for at in ("m", "M + m")],
        )
        pairs = zip(places, (x, other), strict=False)
        return self.under("m < M", [f"{self._out('y', *at)} = {self._activated(each)}" for at, each in pairs])

    def _packing(self):
        bits = self.pick(4, 2)
        fields, top = 8 // bits, 2**bits - 1
        if self.chance(50):
            loads = (self._float("x", ("M", "m"), (f"{fields} * N", f"{fields} * n + {at}")) for at in range(fields))
            codes = (f"(u8(2 * {load} + 2) & {top}) << {bits * at}" for at, load in enumerate(loads))
            return self.under(
                "n < N", [f"{self._out('y', ('M', 'm'), ('N', 'n'), element='u8')} = {' | '.join(codes)}"]
            )
        word = self.tensor("w", self.pick("u8", "i8"), ("M", "m"), ("N", f"n // {fields}"), shuffle=30)
        scale = self._float("scale", ("M", "m"), (f"cdiv({fields} * N, 16)", "n // 16"))
        value = f"((({word} >> {bits} * (n % {fields})) & {top}) - 2) * {scale}"
        return [f"{self._out('y', ('M', 'm'), (f'{fields} * N', 'n'))} = {value}"]

    def _ends(self):
        return [self.tensor("cu", "i32", ("M + 1", at), promise="splits N") for at in ("b", "b + 1")]

    def _positions(self):
        first, end = self._ends()
        packed, place = self._float("x", ("N", "t"), ("H", "h")), f"t - {first}"
        padded = self._float("z", ("M", "b"), ("N", place), ("H", "h"))
        spread = self._out("y2", ("M", "b"), ("N", place), ("H", "h"))
        target = self._out("y", ("N", "t"), ("H", "h"))
        before = self._float("x", ("N", "t - 1"), ("H", "h"))
        line = self.pick(
            f"{target} = {packed} + {self._float('table', ('N', place), ('H', 'h'))}",
            f"{target} = {padded}",
            f"{spread} = {packed}",
            f"{target} = {packed} - ({before} if t > {first} else {self._float('state', ('M', 'b'), ('H', 'h'))})",
        )
        return self.under(f"b < M, t in {first}..{end}", [line])

    def _step(self):
        axes = self.pick([("M", "m"), ("N", "n")], [("*M", "m"), ("N", "n")], [("N", "n")])
        p, v = (
            self.tensor(name, element, *axes, role="inout") for name, element in (("p", self.element), ("v", "f32"))
        )
        g, rate = self._float("g", *axes), self.scalar("rate", "f32 = 0.1")
        moment = self.let("moment", f"0.9 * {v} + 0.1 * {g} ** 2")
        lines = [
            f"{v} = {moment}",
            self.pick(f"{p} = {p} - ", f"{p} += ") + f"{rate} * {g} / (sqrt(abs({moment})) + 0.01)",
        ]
        return self.under(self.pick("", f"n if {self.tensor('live', 'bool', ('N', 'n'))}"), lines)

    def _norm(self):
        rows = self.pick([("M", "m")], [("*M", "m")], [("M", "m"), ("H", "h")])
        axes, n = (*rows, ("N", "n")), self.index("n", "N")
        x, lines = self._float("x", *axes), []
        if self.chance(40):
            residual = self._float("residual", *axes, role="inout")
            x = self.let("total", f"{self.element}({x} + {residual})")
            lines.append(f"{residual} = {x}")
        over = self.pick(n, n, n, f"{n} if {self.tensor('kept', 'bool', *axes)}", "m < M", f"m < M, {n}")
        centred = self.let("centred", self.pick(x, f"{x} - mean({over}: {x})"))
        w = self._float("w", axes[-1], promise="?")
        value = self.pick(
            f"{centred} * rsqrt(mean({over}: {centred} ** 2) + 0.001) * ({w} ?? 1)",
            f"exp({x} - max({over}: {x})) / sum({over}: exp({x} - max({over}: {x})))",
            f"{x} - logsumexp({over}: {x})",
            f"{x} if {x} == max({over}: {x}) else 0",
            lambda: normalised(self, x, lambda: over, self.pick(2, 3)),
        )
        lines.append(f"{self._out('y', *axes)} = {self._activated(f'({value})')}")
        if "m < M" not in over and self.chance(40):
            lines.append(f"{self._out('stat', *rows)} = {self._reduced(over, x)}")
        return self.under("", lines)

    def _groups(self):
        self.size("Z", 8, 1, 3, 16, 32), self.type("Q", "fp8 | i8")
        self.values["W"] = self.values["H"] * self.values["Z"]
        width, count = self.pick(("H * Z", "H"), ("W", "W / Z"))
        x, limit = self._float("x", ("M", "m"), (width, "g * Z + i")), self.pick("Q.max", "7")
        scale = self.let("scale", f"maximum(max(i < Z: abs({x})), 1e-4) / {limit}")
        scale = self.pick(scale, f"exp2(ceil(log2({scale})))")
        codes = self._out("q", ("M", "m"), (width, "g * Z + i"), element="Q")
        scales = self.tensor("scales", "f32", ("M", "m"), (count, "g"), role="output", shuffle=40)
        return self.under(f"g < {count}", [f"{scales} = {scale}", "for i < Z:", f"    {codes} = {x} / {scale}"])

    def _integers(self):
        """The terms fit their types, and the results fit only in 64 bits."""
        element, low, stop = self.pick(("i32", -(2**31), 2**31), ("u32", 0, 2**32), ("u16", 0, 2**16), ("u8", 200, 256))
        a = self.tensor("a", element, ("M", "m"), ("N", "n"), promise=f"in {low}..{stop}")
        b = self.tensor("b", self.pick("i16", "u16", "i32"), ("N", "n"), promise="in 20000..32000")
        scale = self.scalar("scale", "i32 = 1", 1, 30000, -30000)
        term = self.pick(a, f"{a} * {b}", f"{a} + {a}", f"abs({a}) * {scale}", f"{a} << 9", f"-{a}", f"{b} ** 3")
        total = f"{self.pick('sum', 'sum', 'max', 'mean')}(n < N: {term}) + {self.tensor('c', 'i32', ('M', 'm'))}"
        y = self._out("y", ("M", "m"), element=self.pick("i64", "i64", "f32"), role=self.pick("output", "inout"))
        return [self.pick(f"{y} = {total}", f"{y} += {total}", f"{y} += {term} + {a}", f"{y} = sqrt(abs({total}))")]

    def _segments(self):
        first, end = self._ends()
        row = self.pick("t", self.tensor("ids", "i64", ("N", "t"), promise="in 0..N"))
        x, over = self._float("x", ("N", row), ("H", "h"), shuffle=30), f"t in {first}..{end}"
        if self.chance(50):
            return self.under("b < M", [f"{self._out('y', ('M', 'b'), ('H', 'h'))} = {self._reduced(over, x)}"])
        inner = self.pick(over, f"t in {first}..u + 1", f"t in maximum({first}, u - 2)..u + 1")
        own = self._float("x", ("N", "u"), ("H", "h"))
        return self.under(
            f"b < M, u in {first}..{end}",
            [f"{self._out('y', ('N', 'u'), ('H', 'h'))} = {own} - {self._reduced(inner, x)}"],
        )

    def _window(self):
        self.size("K", 3, 1, 2, 4), self.option("stride", 1, 2, 3), self.option("pad", 2, 0, 3)
        self.values["N"] += 4
        at = self.let("at", self.pick("i * stride + k - pad", "i * stride - k + pad", "i * stride + 2 * k - pad"))
        x, w = self._float("x", ("M", "m"), ("H", "h"), ("N", at), shuffle=40), self._float("w", ("H", "h"), ("K", "k"))
        value = self.pick(
            f"sum(k < K if 0 <= {at} < N: {x} * {w})",
            f"sum(k < K: ({x} if {at} >= 0 and {at} < N else 0) * {w})",
            lambda: self._reduced(f"k < K if 0 <= {at} < N", x),
        )
        target = self._out("y", ("M", "m"), ("H", "h"), ("(N + 2 * pad - K) // stride + 1", "i"))
        return self.under("", [f"{target} = {self._activated(value)}"])

    def _loss(self):
        role, label = self.pick("input", "inout"), self.tensor("label", "i64", ("M", "m"), promise="in -1..N")
        x, right = (self._float("x", ("M", "m"), ("N", at), role=role) for at in ("n", label))
        lse = self.let("lse", f"logsumexp(n < N: {x})")
        loss = f"({lse} - {self.pick(right, f'0.9 * {right} - 0.1 * mean(n < N: {x})')} if {label} >= 0 else 0)"
        count = f"maximum(sum(m < M: {label} >= 0), 1)"
        lines = [
            self.pick(
                f"{self._out('loss', ('M', 'm'))} = {loss}", f"{self._out('total')} = sum(m < M: {loss}) / {count}"
            )
        ]
        lines += [f"{self._out('best', ('M', 'm'), element='i32')} = argmax(n < N: {x})"] * self.chance(30)
        slope = f"{x} = (exp({x} - {lse}) - (n == {label})) / {self.pick('M', count)} if {label} >= 0 else 0"
        return self.under("", [*lines, *[slope] * (role == "inout")])

    def _gradients(self):
        axes = self.pick(("M", "m"), ("*M", "m")), ("N", "n")
        x, dy, w = self._float("x", *axes), self._float("dy", *axes), self._float("w", axes[1])
        r = self.let("r", self.pick(f"rsqrt(mean(n < N: {x} ** 2) + 0.01)", self.tensor("saved", "f32", axes[0])))
        dw = self._out("dw", axes[1], role=self.pick("output", "inout"))
        row = self.tensor("ids", "i32", axes[0], promise="in 0..4")
        return self.under(
            "",
            [
                f"{self._out('dx', *axes)} = {r} * ({dy} * {w} - {x} * {r} ** 2 * mean(n < N: {dy} * {w} * {x}))",
                self.pick(
                    f"{dw} = sum(m: {dy} * {x} * {r})",
                    f"{dw} += {dy} * {x} * {r}",
                    f"{self._out('table', ('4', row), axes[1])} += {dy} * {r}",
                ),
            ],
        )
