"""The last stage: from a training graph or an eval graph to a standard file."""

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass

from quantize.exporting.compaction import compact
from quantize.exporting.old_releases import fit_to_release
from quantize.exporting.qdq import to_qdq
from quantize.exporting.qoperator import to_qoperator
from quantize.graph.eval_graph import make_eval_graph
from quantize.graph.files import LOWEST_OPSET
from quantize.graph.modes import float_model
from quantize.graph.quantizer import quantizers_in
from quantize.graph.roles import Roles
from quantize.targets.limits import check_format
from quantize.targets.options import ExportOptions
from quantize.targets.registry import target_of
from quantize.targets.releases import require_release
from rewrites.bodies import detach_bodies
from rewrites.builder import Names
from rewrites.collector import collector_paused
from rewrites.errors import QuantizeError
from rewrites.inference import infer_shapes
from rewrites.passes.lowest_versions import use_lowest_versions
from rewrites.passes.share_sizes import ShareSizesPass
from rewrites.passes.widen_floats import WAS_FLOAT16

_INTEGER_LAYERS = ("ConvInteger", "MatMulInteger", "MatMulNBits", "QGemm")


@collector_paused()
def export_in_place(model: ir.Model, options: ExportOptions) -> ir.Model:
    """Return the export of a graph. The graph is modified in place and must not be used afterwards."""
    require_quantizers(model)
    require_options(model, options)
    target = target_of(model.graph)
    make_eval_graph(model, target)
    for quantizer in quantizers_in(model.graph):
        if not quantizer.has_seen_data:
            raise QuantizeError(
                f"'{quantizer.x.name}' has no measured range yet; calibrate or train the graph first"
            )
    if target.conventions.runs_in_onnxruntime and (roles := Roles.of(model.graph)).predicts_tokens:
        ShareSizesPass(_ambiguous_sizes(model.graph, roles))(model)
    given_names, was_float16 = Names(model.graph), WAS_FLOAT16 in model.graph.metadata_props
    exported = to_qdq(model, target, options.format == "qdq", was_float16 and target.keeps_float16)
    if options.format == "qoperator":
        to_qoperator(exported)
    if options.release is not None:
        fit_to_release(exported, options.release)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(exported)
    use_lowest_versions(exported, LOWEST_OPSET)
    if options.release is not None:
        require_release(exported, options.release)
    compact(exported, given_names)
    return exported


def _ambiguous_sizes(graph: ir.Graph, roles: Roles) -> set[str | None]:
    """Some exports give one name to the number of new tokens and to that of all tokens, or of the encoder's."""
    assert roles.tokens is not None
    ends = {value.name: value.shape or () for value in (*graph.inputs, *graph.outputs)}
    own = {
        roles.tokens.ids,
        roles.tokens.positions,
        roles.tokens.cache_positions,
        *(h.name for h in roles.heads),
    }
    kinds: dict[str | None, set[str]] = {}
    for name, shape in ends.items():
        kind = "new" if name in own else "encoder" if "encoder" in (name or "") else "all"
        kind = "past" if kind == "all" and name in roles.tokens.caches else kind
        for size in shape[1:]:
            if not isinstance(size, int):
                kinds.setdefault(size.value, set()).add(kind)
    return {name for name, found in kinds.items() if len(found) > 1}


def require_options(model: ir.Model, options: ExportOptions) -> None:
    """Refuse what could not be written for a training graph, before any work is spent on it."""
    quantizers = list(quantizers_in(model.graph))
    widths = [quantizer.grid.num_bits for quantizer in quantizers if not quantizer.is_weight]
    without_bytes = any(each.blocks for each in quantizers) or min(widths, default=8) > 8
    target = target_of(model.graph)
    check_format(target, options.format, without_bytes)
    if options.release is None:
        return
    if target.runtime in ("openvino", "tensorrt"):
        raise QuantizeError(f"--min-runtime is a release of onnxruntime; leave it out for {target.name}")
    plain = float_model(model, original=False)
    detach_bodies(plain)
    infer_shapes(plain)
    use_lowest_versions(plain, LOWEST_OPSET)
    require_release(plain, options.release)


def require_quantizers(model: ir.Model) -> None:
    if any(quantizers_in(model.graph)):
        return
    for node in model.graph:
        if node.op_type.startswith("QLinear") or node.op_type in _INTEGER_LAYERS:
            raise QuantizeError(
                f"the model's layers are integer operators such as {node.op_type}, which cannot be simulated; "
                "pass its QDQ form or the float model"
            )
    raise QuantizeError(
        "the model has no quantizers; pass the result of `onnx-qat prepare` or create_training_graph, "
        "for a model with at least one layer to quantize"
    )
