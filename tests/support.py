"""Ways to build and run small models that the tests share."""

import collections
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from rewrites.builder import Builder


def parse(graph, opset=17, **weights):
    """A ModelProto from a graph in ONNX's text form. Python floats and float64 weights become float32."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>\n'
    model = onnx.parser.parse_model(header + graph)
    used = {"", *(node.domain for node in model.graph.node)}
    imports = [entry for entry in model.opset_import if entry.domain in used]
    del model.opset_import[:]
    model.opset_import.extend(imports)
    for name, weight in weights.items():
        array = np.asarray(weight)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def identity_model(shape, opset=17):
    """y = x. Sizes may be names."""
    x = ir.val("x", ir.DataType.FLOAT, list(shape))
    node = ir.node("Identity", [x], outputs=[ir.val("y", ir.DataType.FLOAT, list(shape))])
    graph = ir.Graph([x], node.outputs, nodes=[node], opset_imports={"": opset}, name="identity")
    return ir.Model(graph, ir_version=10)


def as_proto(model):
    if isinstance(model, ir.Model):
        return ir.to_proto(model)
    return model if isinstance(model, onnx.ModelProto) else onnx.load(model)


def _with_unshared_weights(model):
    """Under `x64quantprecision` on AVX2, onnxruntime fails to load a weight that two layers read."""
    model = ir.from_proto(as_proto(model))
    op = Builder(model.graph, "unshared")
    for node in list(model.graph):
        if node.op_type == "DequantizeLinear" and all(x.is_initializer() for x in node.inputs):
            for reader, index in node.outputs[0].uses()[1:]:
                copies = [op.initializer("copy", x.const_value.numpy()) for x in node.inputs]
                attributes = {name: each.value for name, each in node.attributes.items()}
                reader.replace_input_with(index, op.DequantizeLinear(*copies, **attributes))
    model.graph.sort()
    return model


def plain_session(model, optimize=True, save_to=None, never_saturates=False):
    """onnxruntime as anyone has it, without our library."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if never_saturates:
        options.add_session_config_entry("session.x64quantprecision", "1")
        model = _with_unshared_weights(model)
    if save_to:
        options.optimized_model_filepath = str(save_to)
    return ort.InferenceSession(as_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])


def run_plain(model, feeds, optimize=True):
    return plain_session(model, optimize).run(None, feeds)


def count_ops(model):
    return collections.Counter(node.op_type for node in as_proto(model).graph.node)


def optimized(model):
    """The graph that a default session really runs."""
    with tempfile.TemporaryDirectory() as folder:
        plain_session(model, save_to=Path(folder) / "optimized.onnx")
        return onnx.load(Path(folder) / "optimized.onnx")


def count_kernels(model):
    return count_ops(optimized(model))


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def sqnr_db(wanted, got):
    wanted, got = np.asarray(wanted, np.float64), np.asarray(got, np.float64)
    return 10 * np.log10(np.sum(wanted**2) / max(np.sum((wanted - got) ** 2), 1e-300))


def assert_same_bits(got, wanted):
    """Equal in type, shape and every bit, except that all NaNs count as one."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if got.dtype.kind in "iub":
        np.testing.assert_array_equal(got, wanted)
        return
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got) & (got == 0), np.signbit(wanted) & (wanted == 0))


def small_cnn(opset=17):
    """Conv, BatchNormalization, Relu, MaxPool, a depthwise residual block and a classifier of 5 classes."""
    statistics = {"gamma": 1 + normal(1, 8, scale=0.2), "beta": normal(2, 8, scale=0.2)}
    statistics |= {"mean": normal(3, 8, scale=0.2), "variance": 1 + normal(4, 8) ** 2}
    return parse(
        """cnn (float[N, 3, 8, 8] image) => (float[N, 5] logits) {
            ["stem/conv"] a = Conv <pads = [1, 1, 1, 1]> (image, stem)
            ["stem/norm"] b = BatchNormalization (a, gamma, beta, mean, variance)
            ["stem/relu"] c = Relu (b)
            ["stem/pool"] pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
            ["block/depthwise"] d = Conv <pads = [1, 1, 1, 1], group = 8> (pooled, depthwise, depthwise_bias)
            ["block/clip"] e = Clip (d, zero, six)
            ["block/pointwise"] f = Conv (e, pointwise, pointwise_bias)
            ["block/add"] g = Add (f, pooled)
            ["head/pool"] h = GlobalAveragePool (g)
            ["head/flatten"] features = Flatten (h)
            ["head/gemm"] logits = Gemm <transB = 1> (features, classifier, classifier_bias)
        }""",
        opset,
        stem=normal(5, 8, 3, 3, 3, scale=0.3),
        depthwise=normal(6, 8, 1, 3, 3, scale=0.5),
        depthwise_bias=normal(7, 8, scale=0.2),
        pointwise=normal(8, 8, 8, 1, 1, scale=0.4),
        pointwise_bias=normal(9, 8, scale=0.2),
        classifier=normal(10, 5, 8),
        classifier_bias=normal(11, 5),
        zero=0.0,
        six=6.0,
        **statistics,
    )


def images(count, seed=0):
    """Inputs of `small_cnn` whose colours differ enough for its classes to vary."""
    return {"image": normal(seed, count, 3, 8, 8) + normal(seed + 1000, count, 3, 1, 1, scale=2)}


def initializers(model):
    return {t.name: onnx.numpy_helper.to_array(t) for t in as_proto(model).graph.initializer}


def nodes_of(model, *op_types):
    return [node for node in model.graph if node.op_type in op_types]


def with_outputs(model, *names):
    """A ModelProto that also returns these tensors."""
    proto = onnx.ModelProto.FromString(as_proto(model).SerializeToString())
    present = {output.name for output in proto.graph.output}
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    return proto
