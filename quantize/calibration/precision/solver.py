"""Finds the fastest choice of precisions whose predicted error is within a budget.

At a given price for error, a choice costs its time plus its priced error. A layer's integer kernel saves time but
needs the quantizers at its edges, and a junction costs less if all its layers are integer ones. That is a closure
problem, which one minimum cut solves exactly. A search over the price then meets the budget.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import networkx as nx

from quantize.calibration.options import Form
from quantize.calibration.precision.costs import Costs
from quantize.calibration.precision.errors import Errors
from quantize.calibration.precision.structure import Choice, Junction, Structure

# Prices are the share of the float model's time that one tolerance of error costs. The lowest keeps a small
# gain in speed from using up the budget.
_LOWEST_PRICE, _HIGHEST_PRICE, _SEARCH_STEPS = 0.2, 1e3, 8
# The cost model is rough, so the planned graph stays unless another choice saves this share of the float time.
_LEAST_SAVING = 0.08
# A cut is exact only on integers. This many stand for the float model's time.
_RESOLUTION = 1 << 40


@dataclass(frozen=True)
class Problem:
    structure: Structure
    costs: Costs
    # For each quantizer, the error of each form that it may take.
    errors: Errors
    # The layers that must stay integer ones, and the junctions, by number, that must stay as planned.
    pinned_layers: frozenset[str]
    pinned_junctions: frozenset[int]

    @property
    def as_planned(self) -> Choice:
        return Choice(frozenset(self.structure.layers), {})

    def error_of(self, choice: Choice) -> float:
        error = 0.0
        for number, junction in enumerate(self.structure.junctions):
            forms = choice.float_junctions.get(number)
            if forms is None:
                error += self._planned_error(junction)
            else:
                error += sum(self.errors[name][form] for name, form in forms.items())
        return error

    def time_of(self, choice: Choice) -> float:
        """Return the time relative to the float model's, which is negative if the choice is faster."""
        time = -sum(self.costs.saving(self.structure.layers[name]) for name in choice.integer_layers)
        for number, junction in enumerate(self.structure.junctions):
            if number not in choice.float_junctions:
                time += self.costs.as_planned(junction)
            for name, form in choice.float_junctions.get(number, {}).items():
                time += self.costs.edge(name, form, junction.edges[name])
                if not choice.integer_layers.issuperset(junction.layers):
                    time += self.costs.layout(name, junction.edges[name])
        return time

    def _planned_error(self, junction: Junction) -> float:
        return sum(self.errors[name]["static"] for name in junction.quantizers)

    def solve(self, budget: float) -> Choice:
        """Return the fastest choice within the budget, or the one with least error if none is."""
        fastest = self._at_price(_LOWEST_PRICE)
        saving = self.time_of(self.as_planned) - self.time_of(fastest)
        is_worth_leaving = saving > _LEAST_SAVING * self.costs.float_time or self.time_of(self.as_planned) > 0
        if not is_worth_leaving and self.error_of(self.as_planned) <= budget and budget > 0:
            return self.as_planned
        if budget == 0:
            return self._at_price(_HIGHEST_PRICE, only_pinned=True)
        if self.error_of(fastest) <= budget:
            return fastest
        low, high, best = _LOWEST_PRICE, _HIGHEST_PRICE, self._at_price(_HIGHEST_PRICE)
        # Where the pinned layers alone pass the budget, it is not worth all the rest to come a little nearer.
        budget = max(budget, 1.2 * self.error_of(best))
        for _ in range(_SEARCH_STEPS):
            price = math.sqrt(low * high)
            choice = self._at_price(price)
            if self.error_of(choice) <= budget:
                high, best = price, choice
            else:
                low = price
        return best

    def _at_price(self, price: float, only_pinned: bool = False) -> Choice:
        price *= self.costs.float_time
        gains: dict[Hashable, float] = {}
        needs: list[tuple[Hashable, Hashable]] = []
        for name, layer in self.structure.layers.items():
            gains["layer", name] = -math.inf if only_pinned else self.costs.saving(layer)
            needs += [(("layer", name), ("edge", each)) for each in layer.quantizers]
        gains |= {("layer", name): math.inf for name in self.pinned_layers}
        forms: dict[str, Form] = {}
        stays_planned = set(self.pinned_junctions)
        for number, junction in enumerate(self.structure.junctions):
            in_float = layouts = 0.0
            for name, layers in junction.edges.items():
                prices = {
                    f: self.costs.edge(name, f, layers) + price * e for f, e in self.errors[name].items()
                }
                forms[name] = min(prices, key=prices.__getitem__)
                layout = self.costs.layout(name, layers)
                gains["edge", name] = -prices[forms[name]] - layout
                in_float, layouts = in_float + prices[forms[name]], layouts + layout
            planned = self.costs.as_planned(junction) + price * self._planned_error(junction)
            if planned <= in_float * (1 + 1e-9) and junction.edges:
                stays_planned.add(number)
            gains["junction", number] = layouts + max(in_float - planned, 0.0)
            needs += [(("junction", number), ("layer", layer)) for layer in junction.layers]
        taken = _best_closure(gains, needs, self.costs.float_time or 1.0)
        integer = frozenset(name for name in self.structure.layers if ("layer", name) in taken)
        float_junctions = {
            number: {
                name: forms[name] for name, layers in junction.edges.items() if integer.intersection(layers)
            }
            for number, junction in enumerate(self.structure.junctions)
            if not (number in stays_planned and integer.issuperset(junction.layers))
        }
        return Choice(integer, float_junctions)


def _best_closure(
    gains: Mapping[Hashable, float], needs: list[tuple[Hashable, Hashable]], unit: float
) -> set[Hashable]:
    """Return the items with the greatest total gain, where the first of each pair in `needs` needs the second."""
    network: nx.DiGraph[Hashable] = nx.DiGraph()
    network.add_nodes_from(("source", "sink"))
    for item, gain in gains.items():
        # An edge without a capacity is never cut.
        capacity = {"capacity": round(abs(gain) / unit * _RESOLUTION)} if math.isfinite(gain) else {}
        network.add_edge(*(("source", item) if gain > 0 else (item, "sink")), **capacity)
    network.add_edges_from(needs)
    _, (taken, _) = nx.minimum_cut(network, "source", "sink")
    return set(taken)
