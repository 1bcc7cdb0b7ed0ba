"""The table of nodes whose gradients are checked. A new rule needs one line here."""

from typing import Any

import numpy as np

from tests.rewrites.autodiff.harness import Case, Floats, positive, small

MASK = np.array([[True, False, True], [False, False, True]])
IMAGE = (2, 2, 5, 4)
COMBINING = ["add", "mul", "min", "max"]
REDUCTIONS = ["Sum", "Mean", "Max", "Min", "Prod", "SumSquare", "L1", "L2", "LogSumExp"]

ARITHMETIC = [
    Case("Add", (2, 3), (2, 3)),
    Case("Add", (2, 1, 3), (4, 1)),
    Case("Add", (), (1, 2)),
    Case("Add", (0, 3), (1, 3)),
    Case("Sub", (3,), (2, 1)),
    Case("Mul", (2, 1, 3), (4, 1)),
    Case("Div", (2, 3), positive(2, 1)),
    Case("Div", (3,), Floats((2, 3), -2, -0.5)),
    Case("Div", (2, 3), 4.0),
    Case("Mod", Floats((3,), 2.2, 2.8), Floats((2, 1), 0.8, 1.0), fmod=1),
    Case("Sum", (2, 3), (3,), (2, 1)),
    Case("Mean", (2, 3), (3,), (2, 1)),
    Case("Min", (2, 3), (3,), (2, 1)),
    Case("Max", (2, 3), 0.0),
    Case("Max", (2, 3)),
    Case("Pow", positive(2, 3), (3,)),
    Case("Pow", (2, 3), 2.0),
    Case("Pow", (2, 3), 3),
    Case("Pow", (2, 3), [0.0, 1.0, 2.0]),
    Case("Pow", positive(2, 3), -0.5),
    Case("Where", MASK, (2, 3), ()),
    Case("Where", MASK[0], (2, 1), (3,)),
    Case("Clip", (3, 4), Floats((), -1, -0.9), Floats((), 1, 1.1)),
    Case("Clip", (3, 4), None, Floats((), 1, 1.1)),
    Case("Clip", (3, 4), Floats((), -1, -0.9)),
    Case("Clip", (3, 4), Floats((), 1, 1.1), Floats((), -1, -0.9)),
    Case("Cast", (2, 3), to=11),
    Case("CastLike", (2, 3), (1,)),
    *(
        Case(name, (2, 3))
        for name in ["Neg", "Abs", "Exp", "Floor", "Ceil", "Round", "Sign", "Hardmax", "EyeLike"]
    ),
    *(Case(name, positive(2, 3)) for name in ["Reciprocal", "Sqrt", "Log"]),
]

ACTIVATIONS = [
    *(Case(name, (3, 4)) for name in ["Relu", "Sigmoid", "Tanh", "Softplus", "Softmax", "LogSoftmax"]),
    Case("Softmax", (2, 3, 2), axis=1),
    Case("Softmax", (2, 3, 2), axis=1, opset=11),
    *(Case(name, Floats((3, 4), -4, 4)) for name in ["LeakyRelu", "Elu", "Selu", "HardSigmoid", "HardSwish"]),
    *(Case(name, (3, 4)) for name in ["Celu", "Mish", "Softsign", "ThresholdedRelu", "Shrink"]),
    *(Case(name, (3, 4), alpha=0.4) for name in ["LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid"]),
    Case("Shrink", (3, 4), bias=0.5, lambd=1.0),
    Case("PRelu", (2, 3, 2), (3, 1)),
    Case("Gelu", (3, 4), opset=20),
    Case("Gelu", (3, 4), opset=20, approximate="tanh"),
    Case("Swish", (3, 4), opset=24, alpha=1.5),
    Case("Dropout", (2, 3), outputs=2),
    Case("Dropout", (2, 3), 0.5, False),
    Case("Dropout", (2, 3), 0.0, True),
    *(Case(name, small(2, 3)) for name in ["Sin", "Cos", "Tan", "Sinh", "Cosh", "Erf"]),
    *(Case(name, small(2, 3)) for name in ["Asin", "Acos", "Atan", "Asinh", "Atanh"]),
    Case("Acosh", Floats((2, 3), 1.5, 3)),
    Case("LogSoftmax", (2, 3, 2), axis=0),
]

MATRICES = [
    Case("Gemm", (2, 3), (3, 4)),
    Case("Gemm", (2, 3), (4, 3), (4,), transB=1),
    Case("Gemm", (3, 2), (3, 4), (2, 1), transA=1, alpha=0.5, beta=-2.0),
    Case("Gemm", (3, 2), (4, 3), (), transA=1, transB=1),
    Case("MatMul", (2, 3), (3, 4)),
    Case("MatMul", (2, 2, 3), (3, 4)),
    Case("MatMul", (2, 3), (2, 3, 4)),
    Case("MatMul", (2, 1, 2, 3), (3, 3, 2)),
    Case("MatMul", (3,), (3,)),
    Case("MatMul", (3,), (3, 2)),
    Case("MatMul", (3,), (2, 3, 4)),
    Case("MatMul", (2, 4, 3), (3,)),
    Case("Einsum", (2, 3, 2), (2, 2, 4), equation="bij, bjk -> bik"),
    Case("Einsum", (2, 3), (3, 2), (2,), equation="ij,jk,k->i"),
    Case("Einsum", (2, 3), (3, 4), equation="kj,ji"),
    Case("Einsum", (2, 3), (2,), equation="ij,k->ik"),
    Case("Einsum", (2, 3), (2, 1), equation="ij,ij->i"),
    Case("Einsum", (2, 3, 3), equation="...ii->...i"),
    Case("Einsum", (2, 1, 2, 3), (1, 2, 3, 2), equation="...ij,...jk"),
    Case("Einsum", (2, 2, 3), (3, 2), equation="a...i,ij->j...a"),
]

CONVOLUTIONS = [
    Case("Conv", IMAGE, (3, 2, 3, 2), (3,), needs="sizes"),
    Case("Conv", IMAGE, (3, 2, 1, 1), kernel_shape=[1, 1]),
    Case("Conv", IMAGE, (3, 2, 1, 1), kernel_shape=[1, 1], strides=[2, 2]),
    Case("Conv", IMAGE, (3, 2, 1, 1), kernel_shape=[1, 1], pads=[1, 0, 0, 2]),
    Case("Conv", IMAGE, (3, 2, 3, 3), kernel_shape=[3, 3], pads=[1, 1, 1, 1], strides=[2, 2]),
    Case("Conv", IMAGE, (3, 2, 2, 3), kernel_shape=[2, 3], pads=[0, 2, 1, 1], dilations=[3, 1]),
    Case(
        "Conv", IMAGE, (3, 2, 2, 2), kernel_shape=[2, 2], pads=[1, 0, 0, 2], strides=[3, 2], dilations=[1, 2]
    ),
    Case("Conv", IMAGE, (2, 1, 3, 3), kernel_shape=[3, 3], group=2, pads=[1, 1, 1, 1]),
    Case("Conv", IMAGE, (2, 1, 3, 3), kernel_shape=[3, 3], group=2, pads=[1, 1, 1, 1], strides=[2, 2]),
    Case(
        "Conv",
        IMAGE,
        (2, 1, 2, 2),
        kernel_shape=[2, 2],
        group=2,
        pads=[0, 1, 2, 0],
        strides=[3, 1],
        dilations=[1, 2],
    ),
    Case("Conv", IMAGE, (4, 1, 2, 2), kernel_shape=[2, 2], group=2),
    Case("Conv", (2, 4, 3, 3), (6, 2, 2, 2), kernel_shape=[2, 2], group=2, pads=[1, 0, 0, 1]),
    Case("Conv", (2, 4, 3, 2), (6, 2, 1, 1), kernel_shape=[1, 1], group=2),
    Case("Conv", IMAGE, (3, 2, 2, 3), kernel_shape=[2, 3], auto_pad="SAME_UPPER"),
    Case("Conv", IMAGE, (3, 2, 2, 3), kernel_shape=[2, 3], auto_pad="SAME_UPPER", strides=[2, 2]),
    Case("Conv", IMAGE, (3, 2, 2, 3), kernel_shape=[2, 3], auto_pad="SAME_LOWER", strides=[2, 2]),
    Case("Conv", IMAGE, (3, 2, 2, 3), kernel_shape=[2, 3], auto_pad="VALID", strides=[2, 2]),
    Case("Conv", (2, 2, 8), (3, 2, 3), (3,), kernel_shape=[3], strides=[2], pads=[2, 1]),
    Case("Conv", (2, 3, 7), (3, 1, 3), kernel_shape=[3], group=3, dilations=[2], pads=[4, 0]),
    Case("Conv", (1, 2, 3, 4, 3), (2, 2, 2, 3, 1), kernel_shape=[2, 3, 1], pads=[1, 0, 0, 0, 1, 0]),
    Case("Conv", (2, 2, 3, 4, 2), (2, 1, 2, 2, 2), kernel_shape=[2, 2, 2], group=2, strides=[1, 2, 1]),
    Case("ConvTranspose", (2, 2, 3, 2), (2, 3, 2, 3), (3,), needs="sizes"),
    Case(
        "ConvTranspose",
        (2, 2, 3, 2),
        (2, 3, 3, 3),
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1, 0, 1, 2],
        output_padding=[1, 0],
    ),
    Case("ConvTranspose", (1, 4, 3), (4, 3, 2), (6,), kernel_shape=[2], group=2, strides=[3], dilations=[2]),
    Case(
        "ConvTranspose",
        (1, 2, 3, 2),
        (2, 1, 3, 4),
        kernel_shape=[3, 4],
        group=2,
        strides=[2, 2],
        auto_pad="SAME_UPPER",
    ),
    Case(
        "ConvTranspose",
        (1, 2, 3, 2),
        (2, 1, 3, 4),
        kernel_shape=[3, 4],
        strides=[2, 2],
        auto_pad="SAME_LOWER",
    ),
    Case(
        "ConvTranspose",
        (1, 2, 3, 2),
        (2, 1, 3, 3),
        kernel_shape=[3, 3],
        strides=[2, 2],
        output_shape=[6, 6],
        needs="sizes",
    ),
]

POOLS = [
    Case("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2]),
    Case("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    Case("MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[2, 1], storage_order=1, outputs=2),
    Case("MaxPool", (2, 2, 7), kernel_shape=[2], strides=[2], auto_pad="SAME_LOWER"),
    Case("MaxPool", (1, 2, 3, 3, 3), kernel_shape=[2, 2, 2]),
    Case("AveragePool", IMAGE, kernel_shape=[2, 2], strides=[2, 2]),
    Case("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[1, 1, 2, 0]),
    Case("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[1, 1, 2, 0], count_include_pad=1),
    Case("AveragePool", IMAGE, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1),
    Case(
        "AveragePool",
        IMAGE,
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
        ceil_mode=1,
        count_include_pad=1,
        opset=19,
    ),
    Case("AveragePool", IMAGE, kernel_shape=[2, 2], dilations=[2, 1], pads=[1, 0, 1, 1], opset=19),
    Case("AveragePool", (2, 2, 7), kernel_shape=[4], strides=[2], auto_pad="SAME_UPPER"),
    Case("AveragePool", (1, 2, 3, 3, 3), kernel_shape=[2, 2, 2], auto_pad="SAME_LOWER"),
    Case("LpPool", positive(1, 2, 4, 3), kernel_shape=[2, 2], pads=[1, 0, 0, 1]),
    Case("LpPool", (1, 2, 7), kernel_shape=[3], strides=[2], p=3),
    Case("GlobalAveragePool", IMAGE),
    Case("GlobalMaxPool", IMAGE),
    Case("GlobalLpPool", (2, 2, 5)),
    Case("GlobalLpPool", (2, 2, 5), p=3),
]

REDUCING = [
    *(Case(f"Reduce{name}", (2, 3, 2), [0, -1], keepdims=0) for name in REDUCTIONS),
    *(Case(f"Reduce{name}", (2, 3), [1]) for name in ["Sum", "Mean", "Max", "Prod"]),
    *(Case(f"Reduce{name}", (2, 3), keepdims=0) for name in ["Sum", "Mean", "Min", "L2"]),
    *(Case(f"Reduce{name}", (2, 3), [], keepdims=0, noop_with_empty_axes=1) for name in ["Sum", "Max"]),
    Case("ReduceMean", (2, 3), axes=[1], opset=14),
    Case("ReduceLogSum", positive(2, 3), [1], keepdims=0),
    Case("CumSum", (2, 3), 1),
    Case("CumSum", (3, 2), 0, exclusive=1, reverse=1),
]

NORMALIZATIONS = [
    Case("BatchNormalization", (2, 3, 2, 2), (3,), (3,), (3,), positive(3), epsilon=0.1),
    Case("BatchNormalization", (4, 3), (3,), (3,), (3,), positive(3)),
    Case("BatchNormalization", (2, 3, 4), (3,), (3,), [0.0] * 3, [1.0] * 3, training_mode=1, outputs=3),
    Case("LayerNormalization", (2, 2, 4), (4,), (4,), epsilon=0.1),
    Case("LayerNormalization", (2, 2, 3), (2, 3), axis=1, outputs=3),
    Case("RMSNormalization", (2, 2, 3), (2, 3), axis=-2, opset=23),
    Case("InstanceNormalization", (2, 2, 2, 3), (2,), (2,)),
    Case("GroupNormalization", (2, 4, 3), (4,), (4,), num_groups=2, opset=21),
    Case("MeanVarianceNormalization", (2, 2, 2, 2), axes=[0, 2, 3]),
    Case("LpNormalization", (2, 4)),
    Case("LpNormalization", (4, 2), axis=0, p=1),
    Case("LRN", (2, 4, 2, 1), size=3, alpha=0.5, beta=0.6, bias=1.5),
]

LAYOUT = [
    Case("Identity", (2, 3)),
    Case("Reshape", (2, 3, 2), [0, -1]),
    Case("Reshape", (0, 4), [0, 2, 2]),
    Case("Flatten", (2, 3, 2), axis=2),
    Case("Squeeze", (2, 1, 3), [1]),
    Case("Unsqueeze", (), [0, -1]),
    Case("Transpose", (2, 3, 4), perm=[1, 2, 0]),
    Case("Transpose", (2, 3, 4)),
    Case("Expand", (3, 1), [2, 1, 4]),
    Case("Concat", (2, 1), (2, 3), (2, 0), axis=-1),
    Case("Concat", (2, 3), [[1.0, 2.0, 3.0]], axis=0),
    Case("Split", (2, 5), [2, 3], axis=1, outputs=2, of=[0, 1]),
    Case("Split", (5, 2), num_outputs=3, outputs=3, of=[1]),
    Case("Tile", (2, 3), [3, 2]),
    Case("SpaceToDepth", (1, 2, 4, 2), blocksize=2),
    Case("SpaceToDepth", (1, 2, 4, 2), blocksize=2, mode="CRD", opset=28),
    Case("DepthToSpace", (2, 8, 1, 2), blocksize=2),
    Case("DepthToSpace", (2, 8, 1, 2), blocksize=2, mode="CRD"),
    Case("ReverseSequence", (4, 2), [3, 4]),
    Case("Trilu", (2, 3, 3), 1, upper=0),
]

SLICING = [
    Case("Slice", (4, 5), [1], [3]),
    Case("Slice", (4, 5), [-3, -9], [99, -1], [-1, 0], [1, 1]),
    Case("Slice", (4, 5), np.int32([1]), np.int32([3]), np.int32([1])),
    Case("Slice", (4, 5), [7], [9], [0]),
    Case("Slice", (4, 5), [3, 0], [-9, 5], [0, 1], [-1, 2]),
    Case("Pad", (2, 3), [1, 0, 2, 1]),
    Case("Pad", (3, 3), [-1, 2, 1, -1], ()),
    Case("Pad", (2, 3), [1, 2], (), [-1]),
    *(Case("Pad", (3, 4), [1, 2, 2, 0], mode=mode, opset=19) for mode in ["reflect", "edge", "wrap"]),
    Case("CenterCropPad", (4, 3), [2, 6]),
]

INDEXING = [
    Case("Gather", (4, 3), [[0, 2], [2, -1]]),
    Case("Gather", (2, 3, 2), 1, axis=1),
    Case("Gather", (2, 3), np.int32([2, 2, 0]), axis=-1),
    Case("Gather", (2, 3, 2), [1, 1], axis=-2),
    Case("Gather", (2, 3, 2), [2, 2, 0, 0, 2, 2], axis=1),
    Case("Gather", (3, 2), [0, 0, 0, 0, -1, -1]),
    Case("Gather", (4, 3), []),
    Case("GatherElements", (3, 3), [[0, 0], [-1, 1]], axis=1),
    Case("ScatterElements", (3, 3), [[0, 2], [-1, 1]], (2, 2), axis=1),
    *(Case("ScatterElements", (3, 2), [[0, 2], [0, 1]], (2, 2), reduction=how) for how in COMBINING),
    Case("ScatterND", (3, 2, 2), [[2, 0], [0, 1]], (2, 2)),
    *(
        Case("ScatterND", (3, 2), [[2], [0], [2]], Floats((3, 2), -1.8, 2), reduction=how)
        for how in COMBINING
    ),
    Case("GatherND", (2, 3, 2), [[1, 2], [0, 0], [1, -1]]),
    Case("GatherND", (2, 3, 2), [[[1], [1]], [[0], [2]]], batch_dims=1),
    Case("Compress", (2, 3), MASK[0], axis=1),
    Case("TopK", (2, 5), [2], outputs=2),
    Case("TopK", (4, 2), [3], outputs=2, axis=0, largest=0),
]

COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
MAP, GRID = (1, 2, 3, 4), Floats((2, 2, 2, 2), -1.3, 1.5)

RESIZING = [
    *(
        Case("Resize", MAP, None, [1, 1, 1.7, 0.6], mode=mode, coordinate_transformation_mode=how, opset=19)
        for mode in ["nearest", "linear", "cubic"]
        for how in COORDINATES
    ),
    Case(
        "Resize",
        MAP,
        None,
        None,
        [1, 2, 5, 1],
        mode="linear",
        coordinate_transformation_mode="pytorch_half_pixel",
    ),
    Case("Resize", MAP, None, None, [1, 2, 7, 6], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1),
    Case("Resize", MAP, None, None, [2, 3, 2, 7], nearest_mode="ceil"),
    Case("Resize", MAP, None, None, [7, 2], axes=[3, 2], mode="linear", needs="ranks"),
    Case("Resize", (1, 1, 5, 6), None, [1, 1, 0.5, 0.4], mode="linear", antialias=1),
    Case("Resize", MAP, None, [1, 1, 1.2, 2], mode="linear"),
    Case(
        "Resize",
        MAP,
        [0, 0, 0.2, 0.3, 1, 1, 0.9, 1.4],
        None,
        [1, 2, 3, 5],
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=3.0,
    ),
    Case(
        "Resize",
        (2, 2, 5),
        None,
        [1, 1, 2.5],
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    ),
    Case("Resize", (2, 2, 5), None, None, [2, 2, 8], mode="linear"),
    Case("Resize", (1, 1, 2, 3, 2), None, [1, 1, 2, 1.5, 2], mode="linear"),
    Case("AffineGrid", (2, 2, 3), [2, 1, 2, 3], opset=20),
    Case("AffineGrid", (1, 3, 4), [1, 1, 2, 3, 2], opset=20, align_corners=1),
    Case("GridSample", (2, 2, 3, 4), GRID, needs="ranks"),
    Case("GridSample", (2, 2, 3, 4), GRID, align_corners=1, padding_mode="border", needs="ranks"),
    Case("GridSample", (1, 1, 3, 2, 2), small(1, 2, 1, 2, 3), mode="nearest", opset=20, needs="ranks"),
]

HEADS, KEYS = small(1, 2, 2, 4), small(1, 2, 3, 4)

COMPOSITES = [
    Case("Attention", HEADS, KEYS, KEYS, opset=23),
    Case("Attention", HEADS, KEYS, KEYS, (2, 3), opset=23, scale=0.7, softcap=2.0),
    Case("Attention", HEADS, KEYS, KEYS, MASK, opset=24),
    Case(
        "Attention",
        small(1, 3, 8),
        small(1, 3, 4),
        small(1, 3, 2),
        opset=23,
        q_num_heads=4,
        kv_num_heads=2,
        is_causal=1,
    ),
    Case("Attention", HEADS, HEADS, HEADS, None, KEYS, KEYS, opset=23, outputs=3, of=[0, 1, 2]),
    Case("RotaryEmbedding", (1, 2, 3, 4), (5, 2), (5, 2), [[4, 0, 1]], opset=23, needs="ranks"),
    Case(
        "RotaryEmbedding",
        (1, 2, 8),
        (1, 2, 1),
        (1, 2, 1),
        opset=23,
        num_heads=2,
        interleaved=1,
        rotary_embedding_dim=2,
        needs="ranks",
    ),
    Case("NegativeLogLikelihoodLoss", (3, 4), [1, 3, 1], reduction="none"),
    Case("NegativeLogLikelihoodLoss", (2, 3, 2), [[0, 2], [1, 2]], positive(3), ignore_index=1),
    Case("SoftmaxCrossEntropyLoss", (3, 4), [1, -100, 0], ignore_index=-100),
    Case(
        "SoftmaxCrossEntropyLoss",
        (2, 3, 2),
        [[0, 2], [1, 2]],
        positive(3),
        reduction="sum",
        outputs=2,
        of=[0, 1],
    ),
]


def recurrent(op_type: str, *optional: str, direction: str = "forward", **options: Any) -> Case:
    """Three steps of two samples, with two units. `optional` names the optional inputs that are given."""
    count, rows = 1 + (direction == "bidirectional"), 2 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op_type]
    state = small(count, 2, 2)
    rest = {
        "B": small(count, 2 * rows),
        "lengths": np.int32([3, 2]),
        "h": state,
        "c": state,
        "P": small(count, 6),
    }
    given = [value if name in optional else None for name, value in rest.items()][
        : 5 if op_type == "LSTM" else 3
    ]
    outputs = 3 if op_type == "LSTM" else 2
    options = {"outputs": outputs, "of": range(outputs), "hidden_size": 2, **options}
    return Case(
        op_type,
        (3, 2, 3),
        small(count, rows, 3),
        small(count, rows, 2),
        *given,
        direction=direction,
        **options,
    )


RECURRENT = [
    recurrent("RNN"),
    recurrent("RNN", "B", "lengths", "h", direction="bidirectional", activations=["Tanh", "Softsign"]),
    recurrent("GRU", "B", "h", of=[1]),
    recurrent("GRU", "B", "lengths", direction="bidirectional", linear_before_reset=1),
    recurrent("LSTM", "B", outputs=1, of=[0]),
    recurrent("LSTM", "B", "lengths", "h", "c", "P", direction="bidirectional"),
    recurrent("LSTM", "c", direction="reverse", input_forget=1, clip=0.5),
    recurrent(
        "LSTM", activations=["HardSigmoid", "Tanh", "Tanh"], activation_alpha=[0.1], activation_beta=[0.4]
    ),
]

CASES = [
    *ARITHMETIC,
    *ACTIVATIONS,
    *MATRICES,
    *CONVOLUTIONS,
    *POOLS,
    *REDUCING,
    *NORMALIZATIONS,
    *LAYOUT,
    *SLICING,
    *INDEXING,
    *RESIZING,
    *COMPOSITES,
    *RECURRENT,
]
