"""Checks of a new training graph, so that nothing fails at the end that could have failed before the work."""

import onnx
import onnx_ir as ir

from quantize.data import Samples
from quantize.graph.modes import float_model
from quantize.graph.record import model_outputs
from quantize.graph.roles import Roles
from quantize.metrics.alignment import Alignment
from quantize.metrics.comparison import Noise, widened
from quantize.runtime.backend import Backend
from rewrites.editing import keep_outputs
from rewrites.errors import QuantizeError, one_line
from rewrites.map_types import restore_map_types
from rewrites.skeleton import skeleton_of
from rewrites.values import is_float

_SAMPLES = 2
# The error that normalizing may cause, as a share of an output's energy. 16-bit floats lose more by themselves.
_MOST_NOISE, _MOST_NOISE_OF_HALVES = 1e-4, 3e-2
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def check_validity(model: ir.Model) -> None:
    """Run ONNX's checker, which the export must pass, on a training graph's float model."""
    proto = skeleton_of(float_model(model, original=False))
    restore_map_types(proto.graph)
    try:
        onnx.checker.check_model(proto)
    except onnx.checker.ValidationError as error:
        raise QuantizeError(f"the model fails ONNX's checker ({one_line(error)}); export it again") from error


def check_normalization(
    original: ir.Model, graph: ir.Model, samples: Samples, alignment: Alignment, backend: Backend
) -> None:
    """Raise unless the graph's float model computes what the original does. The original is modified in place."""
    has_halves = any(value.dtype in _HALVES for value in original.graph.initializers.values())
    models = [alignment.pinned(each) for each in (original, float_model(graph, original=True))]
    noise = Noise(Roles.of(models[0].graph))
    batches = list(alignment.samples(samples).batches(samples.shuffled(_SAMPLES), _SAMPLES))
    results = []
    for model in models:
        keep_outputs(model.graph, list(filter(is_float, model_outputs(model.graph))))
        if not model.graph.outputs:
            return
        program = backend.open(model)
        results.append([widened(program.run(batch.inputs)) for batch in batches])
    changed = []
    for batch, wanted, got in zip(batches, *results, strict=True):
        changed += [name for name in wanted if name in got and got[name].shape != wanted[name].shape]
        noise.add(batch, wanted, got)
    limit = _MOST_NOISE_OF_HALVES if has_halves else _MOST_NOISE
    changed += [name for name, share in noise.relative().items() if share > limit]
    if changed:
        raise QuantizeError(
            f"the output '{changed[0]}' changed when the model was brought into standard form, before any rounding; "
            "that is a defect of onnx-qat or of ONNX's converter: report it, and export the model with a newer opset"
        )
