"""Operators that are differentiated through their definitions in other operators."""

import onnx_ir as ir

from rewrites.autodiff.engine import GradientBuilder, Gradients, NoGradientError, gradient
from rewrites.fused import MICROSOFT, UnsupportedFormError, define, defined_in


# The engine tries this for any operator without a rule. Listing one here says that it is tested.
@gradient("Attention", "RotaryEmbedding", "MeanVarianceNormalization", "CenterCropPad")
@gradient("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
@gradient("Celu", "Mish", "Shrink", "Softsign", "Swish", "ThresholdedRelu")
def composite(op: GradientBuilder, node: ir.Node, *dys: ir.Value | None) -> Gradients:
    """The chain rule over the definition's nodes."""
    return op.differentiate_definition(node, dys)


@gradient(*defined_in(MICROSOFT), domain=MICROSOFT)
@gradient("SimplifiedLayerNormalization")
def fused(op: GradientBuilder, node: ir.Node, *dys: ir.Value | None) -> Gradients:
    """The chain rule over our definition of an operator of onnxruntime's."""

    def outputs() -> list[ir.Value]:
        # An output without a definition is unused, so it has no gradient either.
        return [y or own for y, own in zip(define(op, node), node.outputs, strict=True)]

    try:
        return op.differentiate_as(node, outputs, dys)
    except UnsupportedFormError as error:
        raise NoGradientError(node, str(error)) from error
