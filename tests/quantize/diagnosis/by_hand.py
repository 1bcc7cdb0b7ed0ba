"""A float model and its quantized forms, written out so that NumPy can say what each figure should be."""

import numpy as np

from tests.support import normal, parse

X = normal(0, 64, 16)
W1, W2, BIAS = normal(1, 16, 32, scale=0.3), normal(2, 32, 8, scale=0.3), normal(3, 32, scale=0.2)
INPUT_STEP, HIDDEN_STEP = np.float32(1.5 / 127), np.float32(0.02)
HEAD = "g (float[N, 16] x) => (float[N, 8] y)"
FLOAT = parse(
    HEAD + '{ ["first"] a = Gemm (x, w1, bias) h = Relu (a) ["second"] y = MatMul (h, w2) }',
    w1=W1,
    w2=W2,
    bias=BIAS,
)


def rounded(x, step, first, last):
    return np.clip(np.rint(x / step), first, last) * step


def on_grid(weight, largest):
    """Levels and a step for each column."""
    step = np.abs(weight).max(axis=0) / largest
    return np.rint(weight / step).astype(np.int8), step


def quantized(w1=W1, w2=W2, bias=BIAS, before=None, hidden_step=HIDDEN_STEP, largest=(7, 63)):
    """Nothing inside has its float name, and the hidden quantizer does the work of the Relu."""
    (l1, s1), (l2, s2) = on_grid(w1, largest[0]), on_grid(w2, largest[1])
    body = f"""{{
        t0 = {"Identity (x)" if before is None else "Mul (x, before)"}
        t1 = QuantizeLinear (t0, sx, zx)  t2 = DequantizeLinear (t1, sx, zx)
        t3 = DequantizeLinear <axis = 1> (l1, s1)  t4 = MatMul (t2, t3)  t5 = Add (t4, b)
        t6 = QuantizeLinear (t5, sh, zh)  t7 = DequantizeLinear (t6, sh, zh)
        t8 = DequantizeLinear <axis = 1> (l2, s2)  y = MatMul (t7, t8)
    }}"""
    parameters = {"sx": INPUT_STEP, "zx": np.uint8(128), "sh": hidden_step, "zh": np.uint8(0)}
    extra = {} if before is None else {"before": before}
    return parse(HEAD + body, l1=l1, s1=s1, l2=l2, s2=s2, b=bias, **parameters, **extra)


def outputs(first=False, second=False):
    """The hidden tensor and the result, with these layers quantized as `quantized()` has them."""
    x, w1 = (rounded(X, INPUT_STEP, -128, 127), np.multiply(*on_grid(W1, 7))) if first else (X, W1)
    hidden = np.maximum(x @ w1 + BIAS, 0)
    hidden, w2 = (
        (rounded(hidden, HIDDEN_STEP, 0, 255), np.multiply(*on_grid(W2, 63))) if second else (hidden, W2)
    )
    return hidden, hidden @ w2
