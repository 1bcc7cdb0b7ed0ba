"""Experimental operators that ONNX withdrew. Old converters wrote them, and onnxruntime still runs them."""

import numpy as np
import onnx_ir as ir

from rewrites.builder import Builder
from rewrites.fused.registry import definition
from rewrites.values import attribute, input_of


@definition("Affine", domain="")
def affine(op: Builder, node: ir.Node) -> list[ir.Value]:
    return [op.Add(op.Mul(input_of(node, 0), attribute(node, "alpha", 1.0)), attribute(node, "beta", 0.0))]


@definition("Scale", "ImageScaler", domain="")
def scale(op: Builder, node: ir.Node) -> list[ir.Value]:
    y, bias = op.Mul(input_of(node, 0), attribute(node, "scale", 1.0)), attribute(node, "bias")
    return [op.Add(y, np.array(bias, np.float32).reshape(-1, 1, 1)) if bias else y]


@definition("ScaledTanh", domain="")
def scaled_tanh(op: Builder, node: ir.Node) -> list[ir.Value]:
    return [op.Mul(op.Tanh(op.Mul(input_of(node, 0), attribute(node, "beta"))), attribute(node, "alpha"))]


@definition("ParametricSoftplus", domain="")
def parametric_softplus(op: Builder, node: ir.Node) -> list[ir.Value]:
    return [op.Mul(op.Softplus(op.Mul(input_of(node, 0), attribute(node, "beta"))), attribute(node, "alpha"))]


@definition("DynamicSlice", domain="")
def dynamic_slice(op: Builder, node: ir.Node) -> list[ir.Value]:
    return [op.Slice(*node.inputs)]


@definition("Crop", domain="")
def crop(op: Builder, node: ir.Node) -> list[ir.Value]:
    (left, top, right, bottom), size = attribute(node, "border"), attribute(node, "scale")
    last = np.iinfo(np.int64).max
    ends = [top + size[0], left + size[1]] if size else [-bottom or last, -right or last]
    return [op.Slice(input_of(node, 0), [top, left], ends, [2, 3])]
