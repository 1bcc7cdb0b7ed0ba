"""Carries a change of a float model's outputs back to tensors inside it."""

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from quantize.runtime.backend import Backend
from rewrites.autodiff import GradientBuilder, prepare_for_gradients
from rewrites.builder import Builder
from rewrites.editing import keep_outputs
from rewrites.values import Array, name_of, values_by_name

# From a tensor's name, the tensor and its gradient, it makes the values to return. None is for no gradient.
Figures = Callable[[Builder, str, ir.Value, ir.Value | None], list[ir.Value]]


class BackwardPass:
    """It is built on `model`, which must not be used afterwards."""

    def __init__(self, model: ir.Model, tensors: Sequence[str], figures: Figures, backend: Backend) -> None:
        model = prepare_for_gradients(model)
        op = GradientBuilder(
            model.graph, "backward", on_missing=lambda _: None, overrides=backend.gradient_rules
        )
        values = values_by_name(model.graph)
        present = {name: values[name] for name in tensors if name in values}
        seeds = [(y, op.input("seed", like=y)) for y in model.graph.outputs]
        gradients = op.backpropagate(list(model.graph), seeds, list(present.values()))
        outputs = {
            name: [op.output("figure", value) for value in figures(op, name, x, gradient)]
            for (name, x), gradient in zip(present.items(), gradients, strict=True)
        }
        self._seeds = [name_of(seed) for _, seed in seeds]
        self._names = {name: list(map(name_of, values)) for name, values in outputs.items() if values}
        keep_outputs(model.graph, [value for values in outputs.values() for value in values])
        self._program = backend.open(model) if self._names else None

    def run(self, inputs: Mapping[str, Array], seeds: Sequence[Array]) -> dict[str, list[Array]]:
        """Return the figures of each tensor that has any. `seeds` holds the gradient of each output."""
        if self._program is None:
            return {}
        results = self._program.run({**inputs, **dict(zip(self._seeds, seeds, strict=True))})
        return {tensor: [results[name] for name in names] for tensor, names in self._names.items()}
