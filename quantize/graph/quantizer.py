"""Quantizer nodes and their variables: making them, finding them and changing how they get their range."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from quantize.graph.blocks import Blocks, has_blocks
from quantize.graph.record import GLOBAL_VARIABLES, Record
from quantize.operators.grid import NUMPY, Grid
from quantize.operators.op_types import FIXED, LAST_VALUE, MOVING_AVG, QUANTIZERS
from quantize.operators.quantizers import (
    FLOOR,
    IS_TRAINING,
    MAX,
    MAX_BIASED,
    MAX_STEP,
    MIN,
    MIN_BIASED,
    MIN_STEP,
    SCALE,
    may_train,
)
from rewrites.builder import DOMAIN, Builder
from rewrites.errors import QuantizeError
from rewrites.values import Array, array_of, assign, attribute, input_of, name_of, optional_input

DEFAULT_EMA_DECAY = 0.999

# These keys of node metadata hold, in order: the prefix of the quantizer's variables; the initial range of a
# quantizer that was frozen before it saw data; a mark for weights; a mark for a bit width that calibration
# may change; and the fields of `Imported`.
_PREFIX_KEY = "onnx_qat.variables"
_UNSET_KEY = "onnx_qat.unset"
_WEIGHT_KEY = "onnx_qat.weight"
_FREE_WIDTH_KEY = "onnx_qat.free_width"
_IMPORTED_KEY = "onnx_qat.imported"
# After this many time constants, a moving average's bias towards its initial 0 is negligible.
_SETTLED = 20


def variable_names(prefix: str) -> dict[int, str]:
    """The variables' names, as in TensorFlow, by position among the node's inputs."""
    hidden = f"{prefix}/{prefix}"
    return {
        MIN: f"{prefix}/min",
        MAX: f"{prefix}/max",
        MIN_BIASED: f"{hidden}/min/biased",
        MIN_STEP: f"{hidden}/min/local_step",
        MAX_BIASED: f"{hidden}/max/biased",
        MAX_STEP: f"{hidden}/max/local_step",
    }


@dataclass(frozen=True)
class Imported:
    """What a range alone cannot reproduce of another tool's scale and zero point."""

    # Adding this to our levels gives the file's: asymmetric grids count from 0 here, and may be signed there.
    offset: int = 0
    # Each pair is a channel and its scale, for the few scales that no float32 range reproduces exactly.
    scales: list[tuple[int, float]] = field(default_factory=list)

    def exact(self, scale: Array) -> Array:
        """The scale, with the file's exact value in each channel whose range has not changed since the import."""
        flat = scale.flatten()
        for channel, own in self.scales:
            if np.isclose(flat[channel], own, rtol=1e-6, atol=0):
                flat[channel] = own
        return flat.reshape(scale.shape)


@dataclass(frozen=True)
class Quantizer:
    """A view of one quantizer node."""

    node: ir.Node

    @property
    def x(self) -> ir.Value:
        return input_of(self.node, 0)

    @property
    def y(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def blocks(self) -> Blocks | None:
        """The nodes that give it a row for each block of a matrix, if its granularity is by block."""
        if not has_blocks(self.node):
            return None
        return Blocks.around(self.node, self.stored_range()[0].size)

    @property
    def source(self) -> ir.Value:
        """The tensor that it quantizes: `x`, or the matrix whose blocks `x` holds."""
        return self.x if (blocks := self.blocks) is None else blocks.weight

    @property
    def result(self) -> ir.Value:
        """The quantized tensor that the readers of `source` read instead."""
        return self.y if (blocks := self.blocks) is None else blocks.joined

    @property
    def range_variables(self) -> list[ir.Value]:
        return [self.variables[MIN], self.variables[MAX]]

    @property
    def grid(self) -> Grid:
        return Grid.of(self.node)

    @property
    def axis(self) -> int | None:
        return attribute(self.node, "axis") if attribute(self.node, "per_channel") else None

    @property
    def is_fixed(self) -> bool:
        return self.node.op_type == FIXED

    @property
    def is_observed(self) -> bool:
        return may_train(self.node)

    @property
    def is_weight(self) -> bool:
        return _WEIGHT_KEY in self.node.metadata_props or self.x.is_initializer()

    @property
    def floor(self) -> ir.Value | None:
        return optional_input(self.node, FLOOR) if self.node.op_type == LAST_VALUE else None

    @property
    def prefix(self) -> str:
        return self.node.metadata_props.get(_PREFIX_KEY) or name_of(input_of(self.node, MIN)).removesuffix(
            "/min"
        )

    @property
    def variables(self) -> dict[int, ir.Value]:
        """The initializers behind the node's state, by input position."""
        if self.is_fixed:
            return {}
        assert self.node.graph is not None
        has_hidden_state = self.node.op_type == MOVING_AVG and len(self.node.inputs) > MIN_BIASED
        names = {i: name for i, name in variable_names(self.prefix).items() if i <= MAX or has_hidden_state}
        initializers = self.node.graph.initializers
        return {i: initializers.get(name) or input_of(self.node, i) for i, name in names.items()}

    @property
    def has_seen_data(self) -> bool:
        """False for a moving average that still holds its initial range, even if it was frozen since."""
        if MIN_STEP in self.variables:
            return bool(array_of(self.variables[MIN_STEP]))
        unset = self.node.metadata_props.get(_UNSET_KEY)
        return unset is None or unset != self._range_as_text()

    def _range_as_text(self) -> str:
        low, high = self.stored_range()
        return f"{low.min(initial=0)} {high.max(initial=0)}"

    @property
    def width_is_free(self) -> bool:
        return _FREE_WIDTH_KEY in self.node.metadata_props

    def free_width(self) -> None:
        self.node.metadata_props[_FREE_WIDTH_KEY] = "1"

    def set_width(self, num_bits: int) -> None:
        self.node.attributes["num_bits"] = ir.AttrInt64("num_bits", num_bits)
        self.node.metadata_props.pop(_FREE_WIDTH_KEY, None)

    def set_grid(self, grid: Grid) -> None:
        for each in ir.convenience.convert_attributes(grid.attributes()):
            self.node.attributes[each.name] = each

    @property
    def imported(self) -> Imported | None:
        text = self.node.metadata_props.get(_IMPORTED_KEY)
        return None if text is None else Imported(**json.loads(text))

    def mark_as_imported(self, imported: Imported) -> None:
        self.node.metadata_props[_IMPORTED_KEY] = json.dumps(asdict(imported))

    def mark_as_weight(self) -> None:
        self.node.metadata_props[_WEIGHT_KEY] = "1"

    def stored_range(self) -> tuple[Array, Array]:
        if self.is_fixed:
            low, high = (np.array(attribute(self.node, end), np.float32) for end in ("min", "max"))
            return low, high
        return array_of(self.variables[MIN]), array_of(self.variables[MAX])

    def set_range(self, low: npt.ArrayLike, high: npt.ArrayLike) -> None:
        """Store a range. A moving average goes on as if it had seen nothing else for a long time."""
        variables = self.variables
        self.node.metadata_props.pop(_UNSET_KEY, None)
        for end, biased, step, given in ((MIN, MIN_BIASED, MIN_STEP, low), (MAX, MAX_BIASED, MAX_STEP, high)):
            array = np.asarray(given, np.float32).reshape(array_of(variables[end]).shape)
            assign(variables[end], array)
            if biased in variables:
                assign(variables[biased], array)
                assign(variables[step], np.float32(round(_SETTLED / attribute(self.node, "ema_weight"))))

    def scale(self, op: Builder, stored: bool = False) -> ir.Value:
        """This step's scale, or with `stored` the scale of the stored range, which depends on no other node."""
        if self.is_fixed:
            return op.constant(self.grid.scale(NUMPY, *self.stored_range()))
        if not stored:
            return self.node.outputs[SCALE]
        scale: ir.Value = self.grid.scale(op, self.variables[MIN], self.variables[MAX])
        return scale

    def set_floor(self, floor: ir.Value) -> None:
        self.node.resize_inputs(FLOOR + 1)
        self.node.replace_input_with(FLOOR, floor)

    def remove_floor(self) -> None:
        if self.floor is not None:
            self.node.resize_inputs(MAX + 1)

    def freeze(self) -> None:
        """Use the stored range from now on. Call `unthread_state` first, and `thread_state` afterwards."""
        if self.is_fixed:
            return
        if not self.has_seen_data:
            self.node.metadata_props[_UNSET_KEY] = self._range_as_text()
        self.node.attributes["is_training"] = ir.AttrInt64("is_training", 0)
        if self.floor is None:
            self.node.resize_inputs(MAX + 1)
        else:
            self.node.replace_input_with(IS_TRAINING, None)
        self.node.resize_outputs(SCALE + 1)


def is_quantizer(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in QUANTIZERS


def count_quantizers(graph: ir.Graph) -> int:
    return sum(1 for _ in quantizers_in(graph))


def quantizers_in(graph: ir.Graph) -> Iterator[Quantizer]:
    return map(Quantizer, filter(is_quantizer, graph))


def add_fixed_quantizer(
    op: Builder, x: ir.Value, grid: Grid, low: float, high: float, name: str
) -> Quantizer:
    with op.scope(name):
        return Quantizer(op.custom(FIXED, x, like=[x], min=float(low), max=float(high), **grid.attributes()))


@dataclass(frozen=True)
class RangePolicy:
    """How a quantizer with variables gets its range."""

    op_type: str
    init_min: float = -6.0
    init_max: float = 6.0
    is_training: bool | ir.Value = True
    ema_decay: float = DEFAULT_EMA_DECAY
    collection: str | None = None


def fresh_prefix(op: Builder, wanted: str) -> str:
    prefix, count = wanted, 0
    while any(name in op.names for name in variable_names(prefix).values()):
        count += 1
        prefix = f"{wanted}_{count}"
    return prefix


def add_quantizer(
    op: Builder, record: Record, x: ir.Value, grid: Grid, axis: int | None, policy: RangePolicy, prefix: str
) -> Quantizer:
    """Add a node on the variables of this prefix, made where missing. Call `thread_state` afterwards."""
    mode = policy.is_training if isinstance(policy.is_training, ir.Value) else None
    shape = () if axis is None else (_channel_count(x, axis),)
    initial = {MIN: np.full(shape, policy.init_min), MAX: np.full(shape, policy.init_max)}
    if policy.op_type == MOVING_AVG and (mode is not None or policy.is_training):
        initial |= {MIN_BIASED: np.zeros(shape), MIN_STEP: np.zeros(())}
        initial |= {MAX_BIASED: np.zeros(shape), MAX_STEP: np.zeros(())}
    names = variable_names(prefix)
    low, high, *hidden = (_variable(op, record, names[index], array) for index, array in initial.items())
    if policy.collection and policy.collection != GLOBAL_VARIABLES:
        record.add_to(policy.collection, name_of(low), name_of(high))
    with op.scope(prefix):
        node = op.custom(
            policy.op_type,
            *(x, low, high, mode, *hidden),
            like=[x, low, high, low, *hidden],
            per_channel=axis is not None,
            axis=-1 if axis is None else int(axis),
            is_training=mode is not None or bool(policy.is_training),
            # The node stores 1 - decay, because float32 would lose most digits of that difference in the decay itself.
            ema_weight=1.0 - float(policy.ema_decay) if policy.op_type == MOVING_AVG else None,
            **grid.attributes(),
        )
    node.metadata_props[_PREFIX_KEY] = prefix
    return Quantizer(node)


def _channel_count(x: ir.Value, axis: int) -> int:
    if x.shape is not None and not -len(x.shape) <= axis < len(x.shape):
        raise QuantizeError(f"'{x.name}' has the shape {x.shape}, so no axis {axis}; quantize it per tensor")
    count = None if x.shape is None else x.shape[axis]
    if not isinstance(count, int):
        raise QuantizeError(f"the size of '{x.name}' along axis {axis} is unknown; quantize it per tensor")
    return count


def _variable(op: Builder, record: Record, name: str, initial: Array) -> ir.Value:
    existing = op.graph.initializers.get(name)
    if existing is None:
        record.add_to(GLOBAL_VARIABLES, name)
        return op.initializer(name, initial.astype(np.float32))
    if array_of(existing).shape != initial.shape:
        raise QuantizeError(
            f"the variable '{name}' has the shape {list(array_of(existing).shape)}, and this quantizer needs "
            f"{list(initial.shape)}; use another name_prefix"
        )
    return existing


def unthread_state(graph: ir.Graph, record: Record) -> None:
    """Undo `thread_state`: every quantizer reads its variables directly, and none is updated."""
    updates = set()
    for quantizer in quantizers_in(graph):
        for index, variable in quantizer.variables.items():
            quantizer.node.replace_input_with(index, variable)
            updates.add(record.updates.pop(name_of(variable), None))
    kept = [value for value in graph.outputs if value.name not in updates]
    graph.outputs.clear()
    graph.outputs.extend(kept)


def thread_state(graph: ir.Graph, record: Record) -> None:
    """Sort the graph and make each observed variable's next value an output.

    Quantizers that share variables update them one after the other, in the order of the graph.
    """
    unthread_state(graph, record)
    graph.sort()
    latest: dict[ir.Value, ir.Value] = {}
    for quantizer in quantizers_in(graph):
        if quantizer.is_observed:
            for index, variable in quantizer.variables.items():
                quantizer.node.replace_input_with(index, latest.get(variable, variable))
                latest[variable] = quantizer.node.outputs[index]
    for variable, value in latest.items():
        graph.outputs.append(value)
        record.updates[name_of(variable)] = name_of(value)
