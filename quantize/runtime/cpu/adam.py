"""Adam's update as one kernel: one pass over memory, and no second copy of the averages."""

import numpy as np
import onnx_ir as ir

from quantize.runtime.backend import AdamUpdate
from quantize.runtime.state import State
from rewrites.builder import DOMAIN, Builder
from rewrites.values import array_of, name_of


def suits_kernel(update: AdamUpdate) -> bool:
    varying_axes = sum(size != 1 for size in update.rate.shape)
    return update.variable.dtype == ir.DataType.FLOAT and varying_axes <= 1


def add_adam_kernel(op: Builder, state: State, update: AdamUpdate) -> None:
    """Add the kernel, which updates the averages in place, and the variable too where that is safe."""
    variable, rate, factor = update.variable, update.rate.astype(np.float32), update.factor
    in_place = update.projection is None and _is_unread_after(update.gradient, variable)
    averages = [state.zeros(op, f"optimizer/{variable.name}/{name}", variable) for name in ("mean", "square")]
    done, *following = op.custom(
        "AdamUpdate",
        *(variable, update.gradient, *averages, op.constant(rate.squeeze()), factor),
        like=[factor] if in_place else [factor, variable],
        axis=next((axis - rate.ndim for axis, size in enumerate(rate.shape) if size != 1), 0),
        mean_weight=1.0 - update.mean_decay,
        square_weight=1.0 - update.square_decay,
        epsilon=update.epsilon,
    ).outputs
    state.in_place.update(map(name_of, averages))
    if in_place:
        state.initial[name_of(variable)] = array_of(variable)
        state.in_place.add(name_of(variable))
        state.completion_flags.append(done)
    else:
        (moved,) = following
        state.update(op, variable, moved if update.projection is None else update.projection(moved))


def _is_unread_after(gradient: ir.Value, variable: ir.Value) -> bool:
    """Whether nothing reads the variable's memory once its gradient is known.

    Our kernels give no views of their inputs, and onnxruntime neither merges nor moves them.
    """
    readers = variable.consumers()
    if variable.is_graph_output() or any(reader.domain != DOMAIN for reader in readers):
        return False
    return _all_precede(set(readers), gradient)


def _all_precede(nodes: set[ir.Node], value: ir.Value) -> bool:
    """Whether the value depends on all these nodes. The search is breadth-first, so for a weight it ends early."""
    queue, seen = [value.producer()], set[ir.Node]()
    for node in queue:
        if nodes <= seen:
            break
        if node is not None and node not in seen:
            seen.add(node)
            queue += node.predecessors()
    return nodes <= seen
