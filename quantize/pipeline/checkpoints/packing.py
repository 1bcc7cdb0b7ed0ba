"""A model as plain arrays, for a checkpoint or for another rank. It comes back exactly as it was."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx
import onnx_ir as ir

from rewrites.collector import collector_paused
from rewrites.skeleton import large_initializers, skeleton_of
from rewrites.values import Array, assign, name_of


@dataclass(frozen=True)
class PackedModel:
    # This serialized ModelProto has inputs in place of the large `weights`, which avoids the limit of 2 GB.
    skeleton: Array
    weights: dict[str, Array]
    inputs: list[str]
    initializers: list[str]

    @classmethod
    def of(cls, model: ir.Model) -> Self:
        graph = model.graph
        skeleton = np.frombuffer(skeleton_of(model).SerializeToString(), np.uint8)
        weights = {name: tensor.numpy() for name, tensor in large_initializers(graph).items()}
        return cls(skeleton, weights, list(map(name_of, graph.inputs)), list(graph.initializers))

    @collector_paused()
    def unpack(self) -> ir.Model:
        model = ir.serde.deserialize_model(onnx.ModelProto.FromString(self.skeleton.tobytes()))
        graph = model.graph
        values = {name_of(value): value for value in graph.inputs} | dict(graph.initializers)
        for name, array in self.weights.items():
            assign(values[name], array)
        graph.initializers.clear()
        for name in self.initializers:
            graph.register_initializer(values[name])
        graph.inputs.clear()
        graph.inputs.extend(values[name] for name in self.inputs)
        return model
