"""What the writers of specs share: choices that Hypothesis can shrink, and a signature that follows from the body."""

import functools
import re

from hypothesis import strategies as st

from tests.random_programs.program import Program

_DEFINITIONS = {
    "relu": "def relu(x) = maximum(x, 0)",
    "silu": "def silu(x) = x * sigmoid(x)",
    "gelu": "def gelu(x) = 0.5 * x * (1 + erf(x * 0.70710678))",
    "clamp": "def clamp(x, limit) = minimum(maximum(x, -limit), limit)",
}
_CLASSES = {"half": ("f16", "bf16"), "float": ("f16", "bf16", "f32"), "fp8": ("e4m3", "e5m2"), "int": ("i32", "i64")}
_TIDY_LAYOUTS = ("contiguous",) * 5 + ("padded", "padded", "swapped")
_LAYOUTS = (*_TIDY_LAYOUTS, "reversed", "gaps", "offset", "odd_rows", "broadcast")


@functools.cache
def _below(count):
    return st.integers(0, count - 1)


def _words(text):
    return set(re.findall(r"[A-Za-z_]\w*", text))


def _let_name(line):
    return line.split()[1].partition("[")[0]


class Writer:
    """A subclass's `body` returns the lines. Whatever it declares is left out of the signature unless it is used."""

    poisonable, poisoned_percent = ("x", "w"), 10

    def __init__(self, draw, large):
        self._draw, self.large = draw, large
        self.values, self.types, self.parameters, self.outputs = {}, {}, {}, {}
        self.shapes, self.ranges, self.lets = {}, {}, []
        self.is_tidy = self.chance(45)  # sizes and strides suit TMA

    def pick(self, *choices):
        """The first is the simplest. One that is a function is called."""
        choice = choices[self._draw(_below(len(choices)))]
        return choice() if callable(choice) else choice

    def chance(self, percent):
        return self._draw(_below(100)) >= 100 - percent

    def shuffled(self, items):
        items = list(items)
        return [items.pop(self._draw(_below(len(items)))) for _ in range(len(items))]

    def size(self, name, *choices):
        if name not in self.values:
            self.values[name] = self.pick(*choices)
        return name

    def maybe_empty(self, name):
        """Call it before the size has its value."""
        if name not in self.values and self.chance(3):
            self.values[name] = 0
        return name

    def type(self, name, choices):
        self.types.setdefault(name, choices)
        members = [each for part in self.types[name].split(" | ") for each in _CLASSES.get(part, (part,))]
        return self.size(name, *members)

    def scalar(self, name, declared, *values):
        self.parameters.setdefault(name, f"{name}: {declared}")
        return self.size(name, *values) if values else name

    def option(self, name, *choices):
        """The default is the first, and the call takes any."""
        listed = [str(each).lower() for each in choices]
        among = "" if isinstance(choices[0], bool) else f" in {{{', '.join(listed)}}}"
        self.parameters.setdefault(name, f"const {name}{among} = {listed[0]}")
        return self.size(name, *choices)

    def index(self, name, size):
        """For a domain. Its range is written out if it cannot be inferred, and sometimes if it can."""
        self.ranges.setdefault(name, size)
        return f"<{name}>"

    def let(self, name, value):
        """Either a name for the value, or the value in brackets."""
        return f"({value})" if self.chance(30) else self.named(name, value)

    def named(self, name, value, subscripts=""):
        name += "_" * sum(_let_name(line).rstrip("_") == name for line in self.lets)
        self.lets.append(f"let {name}{subscripts} = {value}")
        return name

    def tensor(self, name, element, *axes, promise="", role="input", shuffle=0):
        """An element, from (size, subscript) pairs. The first use fixes the order of the dimensions."""
        if name not in self.shapes:
            order = self.shuffled(range(len(axes))) if shuffle and self.chance(shuffle) else range(len(axes))
            self.shapes[name] = order, [axes[at][0] for at in order]
            declared = f"{'inout ' * (role == 'inout')}{name}: {element}[{', '.join(self.shapes[name][1])}]"
            declared += promise if promise.startswith("?") else f" {promise}".rstrip()
            (self.outputs if role == "output" else self.parameters)[name] = declared
        return f"{name}[{', '.join(axes[at][1] for at in self.shapes[name][0])}]" if axes else name

    def under(self, domain, equations):
        """The `let`s so far and the equations, under a `for` if there is a domain."""
        lines, self.lets = [*self.lets, *equations], []
        return [f"for {domain}:", *(f"    {line}" for line in lines)] if domain else lines

    def program(self, meant_for):
        body = self._with_ranges("".join(f"    {line}\n" for line in self._without_unused_lets(self.body())))
        parameters = [text for name, text in self.parameters.items() if name in _words(body)]
        outputs = [text for name, text in self.outputs.items() if name in _words(body)]
        used = _words(" ".join([body, *parameters, *outputs]))
        parameters += [text for name, text in self.parameters.items() if name in used - _words(body)]
        parameters += self._unsolved(used, parameters)
        elements = {found[1] for text in parameters if (found := re.search(r": (\w+)\[[^?]*$", text))}
        types = [f"{name}: {choices}" for name, choices in self.types.items() if name in used & elements]
        parameters += [
            f"const {name} in {{{self.values[name]}}} = {self.values[name]}"
            for name in self.types
            if name in used - elements
        ]
        head = f"kernel random{'<' + ', '.join(types) + '>' if types else ''}(\n    {', '.join(parameters)}\n)"
        definitions = "".join(f"{text}\n" for name, text in _DEFINITIONS.items() if name in _words(head + body))
        text = f"{definitions}{head}{' -> (' + ', '.join(outputs) + ')' if outputs else ''}:\n{body}"
        optional = [name for name, each in self.parameters.items() if name in used and "?" in each]
        given = [name for name in optional if self.chance(65)]
        values = {name: value for name, value in self.values.items() if name in used - {*optional} | {*given}}
        layouts = {name: self.layout() for name in self.shapes if name in used}
        layouts = {name: layout for name, layout in layouts.items() if layout != "contiguous"}
        wide, seed = self.chance(20), self._draw(_below(2**16))
        poison = [name for name in self.poisonable if name in used] if self.chance(self.poisoned_percent) else []
        return Program(text, meant_for, values, given, layouts, wide, seed, self.chance(35), poison, self.chance(15))

    def layout(self):
        return self.pick(*(_TIDY_LAYOUTS if self.is_tidy else _LAYOUTS))

    @staticmethod
    def _without_unused_lets(lines):
        kept = []
        for line in reversed(lines):
            if line.split()[0] != "let" or _let_name(line) in _words(" ".join(kept)):
                kept.insert(0, line)
        return kept

    def _with_ranges(self, body):
        whole = {}
        for name, (_, sizes) in self.shapes.items():
            for found in re.finditer(rf"\b{name}\[", body):
                for size, subscript in zip(sizes, _subscripts(body[found.end() :]), strict=True):
                    whole.setdefault(subscript, set()).add(size.lstrip("*"))
        for name, size in self.ranges.items():
            spellings = [name] * 6 * (whole.get(name) == {size}) + [f"{name} < {size}"] * 2 + [f"{name} in 0..{size}"]
            body = body.replace(f"<{name}>", self.pick(*spellings))
        return body

    def _unsolved(self, used, parameters):
        """Sizes that no shape gives become options."""
        unknown = {name for name in self.values if name in used and name not in {*self.types, *self.parameters}}
        required = [name for name in self.shapes if self.parameters.get(name) in parameters]
        sizes = [size for name in required if "?" not in self.parameters[name] for size in self.shapes[name][1]]
        solvable = [_words(size) for size in sizes if not re.search(r"//|%|cdiv", size)]
        options = []
        while unknown:
            solved = {name for names in solvable if len(names & unknown) == 1 for name in names & unknown}
            if not solved:
                solved = {name := min(unknown)}
                options.append(f"const {name} = {self.values[name]}")
            unknown -= solved
        return options


def _subscripts(text):
    """Those before the bracket that closes at the outermost level."""
    found, depth = [""], 0
    for letter in text:
        depth += (letter in "([") - (letter in ")]")
        if depth < 0:
            break
        if letter == "," and depth == 0:
            found.append("")
        else:
            found[-1] += letter
    return [each.strip() for each in found]
