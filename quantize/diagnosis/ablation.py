"""Ablation: the float model, in which any one part can be switched to its quantized form."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from quantize.diagnosis.corrections import Correction, weight_for
from quantize.diagnosis.parts import Part
from quantize.diagnosis.rescaling import Rescaling
from quantize.diagnosis.rounding import Shapes, round_in_turn
from quantize.diagnosis.stored_tensors import stored_of
from quantize.graph.switches import Switches
from quantize.runtime.backend import Backend
from quantize.runtime.state import State
from rewrites.builder import Builder
from rewrites.collector import collector_paused
from rewrites.editing import prune
from rewrites.skeleton import LARGE_TENSOR_BYTES
from rewrites.values import Array, input_of, name_of


class LayerAblation:
    """Weights and biases are inputs, and each rounding sits in an If, so one session serves all parts."""

    @collector_paused()
    def __init__(
        self,
        model: ir.Model,
        parts: list[Part],
        rescaling: Rescaling,
        shapes: Shapes,
        corrections: Mapping[Part, Correction],
        threads: int,
    ) -> None:
        self._rescaling, self._shapes, self._corrections = rescaling, shapes, corrections
        self._numbers = {part: number for number, part in enumerate(parts)}
        copy = model.clone()
        self._copies = dict(zip(model.graph, copy.graph, strict=True))
        self._op = op = Builder(copy.graph, "switch")
        self._off: dict[str, Array] = {}
        # This names the inputs that replace a part's constants, by input index. The key None is for its bias.
        self._inputs: dict[Part, dict[int | None, str]] = {part: {} for part in parts}
        self._switches = Switches(op, len(parts))
        self._off |= self._switches.feed([])
        for part in parts:
            self._open_constants(part)
        for part in parts:
            self._add_roundings(part)
        prune(copy.graph)
        copy.graph.sort()
        # Binding hundreds of inputs for each run is slow, but a VariableStore would copy the large ones.
        small = {name: array for name, array in self._off.items() if array.nbytes < LARGE_TENSOR_BYTES}
        backend = Backend(threads)
        self._store = backend.allocate(State(small, in_place=set(small)))
        self._fed = {name: array for name, array in self._off.items() if name not in small}
        self._program = backend.open(copy, [self._store])

    @contextlib.contextmanager
    def switched(self, part: Part, activations: bool = True) -> Iterator[None]:
        """Quantize the part within this context, or only its weights if `activations` is false."""
        on = dict(self._constants(part)) | self._switches.feed([self._numbers[part]] if activations else [])
        self._set(on)
        try:
            yield
        finally:
            self._set({name: self._off[name] for name in on})

    def run(self, inputs: Mapping[str, Array]) -> list[Array]:
        return list(self._program.run({**inputs, **self._fed}).values())

    def _set(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            if name in self._fed:
                self._fed[name] = array
            else:
                self._store.set(name, array)

    def _input(self, off: Array) -> ir.Value:
        value = self._op.input("switch", like=ir.val("", ir.DataType.from_numpy(off.dtype), list(off.shape)))
        self._off[name_of(value)] = np.require(off, requirements="C")
        return value

    def _open_constants(self, part: Part) -> None:
        node, layer = self._copies[part.node], part.layer if part.twin_layer else None
        for index in [layer.weight_index] if layer else part.rounded_constants():
            fed = self._input(stored_of(input_of(part.node, index)).values())
            node.replace_input_with(index, fed)
            self._inputs[part][index] = name_of(fed)
        if layer and not layer.is_table:
            end = self._copies[layer.tail[-1].node if layer.tail else layer.node].outputs[0]
            readers, fed = tuple(end.uses()), self._input(np.zeros(layer.channel_shape, np.float32))
            shifted = self._op.Add(end, fed)
            for reader, index in readers:
                reader.replace_input_with(index, shifted)
            self._inputs[part][None] = name_of(fed)

    def _constants(self, part: Part) -> Iterator[tuple[str, Array]]:
        names = self._inputs[part]
        for index, theirs in part.rounded_constants().items():
            yield names[index], stored_of(theirs).values().reshape(self._off[names[index]].shape)
        if part.layer and part.twin_layer:
            correction = self._corrections.get(part)
            nearest_levels = correction is not None and correction.nearest_levels
            yield names[part.layer.weight_index], weight_for(part, self._rescaling, nearest_levels)
            if None in names:
                yield (
                    names[None],
                    correction.bias_error if correction else self._rescaling.bias_error(part.layer),
                )

    def _add_roundings(self, part: Part) -> None:
        made = {}
        for (node, index), chain in part.chains.items():
            x = input_of(self._copies[node], index)
            if (key := (x, *(each.key for each in chain))) not in made:
                rounded = partial(
                    round_in_turn,
                    x=x,
                    tensor=input_of(node, index),
                    chain=chain,
                    rescaling=self._rescaling,
                    shapes=self._shapes,
                )
                made[key] = self._switches.choose(self._numbers[part], x, rounded)
            self._copies[node].replace_input_with(index, made[key])
