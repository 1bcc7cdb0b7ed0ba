"""The three quantizers of tf.contrib.quantize, with its arguments and defaults.

Each adds nodes and variables to the graph of `inputs` in place, rewires nothing, and returns the quantized
value. docs/operators.md has the arithmetic.
"""

import numpy as np
import onnx_ir as ir

from quantize.graph.quantizer import (
    DEFAULT_EMA_DECAY,
    RangePolicy,
    add_fixed_quantizer,
    add_quantizer,
    fresh_prefix,
    thread_state,
)
from quantize.graph.record import MOVING_AVERAGE_VARIABLES, editing_record
from quantize.operators.grid import Grid, RoundingMode
from quantize.operators.op_types import LAST_VALUE, MOVING_AVG
from rewrites.builder import Builder
from rewrites.errors import QuantizeError
from rewrites.inference import infer_shapes

__all__ = ["FixedQuantize", "LastValueQuantize", "MovingAvgQuantize"]


def FixedQuantize(
    inputs: ir.Value,
    init_min: float = -6.0,
    init_max: float = 6.0,
    scope: str | None = None,
    *,
    num_bits: int = 8,
    narrow_range: bool = False,
    symmetric: bool = False,
    rounding: RoundingMode = "tensorflow",
) -> ir.Value:
    """Fake-quantize to the range [init_min, init_max], which never changes.

    `scope` is the prefix of the node's name. The other arguments are those of `MovingAvgQuantize`.
    """
    grid = Grid(num_bits, narrow_range, symmetric, rounding)
    grid.check_range(init_min, init_max, "the range")
    if not np.float32(init_min) < np.float32(init_max):
        raise QuantizeError(f"the range is [{init_min}, {init_max}], which has no width; move the ends apart")
    return add_fixed_quantizer(
        _builder_for(inputs), inputs, grid, init_min, init_max, scope or "FixedQuantize"
    ).y


def LastValueQuantize(
    inputs: ir.Value,
    per_channel: bool = False,
    init_min: float = -6.0,
    init_max: float = 6.0,
    vars_collection: str | None = None,
    name_prefix: str = "LastValueQuant",
    reuse: bool | None = None,
    is_training: bool | ir.Value = True,
    num_bits: int = 8,
    narrow_range: bool = False,
    symmetric: bool = False,
    *,
    axis: int = -1,
    rounding: RoundingMode = "tensorflow",
) -> ir.Value:
    """Fake-quantize to the range of the latest input. The arguments are those of `MovingAvgQuantize`."""
    policy = RangePolicy(LAST_VALUE, init_min, init_max, is_training, collection=vars_collection)
    grid = Grid(num_bits, narrow_range, symmetric, rounding)
    return _quantize(inputs, grid, axis if per_channel else None, policy, name_prefix, bool(reuse))


def MovingAvgQuantize(
    inputs: ir.Value,
    per_channel: bool = False,
    init_min: float = -6.0,
    init_max: float = 6.0,
    ema_decay: float = DEFAULT_EMA_DECAY,
    vars_collection: str | None = MOVING_AVERAGE_VARIABLES,
    name_prefix: str = "MovingAvgQuantize",
    reuse: bool | None = None,
    is_training: bool | ir.Value = True,
    num_bits: int = 8,
    narrow_range: bool = False,
    symmetric: bool = False,
    *,
    axis: int = -1,
    rounding: RoundingMode = "tensorflow",
) -> ir.Value:
    """Fake-quantize to a zero-debiased moving average of the inputs' ranges.

    Args:
        inputs: A float32 value of a main graph.
        per_channel: Keep a range for each index along `axis`, whose size must be known.
        init_min: The lower end until the first training step, which replaces it.
        init_max: Likewise the upper end.
        ema_decay: The share of the average that each step keeps: at least 0, and below 1.
        vars_collection: A collection that the min and max variables join; see `quantize.collections`.
        name_prefix: The variables are `name_prefix/min` and `name_prefix/max`. A prefix that is taken gets
            `_1`, `_2` and so on.
        reuse: Share the existing variables of `name_prefix`.
        is_training: Whether a run updates the range: a bool, or a boolean scalar of the same graph.
        num_bits: From 2 to 16.
        narrow_range: Leave out the lowest level.
        symmetric: Balance the range around 0.
        axis: The channel axis.
        rounding: "tensorflow"; "onnx" for that of QuantizeLinear and DequantizeLinear; or "float8e4m3fn" for theirs
            to float8, which needs `narrow_range` and `symmetric`.
    """
    if not 0.0 <= ema_decay < 1.0 or np.float32(1) - np.float32(1.0 - ema_decay) == 1:
        raise QuantizeError(f"ema_decay is {ema_decay}; pass a number from 0 to 0.9999999")
    policy = RangePolicy(MOVING_AVG, init_min, init_max, is_training, ema_decay, vars_collection)
    grid = Grid(num_bits, narrow_range, symmetric, rounding)
    return _quantize(inputs, grid, axis if per_channel else None, policy, name_prefix, bool(reuse))


def _quantize(
    x: ir.Value, grid: Grid, axis: int | None, policy: RangePolicy, prefix: str, reuse: bool
) -> ir.Value:
    grid.check_range(policy.init_min, policy.init_max, "the initial range")
    op = _builder_for(x)
    _check_mode(policy.is_training, op.graph)
    if not reuse:
        prefix = fresh_prefix(op, prefix)
    elif f"{prefix}/min" not in op.graph.initializers:
        raise QuantizeError(
            f"reuse is set, but there is no variable '{prefix}/min'; leave it unset the first time"
        )
    with editing_record(op.graph) as record:
        quantizer = add_quantizer(op, record, x, grid, axis, policy, prefix)
        thread_state(op.graph, record)
    return quantizer.y


def _builder_for(x: ir.Value) -> Builder:
    if not isinstance(x, ir.Value) or not isinstance(x.graph, ir.Graph):
        raise QuantizeError(
            "inputs must be an onnx_ir.Value of a graph; quantize.insert takes a tensor's name"
        )
    graph = x.graph
    if "" not in graph.opset_imports:
        raise QuantizeError(
            f"'{x.name}' is in a body, or in a graph without an opset; quantize in a main graph"
        )
    if x.dtype is None or x.shape is None:
        infer_shapes(ir.Model(graph, ir_version=10))
    if x.dtype not in (ir.DataType.FLOAT, None):
        raise QuantizeError(f"'{x.name}' holds {x.dtype}, and quantizers take FLOAT; cast it first")
    x.dtype = ir.DataType.FLOAT
    return Builder(graph)


def _check_mode(is_training: object, graph: ir.Graph) -> None:
    if isinstance(is_training, ir.Value):
        valid = is_training.graph is graph and is_training.dtype in (ir.DataType.BOOL, None)
        valid = valid and (is_training.shape is None or len(is_training.shape) == 0)
    else:
        valid = isinstance(is_training, int | np.bool_)
    if not valid:
        raise QuantizeError("is_training must be a bool, or a boolean scalar of the same graph")
