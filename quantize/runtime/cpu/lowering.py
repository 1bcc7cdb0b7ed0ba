"""Turns a portable graph into the one that runs fastest on our kernels. Only a session ever sees the result."""

from collections.abc import Collection

import onnx_ir as ir

from quantize.operators.op_types import QUANTIZER_GRAD, QUANTIZERS, VARIABLE_QUANTIZERS
from quantize.runtime.cpu.channels_last import ChannelsLastPass, Rules, elementwise_kernel
from quantize.runtime.cpu.follow_layout import FOLLOWING_RULES, layout_independent
from quantize.runtime.cpu.fuse_activations import FuseActivationsPass, activated
from quantize.runtime.cpu.native_layers import LAYER_RULES
from rewrites.builder import DOMAIN
from rewrites.collector import collector_paused
from rewrites.signatures import complete_nodes

# No saved model holds these operators.
PRIVATE_OPS = frozenset(
    {
        *map(activated, (*VARIABLE_QUANTIZERS, QUANTIZER_GRAD)),
        *("ChannelsLastConv", "ChannelsLastConvGradInput", "ChannelsLastConvGradWeight"),
        *("ChannelsLastMaxPool", "ChannelsLastMaxPoolGrad", "ScaleAndShift", "ReduceRows"),
        *("AdamUpdate", "ExactGelu", "ExactGeluGrad", "LayerNormGrad", "SoftmaxGrad"),
        *("After", "GatherGrad", "Histogram", "AddWindowMoments"),
    }
)

_UNARY = (*QUANTIZERS, *map(activated, VARIABLE_QUANTIZERS), "ExactGelu")
_BINARY = (QUANTIZER_GRAD, activated(QUANTIZER_GRAD), "ExactGeluGrad")
_RULES: Rules = {
    **LAYER_RULES,
    **FOLLOWING_RULES,
    **{(DOMAIN, op_type): elementwise_kernel(0) for op_type in _UNARY},
    **{(DOMAIN, op_type): elementwise_kernel(0, 1) for op_type in _BINARY},
    (DOMAIN, "After"): layout_independent,
    (DOMAIN, "Histogram"): layout_independent,
}
# Without one of these, the rules gain less time than they take.
_STARTING_POINTS = {"Conv", "ConvGradInput", "ConvGradWeight", "ReduceSum", "ReduceSumSquare", QUANTIZER_GRAD}
# The rules pass axes as inputs.
_OLDEST_OPSET = 13


@collector_paused()
def lowered(model: ir.Model, variables: Collection[str] = ()) -> ir.Model:
    """A model with the same inputs and outputs. The initializers named in `variables` may change between runs."""
    if model.opset_imports.get("", 0) < _OLDEST_OPSET:
        return model
    if not any(node.op_type in _STARTING_POINTS for node in model.graph):
        return model
    model = model.clone()
    graph = model.graph
    graph.sort()
    complete_nodes(model)
    fed = [value for name, value in graph.initializers.items() if name in variables]
    graph.inputs.extend(value for value in fed if not value.is_graph_input())
    FuseActivationsPass()(model)
    ChannelsLastPass(_RULES)(model)
    # The pass notes ranks, but a file cannot hold a shape without a type.
    for value in (y for node in graph for y in node.outputs if y.type is None):
        value.shape = None
    return model
