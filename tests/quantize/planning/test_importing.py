"""Models that were quantized elsewhere keep their scales and zero points."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantType

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.graph.quantizer import quantizers_in
from quantize.graph.record import Record
from quantize.operators.grid import NUMPY
from quantize.planning.importing.stored_parameters import StoredParameters
from tests.quantize.diagnosis.networks import hard_swish_net, pictures, wide_net
from tests.quantize.targets.models import MODELS
from tests.saturation import saturating_kernels
from tests.support import (
    as_proto,
    count_kernels,
    images,
    initializers,
    nodes_of,
    normal,
    parse,
    plain_session,
    run_plain,
    small_cnn,
    sqnr_db,
)
from tests.training_support import divergence_of


def by_onnxruntime(folder, model, data, **options):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([data])

        def get_next(self):
            return next(self.batches, None)

    onnx.save(model, folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "quantized.onnx", Reader(), **options)
    return onnx.load(folder / "quantized.onnx")


def stored_bytes(model):
    return sum(value.const_value.nbytes for value in model.graph.initializers.values())


def assert_round_trip(model, data, fused_alike=True, **options):
    graph = quantize.create_training_graph(model, **options)
    assert not [why for why in Record.of(graph.graph).left_float.values() if "simulated" in why]
    exported = quantize.export(quantize.calibrate(graph, data))
    onnx.checker.check_model(as_proto(exported), full_check=True)
    (wanted,) = run_plain(model, data, optimize=False)
    np.testing.assert_array_equal(run_plain(exported, data, optimize=False)[0], wanted)
    assert sqnr_db(wanted, next(iter(quantize.Session(graph).run(data).values()))) > 35
    if fused_alike:
        (fused,) = plain_session(model, never_saturates=True).run(None, data)
        np.testing.assert_array_equal(run_plain(exported, data)[0], fused)
    if options.get("target", "ort-cpu") == "ort-cpu":
        assert not saturating_kernels(exported)
    return exported


@pytest.mark.covering
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "reduce_range": True, "activation_type": QuantType.QUInt8},
        {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
        {
            "extra_options": {
                "ActivationSymmetric": True,
                "AddQDQPairToWeight": True,
                "DedicatedQDQPair": True,
            }
        },
        {"activation_type": QuantType.QUInt16, "extra_options": {"UseQDQContribOps": True}},
        {"per_channel": True, "op_types_to_quantize": ["MatMul", "Gemm"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["cnn", "encoder"])
def test_a_file_of_onnxruntimes_quantizer(tmp_path, name, options):
    make, draw = MODELS[name]
    # Weights that were floats are integers now, which lets onnxruntime fuse more.
    fused_alike = "AddQDQPairToWeight" not in options.get("extra_options", {})
    assert_round_trip(by_onnxruntime(tmp_path, make(), draw(16), **options), draw(16, seed=1), fused_alike)


@pytest.mark.covering
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_bits": 4, "activation_bits": 5},
        {"block_size": 16, "weight_bits": 4},
        {"target": "tensorrt", "float8": True},
        {"target": "qnn", "activation_bits": 16},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["branching", "encoder"])
def test_a_file_of_ours(name, options):
    make, draw = MODELS[name]
    graph = quantize.calibrate(
        quantize.create_training_graph(make(), **options), draw(8), calibrator="minmax"
    )
    ours = quantize.export(graph)
    again = assert_round_trip(ours, draw(16, seed=1), target=options.get("target", "ort-cpu"))
    assert count_kernels(again) == count_kernels(ours)
    assert stored_bytes(again) <= 1.02 * stored_bytes(ours)


@pytest.mark.parametrize(
    ("make", "options", "op_types"),
    [
        (hard_swish_net, {"data": pictures(64), "activation_bits": 8}, {"Mul", "Add"}),
        (hard_swish_net, {}, {"Cast"}),
        (hard_swish_net, {"weight_bits": 4}, {"Cast"}),
        (wide_net, {}, {"Cast", "ReduceMax"}),
    ],
    ids=["rescaled", "in float", "4 bits in float", "dynamic"],
)
def test_the_forms_that_calibration_chooses(make, options, op_types):
    ours = quantize.quantize_model(make(), threads=1, **options)
    assert op_types <= {node.op_type for node in ours.graph}
    again = assert_round_trip(ours, pictures(16, seed=1))
    assert count_kernels(again) == count_kernels(ours)
    assert "MatMulNBits" not in count_kernels(ours)
    assert stored_bytes(again) <= 1.02 * stored_bytes(ours)


def test_an_export_in_float_with_integer_weights_is_not_quantized_again():
    ours, data = quantize.quantize_model(hard_swish_net()), pictures(16)
    again = quantize.quantize_model(ours, data)
    np.testing.assert_array_equal(
        run_plain(again, data, optimize=False), run_plain(ours, data, optimize=False)
    )
    assert stored_bytes(again) <= 1.02 * stored_bytes(ours)
    with pytest.raises(QuantizeError, match="quantized already"):
        quantize.quantize_model(ours)


def test_the_form_that_pytorch_writes():
    """Parameters in Constant nodes and vectors of one, idle Casts, and a pool on the integers."""
    model = parse(
        """g (float[N, 3, 8, 8] image) => (float[N, 4, 4, 4] y) {
            s = Constant <value = float {0.05}> ()
            z = Constant <value = uint8 {120}> ()
            q = QuantizeLinear (image, s, z)
            c = Cast <to = 2> (q)
            x = DequantizeLinear (c, s, z)
            w = DequantizeLinear (levels, one_scale, one_zero)
            one = Constant <value = int64[1] {1}> ()
            zeros = ConstantOfShape <value = int32[1] {0}> (one)
            b = DequantizeLinear (bias, bias_scale, zeros)
            a = Conv (x, w, b)
            r = Relu (a)
            k = QuantizeLinear (r, s, z)
            p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (k)
            y = DequantizeLinear (p, s, z)
        }""",
        13,
        levels=np.random.default_rng(0).integers(-128, 128, (4, 3, 1, 1), np.int8),
        one_scale=[0.004],
        one_zero=np.int8([0]),
        bias=np.int32([700, -90, 3, 0]),
        bias_scale=[0.0002],
    )
    assert_round_trip(model, images(16))


def test_the_form_that_tf2onnx_writes():
    """Float weights behind a pair and then a Transpose, a float bias, and unsigned types throughout."""
    model = parse(
        """g (float[N, 3, 8, 8] image) => (float[N, 4, 8, 8] y) {
            i = QuantizeLinear (image, s, z)
            x = DequantizeLinear (i, s, z)
            q = QuantizeLinear <axis = 3> (kernel, scales, zeros)
            d = DequantizeLinear <axis = 3> (q, scales, zeros)
            w = Transpose <perm = [3, 2, 0, 1]> (d)
            a = Conv (x, w, bias)
            o = QuantizeLinear (a, s, z)
            y = DequantizeLinear (o, s, z)
        }""",
        13,
        s=0.06,
        z=np.uint8(131),
        kernel=normal(0, 1, 1, 3, 4, scale=0.4),
        scales=[0.01, 0.004, 0.007, 0.02],
        zeros=np.uint8([128, 100, 90, 200]),
        bias=normal(1, 4),
    )
    assert_round_trip(model, images(16), fused_alike=False)
    assert len(quantize.collections(quantize.create_training_graph(model))["trainable_variables"]) == 2


@pytest.mark.parametrize("dtype", ["INT8", "UINT8", "UINT16", "INT4"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_every_scale_comes_back_to_the_last_bit(dtype, symmetric):
    rng, dtype = np.random.default_rng(0), ir.DataType[dtype]
    scale = np.exp(rng.uniform(-20, 5, 5000)).astype(np.float32)
    zero_point = rng.integers(dtype.min, dtype.max + 1, 5000).astype(np.float32) * (not symmetric)
    stored = StoredParameters(dtype, scale, zero_point, 0, None)
    grid = stored.grid(stored.levels)
    low, high, imported = stored.range_on(grid)
    again = imported.exact(grid.scale(NUMPY, low, high))
    np.testing.assert_array_equal(again, scale)
    np.testing.assert_array_equal(grid.zero_point(NUMPY, low, again) + imported.offset, zero_point)
    assert len(imported.scales) < 500


def test_unequal_scales_on_one_pair_stay_as_they_are():
    model = parse(
        """g (float[N, 4] x) => (float[N, 4] y) {
            q = QuantizeLinear (x, s, z)
            [odd] d = DequantizeLinear (q, other, z)
            w = DequantizeLinear (levels, s)
            y = MatMul (d, w)
        }""",
        s=0.02,
        other=0.03,
        z=np.uint8(128),
        levels=np.arange(16, dtype=np.int8).reshape(4, 4),
    )
    graph, data = quantize.create_training_graph(model), {"x": normal(0, 8, 4)}
    assert list(Record.of(graph.graph).left_float) == ["odd"]
    np.testing.assert_array_equal(
        run_plain(quantize.export(graph), data, False), run_plain(model, data, False)
    )


def scales_in(model):
    return sorted(
        {
            x.const_value.numpy().tobytes()
            for node in nodes_of(quantize.load(model), "DequantizeLinear")
            for x in node.inputs[1:2]
        }
    )


@pytest.mark.parametrize("source", ["teacher", "labels"])
def test_fine_tuning_moves_the_weights_and_keeps_the_scales(tmp_path, source):
    data, unseen = images(640), images(512, seed=1)
    graph = quantize.create_training_graph(small_cnn(), weight_bits=3, activation_bits=5)
    coarse = quantize.export(quantize.calibrate(graph, data, calibrator="minmax"))
    (wanted,) = run_plain(small_cnn(), unseen)
    if source == "teacher":
        tuned = quantize.quantize_model(coarse, data, steps=100, teacher=small_cnn())
        before, after = (divergence_of(small_cnn(), each, unseen) for each in (coarse, tuned))
        assert after < before / 3
    else:
        labels = run_plain(small_cnn(), data)[0].argmax(1)
        tuned = quantize.quantize_model(coarse, data | {"labels": labels}, steps=100)
        before, after = (
            np.mean(run_plain(each, unseen)[0].argmax(1) == wanted.argmax(1)) for each in (coarse, tuned)
        )
        assert after > before + 0.01
    assert scales_in(tuned) == scales_in(coarse)


def test_other_widths_give_new_scales(tmp_path, caplog):
    model = by_onnxruntime(tmp_path, small_cnn(), images(16))
    exported = quantize.quantize_model(model, images(16), weight_bits=4)
    assert "own scales are not kept, as 4 bits were asked for" in caplog.text
    assert {array.dtype.name for array in initializers(exported).values() if array.ndim > 1} == {"int4"}
    with pytest.raises(QuantizeError, match="keeps the scales that it came with"):
        quantize.quantize_model(model, images(16), reconstruct=True)


def test_quantizing_a_partly_quantized_model_keeps_its_scales_and_adds_the_rest(tmp_path, caplog):
    data = images(32)
    model = by_onnxruntime(tmp_path, small_cnn(), data, op_types_to_quantize=["Gemm"], reduce_range=True)
    whole = quantize.quantize_model(model, data)
    assert "its float layers" in caplog.text
    assert set(scales_in(model)) < set(scales_in(whole))
    assert not [x for x in initializers(whole).values() if x.dtype.kind == "f" and x.ndim > 1]
    assert sqnr_db(run_plain(model, data)[0], run_plain(whole, data)[0]) > 20
    tuned = quantize.quantize_model(model, data, steps=1, teacher=small_cnn())
    assert scales_in(tuned) == scales_in(model)


def test_integer_operators_are_refused_by_name():
    model = quantize.quantize_model(small_cnn(), images(16), format="qoperator")
    with pytest.raises(QuantizeError, match=r"such as QLinearConv.*QDQ form"):
        quantize.quantize_model(model, images(16))


INT8, UINT8, UINT16 = (getattr(quantization.QuantType, name) for name in ("QInt8", "QUInt8", "QUInt16"))
SYMMETRIC = {"ActivationSymmetric": True}


@pytest.mark.parametrize(
    ("target", "options", "kept"),
    [
        ("tensorrt", {"extra_options": SYMMETRIC}, True),
        ("tensorrt", {"extra_options": SYMMETRIC | {"WeightSymmetric": False}}, False),
        ("qnn", {"activation_type": UINT8, "weight_type": UINT8}, True),
        ("qnn", {"activation_type": UINT8, "per_channel": True}, True),
        ("qnn", {"activation_type": UINT16, "weight_type": UINT16, "nodes_to_exclude": ["tanh"]}, False),
        ("qnn", {"activation_type": UINT16, "weight_type": INT8}, False),
    ],
    ids=[
        "symmetric",
        "zero points",
        "per tensor",
        "per channel",
        "16-bit weights",
        "a free range after Tanh",
    ],
)
def test_scales_and_zero_points_are_kept_only_if_the_target_runs_them(
    tmp_path, caplog, target, options, kept
):
    weights = {"w": normal(0, 8, 8) + 0.5, "v": normal(1, 8, 8), "b": normal(2, 8)}
    text = "g (float[4, 8] x) => (float[4, 8] y) { a = Gemm (x, w, b) [tanh] t = Tanh (a) y = Gemm (t, v) }"
    data = {"x": normal(3, 4, 8, scale=0.3)}
    model = by_onnxruntime(tmp_path, parse(text, 21, **weights), data, **options)
    exported = quantize.quantize_model(model, data, target=target)
    assert (f"{target} cannot run them" in caplog.text) != kept
    if kept:
        np.testing.assert_array_equal(
            *(run_plain(each, data, optimize=False)[0] for each in (model, exported))
        )
    if target == "tensorrt":
        arrays = initializers(exported)
        assert not any(
            x.dtype == np.int32 or ("zero_point" in name and x.any()) for name, x in arrays.items()
        )


def test_the_summary_does_not_call_a_quantized_input_float(tmp_path, capsys):
    by_onnxruntime(tmp_path, small_cnn(), images(16))
    np.savez(tmp_path / "data.npz", **images(16))
    files = [tmp_path / "quantized.onnx", "--data", tmp_path / "data.npz", "-o", tmp_path / "again.onnx"]
    assert main(["quantize", *map(str, files)]) == 0
    out = capsys.readouterr().out
    assert ("with the input" in out, "with float" in out) == (True, False)


def clipped(dtype, first, last, zero, by_channel):
    """Quantize, Clip, Dequantize on the input and on a float weight, some of whose values lie beyond the Clip."""
    shape = (8,) if by_channel else ()
    return parse(
        """g (float[N, 8] x) => (float[N, 8] y) {
            xq = QuantizeLinear (x, s, z)
            xc = Clip (xq, first, last)
            xd = DequantizeLinear (xc, s, z)
            wq = QuantizeLinear <axis = 0> (w, s, z)
            wc = Clip (wq, first, last)
            wd = DequantizeLinear <axis = 0> (wc, s, z)
            y = Gemm <transB = 1> (xd, wd, b)
        }""",
        13,
        s=np.random.default_rng(0).uniform(0.1, 0.3, shape),
        z=np.full(shape, zero, dtype),
        first=dtype(first),
        last=dtype(last),
        w=normal(1, 8, 8),
        b=normal(2, 8),
    )


@pytest.mark.covering
@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize(
    "levels",
    [
        (np.int8, -7, 7, 0),
        (np.int8, -8, 7, 0),
        (np.int8, -8, 7, -2),
        (np.int8, 0, 15, 0),
        (np.uint8, 0, 15, 6),
        (np.uint8, 0, 14, 7),
    ],
    ids=str,
)
def test_a_clip_between_the_pair_narrows_the_grid(levels, by_channel):
    model, data = clipped(*levels, by_channel), {"x": normal(3, 32, 8)}
    assert_round_trip(model, data, fused_alike=False)
    graph = quantize.create_training_graph(model)
    (weight,) = (each for each in quantizers_in(graph.graph) if each.is_weight)
    assert tuple(np.add(weight.grid.levels, weight.imported.offset)) == levels[1:3]
    assert weight.x.name in quantize.collections(graph)["trainable_variables"]
    assert not [
        x for x in initializers(quantize.export(graph)).values() if x.dtype.kind == "f" and x.ndim > 1
    ]


@pytest.mark.parametrize("ends", [(-3, 5), (-1, 1)], ids=["of no grid", "too narrow for the target"])
def test_other_clips_keep_their_results(ends):
    assert_round_trip(
        clipped(np.int8, *ends, 0, by_channel=False), {"x": normal(3, 32, 8)}, fused_alike=False
    )
