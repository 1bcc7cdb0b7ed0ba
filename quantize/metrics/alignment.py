"""Lets a quantized model make the float model's selections and draw its noise, so that the two can be compared.

Otherwise one more box or one longer phoneme would shift all later elements, and hide or fake an error.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from quantize.data import Batch, Samples
from quantize.data.conversion import is_floating
from quantize.graph.files import LOWEST_OPSET, finished, open_model
from quantize.graph.modes import float_model
from quantize.graph.pinning import containers_in, pin, pinned_name, selected_value, unpin
from quantize.graph.selections import selections_in
from quantize.runtime.backend import Backend
from rewrites.bodies import detach_bodies
from rewrites.builder import DOMAIN, Builder
from rewrites.editing import keep_outputs
from rewrites.enclosures import OpenEnclosuresPass
from rewrites.inference import infer_shapes
from rewrites.noise import is_random
from rewrites.passes.opset import with_opset
from rewrites.saving import save_model
from rewrites.values import Array

_REMEMBERED_BYTES = 64 << 20


class Alignment:
    """Made from a float model or its training graph, which it does not modify. For most models it does nothing."""

    def __init__(self, model: ir.Model, backend: Backend) -> None:
        model = _inlined(model.clone()) if _has_functions(model) else model
        graph = model.graph
        self.selections = list(selections_in(graph))
        self.is_needed = bool(self.selections or containers_in(graph)) or any(
            map(is_random, graph.all_nodes())
        )
        if self.selections:
            recorder = _with_types(float_model(model, original=True))
            op = Builder(recorder.graph, "selected")
            chosen = [selected_value(op, each) for each in self.selections]
            keep_outputs(recorder.graph, [op.output("selected", value) for value in chosen])
            pin(recorder, ())
            self._recorder = backend.open(recorder)

    def pinned(self, model: ir.Model, reversible: bool = False) -> ir.Model:
        """A copy of the model, or of a relative, to run on `samples`. The model itself if it needs no change."""
        if not self.is_needed:
            return model
        copy = _with_types(model.clone())
        pin(copy, self.selections, reversible)
        return copy

    def unpinned(self, model: ir.Model) -> ir.Model:
        """Undo a reversible `pinned`, in the same way."""
        if not self.is_needed:
            return model
        unpin(copy := model.clone())
        return copy

    @contextlib.contextmanager
    def file(self, path: Path, finish: Callable[[ir.Model], None] = lambda _: None) -> Iterator[Path]:
        """As `pinned`, for a file. `finish` may edit the pinned model before it is written."""
        if not self.is_needed:
            yield path
            return
        with tempfile.TemporaryDirectory(prefix="onnx-qat-") as folder:
            finish(model := self.pinned(open_model(path)))
            save_model(finished(model), copy := Path(folder, path.name))
            yield copy

    def samples(self, samples: Samples) -> Samples:
        """The samples, with the float model's selections among the inputs of each batch."""
        return _WithSelections(samples, self._select) if self.selections else samples

    def _select(self, batch: Batch) -> dict[str, Array]:
        chosen = (
            x.astype(np.float32) if is_floating(x.dtype) else x
            for x in self._recorder.run(batch.inputs).values()
        )
        return dict(zip(map(pinned_name, self.selections), chosen, strict=True))


class _WithSelections(Samples):
    def __init__(self, samples: Samples, select: Callable[[Batch], dict[str, Array]]) -> None:
        vars(self).update(vars(samples))
        # The selections of two batches differ in size.
        self.uniform = False
        self._select, self._room = select, _REMEMBERED_BYTES
        self._remembered: dict[object, dict[str, Array]] = {}

    def batches(self, indices: Sequence[int], size: int) -> Iterator[Batch]:
        for batch in super().batches(indices, size):
            if (chosen := self._remembered.get(batch.places)) is None:
                chosen = self._select(batch)
                self._room -= sum(1024 + array.nbytes for array in chosen.values())
                if self._room > 0:
                    self._remembered[batch.places] = chosen
            yield replace(batch, inputs=batch.inputs | chosen, shared=batch.shared.union(chosen))


def _has_functions(model: ir.Model) -> bool:
    return any(domain != DOMAIN for domain, *_ in model.functions)


def _inlined(model: ir.Model) -> ir.Model:
    detach_bodies(model)
    InlinePass()(model)
    return model


def _with_types(model: ir.Model) -> ir.Model:
    OpenEnclosuresPass()(model)
    model = with_opset(_inlined(model) if _has_functions(model) else model, LOWEST_OPSET)
    infer_shapes(finished(model))
    return model
