"""onnxruntime's own operators, each with one definition in standard operators.

A definition serves both to expand the operator and, where the operator is kept, to differentiate it.
"""

from rewrites.fused import attention, grouped_attention, layers, normalization, withdrawn  # noqa: F401
from rewrites.fused.registry import MICROSOFT, UnsupportedFormError, define, defined_in, has_definition

__all__ = ["MICROSOFT", "UnsupportedFormError", "define", "defined_in", "has_definition"]
