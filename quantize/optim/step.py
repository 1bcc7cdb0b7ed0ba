"""One step of training, as one program, or as two where a batch comes in parts or is shared among ranks."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantize.data import Batch
from quantize.graph.modes import STEP_VARIABLE
from quantize.graph.record import GLOBAL_VARIABLES, Record
from quantize.optim import merging
from quantize.optim.objective import Objective
from quantize.optim.optimizers import LearningRate, add_optimizer
from quantize.optim.packing import unpacked
from quantize.optim.settings import FitSettings
from quantize.runtime.backend import Backend
from quantize.runtime.ranks import ALONE, Ranks
from quantize.runtime.state import State
from rewrites.autodiff import GradientBuilder, NoGradientError, prepare_for_gradients
from rewrites.autodiff.transform import GRADIENT_OPSET
from rewrites.builder import Builder
from rewrites.editing import keep_outputs
from rewrites.errors import QuantizeError
from rewrites.inference import forget_shapes
from rewrites.passes.opset import with_opset
from rewrites.values import Array, array_of, find_values, name_of, required_inputs

_GRADIENTS = "gradients"


class NothingToTrainError(QuantizeError):
    """No gradient reaches any variable."""


class Step:
    """Trains the variables in `stores`. If it is `uniform`, every part of a batch has the example's shapes."""

    def __init__(
        self,
        model: ir.Model,
        objective: Objective,
        rates: Mapping[str, LearningRate],
        settings: FitSettings,
        backend: Backend,
        example: Batch,
        uniform: bool,
        ranks: Ranks = ALONE,
    ) -> None:
        self._objective, self._backend, self._ranks = objective, backend, ranks
        self._shapes = _shapes_of(example) if uniform else None
        self.obstacles: list[NoGradientError] = []
        single_program = uniform and example.count == settings.batch_size and ranks.size == 1
        blocks = merging.blocks_to_merge(model.graph) if ranks.size > 1 else {}
        model = specialized(model, example if uniform else None, objective.opset)
        backend.before_gradients(model, rates)
        graph, record = model.graph, Record.of(model.graph)
        op = GradientBuilder(
            graph, "training", on_missing=self.obstacles.append, overrides=backend.gradient_rules
        )
        loss_graph = objective.add_loss(op)
        self._target_names = loss_graph.inputs
        loss = op.Sum(*(loss_graph.terms if single_program else self._weighted(op, loss_graph.terms)))
        gradients = self._differentiate(op, loss, find_values(graph, list(rates)))
        self.trained = {name_of(variable): array_of(variable).size for variable in gradients}
        self._loss = name_of(op.output("loss", loss))
        without_updates = set(graph)

        observed = {name: array_of(graph.initializers[name]) for name in record.collection(GLOBAL_VARIABLES)}
        state = State(
            {name: array for name, array in observed.items() if name in record.updates}, dict(record.updates)
        )
        self._update = None
        self._sums: list[str] = []
        if single_program:
            add_optimizer(op, state, gradients, rates, settings, backend)
            self.stores, self._parts = [backend.allocate(state)], state.parts
        else:
            updater, optimizer_state = self._accumulate(op, state, gradients, rates, settings)
            self.stores = [
                backend.allocate(state, blocks | {_GRADIENTS: self._sums}),
                backend.allocate(optimizer_state),
            ]
            self._parts = optimizer_state.parts
            _finish(updater.graph, optimizer_state)
            self._update = backend.open(updater, self.stores[::-1], optimizer_state.updates)
        _finish(graph, state, self._loss)
        # An update that runs right after its gradient finds it in the cache, and lets it be freed early.
        backend.schedule(graph, set(graph) - without_updates)
        self._program = backend.open(model, self.stores, state.updates, in_order=True)
        # This is the number of bytes that each rank sends in a step.
        self.shared_bytes = sum(self.stores[0].block(name).nbytes for name in (*blocks, _GRADIENTS) if blocks)

    def _weighted(self, op: Builder, terms: list[ir.Value]) -> list[ir.Value]:
        """Weight each term by this part's share in it, so that the parts' losses add up to the batch's."""
        shares = op.input("shares", like=ir.val("", ir.DataType.FLOAT, [len(terms)]))
        self._shares = name_of(shares)
        return [op.Mul(term, op.Gather(shares, index)) for index, term in enumerate(terms)]

    def _differentiate(
        self, op: GradientBuilder, loss: ir.Value, variables: list[ir.Value]
    ) -> dict[ir.Value, ir.Value]:
        forward = list(op.graph)
        found = op.backpropagate(forward, [(loss, op.constant(1.0))], variables)
        gradients = {
            variable: each for variable, each in zip(variables, found, strict=True) if each is not None
        }
        if not gradients:
            cause = self.obstacles[0] if self.obstacles else "the loss depends on no free parameter"
            remedy = "calibrate the model without steps, or freeze less of it"
            raise NothingToTrainError(f"nothing can be trained ({cause}); {remedy}")
        self._backend.after_gradients(op, set(forward), gradients.values())
        return gradients

    def _accumulate(
        self,
        op: Builder,
        state: State,
        gradients: Mapping[ir.Value, ir.Value],
        rates: Mapping[str, LearningRate],
        settings: FitSettings,
    ) -> tuple[ir.Model, State]:
        """Let the graph add up its gradients, and make a second one that applies the sums."""
        carry = op.input("carry", like=ir.val("", ir.DataType.FLOAT, ()))
        self._carry = name_of(carry)
        updater = Builder(ir.Graph([], [], nodes=[], opset_imports={"": op.opset}, name="update"))
        updater.names = op.names  # The two graphs share variable stores, which look variables up by name.
        sums = {}
        for variable, gradient in gradients.items():
            total = state.zeros(op, f"{variable.name}/gradient", like=variable)
            state.update(op, total, op.Add(op.Mul(total, carry), gradient))
            self._sums.append(name_of(total))
            copy = ir.Value(
                name=variable.name, type=variable.type, shape=variable.shape, const_value=variable.const_value
            )
            updater.graph.register_initializer(copy)
            sums[copy] = ir.Value(name=total.name, type=total.type, shape=total.shape)
        updater.graph.inputs.extend(sums.values())
        optimizer_state = State()
        add_optimizer(updater, optimizer_state, sums, rates, settings, self._backend)
        return ir.Model(updater.graph, ir_version=10), optimizer_state

    def fits(self, parts: Sequence[Batch]) -> bool:
        if self._update is None and len(parts) > 1:
            return False
        return self._shapes is None or all(_shapes_of(part) == self._shapes for part in parts)

    def run(self, parts: Sequence[Batch]) -> float:
        """Take one step on this rank's share of a batch, and return the batch's loss from before the step."""
        if self._update is None:
            return self._run_part(parts[0], {})
        store, weights = self.stores[0], np.array([self._objective.weights(part) for part in parts])
        totals = np.sum(self._ranks.gather(weights.sum(axis=0)), axis=0)
        shares = (weights / np.where(totals > 0, totals, 1)).astype(np.float32)
        steps_before, loss = store.current.get(STEP_VARIABLE, np.zeros(())).copy(), 0.0
        for index, part in enumerate(parts):
            # The graph counts its runs, but its delays are meant in steps.
            if STEP_VARIABLE in store.current:
                store.set(STEP_VARIABLE, steps_before)
            feeds = {self._shares: shares[index], self._carry: np.array(index > 0, np.float32)}
            loss += self._run_part(part, feeds)
        if self._ranks.size > 1:
            self._ranks.add_up(store.block(_GRADIENTS))
            own = loss, merging.own_blocks(store), sum(part.count for part in parts)
            losses, blocks, counts = zip(*self._ranks.gather(own), strict=True)
            merging.merge(store, blocks, counts)
            loss = sum(losses)
        self._update.run({})
        return loss

    def _run_part(self, part: Batch, more: dict[str, Array]) -> float:
        targets = dict(zip(self._target_names, self._objective.targets(part), strict=True))
        return float(self._program.run(part.inputs | targets | more)[self._loss])

    def variables(self) -> dict[str, Array]:
        """The variables that carry over between steps. The next step overwrites them."""
        sums = set(self._sums)
        found: dict[str, Array] = {}
        for store in self.stores:
            for name in (name for name in store.current if name not in sums):
                array = store.current[name]
                if (shapes := self._parts.get(name)) is None:
                    found[name] = array
                else:
                    found.update(zip(shapes, unpacked(array, shapes.values()), strict=True))
        return found

    def restore(self, variables: Mapping[str, Array]) -> None:
        shapes = [
            {name: array.shape for name, array in each.items()} for each in (variables, self.variables())
        ]
        if shapes[0] != shapes[1]:
            raise QuantizeError("the saved state has other variables than this release trains; start again")
        packed = {
            name: np.concatenate([variables[each].ravel() for each in parts])
            for name, parts in self._parts.items()
        }
        arrays = {**variables, **packed}
        for store in self.stores:
            for name in arrays.keys() & store.current.keys():
                store.set(name, arrays[name])


def _shapes_of(batch: Batch) -> list[tuple[int, ...]]:
    return [array.shape for array in batch.inputs.values()]


def _finish(graph: ir.Graph, state: State, *results: str) -> None:
    """Prune the graph to what these results and the updates need."""
    outputs = find_values(graph, [*results, *state.updates.values()])
    if state.completion_flags:
        op = Builder(graph, "optimizer")
        outputs.append(op.Sum(*state.completion_flags))
    keep_outputs(graph, outputs)


def specialized(model: ir.Model, example: Batch | None, opset: int) -> ir.Model:
    """A copy to differentiate. With fixed sizes, onnxruntime folds the gradients' shape arithmetic away."""
    model = model.clone()
    if example is not None:
        for value in required_inputs(model.graph):
            value.shape = ir.Shape(example.inputs[name_of(value)].shape)
    state = set(Record.of(model.graph).updates.values())
    forget_shapes(model)
    for value in model.graph.outputs:
        if value.name not in state:
            value.shape = None
    return prepare_for_gradients(with_opset(model, max(opset, GRADIENT_OPSET)))
