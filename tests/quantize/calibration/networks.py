"""Small networks with the traits that ruin static 8-bit activations, or that make integer kernels slow."""

import numpy as np

from tests.support import normal, parse

FUNCTIONS = {
    "HardSwish": "h = HardSwish (a)",
    "SiLU": "s = Sigmoid (a) h = Mul (a, s)",
    "Gelu": "d = Div (a, root) e = Erf (d) p = Add (e, one) m = Mul (a, p) h = Mul (m, half)",
}


def uneven_stem(function="HardSwish", channels=8, side=6):
    """One channel before the function is 300 times the others, and matters no more than they do."""
    sizes = np.where(np.arange(channels) == 2, 300, 1).astype(np.float32)
    return parse(
        f"""g (float[N, 3, {side}, {side}] x) => (float[N, 4, {side}, {side}] y) {{
            ["stem"] a = Conv (x, first, bias) {FUNCTIONS[function]}
            ["depthwise"] b = Conv <group = {channels}, pads = [1, 1, 1, 1]> (h, second, shift)
            r = Relu (b) ["last"] y = Conv (r, third)
        }}""",
        first=normal(0, channels, 3, 1, 1) * sizes.reshape(-1, 1, 1, 1),
        bias=normal(1, channels, scale=0.3) * sizes,
        second=normal(2, channels, 1, 3, 3, scale=0.4) / sizes.reshape(-1, 1, 1, 1),
        shift=1 + normal(3, channels, scale=0.2),
        third=normal(4, 4, channels, 1, 1),
        **({"root": 2**0.5, "one": 1.0, "half": 0.5} if function == "Gelu" else {}),
    )


def pictures(count, seed=0, side=6):
    return {"x": normal(seed + 50, count, 3, side, side)}


def uneven_tokens(width=256):
    """Two products with a Tanh between them. With `tokens`, the sizes of the first one's rows vary a thousandfold."""
    return parse(
        f"""g (float[N, T, {width}] x) => (float[N, T, {width}] y) {{
            ["first"] a = MatMul (x, w) n = LayerNormalization (a, gain) t = Tanh (n) ["second"] y = MatMul (t, v)
        }}""",
        w=normal(0, width, width),
        gain=np.ones(width),
        v=normal(1, width, width),
    )


def tokens(count, seed=0, width=256):
    sizes = np.random.default_rng(seed).permuted(np.tile(np.geomspace(1e-3, 1, 8), (count, 1)), axis=1)
    return {"x": (normal(seed + 50, count, 8, width) * sizes[..., None]).astype(np.float32)}


def deep_chain(layers, width):
    """Its layers nearly pass their inputs on, so each does the same small damage."""
    nodes = " ".join(f"p{i} = Gemm (x{i}, w{i}, b{i}) x{i + 1} = Relu (p{i})" for i in range(layers))
    weights = {f"w{i}": np.eye(width) + 0.002 * normal(i, width, width) for i in range(layers)}
    biases = {f"b{i}": 0.002 * normal(layers + i, width) for i in range(layers)}
    signature = f"g (float[N, {width}] x0) => (float[N, {width}] x{layers})"
    return parse(f"{signature} {{ {nodes} }}", **weights, **biases)
