"""Internal: reverse-mode differentiation. The engine knows no operator; `rules` holds the table."""

from rewrites.autodiff import rules
from rewrites.autodiff.engine import (
    GradientBuilder,
    NoGradientError,
    gradient,
    mark_gradient_as_output,
    mark_straight_through,
    stop_gradient,
)
from rewrites.autodiff.transform import add_gradients, prepare_for_gradients

__all__ = [
    "GradientBuilder",
    "NoGradientError",
    "add_gradients",
    "gradient",
    "mark_gradient_as_output",
    "mark_straight_through",
    "prepare_for_gradients",
    "rules",
    "stop_gradient",
]
