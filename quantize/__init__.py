"""Quantization-aware training for ONNX files.

The names in `__all__` are the public interface. Every other module of this package is internal.
"""

from quantize import blas_threads, quant_ops, raw_ops  # noqa: F401 - the first must precede NumPy
from quantize.api.comparing import compare
from quantize.api.graph_tools import collections, gradients, insert
from quantize.api.graphs import (
    create_eval_graph,
    create_training_graph,
    experimental_create_eval_graph,
    experimental_create_training_graph,
)
from quantize.api.session import Session
from quantize.api.stages import calibrate, export, quantize_model, sensitivity, train
from quantize.api.trainer import Trainer
from quantize.graph.files import load, save
from quantize.pipeline.gate import AccuracyError
from quantize.report.compare import CompareReport
from quantize.targets.registry import register_target
from quantize.targets.target import Target
from quantize.training.options import StepResult, TrainOptions
from rewrites import QuantizeError

__all__ = [
    "AccuracyError",
    "CompareReport",
    "QuantizeError",
    "Session",
    "StepResult",
    "Target",
    "TrainOptions",
    "Trainer",
    "calibrate",
    "collections",
    "compare",
    "create_eval_graph",
    "create_training_graph",
    "experimental_create_eval_graph",
    "experimental_create_training_graph",
    "export",
    "gradients",
    "insert",
    "load",
    "quant_ops",
    "quantize_model",
    "raw_ops",
    "register_target",
    "save",
    "sensitivity",
    "train",
]
