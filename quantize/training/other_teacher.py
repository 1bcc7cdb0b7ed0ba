"""A separate float model that serves as the teacher, in place of the graph's own float weights."""

from collections.abc import Sequence

import onnx_ir as ir

from quantize.graph.files import LOWEST_OPSET, open_model
from quantize.graph.modes import float_model
from quantize.graph.record import Record, model_outputs
from quantize.graph.roles import Head, Roles
from rewrites.errors import QuantizeError
from rewrites.loading import ModelSource
from rewrites.passes.normalize import flatten
from rewrites.values import name_of, required_inputs

REMEDY = "give a teacher with the model's inputs and outputs"


def other_teacher(source: ModelSource, model: ir.Model, heads: Sequence[Head]) -> ir.Model:
    """Load the teacher, and give it one output for each of these heads of the model."""
    teacher = open_model(source)
    for kind, of in (("inputs", required_inputs), ("outputs", model_outputs)):
        theirs, ours = ({name_of(value): value for value in of(each.graph)} for each in (teacher, model))
        if theirs.keys() != ours.keys():
            raise QuantizeError(
                f"the teacher has the {kind} {list(theirs)}, and the model {list(ours)}; {REMEDY}"
            )
        for name, value in ours.items():
            if not _are_alike(theirs[name], value):
                raise QuantizeError(
                    f"'{name}' is {_type_of(theirs[name])} in the teacher, and {_type_of(value)} in the model; {REMEDY}"
                )
    # A training graph is already flattened, and its original float weights serve as the teacher.
    if Record.of(teacher.graph) == Record():
        teacher = flatten(teacher, LOWEST_OPSET)
    values = {head.name: head.scores for head in Roles.of(teacher.graph).heads}
    for head in heads:
        if head.name not in values:
            raise QuantizeError(f"the teacher has no scores behind the output '{head.name}'; {REMEDY}")
    return float_model(teacher, original=True, outputs=[values[head.name] for head in heads])


def _are_alike(one: ir.Value, other: ir.Value) -> bool:
    """Whether the types and shapes match. A dynamic dimension matches any size."""
    if one.dtype != other.dtype:
        return False
    if one.shape is None or other.shape is None:
        return True
    sizes = zip(one.shape, other.shape, strict=False)
    return len(one.shape) == len(other.shape) and all(
        a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int)
    )


def _type_of(value: ir.Value) -> str:
    return f"{value.dtype.name.lower() if value.dtype else value.type} {value.shape}"
