"""Runs a model and its gradients on the kernels, to hold them against the standard operators."""

import collections

import numpy as np

import quantize
from quantize.runtime.backend import Backend
from quantize.runtime.cpu.backend import CpuBackend
from quantize.runtime.cpu.lowering import lowered
from rewrites.autodiff import GradientBuilder, prepare_for_gradients
from rewrites.editing import prune
from rewrites.values import find_values
from tests.support import normal, parse


def model_of(body, inputs, opset=18, free=False, **weights):
    """A model from the text of its nodes, whose output is y. `free` leaves the size of x open."""

    def declare(name, shape):
        sizes = [f"d{axis}" if free and name == "x" and axis != 1 else n for axis, n in enumerate(shape)]
        return f"float[{', '.join(map(str, sizes))}] {name}"

    listed = ", ".join(declare(name, array.shape) for name, array in inputs.items())
    model = parse(f"g ({listed}) => (float y) {{ {body} }}", opset, **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return quantize.load(model)


class Differentiated:
    """y, and the gradient of each input for a random dy: by a training step's route, and by standard operators."""

    def __init__(self, model, inputs):
        self._model, self._inputs = model, inputs
        (y,) = Backend(threads=1).open(quantize.load(model)).run(inputs).values()
        self._feeds = inputs | {"dy": normal(77, *y.shape)}
        self._fused = self._build(fused=True)
        self.operators = collections.Counter(node.op_type for node in lowered(self._fused).graph)

    def _build(self, fused):
        model = prepare_for_gradients(quantize.load(self._model))
        if fused:
            CpuBackend().before_gradients(model, ())
        graph = model.graph
        op = GradientBuilder(graph, "grad", overrides=CpuBackend().gradient_rules if fused else None)
        seeds = [(graph.outputs[0], op.input("dy", like=graph.outputs[0]))]
        gradients = op.backpropagate(list(graph), seeds, find_values(graph, list(self._inputs)))
        for name, gradient in zip(self._inputs, gradients, strict=True):
            op.output(f"d{name}", gradient)
        prune(graph)
        return model

    def on_kernels(self, threads=1):
        return CpuBackend(threads).open(self._fused).run(self._feeds)

    def on_standard_operators(self):
        unlowered = CpuBackend(1, optimize=False)
        return unlowered.open(self._build(fused=False)).run(self._feeds)

    def check(self, tolerance=5e-6):
        """The tolerance is relative to each result's largest number."""
        got, wanted = self.on_kernels(), self.on_standard_operators()
        assert list(got) == list(wanted)
        for name, array in wanted.items():
            allowed = tolerance * np.abs(array).max(initial=0)
            np.testing.assert_allclose(got[name], array, rtol=0, atol=allowed, err_msg=name, strict=True)
