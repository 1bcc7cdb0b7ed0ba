"""The small models of the conformance suite: an operator pattern between two layers, or a stored case."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from tests.support import normal, parse

SAMPLES = 72
_CHANNELS, _TOKENS, _WIDTH = 16, 6, 32
_LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Row:
    name: str
    build: Callable[[], tuple[onnx.ModelProto, dict[str, np.ndarray]]]
    least_sqnr_db: float = 22


def _weights(given):
    """A tuple is the shape of random weights that keep the variance, and anything else a constant."""
    return {
        name: normal(seed + 10, *each, scale=np.prod(each[1:]) ** -0.5) if isinstance(each, tuple) else each
        for seed, (name, each) in enumerate(given.items())
    }


def _gains(*shape):
    return 1 + normal(7, *shape, scale=0.2)


def image(name, nodes, channels=_CHANNELS, opset=17, outputs="", **weights):
    """The nodes make b, with so many channels, from the feature map a."""
    text = f"""g (float[N, 3, 8, 8] x) => ({outputs}float[N, 4, H, W] y) {{
        a = Conv <pads = [1, 1, 1, 1]> (x, stem, stem_bias)  {nodes}  y = Conv (b, head) }}"""
    shapes = {"stem": (_CHANNELS, 3, 3, 3), "stem_bias": normal(1, _CHANNELS, scale=0.3)}
    weights = _weights(shapes | {"head": (4, channels, 1, 1)} | weights)
    return Row(name, lambda: (parse(text, opset, **weights), {"x": normal(0, SAMPLES, 3, 8, 8)}))


def sequence(name, nodes, opset=17, masked=False, **weights):
    """The nodes make b from the tokens a. Both have the same width, and perhaps a `mask` of ones and zeros."""
    mask = f", int64[N, {_TOKENS}] mask" if masked else ""
    text = f"""g (float[N, {_TOKENS}, 16] x{mask}) => (float[N, T, 4] y) {{
        p = MatMul (x, embed)  a = Add (p, embed_bias)  {nodes}  y = MatMul (b, head) }}"""
    shapes = {"embed": (16, _WIDTH), "embed_bias": normal(1, _WIDTH, scale=0.3), "head": (_WIDTH, 4)}
    data = {"x": normal(0, SAMPLES, _TOKENS, 16)}
    if masked:
        data["mask"] = (np.arange(_TOKENS) <= 1 + np.arange(SAMPLES)[:, None] % _TOKENS).astype(np.int64)
    return Row(name, lambda: (parse(text, opset, **_weights(shapes | weights)), data))


def vectors(name, nodes, outputs, **weights):
    """The nodes read the input x directly."""
    text, weights = f"g (float[N, 16] x) => ({outputs}) {{ {nodes} }}", _weights({"w": (16, 8)} | weights)
    return Row(name, lambda: (parse(text, **weights), {"x": normal(0, SAMPLES, 16)}))


def attention(name, masking, masked=True, **weights):
    """`masking` makes the scores m from s."""
    nodes = f"""
        q = MatMul (a, wq)  k = MatMul (a, wk)  v = MatMul (a, wv)
        q4 = Reshape (q, split)  k4 = Reshape (k, split)  v4 = Reshape (v, split)
        qt = Transpose <perm = [0, 2, 1, 3]> (q4)  kt = Transpose <perm = [0, 2, 3, 1]> (k4)
        vt = Transpose <perm = [0, 2, 1, 3]> (v4)
        raw = MatMul (qt, kt)  s = Div (raw, root)  {masking}  w = Softmax (m)  o = MatMul (w, vt)
        ot = Transpose <perm = [0, 2, 1, 3]> (o)  b = Reshape (ot, join)"""
    weights |= dict.fromkeys(("wq", "wk", "wv"), (_WIDTH, _WIDTH))
    return sequence(name, nodes, masked=masked, split=[0, 0, 2, 16], join=[0, 0, _WIDTH], root=4.0, **weights)


def recurrent(op_type, gates, directions=1):
    hidden, direction = _WIDTH // directions, "bidirectional" if directions == 2 else "forward"
    nodes = f"""t = Transpose <perm = [1, 0, 2]> (a)
        all = {op_type} <hidden_size = {hidden}, direction = "{direction}"> (t, w, r, bias)
        by_sample = Transpose <perm = [2, 0, 1, 3]> (all)  b = Reshape (by_sample, join)"""
    sizes = {"w": _WIDTH, "r": hidden}
    weights = {key: normal(size, directions, gates * hidden, size, scale=0.15) for key, size in sizes.items()}
    name = op_type if directions == 1 else f"{op_type}, bidirectional"
    return sequence(
        name, nodes, bias=normal(3, directions, 2 * gates * hidden, scale=0.2), join=[0, 0, -1], **weights
    )


def function(op_type, opset=17):
    return image(op_type, f"b = {op_type} (a)", opset=opset)


def resize(name, attributes, factor):
    return image(
        f"Resize, {name}", f'b = Resize <{attributes}> (a, "", scales)', scales=[1.0, 1, factor, factor]
    )


_PADS = "pads = [1, 1, 1, 1]"
_KERNEL = (16, 16, 3, 3)
_BIAS = normal(2, _CHANNELS, scale=0.3)
_GELU = {"root": 2**0.5, "one": 1.0, "half": 0.5}
_VARIANCE = "sq = Pow (d, two)  v = ReduceMean <axes = [-1]> (sq)  e = Add (v, tiny)  r = Sqrt (e)"
_NORM = {"two": 2.0, "tiny": 1e-5, "gamma": _gains(_WIDTH)}

PATTERNS = [
    image("Conv and Relu", f"c = Conv <{_PADS}> (a, w, bias)  b = Relu (c)", w=_KERNEL, bias=_BIAS),
    image("Conv, depthwise", f"b = Conv <{_PADS}, group = 16> (a, w, bias)", w=(16, 1, 3, 3), bias=_BIAS),
    image("Conv, grouped", f"b = Conv <{_PADS}, group = 2> (a, w)", w=(16, 8, 3, 3)),
    image("Conv, 7 by 7", "b = Conv <pads = [3, 3, 3, 3]> (a, w)", w=(16, 16, 7, 7)),
    image("Conv, dilated", "b = Conv <dilations = [2, 2]> (a, w)", w=_KERNEL),
    image("ConvTranspose", "b = ConvTranspose <strides = [2, 2]> (a, w, bias)", w=(16, 16, 2, 2), bias=_BIAS),
    image(
        "ConvTranspose, grouped",
        "b = ConvTranspose <strides = [2, 2], group = 2> (a, w, bias)",
        w=(16, 8, 2, 2),
        bias=_BIAS,
    ),
    image("ConvTranspose, dilated", "b = ConvTranspose <dilations = [2, 2]> (a, w)", w=(16, 16, 2, 2)),
    image("Residual Add", f"c = Conv <{_PADS}> (a, w)  s = Add (c, a)  b = Relu (s)", w=_KERNEL),
    image("Concat", "c = Conv (a, w)  b = Concat <axis = 1> (a, c)", 32, w=(16, 16, 1, 1)),
    image(
        "Split and channel shuffle",
        """l, r = Split <axis = 1> (a)  c = Conv (r, w)  j = Concat <axis = 1> (l, c)  g = Reshape (j, groups)
        t = Transpose <perm = [0, 2, 1, 3, 4]> (g)  b = Reshape (t, whole)""",
        w=(8, 8, 1, 1),
        groups=[0, 2, 8, 8, 8],
        whole=[0, 16, 8, 8],
    ),
    image(
        "Squeeze and excitation",
        "m = GlobalAveragePool (a)  c = Conv (m, w)  s = HardSigmoid (c)  b = Mul (a, s)",
        w=(16, 16, 1, 1),
    ),
    image("Clip", "b = Clip (a, low, high)", low=0.2, high=1.0),
    image(
        "MaxPool and Clip",
        "m = MaxPool <kernel_shape = [2, 2]> (a)  b = Clip (m, low, high)",
        low=0.0,
        high=1.5,
    ),
    image("AveragePool", f"b = AveragePool <kernel_shape = [3, 3], {_PADS}> (a)"),
    image(
        "AveragePool, ceil_mode",
        "b = AveragePool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (a)",
    ),
    image("ReduceMean and ReduceMax", "m = ReduceMean <axes = [2]> (a)  b = ReduceMax <axes = [3]> (m)"),
    image("Pad", 'b = Pad <mode = "reflect"> (a, pads)', pads=[0, 0, 1, 1, 0, 0, 1, 1]),
    image("DepthToSpace", 'b = DepthToSpace <blocksize = 2, mode = "CRD"> (a)', 4),
    resize("nearest", 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"', 2),
    resize("linear", 'mode = "linear"', 2),
    resize("by 1.3", 'mode = "linear"', 1.3),
    *map(function, ("Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Selu", "Sigmoid", "Softplus", "Tanh")),
    image("PRelu", "b = PRelu (a, slope)", slope=_gains(16, 1, 1) / 4),
    image("SiLU", "s = Sigmoid (a)  b = Mul (a, s)"),
    image(
        "BatchNormalization after Relu",
        "r = Relu (a)  b = BatchNormalization (r, gamma, bias, bias, gamma)",
        gamma=_gains(16),
        bias=_BIAS,
    ),
    image(
        "InstanceNormalization", "b = InstanceNormalization (a, gamma, bias)", gamma=_gains(16), bias=_BIAS
    ),
    image(
        "GroupNormalization",
        "b = GroupNormalization <num_groups = 4> (a, gamma, bias)",
        opset=21,
        gamma=_gains(16),
        bias=_BIAS,
    ),
    sequence("LayerNormalization", "b = LayerNormalization (a, gamma, embed_bias)", gamma=_gains(_WIDTH)),
    image(
        "LayerNormalization of 16 rows",
        """r = Reshape (a, rows)  n = LayerNormalization (r, gamma)  m = MatMul (n, w)
        s = Softmax (m)  b = Reshape (s, maps)""",
        rows=np.array([-1, 16, 64]),
        maps=np.array([-1, 16, 8, 8]),
        gamma=_gains(64),
        w=(64, 64),
    ),
    image(
        "Gather with indices of four axes",
        """m = ReduceMean <axes = [0, 2, 3], keepdims = 0> (a)  g = Gather (m, places)  b = Add (a, g)""",
        places=np.arange(16).reshape(1, 16, 1, 1),
    ),
    sequence(
        "Layer norm, spelled out",
        f"""m = ReduceMean <axes = [-1]> (a)  d = Sub (a, m)  {_VARIANCE}
        n = Div (d, r)  g = Mul (n, gamma)  b = Add (g, beta)""",
        beta=normal(4, _WIDTH, scale=0.2),
        **_NORM,
    ),
    sequence(
        "RMS norm, spelled out",
        f"d = Identity (a)  {_VARIANCE}  i = Reciprocal (r)  n = Mul (d, i)  b = Mul (gamma, n)",
        **_NORM,
    ),
    sequence("L2 norm", "n = ReduceL2 <axes = [-1]> (a)  b = Div (a, n)"),
    sequence(
        "Gelu, with Erf",
        "d = Div (a, root)  e = Erf (d)  s = Add (e, one)  m = Mul (a, s)  b = Mul (m, half)",
        **_GELU,
    ),
    sequence(
        "Gelu, with Tanh",
        """cube = Pow (a, three)  c = Mul (cube, small)  s = Add (a, c)  u = Mul (s, root)  t = Tanh (u)
        o = Add (t, one)  h = Mul (a, half)  b = Mul (h, o)""",
        **_GELU | {"root": (2 / np.pi) ** 0.5, "three": 3.0, "small": 0.044715},
    ),
    attention("Attention", "m = Identity (s)", masked=False),
    attention(
        "Attention, added mask",
        """u = Unsqueeze (mask, axes)  f = Cast <to = 1> (u)  gaps = Sub (one, f)  bias = Mul (gaps, lowest)
        m = Add (s, bias)""",
        axes=[1, 2],
        one=1.0,
        lowest=_LOWEST,
    ),
    attention(
        "Attention, mask by Where",
        "u = Unsqueeze (mask, axes)  real = Cast <to = 9> (u)  m = Where (real, s, lowest)",
        axes=[1, 2],
        lowest=-np.inf,
    ),
    attention(
        "Attention, causal",
        "m = Add (s, future)",
        masked=False,
        future=np.triu(np.full((_TOKENS, _TOKENS), _LOWEST, np.float32), 1),
    ),
    sequence(
        "Masked mean",
        """u = Unsqueeze (mask, last)  f = Cast <to = 1> (u)  kept = Mul (a, f)  total = ReduceSum (kept, tokens)
        count = ReduceSum (f, tokens)  b = Div (total, count)""",
        masked=True,
        last=[2],
        tokens=[1],
    ),
    sequence(
        "Masked maximum",
        """u = Unsqueeze (mask, last)  real = Cast <to = 9> (u)  kept = Where (real, a, lowest)
        b = ReduceMax <axes = [1]> (kept)""",
        masked=True,
        last=[2],
        lowest=-1e9,
    ),
    sequence(
        "Embedding table",
        "rows = Gather (table, mask)  b = Add (a, rows)",
        masked=True,
        table=normal(5, 2, _WIDTH),
    ),
    sequence(
        "MatMul of five axes",
        "s = Reshape (a, five)  m = MatMul (s, w)  b = Reshape (m, three)",
        five=[0, 2, 3, 2, 16],
        three=[0, _TOKENS, _WIDTH],
        w=(16, 16),
    ),
    sequence("Einsum", 'b = Einsum <equation = "btc,cd->btd"> (a, w)', w=(_WIDTH, _WIDTH)),
    vectors("Gemm and Softmax", "a = Gemm (x, w)  y = Softmax (a)", "float[N, 8] y"),
    vectors(
        "Masked logits as an output",
        "a = Gemm (x, w)  s = Where (allowed, a, lowest)  y = Softmax (s)",
        "float[N, 8] s, float[N, 8] y",
        allowed=np.arange(8) % 3 > 0,
        lowest=-1e9,
    ),
    image(
        "ArgMax beside the scores",
        "b = Relu (a)  classes = ArgMax <axis = 1> (a)",
        outputs="int64[N, 1, 8, 8] classes, ",
    ),
    recurrent("LSTM", 4),
    recurrent("LSTM", 4, directions=2),
    recurrent("GRU", 3),
    recurrent("RNN", 1),
]


def _stored(path, least_sqnr_db=22):
    return Row(path.stem, lambda: (onnx.load(path), dict(np.load(path.with_suffix(".npz")))), least_sqnr_db)


_FOLDER = Path(__file__).parents[1] / "cases"
TRAPS = [
    _stored(_FOLDER / f"{case['name']}.onnx", case["min_sqnr_db"])
    for case in json.loads((_FOLDER / "cases.json").read_text())
]
CHIP_CASES = list(map(_stored, sorted(Path(__file__).with_name("chip_cases").glob("*.onnx"))))
ROWS = [*PATTERNS, *CHIP_CASES, *TRAPS]
