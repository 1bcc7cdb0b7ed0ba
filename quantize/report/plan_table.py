"""A plan as a table, with a row for each quantized tensor."""

from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from quantize.planning.plan import Placement, Plan
from quantize.planning.spec import FixedRange
from rewrites.layers import BIAS
from rewrites.values import input_of, name_of


@dataclass(frozen=True)
class PlanRow:
    tensor: str
    # "weight", "activation" or "bias".
    role: str
    # Where its scale and zero point come from: "own", "fixed", "shared" or "derived".
    grid: str
    bits: int
    symmetric: bool
    axis: int | None
    readers: list[str]
    note: str


def plan_rows(plan: Plan) -> list[PlanRow]:
    """Return a row for each quantized tensor, in graph order."""
    position = {node: index for index, node in enumerate(plan.graph.all_nodes())}
    rows = []
    for x, placement in plan.placements.items():
        readers = [node for node, _ in (x.uses() if placement.uses is None else placement.uses)]
        kind, note = "own", placement.note
        if isinstance(fixed := placement.spec.range, FixedRange):
            kind, note = "fixed", f"range {[fixed.low, fixed.high]}"
        place = min((position[node] for node in readers), default=len(position))
        rows.append((place, _row(x, placement, kind, readers, note)))
    for node, shared in plan.sharing.items():
        source, note = plan.placements[shared.source], f"with {shared.source.name}"
        rows += [(position[node], _row(y, source, "shared", y.consumers(), note)) for y in node.outputs]
    for layer, derived in plan.biases.items():
        axis = None if plan.placements[derived.weight].spec.granularity.axis is None else 0
        name, note = name_of(input_of(layer, BIAS)), "input scale x weight scale"
        rows.append(
            (position[layer], PlanRow(name, "bias", "derived", 32, True, axis, [layer.name or ""], note))
        )
    return [row for _, row in sorted(rows, key=lambda pair: pair[0])]


def _row(tensor: ir.Value, placement: Placement, kind: str, readers: Iterable[ir.Node], note: str) -> PlanRow:
    role, grid = "weight" if placement.is_weight else "activation", placement.spec.grid
    axis, names = placement.spec.granularity.axis, [node.name or "" for node in readers]
    return PlanRow(name_of(tensor), role, kind, grid.num_bits, grid.symmetric, axis, names, note)
