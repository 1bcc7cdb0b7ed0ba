import numpy as np
import onnx
import pytest

from rewrites.builder import Builder
from rewrites.errors import QuantizeError
from rewrites.layers import weights_of
from rewrites.loading import load_model
from rewrites.passes.fold_batch_norm import fold_batch_norms
from rewrites.passes.normalize import flatten, simplify
from tests.support import as_proto, count_ops, initializers, normal, parse, run_plain

HALF_PIXEL = 'coordinate_transformation_mode = "tf_half_pixel_for_nn"'


def normalized(source):
    model = flatten(load_model(source), lowest_opset=13)
    simplify(model)
    fold_batch_norms(Builder(model.graph))
    return model


def check(source, x, wanted_ops, atol=1e-4):
    """The result has these operators, computes the same, and does not change again."""
    model = normalized(source)
    onnx.checker.check_model(as_proto(model), full_check=True)
    assert sorted(count_ops(model).elements()) == sorted(wanted_ops.split())
    for got, wanted in zip(
        *(run_plain(each, {"x": x}, optimize=False) for each in (model, source)), strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=atol, strict=True)
    assert count_ops(normalized(model)) == count_ops(model)
    return model


STATISTICS = {
    name: 0.5 + normal(seed, 4) ** 2 for seed, name in enumerate(("gamma", "beta", "mean", "variance"))
}
NORM = "BatchNormalization <epsilon = 0.3> (a, gamma, beta, mean, variance)"


@pytest.mark.parametrize(
    ("layer", "weight", "x", "result"),
    [
        ("Conv (x, w)", (4, 4, 1, 1), (2, 4, 3, 3), "Conv"),
        ("Conv <group = 2> (x, w, beta)", (4, 2, 1), (2, 4, 3), "Conv"),
        ("ConvTranspose <group = 2> (x, w, beta)", (4, 2, 1, 1), (2, 4, 3, 3), "ConvTranspose"),
        ("Gemm <alpha = 2.0, beta = 3.0> (x, w, beta)", (4, 4), (2, 4), "Gemm"),
        ("Gemm <transB = 1> (x, w)", (4, 4), (2, 4), "Gemm"),
        ("MatMul (x, w)", (4, 4), (2, 4), "Gemm"),
        ("MatMul (x, w)", (4, 4), (2, 4, 4), "MatMul BatchNormalization"),
    ],
)
def test_batch_norm_folds_into_the_layer_before_it(layer, weight, x, result):
    source = parse(
        f"g (float{list(x)} x) => (float{list(x)} y) {{ a = {layer} y = {NORM} }}",
        w=normal(9, *weight),
        **STATISTICS,
    )
    check(source, normal(8, *x), result)


def test_batch_norm_stays_where_another_node_reads_the_layer():
    text = f"g (float[2, 4] x) => (float[2, 4] y) {{ a = Gemm (x, w) b = {NORM} y = Add (a, b) }}"
    check(parse(text, w=normal(9, 4, 4), **STATISTICS), normal(8, 2, 4), "Gemm BatchNormalization Add")


@pytest.mark.parametrize(
    ("shape", "result"), [((4, 1, 1), "Conv"), ((1, 4, 1, 1), "Conv"), ((4,), "Conv Add")]
)
def test_an_add_becomes_a_bias_only_along_the_channels(shape, result):
    text = "g (float[1, 4, 4, 4] x) => (float[1, 4, 4, 4] y) { a = Conv (x, w) y = Add (b, a) }"
    check(parse(text, w=normal(0, 4, 4, 1, 1), b=normal(1, *shape)), normal(2, 1, 4, 4, 4), result)


def test_a_weight_is_found_behind_cast_identity_transpose_and_reshape():
    source = parse(
        """g (float[2, 4] x) => (float[2, 3] y) {
            a = Cast <to = 1> (half) b = Identity (a) shape = Constant <value_ints = [3, 4]> ()
            c = Reshape (b, shape) w = Transpose (c) d = Dropout (x) y = MatMul (d, w)
        }""",
        half=normal(0, 12).astype(np.float16),
    )
    (layer,) = check(source, normal(1, 2, 4), "MatMul").graph
    assert [weight.axis for weight in weights_of(layer)] == [1]


def test_a_tied_weight_stays_one_tensor():
    text = "g (float[2, 4] x) => (float[2, 4] y) { a = MatMul (x, w) t = Transpose (w) y = MatMul (a, t) }"
    model = check(parse(text, w=normal(0, 4, 3)), normal(1, 2, 4), "MatMul Transpose MatMul")
    assert [(w.value.name, w.axis) for node in model.graph for w in weights_of(node)] == [("w", 1), ("w", 0)]


def test_a_constant_that_would_grow_is_not_folded():
    text = "g (float[1] x) => (float[1000, 1000] y) { big = ConstantOfShape (shape) y = Add (x, big) }"
    check(parse(text, shape=[1000, 1000]), normal(0, 1), "ConstantOfShape Add")


@pytest.mark.parametrize("dtype", ["float16", "double"])
def test_other_float_types_are_cast_at_the_interface(dtype):
    numpy_type = {"float16": np.float16, "double": np.float64}[dtype]
    source = parse(f"g ({dtype}[2, 4] x) => ({dtype}[2, 3] y) {{ y = MatMul (x, w) }}")
    source.graph.initializer.append(onnx.numpy_helper.from_array(normal(0, 4, 3).astype(numpy_type), "w"))
    model = check(source, normal(1, 2, 4).astype(numpy_type), "Cast MatMul Cast", atol=1e-2)
    assert initializers(model)["w"].dtype == np.float32


@pytest.mark.parametrize("opset", [7, 8, 9, 10])
def test_old_opsets_keep_their_meaning(opset):
    source = parse(
        f"""g (float[2, 4, 4, 4] x) => (float[2, 4, 2, 6] y) {{
            a = Conv (x, w) b = {NORM} c = Clip <min = 0.0, max = 2.0> (b)
            d = Pad <pads = [0, 0, 0, 1, 0, 0, 0, 1]> (c)
            e = MaxPool <kernel_shape = [2, 1], strides = [2, 1]> (d) y = Softmax <axis = 2> (e)
        }}""",
        opset,
        w=normal(0, 4, 4, 1, 1),
        **STATISTICS,
    )
    x = normal(1, 2, 4, 4, 4)
    model = normalized(source)
    assert (model.opset_imports[""], count_ops(model)["BatchNormalization"]) == (13, 0)
    np.testing.assert_allclose(run_plain(model, {"x": x})[0], run_plain(source, {"x": x})[0], atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, 'Upsample <mode = "{}", scales = [1.0, 1.0, 2.0, 3.0]> (x)'),
        (9, 'Upsample <mode = "{}"> (x, scales)'),
        (10, 'Resize <mode = "{}"> (x, scales)'),
        (11, 'Resize <mode = "{}", coordinate_transformation_mode = "asymmetric"> (x, roi, scales)'),
    ],
)
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_resizing_keeps_its_coordinates(opset, node, mode):
    text = f"g (float[1, 1, 3, 3] x) => (float[1, 1, 6, 9] y) {{ y = {node.format(mode)} }}"
    check(parse(text, opset, scales=[1.0, 1.0, 2.0, 3.0], roi=np.zeros(0)), normal(0, 1, 1, 3, 3), "Resize")


@pytest.mark.parametrize("scales", [[0.75, 0.4], [0.6, 1.5], [1.3, 2.5]])
@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (10, "Resize (x, scales)"),
        (10, 'Resize <mode = "linear"> (x, scales)'),
        (11, f"Resize <{HALF_PIXEL}> (x, roi, scales)"),
        (12, f'Resize <{HALF_PIXEL}, nearest_mode = "floor"> (x, roi, scales)'),
    ],
)
def test_old_resizing_picks_the_same_pixels(opset, node, scales, is_fed):
    feeds, scales = {"x": normal(0, 1, 2, 11, 9)}, np.float32([1, 1, *scales])
    text = f"g (float[1, 2, H, W] x{', float[4] scales' * is_fed}) => (float[1, 2, A, B] y) {{ y = {node} }}"
    source = parse(text, opset, roi=np.zeros(0), **({} if is_fed else {"scales": scales}))
    feeds |= {"scales": scales} if is_fed else {}
    model = normalized(source)
    onnx.checker.check_model(as_proto(model), full_check=True)
    np.testing.assert_allclose(
        run_plain(model, feeds)[0], run_plain(source, feeds)[0], atol=1e-5, strict=True
    )


def test_a_resize_that_later_opsets_cannot_express_is_refused():
    node = f'["up"] y = Resize <{HALF_PIXEL}, mode = "linear"> (x, roi, scales)'
    source = parse(
        f"g (float[1, 4] x) => (float[1, 8] y) {{ {node} }}", 11, roi=np.zeros(0), scales=[1.0, 2.0]
    )
    with pytest.raises(QuantizeError, match="'up' has a form of tf_half_pixel_for_nn"):
        normalized(source)


@pytest.mark.parametrize("op_type", ["Hardmax", "Softmax", "LogSoftmax"])
@pytest.mark.parametrize(("axis", "tail"), [(1, (3, 2)), (-2, (3, 2)), (2, (3, 2)), (1, (3, 1))])
def test_an_old_softmax_takes_all_later_axes_as_one(op_type, axis, tail):
    shape = f"float[N, {tail[0]}, {tail[1]}]"
    source = parse(f"g ({shape} x) => ({shape} y) {{ y = {op_type} <axis = {axis}> (x) }}", 11)
    feeds = {"x": normal(0, 2, *tail)}
    np.testing.assert_allclose(
        run_plain(normalized(source), feeds)[0], run_plain(source, feeds)[0], atol=1e-6
    )


@pytest.mark.parametrize(("kernel", "pad", "opset"), [(2, 1, 22), (1, 0, 22), (3, 1, 17), (2, 0, 17)])
@pytest.mark.parametrize("size", [6, 7])
def test_a_pool_gets_the_shape_that_the_runtime_gives(kernel, pad, opset, size):
    pool = f"MaxPool <ceil_mode = 1, kernel_shape = [{kernel}], strides = [2], pads = [{pad}, {pad}]>"
    source = parse(f"g (float[1, 1, {size}] x) => (float y) {{ p = {pool} (x) y = Neg (p) }}")
    source.graph.output[0].type.tensor_type.ClearField("shape")
    model, (wanted,) = normalized(source), run_plain(source, {"x": normal(0, 1, 1, size)})
    assert (model.opset_imports[""], model.graph.outputs[0].shape) == (opset, wanted.shape)


def test_sizes_from_the_old_inference_of_a_pool_do_not_survive():
    text = """g (float[N, 1, 5] x) => (float[N, 1, 4] y) {
        p = MaxPool <ceil_mode = 1, kernel_shape = [2], strides = [2], pads = [1, 1]> (x)
        n = Neg (p) y = Softmax <axis = 2> (n)
    }"""
    source = parse(text, 11)
    assert run_plain(source, {"x": normal(0, 2, 1, 5)})[0].shape == (2, 1, 3)
    assert {str(node.outputs[0].shape) for node in normalized(source).graph} == {"[N,1,3]"}


@pytest.mark.parametrize(
    ("listed", "kept"), [(["gain"], ["gain"]), (["gain", "w"], ["gain"]), (["gain", "w", "shape"], [])]
)
def test_an_input_with_a_default_stays_unless_every_initializer_is_listed(listed, kept):
    declared = {"gain": "float gain", "w": "float[4, 3] w", "shape": "int64[1] shape"}
    text = f"""g (float[2, 4] x, {", ".join(map(declared.get, listed))}) => (float[6] y) {{
        a = MatMul (x, w) b = Mul (a, gain) y = Reshape (b, shape)
    }}"""
    source = parse(text, w=normal(0, 4, 3), gain=2.0, shape=[6])
    model = check(source, normal(1, 2, 4), "MatMul Mul Reshape")
    assert [value.name for value in model.graph.inputs] == ["x", *kept]


def test_an_earlier_tools_clamp_outlives_its_rounding():
    text = (
        "g (float[8] x) => (float[8] y) { q = QuantizeLinear (x, s, zero) y = DequantizeLinear (q, s, zero) }"
    )
    check(parse(text, s=0.004, zero=np.uint8(0)), normal(0, 8), "Clip", atol=0.0021)
