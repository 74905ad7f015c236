"""Expressions as Triton text, each computed once, in the outermost loop that can.

Nothing here depends on the conditions around a value. A load is masked by the ranges of its own indices, and by
the tensor's size wherever a subscript is not proved to be inside it, so it is safe to make anywhere. What it gives
outside the domain is never selected.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from kdsl.diagnostics import Span
from kdsl.emit import operators, steps
from kdsl.emit.operators import both, method
from kdsl.emit.parameters import TRITON_TYPES, Parameters
from kdsl.emit.scopes import Scopes
from kdsl.schedules.plan import Launch, Plan
from kdsl.semantics import build, printing
from kdsl.semantics.expr import (
    BOOL,
    F32,
    I64,
    INT,
    ONE,
    TRUE,
    ZERO,
    Cast,
    Const,
    Expr,
    Given,
    Index,
    Knob,
    Load,
    Op,
    Option,
    Reduce,
    Scalar,
    Select,
    Tensor,
    Variable,
    conjuncts,
    walk,
)
from kdsl.semantics.printing import Text, call

_LONGEST_INLINE = 72
_LONGEST_ADDRESS_AND_MASK = 56
_TEMPORARY_NAMES = {"+": "total", "-": "difference", "*": "product", "/": "ratio", "//": "quotient", "%": "remainder"}
_REDUCER_NAMES = {"sum": "total", "max": "peak", "min": "least", "sum_of_exp": "total", "first_at_max": "first"}


class Values:
    def __init__(self, plan: Plan, launch: Launch, parameters: Parameters, scopes: Scopes) -> None:
        self._plan = plan
        self._launch = launch
        self._parameters = parameters
        self._scopes = scopes
        self._order = launch.stage.indices
        self._uses = Counter(part for each in launch.stage.equations for part in (each.predicate, each.value))
        for node in walk(*launch.stage.expressions):
            repeats = isinstance(node, Op) and operators.written_out_power(node) is not None
            self._uses.update(node.children * (1 + repeats))
        self._variables: set[Text] = set()
        self._spans: dict[Expr, frozenset[Index]] = {}

    def text(self, node: Expr) -> Text:
        home = self._scopes.home(node.reach)
        if node not in home.values:
            value = home.values[node] = self._render(node)
            origin = self._plan.origins.get(node)
            named = origin is not None and origin.let_name is not None
            worth_a_name = named or self._uses[node] > 1 or len(value.text) > _LONGEST_INLINE
            if isinstance(node, Load | Reduce) or (worth_a_name and not node.is_static):
                self.variable(node)
        return home.values[node]

    def variable(self, node: Expr, wanted: str | None = None) -> Text:
        """The value under a name of its own."""
        value, home = self.text(node), self._scopes.home(node.reach)
        if not value.text.isidentifier() and not node.is_static:
            name = self._scopes.name(self.name_for(node, wanted), home)
            home.add(steps.Assign(name, value.text), self.span_of(node))
            self.define(node, name)
        return home.values[node]

    def define(self, node: Expr, name: str) -> None:
        self._scopes.home(node.reach).values[node] = Text(name)
        self._variables.add(Text(name))

    def tensor(self, node: Expr) -> Text:
        """The value as a Triton tensor, even where it is known at compile time."""
        value = self.text(node)
        return value if self._is_tensor(node) else call("tl.cast", value, self.dtype(node))

    def name_for(self, node: Expr, wanted: str | None = None) -> str:
        origin = self._plan.origins.get(node)
        if origin is not None and origin.let_name is not None:
            return origin.let_name
        match node:
            case _ if wanted is not None:
                return wanted
            case Load(tensor):
                return tensor.name
            case Reduce(kind):
                return _REDUCER_NAMES[kind]
            case Cast():
                return "rounded"
            case Op(op) if op in _TEMPORARY_NAMES:
                return _TEMPORARY_NAMES[op]
        return "condition" if node.types == BOOL else "value"

    def span_of(self, node: Expr) -> Span | None:
        origin = self._plan.origins.get(node)
        return None if origin is None else origin.let_span or origin.span

    def dtype(self, node: Expr) -> str:
        fixed = {F32: "tl.float32", I64: "tl.int64", BOOL: "tl.int1", INT: self._parameters.int_type}
        if node.types in fixed:
            return fixed[node.types]
        parts = [each for each in _typed_sources(node) if not isinstance(each, Load | Cast)]
        elements = (
            each.tensor.element if isinstance(each, Load) else each.element
            for each in _typed_sources(node)
            if isinstance(each, Load | Cast)
        )
        dtypes = [self._parameters.int_type, *map(self._parameters.element, elements), *map(self.dtype, parts)]
        return call("kl.widest", *dict.fromkeys(dtypes)).text

    def shape(self, indices: Iterable[Index]) -> str:
        sizes = ["1"] * self._launch.tiling.rank
        for index in self._tiled(indices):
            sizes[self._launch.tiling.dimensions[index]] = self.block(index)
        return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"

    def block(self, index: Index) -> str:
        return self._parameters.constant(f"BLOCK_{index.name.upper()}", self._launch.tiles[index])

    def mask(self, indices: Iterable[Index], conditions: Iterable[Expr] = ()) -> Text | None:
        """Where these indices are in range and the conditions hold."""
        ranges = [self._scopes.mask_of(index) for index in self._sorted(indices)]
        parts = [self.text(part) for condition in conditions for part in conjuncts(condition)]
        return both([*(Text(name) for name in ranges if name is not None), *parts])

    def masked_body(self, reducer: Reduce, identity: str) -> Text:
        value = (
            self.text(reducer.body)
            if reducer.types == F32
            else call("tl.cast", self.text(reducer.body), self.dtype(reducer))
        )
        return call("tl.where", self.reducer_mask(reducer), value, identity)

    def sum_together(self, a: Reduce, b: Reduce) -> None:
        home = self._scopes.home(a.reach)
        if a not in home.values and b not in home.values:
            terms = [self.masked_body(each, "0.0") for each in (a, b)]
            names = [self._scopes.name(self.name_for(each), home) for each in (a, b)]
            sums = call("kl.sum_both", *terms, str(self.reduced_dimensions(a)[0]))
            home.add(steps.Assign(", ".join(names), sums.text), self.span_of(a))
            self.define(a, names[0])
            self.define(b, names[1])

    def reducer_mask(self, reducer: Reduce) -> Text:
        mask = self.mask(reducer.indices, [reducer.predicate])
        assert mask is not None, "a reduced index is always tiled"
        return mask

    def identity(self, kind: str, like: Expr) -> str:
        if kind in ("sum", "sum_of_exp"):
            return "0.0" if like.types == F32 else "0"
        if like.types == F32:
            return 'float("-inf")' if kind == "max" else 'float("inf")'
        return f"kl.{'lowest' if kind == 'max' else 'highest'}({self.dtype(like)})"

    def reduced_dimensions(self, reducer: Reduce) -> tuple[int, ...]:
        return tuple(sorted((self._launch.tiling.dimensions[index] for index in reducer.indices), reverse=True))

    def access(
        self, tensor: Tensor, subscripts: tuple[Expr, ...], indices: Iterable[Index], predicate: Expr
    ) -> tuple[Text, Text | None]:
        """The address and mask of a load or store that is made at each point of `indices`."""
        indices = self._sorted(indices)
        prover = self._plan.prover.assuming([predicate], indices)
        pointer = self._parameters.pointer(tensor)
        address, checks = Text(pointer.name), [predicate]
        for position, (subscript, size) in enumerate(zip(subscripts, tensor.shape, strict=True)):
            unproved = []
            if not isinstance(subscript, Index) or (subscript.lo, subscript.hi) != (ZERO, size):
                unproved += [] if prover.nonnegative(subscript) else [build.op(">=", subscript, ZERO)]
                unproved += [] if prover.less(subscript, size) else [build.op("<", subscript, size)]
            checks += unproved
            at = self.variable(subscript, f"{tensor.name}_at") if unproved else self.text(subscript)
            stride = Text(pointer.strides[position])
            if tensor.folded and position == 0:
                address = printing.apply("+", address, call("kl.unfold", at, stride))
            elif subscript is not ZERO:
                address = printing.apply("+", address, stride if subscript is ONE else printing.apply("*", at, stride))
        spanned = frozenset().union(*map(self._surely_spans, subscripts))
        if not spanned.issuperset(self._tiled(indices)):
            address = call("tl.broadcast_to", address, self.shape(indices))
        return address, self.mask(indices, checks)

    def named_address(self, tensor: Tensor, address: Text, indices: Iterable[Index], span: Span | None) -> Text:
        home = self._scopes.home(indices)
        if address not in home.addresses:
            home.addresses[address] = Text(self._scopes.name(f"{tensor.name}_ptrs", home))
            home.add(steps.Assign(home.addresses[address].text, address.text), span)
        return home.addresses[address]

    def _render(self, node: Expr) -> Text:
        match node:
            case Const():
                return operators.literal(node)
            case Scalar() if node.types == BOOL:
                return printing.apply("!=", Text(self._parameters.variable(node)), Text("0"))
            case Variable():
                return Text(self._parameters.variable(node))
            case Given(name):
                return Text(self._parameters.presence(name, node))
            case Load():
                return self._load(node)
            case Cast(element, value):
                rounded = operators.narrowed(self.tensor(value), value, element, self._parameters.element(element))
                return operators.widened(rounded, element, self._parameters.int_type)
            case Select(condition, then, otherwise) if self._is_compile_time(condition):
                return printing.conditional(self.text(condition), self.text(then), self.text(otherwise))
            case Select(condition, then, otherwise):
                return call("tl.where", self.text(condition), self.text(then), self.text(otherwise))
            case Reduce(kind):
                lanes = self.masked_body(node, self.identity(kind, node))
                for dimension in self.reduced_dimensions(node):
                    lanes = call(f"kl.{kind}", lanes, str(dimension))
                return lanes
            case Op("float" | "int", (value,)):
                if self._is_tensor(value):
                    return method(self.text(value), "to", self.dtype(node))
                return call("tl.cast", self.text(value), self.dtype(node))
            case Op("and" | "or" | "not" as op, args) if self._is_compile_time(node):
                return printing.apply(op, *map(self.text, args))
            case Op(op, (left, Const(str(name)))) if self._parameters.is_type(left):
                return printing.apply(op, self.text(left), Text(TRITON_TYPES[name]))
            case Op():
                return operators.operation(node, self.text, self.tensor, self._plan.prover)
        raise TypeError(f"{type(node).__name__} is not bound here")

    def _load(self, node: Load) -> Text:
        address, mask = self.access(node.tensor, node.subscripts, node.reach, TRUE)
        present = self._parameters.presence_of(node.tensor)
        is_named = address in self._scopes.home(node.reach).addresses
        if is_named or (present is None and len(f"{address}{mask}") > _LONGEST_ADDRESS_AND_MASK):
            address = self.named_address(node.tensor, address, node.reach, self.span_of(node))
        args = [address.text, *([] if mask is None else [mask.text])]
        if mask is not None and node.is_integer:
            args.append("other=0")
        if self.is_streamed(node):
            policy = self._parameters.constant("EVICT", "'' if config.cache == 'default' else 'evict_first'")
            args.append(f"eviction_policy={policy}")
        value = operators.widened(call("tl.load", *args), node.tensor.element, self._parameters.int_type)
        absent = {F32: "0.0", BOOL: "False"}.get(node.types, "0")
        return value if present is None else printing.conditional(Text(present), value, Text(absent))

    def is_streamed(self, node: Load) -> bool:
        """Whether the launch has no further use for what this load reads."""
        own = {index for index in self._launch.stage.grid if not isinstance(index.hi, Knob)}
        wide = len(node.reach) > 1 or len(self._order) == 1
        last = self._scopes.home(node.reach).is_last_pass and self._launch.stage.purpose != "copy"
        return "cache" in self._launch.knobs and wide and last and node.reach >= own and node.tensor.role != "scratch"

    def _is_tensor(self, node: Expr) -> bool:
        """Triton makes a Python number of an option, of a size that is 1, and of arithmetic on those."""
        value = self.text(node)
        if value in self._variables or isinstance(node, Scalar | Cast):
            return True
        match node:
            case Select(condition, then, otherwise):
                return not self._is_compile_time(condition) or (self._is_tensor(then) and self._is_tensor(otherwise))
            case Op("float" | "int"):
                return True
            case Op(_, args) if not self._is_compile_time(node):
                return any(map(self._is_tensor, args))
        return False

    def _is_compile_time(self, node: Expr) -> bool:
        """Whether Python itself works out the value while Triton compiles."""
        match node:
            case Const() | Option() | Given():
                return node.types != I64
            case Op(op, args):
                return (
                    op in printing.PRECEDENCE
                    and op not in ("/", "//", "%", "**")
                    and all(map(self._is_compile_time, args))
                )
        return False

    def _surely_spans(self, node: Expr) -> frozenset[Index]:
        """The tile dimensions that the value has under every setting of the options."""
        if node not in self._spans:
            parts = [self._surely_spans(child) for child in node.children if not isinstance(node, Index | Reduce)]
            if isinstance(node, Index):
                self._spans[node] = node.axes
            elif isinstance(node, Select) and node.condition.is_static:
                self._spans[node] = parts[1] & parts[2]
            elif isinstance(node, Load) and self._parameters.presence_of(node.tensor):
                self._spans[node] = frozenset()
            elif isinstance(node, Reduce):
                self._spans[node] = self._surely_spans(node.body) - set(node.indices)
            else:
                self._spans[node] = frozenset().union(*parts)
        return self._spans[node]

    def _sorted(self, indices: Iterable[Index]) -> list[Index]:
        wanted = set(indices)
        dimensions = self._launch.tiling.dimensions
        return sorted((index for index in self._order if index in wanted), key=lambda index: dimensions.get(index, -1))

    def _tiled(self, indices: Iterable[Index]) -> list[Index]:
        return [index for index in self._sorted(indices) if index in self._launch.tiling.dimensions]


def _typed_sources(node: Expr) -> list[Expr]:
    """The values whose types decide that of a node with several."""
    found: dict[Expr, None] = {}
    pending, seen = [node], {node}
    while pending:
        part = pending.pop()
        if isinstance(part, Load | Cast) or len(part.types) == 1:
            found[part] = None
            continue
        operands = (part.body,) if isinstance(part, Reduce) else part.children
        pending += [each for each in operands if each not in seen and each.types != BOOL]
        seen.update(operands)
    return list(found)
