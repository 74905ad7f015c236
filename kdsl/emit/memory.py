"""The addresses and masks of loads and stores.

A load is masked by the ranges of its own indices, and by the tensor's size wherever a subscript is not proved to be
inside it. So it is safe to make anywhere, whatever conditions the spec puts around it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Protocol

from kdsl.analysis.range_tests import range_tests
from kdsl.diagnostics import Span
from kdsl.emit import operators, steps
from kdsl.emit.parameters import Parameters
from kdsl.emit.scopes import Scopes
from kdsl.emit.tiles import Tiles
from kdsl.schedules.bounds.checks import UnclampedLoad
from kdsl.schedules.plan import Launch, is_part
from kdsl.semantics import printing
from kdsl.semantics.expr import BOOL, F32, ONE, TRUE, ZERO, Expr, Index, Load, Reduce, Select, Tensor
from kdsl.semantics.printing import Text, call
from kdsl.semantics.prover import Prover

_LONGEST_ADDRESS_AND_MASK = 56


class Renderer(Protocol):
    """Subscripts are values, and values may be loads."""

    tiles: Tiles

    def text(self, node: Expr) -> Text: ...
    def variable(self, node: Expr, wanted: str | None = None) -> Text: ...
    def mask(self, indices: Iterable[Index], conditions: Iterable[Expr] = ()) -> Text | None: ...


class Memory:
    def __init__(
        self, launch: Launch, prover: Prover, parameters: Parameters, scopes: Scopes, values: Renderer
    ) -> None:
        # In a loop, a tile of offsets is half the registers and work of a tile of addresses that is added to.
        self.adds_offsets_first = False
        self._launch = launch
        self._prover = prover
        self._parameters = parameters
        self._scopes = scopes
        self._values = values
        self._tiles = values.tiles
        self._spans: dict[Expr, frozenset[Index]] = {}

    def load(self, node: Load, span: Span | None) -> Text:
        address, mask = self.access(node.tensor, node.subscripts, node.reach, TRUE)
        present = self._parameters.presence_of(node.tensor)
        is_named = address in self._scopes.home(node.reach).addresses
        if is_named or (present is None and len(f"{address}{mask}") > _LONGEST_ADDRESS_AND_MASK):
            address = self.named_address(node.tensor, address, node.reach, span)
        return self.load_from(address, mask, node)

    def load_from(self, address: Text, mask: Text | None, node: Load) -> Text:
        present = self._parameters.presence_of(node.tensor)
        args = [address.text, *([] if mask is None else [mask.text])]
        if mask is not None and node.is_integer:
            args.append("other=0")
        if self.is_streamed(node):
            policy = self._parameters.constant("EVICT", "'' if config.cache == 'default' else 'evict_first'")
            args.append(f"eviction_policy={policy}")
        value = operators.widened(call("tl.load", *args), node.tensor.element, self._parameters.int_type)
        if node.tensor.splits is not None and not isinstance(node, UnclampedLoad):
            value = call("kl.clamp_offset", value, self._values.text(node.tensor.splits))
        absent = {F32: "0.0", BOOL: "False"}.get(node.types, "0")
        return value if present is None else printing.conditional(Text(present), value, Text(absent))

    def access(
        self, tensor: Tensor, subscripts: tuple[Expr, ...], indices: Iterable[Index], predicate: Expr
    ) -> tuple[Text, Text | None]:
        """The address and mask of a load or store made at each point of `indices`. Missing subscripts are 0."""
        indices = self._tiles.in_order(indices)
        prover = self._prover.assuming([predicate], indices)
        pointer = self._parameters.pointer(tensor)
        offsets, checks = list[Text](), [predicate]
        for position, (subscript, size) in enumerate(zip(subscripts, tensor.shape, strict=False)):
            unproved = range_tests(subscript, size, prover)
            checks += unproved
            is_repeated = any(subscript in check.children for check in unproved)
            at = self._values.variable(subscript, f"{tensor.name}_at") if is_repeated else self._values.text(subscript)
            stride = Text(pointer.strides[position])
            if tensor.folded and position == 0:
                offsets.append(call("kl.unfold", at, stride))
            elif subscript is not ZERO:
                offsets.append(stride if subscript is ONE else printing.apply("*", at, stride))
        add = functools.partial(printing.apply, "+")
        offsets = [functools.reduce(add, offsets)] if offsets and self.adds_offsets_first else offsets
        address = functools.reduce(add, offsets, Text(pointer.name))
        return self.spanning(address, subscripts, indices), self._values.mask(indices, checks)

    def spanning(self, value: Text, sources: Iterable[Expr], indices: Iterable[Index]) -> Text:
        """A value made from `sources`, with a lane for each point of the indices' tiles."""
        tiled = self._tiles.tiled(indices)
        spanned = frozenset().union(*map(self._surely_spans, sources))
        return value if spanned.issuperset(tiled) else call("tl.broadcast_to", value, self._tiles.shape(tiled))

    def named_address(self, tensor: Tensor, address: Text, indices: Iterable[Index], span: Span | None) -> Text:
        home = self._scopes.home(indices)
        if address not in home.addresses:
            home.addresses[address] = Text(self._scopes.name(f"{tensor.name}_ptrs", home))
            home.add(steps.Assign(home.addresses[address].text, address.text), span)
        return home.addresses[address]

    def is_streamed(self, node: Load) -> bool:
        """Whether the launch has no further use for what this load reads."""
        fusion = self._launch.fusion
        own = {index for index in fusion.grid if not is_part(index)}
        wide = len(node.reach) > 1 or len(fusion.indices) == 1
        last = self._scopes.home(node.reach).is_last_pass and fusion.purpose != "copy"
        return "cache" in self._launch.knobs and wide and last and node.reach >= own and node.tensor.role != "scratch"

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
