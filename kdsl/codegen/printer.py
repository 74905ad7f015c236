"""Prints a function of the tile IR, once passes have placed and named its locals."""

from kdsl.codegen.templates import template
from kdsl.codegen.wrapping import WIDTH, wrap
from kdsl.ir import statements as ir
from kdsl.ir.ops import is_local
from kdsl.ir.printing import key_of, spell, texts_of
from kdsl.ir.values import F32, TRUE, Choice, Named, Operator, Results, Value


def print_function(function: ir.Function, is_kernel: bool = True) -> str:
    """With the functions that it calls."""
    text = template("function.jinja").render(function=function, print=_Printer(function, is_kernel), ir=ir)
    lines = "".join(f"{part}\n" for line in text.splitlines() for part in wrap(line))
    return "\n\n".join([lines, *(print_function(each, is_kernel=False) for each in function.callees)])


def _is_step(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Let) and not isinstance(statement.value, Results) and not is_local(statement.value)


class _Printer:
    """The text of a function's values, for its template."""

    def __init__(self, function: ir.Function, is_kernel: bool) -> None:
        self._function, self._is_kernel, self._names = function, is_kernel, function.names
        self._texts = texts_of(ir.values_in(function.body), function.names)

    def __call__(self, *values: Value) -> str:
        return ", ".join([self._texts[each].text for each in values])

    def name(self, *values: Value) -> str:
        return ", ".join(self._names[key_of(each)] for each in values)

    def comments(self, block: ir.Block) -> list[str]:
        """For each statement. A comment goes above the locals that only shorten its line, and is not repeated."""
        found, last = [""] * len(block), ""
        for at, statement in enumerate(block):
            if statement.comment and statement.comment != last:
                while at and _is_step(block[at - 1]) and not found[at - 1]:
                    at -= 1
                found[at] = last = statement.comment
        return found

    def access(self, store: ir.Store) -> str:
        return self(store.pointers, store.value, *[store.mask] * (store.mask is not TRUE))

    def parameters(self) -> list[str]:
        """In groups that each start a line: by role, and the strides of a kernel's larger tensors by tensor."""
        lines: list[tuple[object, list[str]]] = []
        for each in (*self._function.arguments, *self._function.parameters):
            role = getattr(each, "role", "argument").replace("count", "size")
            group = each.source if role == "stride" and self._is_kernel and each.source.shape[2:] else role  # type: ignore[attr-defined]
            lines += [(group, [])] * (not lines or lines[-1][0] != group)
            dtype = each.type.dtype.text if role == "scalar" and self._is_kernel else "tl.constexpr" * each.is_constexpr  # type: ignore[union-attr]
            lines[-1][1].append(self.name(each) + f": {dtype}" * bool(dtype))
        return [", ".join(names) for _, names in lines]

    def unspecialized(self) -> list[str]:
        """Triton would compile anew when one of these is 1 or a multiple of 16."""
        found = (each for each in self._function.parameters if each.role in ("count", "scalar") and self._is_kernel)
        return [self.name(each) for each in found if each.type.dtype is not F32]

    def assignment(self, statement: ir.Let | ir.Assign, depth: int) -> list[tuple[str, str]]:
        """One line, or a line for each side of a compile-time choice that reads better as an `if`."""
        value = statement.value
        if isinstance(statement, ir.Assign):
            target = self.name(*statement.targets)
        else:
            target = self.name(*value.items) if isinstance(value, Results) else self.name(value)
            target += ": tl.constexpr" * value.is_constexpr
            value = value.args[0] if isinstance(value, Named | Results) else value
        if key_of(value) in self._names and not (isinstance(statement, ir.Let) and value is statement.value):
            return [("", f"{target} = {self(value)}")]
        line = self._line(target, value)
        is_update = isinstance(value, Choice) and self(value.args[2]) == target
        if not isinstance(value, Choice) or value.is_constexpr or (4 * depth + len(line) <= WIDTH and not is_update):
            return [("", line)]
        sides: list[tuple[str, Value]] = []
        while isinstance(value, Choice) and not (sides and value in self._names):
            condition, then, value = value.args
            sides.append((f"{'elif' if sides else 'if'} {self(condition)}", then))
        sides += [("else", value)] * (self(value) != target)
        return [
            (head, f"{target} = {self(x)}" if key_of(x) in self._names else self._line(target, x)) for head, x in sides
        ]

    def _line(self, target: str, value: Value) -> str:
        if isinstance(value, Operator) and value.op in ("+", "*", "|", "&") and self(value.args[0]) == target:
            return f"{target} {value.op}= {self(value.args[1])}"
        return f"{target} = {spell(value, self._texts)}"
