"""Elementwise arithmetic, with broadcasting."""

import functools

import onnx_ir as ir

from rewrites.autodiff.engine import GradientBuilder, Gradients, gradient, is_straight_through
from rewrites.autodiff.operands import (
    divisor,
    masked,
    operands,
    positive_divisor,
    without_overflow,
)
from rewrites.topology import only_reader
from rewrites.values import (
    constant_of,
    input_of,
    optional_input,
)


@gradient("Add", "Sum")
def add(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """y = a + b + ..., so each term gets dy."""
    return [op.sum_to_shape(dy, like=x) for x in operands(node)]


@gradient("Mean")
def mean(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """y = (a + b + ...) / n, so each term gets dy / n."""
    return add(op, node, op.Div(dy, len(node.inputs)))


@gradient("Sub")
def sub(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """y = a - b, so da = dy and db = -dy."""
    a, b = operands(node)
    return op.sum_to_shape(dy, like=a), op.Neg(op.sum_to_shape(dy, like=b))


@gradient("Mul")
def mul(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """y = a * b, so da = dy * b and db = dy * a."""
    a, b = operands(node)
    return op.sum_to_shape(op.Mul(dy, b), like=a), op.sum_to_shape(op.Mul(dy, a), like=b)


@gradient("Div")
def div(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """y = a / b, so da = dy / b and db = -da * a / b. Both are zero where b is."""
    a, b = operands(node)
    if is_straight_through(only_reader(y := node.outputs[0])):
        # What is rounded this way was divided by a scale, which is never 0.
        da = op.Div(dy, b)
        return op.sum_to_shape(da, like=a), op.Neg(op.sum_to_shape(op.Mul(da, y), like=b))
    known = constant_of(b)
    safe = b if known is not None and known.all() else divisor(op, b)
    da = op.Div(dy, safe)
    return op.sum_to_shape(da, like=a), op.Neg(op.Div(op.sum_to_shape(op.Mul(da, a), like=b), safe))


@gradient("Mod")
def mod(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """y = a - q * b for a whole q, so da = dy and db = -dy * q."""
    (a, b), (y,) = operands(node), node.outputs
    minus_quotient = op.Round(op.Div(op.Sub(y, a), b))
    return op.sum_to_shape(dy, like=a), op.sum_to_shape(op.Mul(dy, minus_quotient), like=b)


@gradient("Neg")
def neg(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """dx = -dy."""
    return [op.Neg(dy)]


@gradient("Abs")
def absolute(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """dx = dy * sign(x)."""
    return [op.Mul(dy, op.Sign(node.inputs[0]))]


@gradient("Reciprocal")
def reciprocal(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """dx = -dy / x², or zero where x is."""
    safe = divisor(op, input_of(node, 0))
    return [op.Neg(op.Div(op.Div(dy, safe), safe))]


@gradient("Sqrt")
def sqrt(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """dx = dy / 2y where y is positive, and zero elsewhere."""
    return [op.Div(op.Mul(dy, 0.5), positive_divisor(op, node.outputs[0]))]


@gradient("Exp")
def exp(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """dx = dy * y."""
    return [op.Mul(dy, without_overflow(op, node.outputs[0]))]


@gradient("Log")
def log(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """dx = dy / x where x is positive, and zero elsewhere."""
    return [op.Div(dy, positive_divisor(op, input_of(node, 0)))]


@gradient("Pow")
def power(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """y = a^b, so da = dy * b * a^(b - 1) and db = dy * y * log(a). Each is zero where it has no value."""
    a, b = operands(node)
    positive = op.cast(a, like=dy)
    positive = op.Where(op.Greater(positive, 0.0), positive, 1.0)
    db = op.Mul(dy, op.Mul(op.Pow(positive, b), op.Log(positive)))
    da = op.Mul(dy, _slope_of_power(op, a, b, node.outputs[0]))
    return op.sum_to_shape(da, like=a), op.cast(op.sum_to_shape(db, like=b), like=b)


def _slope_of_power(op: GradientBuilder, a: ir.Value, b: ir.Value, y: ir.Value) -> ir.Value:
    known = None if op.needs(b) else constant_of(b)
    if known is not None and known.size == 1 and (whole := known.item()) >= 2 and whole % 1 == 0:
        return op.Mul(a if whole == 2 else op.Pow(a, op.constant(whole - 1, like=a)), whole)
    b = op.cast(b, like=a)
    singular = op.Or(op.IsNaN(y), op.And(op.Equal(a, 0.0), op.Less(b, 1.0)))
    return op.Where(singular, 0.0, op.Mul(b, op.Pow(op.Where(singular, 1.0, a), op.Sub(b, 1.0))))


@gradient("Where")
def where(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """Each branch gets dy where it was taken."""
    condition, a, b = operands(node)
    da, db = op.Where(condition, dy, 0.0), op.Where(condition, 0.0, dy)
    return None, op.sum_to_shape(da, like=a), op.sum_to_shape(db, like=b)


@gradient("Min", "Max")
def extremum(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """The inputs that equal y share dy evenly."""
    xs = operands(node)
    wins = [op.cast(op.Equal(x, node.outputs[0]), like=dy) for x in xs]
    share = op.Div(dy, op.Max(functools.reduce(op.Add, wins), 1.0))
    return [op.sum_to_shape(op.Mul(share, won), like=x) for x, won in zip(xs, wins, strict=True)]


@gradient("Clip")
def clip(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """x gets dy where it was left as it is, on the bounds too. Elsewhere the bound that acted gets it."""
    x, low, high, y = input_of(node, 0), optional_input(node, 1), optional_input(node, 2), node.outputs[0]
    dx = masked(op, dy, op.Equal(x, y))
    clipped = op.Sub(dy, dx)
    above = None if high is None else masked(op, clipped, op.Equal(y, high))
    below = clipped if above is None else op.Sub(clipped, above)
    return (
        dx,
        None if low is None else op.sum_to_shape(below, like=low),
        None if high is None or above is None else op.sum_to_shape(above, like=high),
    )


@gradient("Cast", "CastLike")
def cast(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """dx = dy, in the type of x."""
    return [op.cast(dy, like=input_of(node, 0))]


@gradient("Floor", "Ceil", "Round", "Sign", "Hardmax")
@gradient("EyeLike", "RandomNormalLike", "RandomUniformLike", "Bernoulli")
def piecewise_constant(op: GradientBuilder, node: ir.Node, dy: ir.Value) -> Gradients:
    """A small change of x changes nothing, so dx = 0."""
    return []
