"""Signatures of the three quantizers and of FakeQuantizeGrad. The defaults are those of `quant_ops`."""

import numpy as np
import onnx_ir as ir

from quantize.operators.channels import Channels
from quantize.operators.fake_quant import check_fixed_range
from quantize.operators.grid import Grid
from quantize.operators.op_types import FIXED, LAST_VALUE, MOVING_AVG, QUANTIZER_GRAD
from quantize.operators.quantizers import MAX, MAX_STEP, MIN, MIN_BIASED, SCALE, may_train
from rewrites.errors import QuantizeError
from rewrites.signatures import FLOAT32, SIGNATURES, OperatorSignature, like_inputs
from rewrites.values import attribute, input_of, optional_input

_HIDDEN = range(MIN_BIASED, MAX_STEP + 1)
_HIDDEN_NAMES = ("min_biased", "min_step", "max_biased", "max_step")

_GRID = Grid().attributes()
_RANGED = {**_GRID, "per_channel": 0, "axis": -1}
_VARIABLE_INPUTS = {"x": FLOAT32, "min": FLOAT32, "max": FLOAT32, "is_training": (ir.DataType.BOOL,)}


def _check_ranged(node: ir.Node, x_at: int = 0) -> None:
    Grid.of(node)
    Channels.of(node, input_of(node, x_at))


def _check_moving_average(node: ir.Node) -> None:
    _check_ranged(node)
    weight = attribute(node, "ema_weight")
    if not 0 < weight <= 1 or np.float32(1) - np.float32(weight) == 1:
        raise QuantizeError(f"ema_weight, which is 1 - ema_decay, is {weight}; pass a number from 1e-7 to 1")
    present = [optional_input(node, index) is not None for index in _HIDDEN]
    if not all(present) and (any(present) or may_train(node) or len(node.outputs) > SCALE + 1):
        raise QuantizeError(
            f"its hidden state is missing; give it the inputs {list(_HIDDEN_NAMES)}, or set is_training to 0"
        )


SIGNATURES[FIXED] = OperatorSignature(
    {"x": FLOAT32},
    like_inputs(0),
    {**_GRID, "min": -6.0, "max": 6.0},
    lambda node: check_fixed_range(node, Grid.of(node)),
)
SIGNATURES[LAST_VALUE] = OperatorSignature(
    {**_VARIABLE_INPUTS, "floor": FLOAT32},
    like_inputs(0, MIN, MAX, MIN),
    {**_RANGED, "is_training": 1},
    _check_ranged,
    optional_inputs=2,
)
SIGNATURES[MOVING_AVG] = OperatorSignature(
    {**_VARIABLE_INPUTS, **dict.fromkeys(_HIDDEN_NAMES, FLOAT32)},
    like_inputs(0, MIN, MAX, MIN, *_HIDDEN),
    {**_RANGED, "is_training": 1, "ema_weight": 0.001},
    _check_moving_average,
    optional_inputs=1 + len(_HIDDEN),
    optional_outputs=len(_HIDDEN),
)
SIGNATURES[QUANTIZER_GRAD] = OperatorSignature(
    dict.fromkeys(("dy", "x", "min", "max"), FLOAT32),
    like_inputs(1, 2, 3),
    _RANGED,
    lambda node: _check_ranged(node, x_at=1),
    optional_outputs=2,
)
