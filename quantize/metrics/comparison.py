"""Runs a float model beside a quantized file, which gets a default onnxruntime session."""

import contextlib
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from quantize.data import Batch, Samples
from quantize.data.next_tokens import IGNORED_LABEL
from quantize.graph.labels import LabelLayout
from quantize.graph.pinning import pinned_selections
from quantize.graph.record import model_outputs
from quantize.graph.roles import Roles
from quantize.metrics.fidelity import Fidelity, OutputError
from quantize.runtime.cpu.backend import CpuBackend
from quantize.runtime.progress import Progress
from rewrites.editing import keep_outputs
from rewrites.errors import QuantizeError
from rewrites.processes import new_session
from rewrites.program import CPU_PROVIDERS, RunError, SessionSettings, explained, to_numpy, to_ort
from rewrites.values import Array, name_of, required_inputs

_BATCH_SIZE, _ELEMENTS_AT_ONCE = 8, 1 << 18
# This value stands for zero error, as JSON has no infinity.
BEST_SQNR_DB = 200.0


@dataclass(frozen=True)
class LongSequence:
    """The KL divergence on a sequence longer than the samples, and on its last tokens, which came one by one."""

    tokens: int
    kl_divergence: float
    cached_kl_divergence: float


@dataclass
class Comparison:
    samples: int
    # The share of top-1 predictions that are equal, if the main output has classes.
    agreement: float | None = None
    # Its standard error. It is above 0 even if all predictions are equal, since other samples may differ.
    agreement_uncertainty: float | None = None
    # The mean cosine of the first output that is an embedding.
    cosine: float | None = None
    # Each model's share of right predictions, if the data has labels.
    float_accuracy: float | None = None
    accuracy: float | None = None
    # The signal-to-quantization-noise ratio of each float output is None where the error is not finite.
    sqnr_db: dict[str, float | None] = field(default_factory=dict)
    # The error of each output, by the measure that suits it.
    errors: dict[str, OutputError] = field(default_factory=dict)
    # The tensors that hold an index or a length which layers decide. Both models ran with the float model's.
    selections: list[str] = field(default_factory=list)
    # These are for a language model that predicts the next token.
    float_perplexity: float | None = None
    perplexity: float | None = None
    long_sequence: LongSequence | None = None

    @property
    def far_outputs(self) -> list[str]:
        return [name for name, error in self.errors.items() if error.is_far]


@dataclass(frozen=True)
class CompareOptions:
    # Agreement and accuracy are those of this output, or else of the first.
    label_output: str | None = None
    use_labels: bool = True
    threads: int = 0
    # The file is meant for hardware whose sums never saturate, so it must not be judged by those of this one.
    wide_sums: bool = False

    def session(self, path: Path) -> ort.InferenceSession:
        if self.wide_sums:
            # Integer operators on int8 activations have no kernel with wide sums.
            with contextlib.suppress(RunError):
                return open_session(path, SessionSettings(threads=self.threads, wide_sums=True).options())
        return default_session(path, self.threads)


def default_session(path: Path, threads: int) -> ort.InferenceSession:
    return open_session(path, SessionSettings(threads=threads).options())


def open_session(path: Path, options: ort.SessionOptions) -> ort.InferenceSession:
    with explained(f"onnxruntime cannot load '{path.name}'"):
        return new_session(path, options, list(CPU_PROVIDERS))


def run_session(session: ort.InferenceSession, names: Iterable[str], batch: Batch) -> dict[str, Array]:
    """Feed the session those of the batch's inputs that it has."""
    names = list(names)
    known = {each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())}
    feeds = {name: to_ort(array) for name, array in batch.inputs.items() if name in known}
    with explained("onnxruntime cannot run the model"):
        results = session.run_with_ort_values(names, feeds) if names else []
        return widened({name: to_numpy(y) for name, y in zip(names, results, strict=True) if y.is_tensor()})


def widened(outputs: Mapping[str, Array]) -> dict[str, Array]:
    """NumPy does not count bfloat16 as a float, so such outputs become float32."""
    return {name: y.astype(np.float32) if y.dtype == ml_dtypes.bfloat16 else y for name, y in outputs.items()}


class Noise:
    """Adds up, for each float tensor, its energy and that of its error. Padding does not count."""

    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self._energies: dict[str, Array] = {}

    def add(self, batch: Batch, wanted: Mapping[str, Array], got: Mapping[str, Array]) -> None:
        for name, exact in wanted.items():
            if exact.dtype.kind == "f" and name in got and got[name].shape == exact.shape:
                energies = _signal_and_noise(
                    exact, got[name], self._roles.real_positions(batch.inputs, exact)
                )
                self._energies[name] = self._energies.get(name, 0) + energies

    def sqnr_db(self) -> dict[str, float | None]:
        """Each tensor's signal-to-quantization-noise ratio in decibels. None where the error is not finite."""
        return {name: _decibels(*energy) for name, energy in self._energies.items()}

    def relative(self) -> dict[str, float]:
        """For each tensor, the energy of its error divided by its own energy."""
        return {
            name: 10 ** (-(-BEST_SQNR_DB if db is None else db) / 10) for name, db in self.sqnr_db().items()
        }

    def worst(self) -> float:
        return max(self.relative().values(), default=0.0)


@dataclass
class SampleOutputs:
    """Outputs and timings from a comparison, kept so that verifying a file needs no runs of its own."""

    # Both models' outputs for the `first_batches`.
    wanted: list[dict[str, Array]] = field(default_factory=list)
    got: list[dict[str, Array]] = field(default_factory=list)
    # The file's shortest time for a sample.
    seconds: float = math.inf


def first_batches(samples: Samples, indices: list[int]) -> list[Batch]:
    """The batches that a comparison starts with: just enough to hold the samples of a full batch."""
    batches: list[Batch] = []
    for batch in samples.batches(indices, _BATCH_SIZE):
        batches.append(batch)
        if sum(each.count for each in batches) >= samples.within_tokens(_BATCH_SIZE):
            break
    return batches


class Share:
    """The share of predictions that hit. A sample may hold many, such as one for each pixel."""

    def __init__(self) -> None:
        self._hits = self._total = 0
        self._by_sample: list[float] = []

    def add(self, hits: Array) -> None:
        self._hits += int(np.count_nonzero(hits))
        self._total += hits.size
        if hits.size:
            self._by_sample += hits.reshape(len(hits), -1).mean(axis=1).tolist()

    def result(self) -> float | None:
        return self._hits / self._total if self._total else None

    def uncertainty(self) -> float | None:
        if not self._total:
            return None
        # The second term is about one miss, which is all that a run without misses can rule out.
        variance = float(np.var(self._by_sample)) / len(self._by_sample)
        return math.sqrt(variance + 1 / (self._total + 1) ** 2)


def compare_models(
    reference: ir.Model,
    path: Path,
    samples: Samples,
    indices: list[int],
    options: CompareOptions,
    progress: Progress,
    session: ort.InferenceSession | None = None,
    sample_outputs: SampleOutputs | None = None,
) -> Comparison:
    """Compare the file with the float model, which is modified in place. `session` is the file's, if it is open.

    The two models and the samples must have gone through one `Alignment`.
    """
    roles = Roles.of(reference.graph)
    head = roles.labelled_head(options.label_output)
    session = session or options.session(path)
    sample_outputs = sample_outputs or SampleOutputs()
    names = _comparable_outputs(reference.graph, roles, session, path)
    # A `Program` reads the weights without copying them; a second default session would hold two more copies.
    program = CpuBackend(options.threads).open(reference)
    agreement, accuracies = Share(), (Share(), Share())
    noise, fidelity, seen = Noise(roles), Fidelity(roles), 0
    for batch in progress.over_batches(samples.batches(indices, _BATCH_SIZE), len(indices), "Comparing"):
        start = time.perf_counter()
        got = run_session(session, names, batch)
        sample_outputs.seconds = min(sample_outputs.seconds, (time.perf_counter() - start) / batch.count)
        wanted = widened(program.run(batch.inputs))
        if seen < samples.within_tokens(_BATCH_SIZE):
            sample_outputs.wanted.append(wanted)
            sample_outputs.got.append(got)
        seen += batch.count
        for name in names:
            if wanted[name].shape != got[name].shape:
                raise QuantizeError(
                    f"the output '{name}' has another shape in '{path.name}'; compare a model with its own export"
                )
        noise.add(batch, wanted, got)
        fidelity.add(batch, wanted, got)
        if head is None or head.name not in names:
            continue
        if wanted[head.name].dtype.kind != "f":
            # The output holds the indices of the classes that an ArgMax picked.
            picks = [np.atleast_1d(each[head.name])[batch.real_rows] for each in (wanted, got)]
            agreement.add(picks[0] == picks[1])
            if (
                options.use_labels
                and batch.labels is not None
                and batch.labels.size == wanted[head.name].size
            ):
                labels = batch.labels[batch.real_rows].reshape(picks[0].shape)
                for share, picked in zip(accuracies, picks, strict=True):
                    share.add((picked == labels)[labels != IGNORED_LABEL])
            continue
        pair, axis = (wanted[head.name], got[head.name]), head.class_axis(wanted[head.name])
        if options.use_labels and batch.labels is not None:
            layout = LabelLayout.of(head, pair[0], batch.labels, samples.label_range)
            for share, scores in zip(accuracies, pair, strict=True):
                share.add(layout.hits(head, scores[batch.real_rows], batch.labels[batch.real_rows]))
            axis = layout.axis
        if axis is not None:
            equal = np.atleast_1d(pair[0].argmax(axis) == pair[1].argmax(axis))[batch.real_rows]
            real = roles.real_positions(batch.inputs, pair[0]) if head.kind == "tokens" else None
            for hits in [equal] if real is None else map(np.compress, real[..., 0], equal):
                agreement.add(hits if real is None else hits[None])
    errors, perplexities = fidelity.result(), fidelity.perplexities() if samples.is_causal else None
    return Comparison(
        samples=len(indices),
        agreement=agreement.result(),
        agreement_uncertainty=agreement.uncertainty(),
        cosine=next((each.cosine for each in errors.values() if each.cosine is not None), None),
        float_accuracy=accuracies[0].result(),
        accuracy=accuracies[1].result(),
        sqnr_db=noise.sqnr_db(),
        errors=errors,
        selections=pinned_selections(reference.graph),
        float_perplexity=None if perplexities is None else perplexities.exact,
        perplexity=None if perplexities is None else perplexities.rounded,
    )


def _comparable_outputs(
    graph: ir.Graph, roles: Roles, session: ort.InferenceSession, path: Path
) -> list[str]:
    """Reduce the graph to its numeric outputs, which the session must have too, and return their names."""
    tensors = [value for value in model_outputs(graph) if isinstance(value.type, ir.TensorType)]
    keep_outputs(
        graph,
        [value for value in tensors if value.dtype != ir.DataType.STRING and value.name not in roles.caches],
    )
    names = list(map(name_of, graph.outputs))
    same_inputs = {each.name for each in session.get_inputs()} == set(map(name_of, required_inputs(graph)))
    if not same_inputs or not {each.name for each in session.get_outputs()}.issuperset(names):
        raise QuantizeError(
            f"'{path.name}' has other inputs or outputs than the float model; compare a model with its own export"
        )
    return names


def _signal_and_noise(wanted: Array, got: Array, real: Array | None) -> Array:
    counted, energies = (np.isfinite(wanted) & (True if real is None else real)).ravel(), np.zeros(2)
    wanted, got = wanted.ravel(), got.ravel()
    for part in (
        slice(start, start + _ELEMENTS_AT_ONCE) for start in range(0, wanted.size, _ELEMENTS_AT_ONCE)
    ):
        signal = wanted[part][counted[part]].astype(np.float64)
        energies += np.square(signal).sum(), np.square(signal - got[part][counted[part]]).sum()
    return energies


def _decibels(signal: float, noise: float) -> float | None:
    if not math.isfinite(noise):
        return None
    if noise == 0 or signal == 0:
        return BEST_SQNR_DB if noise == 0 else -BEST_SQNR_DB
    return round(10 * math.log10(signal / noise), 2)
