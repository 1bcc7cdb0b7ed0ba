"""If and Scan. A body's inner values are out of reach, so the backward body computes them again."""

from collections.abc import Sequence

import onnx_ir as ir

from rewrites.autodiff.engine import GradientBuilder, Gradients, gradient
from rewrites.autodiff.operands import (
    operands,
    required_rank,
)
from rewrites.autodiff.replay import replay
from rewrites.autodiff.scans import Track, scan
from rewrites.builder import Builder
from rewrites.editing import prune
from rewrites.topology import captured_by
from rewrites.values import (
    attribute,
    copy_type,
    is_float,
)


@gradient("If")
def if_(op: GradientBuilder, node: ir.Node, *dys: ir.Value | None) -> Gradients:
    """Another If on the same condition, whose branches hold the gradients of the original ones."""
    captured = captured_by(node)
    wrt = [value for value in captured if op.needs(value)]
    branches = {}
    for name in ("then_branch", "else_branch"):
        inner = op.body(name)
        ys = replay(inner, attribute(node, name))
        for x, dx in zip(wrt, pull_back(inner, ys, dys, wrt), strict=True):
            copy_type(inner.output("gradient", dx), x)
        prune(inner.graph)
        branches[name] = inner.graph
    totals = dict(zip(wrt, op.node("If", node.inputs[0], outputs=len(wrt), **branches).outputs, strict=True))
    return [None, *map(totals.get, captured)]


@gradient("Scan")
def scan_(op: GradientBuilder, node: ir.Node, *dys: ir.Value | None) -> Gradients:
    """One Scan records the states. Another runs backward, and carries their gradients from step to step.

    It also carries a running total for each captured value, and stacks the gradients of the slices.
    """
    body, inputs, captured = attribute(node, "body"), operands(node), captured_by(node)
    count = len(inputs) - attribute(node, "num_scan_inputs")
    states, sequences = inputs[:count], _tracks(node, "input", inputs[count:])
    carried = [index for index, state in enumerate(states) if is_float(state)]
    shared = [value for value in captured if op.needs(value)]
    sliced = [index for index, track in enumerate(sequences) if op.needs(track.value)]
    seeded = [index for index in range(count, len(dys)) if dys[index] is not None]
    for value in (*inputs, *shared):
        required_rank(node, value)  # onnxruntime sizes a Scan's outputs before it runs the body.

    def step_back(
        inner: GradientBuilder, running: list[ir.Value], slices: list[ir.Value]
    ) -> tuple[list[ir.Value], list[Track]]:
        ys = replay(inner, body, slices[: len(inputs)])
        seeds = [*running[: len(carried)], *slices[len(inputs) :]]
        wrt = [*(slices[i] for i in carried), *shared, *(slices[count + i] for i in sliced)]
        found = pull_back(inner, [ys[i] for i in (*carried, *seeded)], seeds, wrt)
        totals = map(inner.Add, running[len(carried) :], found[len(carried) : len(running)])
        stacked = zip(sliced, found[len(running) :], strict=True)
        return [*found[: len(carried)], *totals], [_reversed(sequences[i], dx) for i, dx in stacked]

    results = _tracks(node, "output", node.outputs[count:])
    finals, stacks = scan(
        op,
        [*(dys[i] or op.zeros_like(states[i]) for i in carried), *map(op.zeros_like, shared)],
        [
            *(Track(history, backward=True) for history in _histories(op, body, states, sequences)),
            *map(_reversed, sequences),
            *(_reversed(results[i - count], dys[i]) for i in seeded),
        ],
        step_back,
    )
    places = [*carried, *(len(inputs) + captured.index(v) for v in shared), *(count + i for i in sliced)]
    by_place = dict(zip(places, [*finals, *stacks], strict=True))
    return [by_place.get(place) for place in range(len(inputs) + len(captured))]


def _histories(op: Builder, body: ir.Graph, states: list[ir.Value], sequences: list[Track]) -> list[ir.Value]:
    """Each state as every step found it, stacked."""

    def step(
        inner: Builder, old: list[ir.Value], slices: list[ir.Value]
    ) -> tuple[list[ir.Value], list[Track]]:
        return replay(inner, body, [*old, *slices])[: len(old)], [Track(state) for state in old]

    return scan(op, states, sequences, step)[1] if states else []


def _tracks(node: ir.Node, side: str, values: Sequence[ir.Value]) -> list[Track]:
    axes = attribute(node, f"scan_{side}_axes") or [0] * len(values)
    directions = attribute(node, f"scan_{side}_directions") or [0] * len(values)
    return list(map(Track, values, axes, map(bool, directions)))


def _reversed(track: Track, value: ir.Value | None = None) -> Track:
    return Track(value or track.value, track.axis, not track.backward)


def pull_back(
    op: GradientBuilder, ys: Sequence[ir.Value], dys: Gradients, wrt: Sequence[ir.Value]
) -> list[ir.Value]:
    """The gradients through all that a body holds so far. A body must output its zeros too."""
    seeds = [(y, dy) for y, dy in zip(ys, dys, strict=True) if dy is not None]
    found = op.backpropagate(list(op.graph), seeds, wrt)
    return [dx or op.zeros_like(x) for x, dx in zip(wrt, found, strict=True)]
