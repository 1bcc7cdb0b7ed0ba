"""Moves the row scales of dynamic quantizers behind their matrix products, which then read integers."""

from quantize.graph.dynamic import row_scalings
from rewrites.builder import Builder
from rewrites.editing import prune
from rewrites.products import scale_product
from rewrites.values import input_of


def move_row_scales(op: Builder) -> None:
    """(q * scales) @ w + b becomes (q @ w) * scales + b."""
    scalings = list(row_scalings(op.graph))
    for scaling in scalings:
        for layer in tuple(scaling.outputs[0].consumers()):
            layer.replace_input_with(0, scaling.inputs[0])
            with op.scope(f"{layer.name}/row_scale"):
                scale_product(op, layer, input_of(scaling, 1))
    if scalings:
        prune(op.graph)
        op.graph.sort()
