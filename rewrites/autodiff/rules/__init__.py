"""The table of gradient rules. Importing a module registers its rules."""

from rewrites.autodiff.rules import (  # noqa: F401
    activations,
    arithmetic,
    composites,
    control_flow,
    convolution,
    einsum,
    indexing,
    layout,
    loops,
    matrices,
    max_pool,
    normalization,
    pooling,
    recurrent,
    reductions,
    resize,
    sampling,
    slicing,
    trigonometry,
)
