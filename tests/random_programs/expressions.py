"""Random map and reduce specs, from a grammar of all the operators, domains and forms of write."""

import re

from tests.random_programs.writer import Writer

# Each tensor with its kind of value and its dimensions. `mixed` may be a float or an integer.
_TENSORS = {
    "x": ("T", "float", "MN"),
    "w": ("f32", "float", "N"),
    "z": ("f16", "float", "NK"),
    "u": ("bf16", "float", "MKN"),
    "r": ("f32", "float", "M"),
    "q": ("Q", "mixed", "MN"),
    "c": ("i32", "int", "MN"),
    "big": ("i64", "int", "N"),
    "byte": ("u8", "int", "K"),
    "short": ("S", "int", "MN"),
    "wide": ("i32", "int", "N"),
    "keep": ("bool", "bool", "MN"),
}
_PROMISES = {"wide": f"in {-(2**31)}..{2**31}", "short": "in 0..S.max"}
_INDICES = {"M": "mp", "N": "nj", "K": "kl"}
_STORED = {
    "float": ("f32", "f32", "T", "f16", "Q"),
    "int": ("i32", "i64", "i64", "i8", "f32", "i16", "u16", "u32"),
    "bool": ("bool", "u8", "f32"),
}


class Expressions(Writer):
    """`bound` maps each index in scope to the size that it stays below."""

    def __init__(self, draw, large, reduces):
        super().__init__(draw, large)
        self.reduces, self.made, self.subscripted = reduces, [], []

    def body(self):
        self.size("M", 3, 1, 2, 5, 8, *(33, 130) * self.large), self.size("K", 3, 1, 2, 4, 7)
        self.size("N", 7, 1, 2, 13, 16, 33, *(128, 257) * self.large)
        self.type("T", "float"), self.type("Q", "fp8 | i8"), self.type("S", "i16 | u16 | u32")
        for name, (element, _, sizes) in _TENSORS.items():
            self.tensor(name, element, *((size, "") for size in sizes), promise=_PROMISES.get(name, ""))
        self.tensor("lens", "i32", ("M", ""), promise="in 0..N + 1")
        self.tensor("ids", self.type("X", "int"), ("M", ""), promise="in 0..N")
        self.tensor("ends", "i64", ("M", ""), promise="? in 0..N + 1")
        self.tensor("bias", "f32", ("N", ""), promise="?"), self.tensor("gain", "f32")
        self.scalar("cap", "f32?"), self.scalar("eps", "f32 = 0.5"), self.scalar("shift", "i32 = -2", -2, 0, 1, 16)
        self.scalar("live", "bool = true", True, False)
        self.option("flag", True, False), self.option("step", 3, 1), self.option("gamma", 1.5, 0.25)
        lines = [line for number in range(self.pick(1, 1, 2, 2, 3)) for line in self.equation(f"y{number}")]
        return [*self.subscripted, *lines]

    def equation(self, name):
        sizes = self.pick("MN", "MN", "MN", "M", "N", "NM", "MK", "MKN", "")
        form = self.pick("=", "=", "=", "=", "+=", "inout", "inout +=")
        kind = self.pick("float", "float", "float", "int", "bool")
        element = self.pick(*(each for each in _STORED[kind] if "+=" not in form or each not in ("bool", "Q")))
        extra = self.pick("", "M", "K") if "+=" in form and self.reduces else ""
        domain, bound = self.domain(dict.fromkeys(sizes + extra), {}, 1, outermost=True)
        subscripts = [_INDICES[size][0] for size in sizes]
        if sizes and self.chance(30):
            last, size = subscripts[-1], sizes[-1]
            subscripts[-1] = self.pick(f"{size} - 1 - {last}", f"{last} // 2" if "+=" in form else last)
        target = f"{name}[{', '.join(subscripts)}]" if sizes else name
        value = self.value(kind, bound, 3)
        if name == "y0":  # so that there is always a tensor to give the device, and a reducer if one is wanted
            value = f"{value} {'^' if kind == 'bool' else '+'} ({self.anchor(kind, bound)})"
        if form == "inout" and len(sizes) > 1:
            row, size = ", ".join(subscripts[:-1]), sizes[-1]
            reduced = [f"max({_INDICES[size][0]} < {size}: {target})"] * self.reduces
            value = f"({value}) + {self.pick(target, f'{name}[{row}, 0]', *reduced)}"
        role = "inout" if "inout" in form else "output"
        condition = "if flag" * (role == "output" and name != "y0" and self.chance(20))
        self.tensor(name, element, *((size, "") for size in sizes), role=role, promise=condition)
        return self.under(domain, [f"{target} {'+=' if '+=' in form else '='} {value}"])

    def anchor(self, kind, bound):
        x = f"x[{self.subscript('M', bound, 0)}, {self.subscript('N', bound, 0)}]"
        x = x if kind == "float" else f"({x} > 0)"
        return f"{x} {'!=' if kind == 'bool' else '+'} ({self.reducer(kind, bound, 2)})" if self.reduces else x

    def domain(self, sizes, bound, depth, outermost=False):
        parts, bound = [], dict(bound)
        names = [_INDICES[size][0 if outermost else self.pick(0, 0, 1)] for size in sizes]
        for name in names:
            bound.pop(name, None)
        for name, size in zip(names, sizes, strict=True):
            ends = [size] * 7 + [f"{size} - 1", f"{size} // 2", f"minimum(step, {size})"]
            ends += [f"{other} + 1" for other in bound if bound[other] == size] * 2
            if size == "N":
                row = self.subscript("M", bound, 0)
                ends += [f"lens[{row}]", f"ids[{row}]", f"(ends[{row}] ?? N)"]
                ends += [f"sum(s < N: keep[{row}, s])"] * self.reduces
            start = self.pick(*["0"] * 7, "1", lambda ends=ends: self.pick(*ends[7:]))
            parts.append(f"{name} in {start}..{self.pick(*ends)}")
            bound[name] = size
        predicate = f" if {self.value('bool', bound, depth)}" if parts and self.chance(25) else ""
        return ", ".join(parts) + predicate, bound

    def subscript(self, size, bound, depth):
        own = [name for name in bound if bound[name] == size]
        if own and not self.chance(15):
            return self.pick(*own, own[-1])
        if size == "N" and self.chance(30):
            return f"ids[{self.subscript('M', bound, 0)}]"
        return self.pick("0", f"{size} - 1", lambda: f"({self.value('int', bound, depth - 1)}) % {size}")

    def load(self, kinds, bound, depth):
        fitting = [name for name, (_, kind, _) in _TENSORS.items() if kind in kinds]
        addressed = [name for name in fitting if set(_TENSORS[name][2]) <= set(bound.values())]
        name = self.pick(*addressed * 4, *fitting)
        return f"{name}[{', '.join(self.subscript(size, bound, depth) for size in _TENSORS[name][2])}]"

    def value(self, kind, bound, depth):
        """Values are often used again, as through a `let`."""
        again = [text for was, scope, text in self.made if was == kind and scope.items() <= bound.items()]
        if again and self.chance(15):
            return self.pick(*again)
        if depth <= 0 or not self.chance(90):
            return self.leaf(kind, bound, depth)
        text = (self.reducer if self.reduces and self.chance(30) else self.operation)(kind, bound, depth)
        self.made.append((kind, bound, f"({text})"))
        return self.read_elsewhere(text, bound, depth) if bound and self.chance(10) else f"({text})"

    def read_elsewhere(self, text, bound, depth):
        """The value at other subscripts, through a `let` that has some of the indices in scope as its own."""
        name, own = f"t{len(self.subscripted)}", self.shuffled(bound)[: self.pick(1, 2)]
        self.subscripted.append(f"let {name}[{', '.join(own)}] = {text}")
        return f"{name}[{', '.join(self.subscript(bound[each], bound, depth - 1) for each in own)}]"

    def leaf(self, kind, bound, depth):
        if self.chance(60):
            return self.load(("float", "mixed") if kind == "float" else (kind,), bound, depth)
        if kind == "bool":
            return self.pick("flag", "live", "(T == f16)", "(N > 8)", "(step > 1)", "(gamma < 1)")
        if kind == "int":
            return self.pick(*bound, *bound, "2", "(-3)", "N", "K", "step", "shift", lambda: self.bits(bound, depth))
        bias = f"(bias[{self.subscript('N', bound, 0)}] ?? 1)"
        return self.pick("0.5", "eps", "gain", "gamma", "(cap ?? 2)", bias, "(N / 4)", "pi")

    def bits(self, bound, depth):
        n, k = (self.subscript(size, bound, depth) for size in "NK")
        return self.pick(
            f"(bitcast(w[{n}], i32) >> 23)",
            f"bitcast(z[{n}, {k}], {self.pick('i16', 'u16')})",
            f"i32(8 * bitcast(wide[{n}] & 8388607 | 1065353216, f32))",
            f"(wide[{n}] * byte[{k}])",
        )

    def reducer(self, kind, bound, depth):
        kinds = ("sum", "sum", "mean", "max", "min", "softmax")
        kinds = ("sum", "sum", "max", "min", "argmax", "argmin") if kind == "int" else kinds
        others = {"float": ("logsumexp", "attend"), "int": (), "bool": ("any", "all") * 2}[kind]
        name = self.pick(*kinds, *others, "prod")
        sizes = self.pick("N", "N", "N", "M", "K", *("MN", "KN") * (not name.startswith("arg")))
        domain, inside = self.domain(sizes, bound, depth - 2)
        body = self.value("float" if name.startswith("arg") else self.pick(kind, kind, kind, "bool"), inside, depth - 1)
        if name in ("any", "all"):
            return f"{name}({domain}: {body})"
        if name == "prod":  # of terms near 1, so that it stays in range
            text = f"prod({domain}: {f'1 + tanh({body}) / 16' if kind == 'float' else f'{body} % 2 * 2 - 1'})"
        elif name == "softmax":
            text = f"sum({domain}: exp({body} - max({domain}: {body})))"
        elif name == "attend":
            text = f"attend({domain}: {body}, {self.value('float', inside, depth - 2)})"
        else:
            text = f"{name}({domain}: {body})"
        if kind == "int" and name in ("max", "min"):
            return f"minimum(maximum({text}, -50), 50)"  # an empty domain gives a limit, which would overflow
        if kind == "float" and name in ("max", "min"):
            return f"f32({text})"  # likewise, if its terms are truth values
        return f"{text} > 1" if kind == "bool" else text

    def operation(self, kind, bound, depth):
        forms = {
            "float": (
                *("F + F", "F - F", "F * F", "F * F", "F / (1 + abs(F))", "F * I", "-F", "F ** 2", "maximum(F, F)"),
                *("exp(-abs(F))", "tanh(F)", "sigmoid(F)", "rsqrt(1 + abs(F))", "log(2 + abs(I))", "floor(F * 0.3)"),
                *("T(F)", "Q(F)", "f16(I)", "F if B else F", "F if B else 0", "B * F", "F % 1.5", "2 ** (I % 3 - 1)"),
                *("log1p(abs(F))", "expm1(-abs(F))", "round(F * 3)", "log(1 + abs(F))", "exp(tanh(F)) - 1"),
            ),
            "int": (
                *("I + I", "I - I", "I % 8 * I", "I // 3", "I % -4", "I // (1 + abs(I))", "cdiv(I, step)", "-I", "~I"),
                *("I & I", "I ^ I", "I >> 1", "(I & 7) << (I & 3)", "minimum(I, I)", "(I % 3) ** (I & 3)", "I or I"),
                *("i8(F)", "u8(I)", "i64(I)", "I if B else I", "B + B"),
                *("i16(F)", "u16(I)", "u32(I)", "i32(I)", "round(I)"),
            ),
            "bool": (
                *("F > F", "I < I", "I == I", "B and B", "B or B", "not B", "B ^ B", "B != B", "B if B else B"),
                *("isnan(F)", "isnan(sqrt(F))"),
            ),
        }
        kinds = {"F": "float", "I": "int", "B": "bool"}
        return re.sub(r"\b[FIB]\b", lambda slot: self.value(kinds[slot[0]], bound, depth - 1), self.pick(*forms[kind]))
