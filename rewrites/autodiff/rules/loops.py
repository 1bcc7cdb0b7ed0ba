"""Loop. A second Loop records the state that each step found, and a third goes through those steps backward.

The second has the trip count and the condition of the first, so no rule needs to know why a loop ends.
"""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from rewrites.autodiff.engine import GradientBuilder, Gradients, NoGradientError, gradient
from rewrites.autodiff.replay import replay
from rewrites.autodiff.rules.control_flow import pull_back
from rewrites.autodiff.shapes import provably_equal
from rewrites.builder import Builder
from rewrites.editing import prune, replace_uses
from rewrites.topology import captured_by
from rewrites.values import attribute, copy_type, input_of, is_float, rank_of

# A Loop's inputs start with the trip count and the condition, and those of its body with the step and the condition.
_FIRST_STATE = 2


@gradient("Loop")
def loop(op: GradientBuilder, node: ir.Node, *dys: ir.Value | None) -> Gradients:
    """The backward Loop carries the gradients of the states, and a running total for each captured value."""
    captured = captured_by(node)
    shared = [value for value in captured if op.needs(value)]
    _require_tensors(node, shared)
    tape = _Tape(op, node)
    count = len(tape.starts)
    carried = [index for index, start in enumerate(tape.starts) if is_float(start)]
    seeded = [index for index in range(count, len(dys)) if dys[index] is not None]

    inner = op.body("step_back")
    steps_done, goes_on = inner.input("step", like=_scalar("INT64")), inner.input("go", like=_scalar("BOOL"))
    running = [inner.input("gradient", like=each) for each in (*(tape.kinds[i] for i in carried), *shared)]
    step = inner.Sub(inner.Sub(tape.steps, 1), steps_done)
    states = tape.states_at(inner, step)
    ys = _run_step(inner, node, step, states)[1:]
    seeds = [*running[: len(carried)], *(inner.Gather(dys[i], step) for i in seeded)]
    found = pull_back(
        inner, [ys[i] for i in (*carried, *seeded)], seeds, [*(states[i] for i in carried), *shared]
    )
    totals = map(inner.Add, running[len(carried) :], found[len(carried) :])
    for value, like in zip([goes_on, *found[: len(carried)], *totals], [goes_on, *running], strict=True):
        copy_type(inner.output("next", value), like)
    prune(inner.graph)

    steps = tape.record()
    last = [*(dys[i] or op.zeros_like(node.outputs[i]) for i in carried), *map(op.zeros_like, shared)]
    finals = _add_loop(op, [steps, op.constant(True), *last], inner.graph)
    places = [*(_FIRST_STATE + i for i in carried), *(len(node.inputs) + captured.index(v) for v in shared)]
    by_place = dict(zip(places, finals, strict=True))
    return [by_place.get(place) for place in range(len(node.inputs) + len(captured))]


class _Tape:
    """The states that the steps of a Loop found. It is read first, so that `record` keeps only what is needed.

    A state whose shape may change is stored flat and padded, beside its shape.
    """

    def __init__(self, op: Builder, node: ir.Node) -> None:
        self._op, self._node = op, node
        self.starts = [input_of(node, index) for index in range(_FIRST_STATE, len(node.inputs))]
        self.kinds = _kinds_of_states(op, node, self.starts)
        self.steps = _scalar("INT64", op.names.fresh("steps"))
        # Each placeholder for a stack, with what a step adds to that stack.
        self._stacks: dict[ir.Value, Callable[[Builder, list[ir.Value]], ir.Value]] = {}
        self._padded: dict[ir.Value, int] = {}
        self._lengths: dict[int, ir.Value] = {}

    def states_at(self, op: Builder, step: ir.Value) -> list[ir.Value]:
        return [self._state_at(op, step, index) for index in range(len(self.starts))]

    def _state_at(self, op: Builder, step: ir.Value, index: int) -> ir.Value:
        kind = self.kinds[index]
        stack = ir.Value(name=op.names.fresh("states"), type=kind.type)
        state = op.Gather(stack, step)
        if _is_steady(kind):
            self._stacks[stack] = lambda _, states: states[index]
        else:
            shapes = ir.val(op.names.fresh("shapes"), ir.DataType.INT64)
            self._stacks[shapes] = lambda inner, states: inner.Shape(states[index])
            self._stacks[stack] = lambda inner, states: _padded(inner, states[index], self._lengths[index])
            self._padded[stack] = index
            shape = op.Gather(shapes, step)
            state = op.Reshape(
                op.Slice(state, [0], op.ReduceProd(shape, keepdims=True)), shape, allowzero=True
            )
        copy_type(state, kind)
        return state

    def record(self) -> ir.Value:
        """Fill the placeholders that are read, and return the number of steps."""
        stacks = [stack for stack in self._stacks if stack.uses()]
        if padded := [self._padded[stack] for stack in stacks if stack in self._padded]:

            def longest(
                op: Builder, _: ir.Value, states: list[ir.Value], most: list[ir.Value]
            ) -> list[ir.Value]:
                return [op.Max(each, op.Size(states[i])) for each, i in zip(most, padded, strict=True)]

            self._lengths = dict(zip(padded, self._again(len(padded), longest), strict=True))

        def note(op: Builder, step: ir.Value, states: list[ir.Value], _: list[ir.Value]) -> list[ir.Value]:
            return [op.Add(step, 1), *(self._stacks[stack](op, states) for stack in stacks)]

        recorded = self._again(1, note)
        for placeholder, value in zip([self.steps, *stacks], recorded, strict=True):
            replace_uses(tuple(placeholder.uses()), value)
        return recorded[0]

    def _again(
        self,
        counters: int,
        more: Callable[[Builder, ir.Value, list[ir.Value], list[ir.Value]], list[ir.Value]],
    ) -> list[ir.Value]:
        """Run the Loop with counters that start at 0. `more` returns their next values, and then values to stack."""
        op, inner = self._op, self._op.body("step_again")
        step, goes_on = inner.input("step", like=_scalar("INT64")), inner.input("go", like=_scalar("BOOL"))
        states = [inner.input("state", like=kind) for kind in self.kinds]
        counts = [inner.input("count", like=step) for _ in range(counters)]
        condition, *ys = _run_step(inner, self._node, step, states)
        for value, like in zip([inner.Reshape(condition, []), *ys], [goes_on, *states], strict=False):
            inner.output("next", value).shape = like.shape
        for value in more(inner, step, states, counts):
            inner.output("noted", value)
        prune(inner.graph)
        limits = self._node.inputs[:_FIRST_STATE]
        return _add_loop(op, [*limits, *self.starts, *[op.constant(0)] * counters], inner.graph)[
            len(states) :
        ]


def _require_tensors(node: ir.Node, shared: list[ir.Value]) -> None:
    body = attribute(node, "body")
    for value in (*shared, *body.inputs, *(y for inner in body.all_nodes() for y in inner.outputs)):
        if value.type is not None and not isinstance(value.type, ir.TensorType):
            raise NoGradientError(node, f"'{value.name}' is a sequence that cannot be made a tensor")


def _run_step(op: Builder, node: ir.Node, step: ir.Value, states: Sequence[ir.Value]) -> list[ir.Value]:
    """The body's outputs. It may declare the step and the condition as vectors of one."""
    body = attribute(node, "body")
    given = zip((step, op.constant(True)), body.inputs, strict=False)
    counters = [op.Unsqueeze(value, [0]) if rank_of(declared) else value for value, declared in given]
    return replay(op, body, [*counters, *states])


def _kinds_of_states(op: Builder, node: ir.Node, starts: list[ir.Value]) -> list[ir.Value]:
    """The type of each state, with the sizes that it starts with as far as every step is known to keep them."""
    kinds = []
    for start, declared in zip(starts, attribute(node, "body").inputs[_FIRST_STATE:], strict=True):
        shape = start.shape
        if shape is None and declared.shape is not None:
            shape = ir.Shape([None] * len(declared.shape))
        kinds.append(ir.Value(type=start.type or declared.type, shape=shape))
    while True:
        trial = op.body("trial")
        states = [trial.input("state", like=kind) for kind in kinds]
        ys = _run_step(trial, node, trial.input("step", like=_scalar("INT64")), states)[1:]
        shapes = [_common_shape(kind.shape, y.shape) for kind, y in zip(kinds, ys, strict=False)]
        prune(trial.graph)
        if shapes == [kind.shape for kind in kinds]:
            return kinds
        kinds = [ir.Value(type=kind.type, shape=shape) for kind, shape in zip(kinds, shapes, strict=True)]


def _common_shape(before: ir.Shape | None, after: ir.Shape | None) -> ir.Shape | None:
    if before is None or (after is not None and len(before) != len(after)):
        return None
    sizes = [ir.SymbolicDim(None)] * len(before) if after is None else after
    return ir.Shape([a if provably_equal(a, b) else None for a, b in zip(before, sizes, strict=True)])


def _is_steady(kind: ir.Value) -> bool:
    return kind.shape is not None and all(isinstance(size, int) or size.value for size in kind.shape)


def _padded(op: Builder, x: ir.Value, length: ir.Value) -> ir.Value:
    zeros = op.Expand(op.constant(0, like=x), op.Unsqueeze(op.Sub(length, op.Size(x)), [0]))
    return op.Concat(op.Reshape(x, [-1]), zeros, axis=0)


def _scalar(dtype: str, name: str = "") -> ir.Value:
    return ir.val(name, ir.DataType[dtype], ())


def _add_loop(op: Builder, inputs: Sequence[ir.Value | None], body: ir.Graph) -> list[ir.Value]:
    results = body.outputs[1:]
    outputs = op.node("Loop", *inputs, outputs=len(results), body=body).outputs
    for index, (output, result) in enumerate(zip(outputs, results, strict=True)):
        copy_type(output, result)
        if index >= len(inputs) - _FIRST_STATE and result.shape is not None:
            output.shape = ir.Shape([None, *result.shape])
    return list(outputs)
