"""The operands of attention's backward as tensors that TMA can load. Those that are computed go to scratch."""

from kdsl.analysis.attention_gradients import AttentionGradients, WeightedSum
from kdsl.analysis.contraction import summand_of
from kdsl.analysis.operands import element_in_attention, stored_operand
from kdsl.schedules.plan import Missed
from kdsl.schedules.plans.coordinates import coordinates_of
from kdsl.schedules.plans.layouts import Dot
from kdsl.schedules.plans.operands import narrowest
from kdsl.schedules.plans.stores import Cut, Stores
from kdsl.schedules.plans.streams import dots_of
from kdsl.semantics import build
from kdsl.semantics.expr import Expr, Index, Load
from kdsl.transforms.rewriter import Equations, Rewriter


class StoredOperands:
    """Each is stored by its subscripts in dq's indices, so the queries have one dimension of heads. Raises `Missed`."""

    def __init__(self, gradients: AttentionGradients, rewriter: Rewriter) -> None:
        self._gradients, self._rewriter = gradients, rewriter
        self._stores, self._cuts = Stores(rewriter), list[Cut]()
        self._loading = {
            each.equation: rewriter.replace((each.equation,), self._loads_for(each))[0]
            for each in (gradients.dq, gradients.dk, gradients.dv)
        }
        self.query = stored_operand(gradients.query) or self._load(gradients.query, gradients.dq.feature)
        self.stores = tuple(dict.fromkeys(each.store for each in self._cuts))
        self.scratch = tuple(each.target for each in self.stores)
        self.assumes = build.all_of(each.assumes for each in self._cuts)

    def loading(self, equations: Equations) -> Equations:
        """Those of dq, dk and dv among the equations, with loads for their computed operands."""
        return tuple(self._loading[each] for each in equations if each in self._loading)

    def _loads_for(self, own: WeightedSum) -> dict[Expr, Expr]:
        dots, gradients = dots_of(own.total, own.weights), self._gradients
        features = {each: dot.indices[-1] for dot in dots for each in summand_of(dot).factors}
        computed = {
            each: at for each, at in (features | {own.operand: own.feature}).items() if not stored_operand(each)
        }
        if own is gradients.dq:
            return {each: self._load(each, at) for each, at in computed.items()}
        return {each: gradients.for_dk(self._load(gradients.for_dq(each), at)) for each, at in computed.items()}

    def _load(self, operand: Expr, feature: Index) -> Load:
        if element_in_attention(operand) != self._gradients.dq.weights.element:
            raise Missed(operand, "its operands have several types")
        found = coordinates_of(value := narrowest(operand), self._rewriter)
        if found is None or feature not in found.indices:
            raise Missed(operand, "no tensor can hold it with its features last")
        order = Dot((feature,)).order(value, found.indices, is_elementwise=True)
        name, span = self._rewriter.let_name(operand) or "operand", self._gradients.dq.equation.span
        self._cuts.append(cut := self._stores.cut(found, order, 1, name, (), span))
        assert isinstance(cut.load, Load)
        return cut.load
