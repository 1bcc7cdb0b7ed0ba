"""Products of dynamic activations and stored levels, and their gradients, against NumPy."""

import numpy as np
import onnx_ir as ir
import pytest

from quantize.graph.dynamic import add_dynamic_quantizer, quantize_rows
from quantize.operators.grid import Grid
from quantize.runtime.cpu.backend import CpuBackend
from rewrites.autodiff import GradientBuilder, prepare_for_gradients
from rewrites.builder import Builder
from rewrites.editing import prune
from tests.support import normal

# As many rows as columns, so that a scale along the wrong axis would raise no error.
SIZE = 16
PRODUCTS = {
    "MatMul": lambda op, x, w: op.MatMul(x, w),
    "transposed": lambda op, x, w: op.MatMul(x, op.Transpose(w, perm=[1, 0])),
    "Gemm": lambda op, x, w: op.Gemm(x, w, transB=1),
}


@pytest.mark.parametrize("grid", [Grid(8, False, False, "onnx"), Grid(8, True, True, "onnx")], ids=str)
@pytest.mark.parametrize("largest", [63, 127])
@pytest.mark.parametrize(
    ("product", "shape"),
    [("MatMul", (2, SIZE, SIZE)), ("transposed", (1, SIZE, SIZE)), ("Gemm", (SIZE, SIZE))],
)
def test_levels_that_cannot_saturate_are_multiplied_in_integers(product, shape, largest, grid):
    levels = np.random.default_rng(0).choice([-largest, 5, largest], (SIZE, SIZE)).astype(np.int8)
    x = ir.val("x", ir.DataType.FLOAT, shape)
    op = Builder(ir.Graph([x], [], nodes=[], opset_imports={"": 18}, name="g"))
    weight = op.DequantizeLinear(op.initializer("levels", levels), op.initializer("scale", np.float32(0.5)))
    op.output("y", PRODUCTS[product](op, add_dynamic_quantizer(op, x, grid, "rows"), weight))
    model = prepare_for_gradients(ir.Model(op.graph, ir_version=10))
    graph, forward = model.graph, list(model.graph)
    op = GradientBuilder(graph, "grad")
    seed = op.input("dy", like=graph.outputs[0])
    (dx,) = op.backpropagate(forward, [(graph.outputs[0], seed)], [graph.inputs[0]])
    CpuBackend().after_gradients(op, set(forward), [dx])
    op.output("dx", dx)
    prune(graph)
    assert any(node.op_type == "MatMulInteger" for node in graph) == (largest == 63)

    data, dy = normal(1, *shape) * np.geomspace(0.1, 10, SIZE, dtype=np.float32)[:, None], normal(2, *shape)
    y, dx = CpuBackend(1).open(model).run({"x": data, seed.name: dy}).values()
    matrix = 0.5 * (levels if product == "MatMul" else levels.T)
    np.testing.assert_allclose(y, quantize_rows(data, grid) @ matrix, rtol=1e-5, atol=1e-3)
    np.testing.assert_allclose(dx, dy @ matrix.T, rtol=1e-5, atol=1e-3)
