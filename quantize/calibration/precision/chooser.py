"""Gathers what the choice of precisions depends on: the options of each quantizer, their costs and their errors."""

import math
from functools import cached_property, partial

import numpy as np
import onnx_ir as ir

from quantize.calibration.held_out import errors_on
from quantize.calibration.options import FINE_GRID_BITS, Form
from quantize.calibration.precision.costs import Costs, Shapes, tensors_to_size
from quantize.calibration.precision.errors import Errors, Rounding, predict_errors
from quantize.calibration.precision.rescaling import Rescaling, find_rescalings
from quantize.calibration.precision.solver import Problem
from quantize.calibration.precision.structure import Choice, Junction, activation_quantizers, structure_of
from quantize.calibration.precision.widening import choose_wide
from quantize.calibration.source import Source
from quantize.graph.dataflow import quantizer_behind
from quantize.graph.dynamic import quantize_rows
from quantize.graph.modes import float_model
from quantize.graph.quantizer import Quantizer
from quantize.graph.roles import Roles
from quantize.metrics.fidelity import worst_excess
from quantize.metrics.simulation import FloatOutputs
from quantize.operators.grid import NUMPY, WIDE_BITS
from quantize.targets.registry import target_of
from quantize.targets.target import Target
from rewrites.builder import Builder
from rewrites.editing import keep_outputs
from rewrites.values import Array, attribute, input_of, is_op, name_of, rank_of

_SAMPLES_TO_PROBE, _SAMPLES_TO_RESCALE = 16, 128


def can_be_dynamic(quantizer: Quantizer, layers: list[str], target: Target) -> bool:
    """Whether its layers are products with a weight matrix that read it directly, so that rows keep their scales."""
    nodes = [node for node, index in quantizer.y.uses() if node.name in layers and index == 0]
    if not target.conventions.runs_in_onnxruntime or len(nodes) < len(layers):
        return False

    def is_product(node: ir.Node) -> bool:
        weight = quantizer_behind(input_of(node, 1))
        has_matrix = weight is not None and weight.is_weight and rank_of(weight.x) == 2
        return is_op(node, "Gemm", "MatMul") and has_matrix and not attribute(node, "transA")

    return all(map(is_product, nodes))


class PrecisionChooser:
    """For a graph whose activations have their ranges. It reads the model, which must stay as it is meanwhile."""

    def __init__(self, model: ir.Model, source: Source, held_out: Source) -> None:
        self._model, self._source, self._held_out = model, source, held_out
        self._target, self._float_outputs = target_of(model.graph), FloatOutputs()
        self.structure = structure_of(model.graph, self._target)
        self._quantizers = activation_quantizers(model.graph)
        junctions = self.structure.junctions
        self._pinned_junctions = frozenset(
            number for number, each in enumerate(junctions) if self._is_pinned(each)
        )
        pinned = {layer for number in self._pinned_junctions for layer in junctions[number].layers}
        pinned |= {
            name
            for name, layer in self.structure.layers.items()
            if not all(self._quantizers[each].width_is_free for each in layer.quantizers)
        }
        self._pinned_layers = frozenset(pinned)
        # Those that the chosen precisions may need. They are found along with the errors.
        self.rescalings: dict[str, Rescaling] = {}

    def _is_pinned(self, junction: Junction) -> bool:
        """Whether it has a width of the user's, and nothing in it calls for rescaling around float operators."""
        given = [
            self._quantizers[name] for name in junction.quantizers if not self._quantizers[name].width_is_free
        ]
        can_rescale = junction.blocks_equalization and all(
            each.grid.num_bits >= FINE_GRID_BITS for each in given
        )
        return bool(given) and not can_rescale

    @property
    def has_options(self) -> bool:
        if self._target.conventions.integers_everywhere:
            is_free = bool(self._widenable)
        else:
            is_free = len(self._pinned_junctions) < len(self.structure.junctions)
        return is_free and bool(Roles.of(self._model.graph).heads)

    @cached_property
    def _widenable(self) -> list[str]:
        has_wide = WIDE_BITS in self._target.activation_bits
        return [name for name, each in self._quantizers.items() if has_wide and each.width_is_free]

    def can_improve(self, choice: Choice) -> bool:
        """Whether any layer is left that may go from integers to float, or else any activation to 16 bits."""
        if self._target.conventions.integers_everywhere:
            return not choice.widened.issuperset(self._widenable)
        return not self._pinned_layers.issuperset(choice.integer_layers)

    def choose(self, budget: float) -> Choice:
        """Return the fastest choice whose activations add at most this many tolerances of error."""
        if self._target.conventions.integers_everywhere:
            wide = frozenset() if self._is_good_as_planned(budget) else self._wide(budget)
            return Choice(frozenset(self.structure.layers), {}, wide)
        # The errors take a backward pass. They matter only if integers save time, and err too much.
        fastest = self._problem({name: {"static": 0.0} for name in self._quantizers}).solve(budget)
        if not fastest.integer_layers or self._is_good_as_planned(budget):
            return fastest
        return self._problem(self._errors).solve(budget)

    def _is_good_as_planned(self, budget: float) -> bool:
        return budget > 0 and self._planned_error <= budget

    def _problem(self, errors: Errors) -> Problem:
        return Problem(self.structure, self._costs, errors, self._pinned_layers, self._pinned_junctions)

    def error_of(self, finished: ir.Model) -> float:
        """Return the error of a calibrated copy of the model on the held-out samples, in tolerances."""
        return worst_excess(errors_on(finished, self._held_out, exact=self._float_outputs))

    def _wide(self, budget: float) -> frozenset[str]:
        shapes = self._shapes[0]
        elements = {name: math.prod(shapes[name_of(self._quantizers[name].x)]) for name in self._widenable}
        return choose_wide(self._static_errors, elements, budget)

    @cached_property
    def _static_errors(self) -> dict[str, float]:
        roundings = {name: self._roundings(name, []) for name in self._widenable}
        errors = predict_errors(self._model, roundings, self._source.at_most(_SAMPLES_TO_PROBE))
        return {name: forms["static"] for name, forms in errors.items()}

    @cached_property
    def _planned_error(self) -> float:
        return worst_excess(
            errors_on(self._model, self._held_out, only_activations=True, exact=self._float_outputs)
        )

    @cached_property
    def _costs(self) -> Costs:
        shapes, rows = self._shapes
        return Costs(self._model.graph, self.structure, self._target, shapes, rows)

    @cached_property
    def _shapes(self) -> tuple[Shapes, int]:
        """The shapes for one sample, and how many rows a batch then has."""
        names = tensors_to_size(self._model.graph, self.structure)
        probe = float_model(self._model, original=False, outputs=names)
        op = Builder(probe.graph, "shape")
        keep_outputs(probe.graph, [op.Shape(value) for value in probe.graph.outputs])
        batch = next(self._source.samples.batches(self._source.indices[:1], 1))
        results = self._source.backend.open(probe).run(batch.inputs)
        sizes = (tuple(shape.tolist()) for shape in results.values())
        return dict(zip(names, sizes, strict=True)), len(batch.places)

    @cached_property
    def _errors(self) -> Errors:
        self.rescalings = find_rescalings(
            self._model, self.structure, self._source.at_most(_SAMPLES_TO_RESCALE)
        )
        edges = {
            name: layers for junction in self.structure.junctions for name, layers in junction.edges.items()
        }
        roundings = {name: self._roundings(name, edges.get(name, [])) for name in self._quantizers}
        errors = predict_errors(self._model, roundings, self._source.at_most(_SAMPLES_TO_PROBE))
        if WIDE_BITS in self._target.activation_bits:
            for name in (name for name, layers in edges.items() if self._can_widen(name, layers)):
                errors[name]["16-bit"] = errors[name]["static"] / 4 ** (
                    WIDE_BITS - self._quantizers[name].grid.num_bits
                )
        return errors

    def _can_widen(self, name: str, layers: list[str]) -> bool:
        """onnxruntime rounds a matrix product's 16-bit input to 8 bits again, which no simulation would show."""
        has_product = any(self.structure.layers[layer].is_product for layer in layers)
        is_rounded_again = has_product and self._target.conventions.runs_in_onnxruntime
        return self._quantizers[name].width_is_free and not is_rounded_again

    def _roundings(self, name: str, layers: list[str]) -> dict[Form, Rounding]:
        quantizer = self._quantizers[name]
        low, high = quantizer.stored_range()

        def static(x: Array) -> Array:
            return np.asarray(quantizer.grid.fake_quantize(NUMPY, x, low.min(), high.max()))

        forms: dict[Form, Rounding] = {"static": static}
        if name in self.rescalings:
            forms["rescaled"] = partial(self.rescalings[name].round, quantizer)
        if layers and quantizer.width_is_free and can_be_dynamic(quantizer, layers, self._target):
            forms["dynamic"] = partial(quantize_rows, grid=quantizer.grid)
        return forms
