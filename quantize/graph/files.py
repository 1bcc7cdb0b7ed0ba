"""Loads the models that public functions take, and finishes and saves those that they return."""

import os
from pathlib import Path

import onnx_ir as ir

import quantize.operators  # noqa: F401 - registers the bodies
from quantize.graph.folders import model_file
from quantize.graph.record import expose_updates
from rewrites.bodies import attach_bodies
from rewrites.builder import DOMAIN
from rewrites.loading import ModelSource, load_model
from rewrites.passes.normalize import flatten
from rewrites.passes.opset import with_opset
from rewrites.saving import save_model
from rewrites.signatures import opset_for_bodies

# Opset 13 is the first with per-channel QuantizeLinear. Most function bodies need it or a later one.
LOWEST_OPSET = 13


def load(model: ModelSource) -> ir.Model:
    """A copy of the model, with the function bodies of its quantizers."""
    return finished(open_model(model))


def open_model(source: ModelSource) -> ir.Model:
    """A copy of the model to work on."""
    model = load_model(model_file(Path(source)) if isinstance(source, str | os.PathLike) else source)
    expose_updates(model.graph)
    if any(node.domain == DOMAIN for node in model.graph.all_nodes()):
        model = with_opset(model, max(LOWEST_OPSET, opset_for_bodies(model.graph)))
    return model


def open_reference(source: ModelSource) -> ir.Model:
    """A float model to measure against."""
    return runnable(open_model(source))


def runnable(model: ir.Model) -> ir.Model:
    """onnxruntime has no layers for bfloat16, so a model with such weights is replaced by one in float32."""
    is_narrow = any(value.dtype == ir.DataType.BFLOAT16 for value in model.graph.initializers.values())
    return flatten(model.clone(), LOWEST_OPSET) if is_narrow else model


def finished(model: ir.Model) -> ir.Model:
    """Attach the function bodies in place, so that `onnx.checker` and any onnxruntime accept the model."""
    attach_bodies(model)
    return model


def save(model: ModelSource, path: str | os.PathLike[str], *, external_data: bool = False) -> None:
    """Write a model atomically, with the function bodies of its quantizers.

    The weights go to a second file, named `path` plus ".data", if `external_data` is set or if they come
    near 2 GB.
    """
    save_model(load(model), Path(path), external_data)
