"""Takes a float model, or each model of a folder, to its export: the command `quantize`, and `quantize_model`."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from quantize.calibration.language import Lessons
from quantize.data import Data, DataOptions, Samples
from quantize.exporting.stage import export_in_place
from quantize.graph.files import open_model
from quantize.graph.folders import ENCODER, FIRST_STEP, MERGED, model_file
from quantize.graph.record import Record
from quantize.metrics.comparison import Comparison
from quantize.pipeline.destinations import Destinations
from quantize.pipeline.folders import drafting_folder, writes_folder
from quantize.pipeline.gate import GateOptions
from quantize.pipeline.job import Job
from quantize.pipeline.pairs import compare_pair, require_pair
from quantize.pipeline.quantizing import Outcome, Quantization, QuantizeOptions
from quantize.pipeline.without_data import quantize_without_data, refuse_options_for_data
from quantize.pipeline.writing import Export, ModelFile
from quantize.planning.rewriter import rewrite
from quantize.runtime.progress import Progress
from quantize.runtime.ranks import Ranks
from rewrites.errors import QuantizeError
from rewrites.loading import ModelSource, source_files
from rewrites.saving import bytes_of

_SAMPLES_FOR_A_PAIR = 32


@dataclass
class Result:
    """What became of one model."""

    outcome: Outcome
    record: Record
    float_bytes: int
    came_quantized: bool
    output: Path | None = None
    # The samples that it was not fitted on, or all if there are too few.
    unseen: list[int] = field(default_factory=list)


@dataclass
class WholeRun:
    """Call it within `ranks.together()`."""

    data: Data | None
    reading: DataOptions
    options: QuantizeOptions
    progress: Progress
    ranks: Ranks
    # For an encoder-decoder, this becomes the comparison of the two together.
    pair: Comparison | None = None
    _lessons: Lessons = field(default_factory=dict)

    def quantize(self, source: ModelSource, file: ModelFile | None) -> list[Result]:
        """Return a result for each model. Without a `file`, every rank gets the export."""
        if self.data is None:
            refuse_options_for_data(self.options, self.reading)
            if file is not None and not self.ranks.leads:
                return []
        if not isinstance(source, str | os.PathLike):
            return [self._one(source, file, self.options)]
        if file is None or not writes_folder(source, file.path):
            return [self._one(model_file(Path(source)), file, self.options)]
        return self._folder(Path(source), file)

    def _folder(self, source: Path, file: ModelFile) -> list[Result]:
        training, results = self.options.training, []
        own: list[object] = [self.data, self.reading.tokenizer, self.options.rewriting.plan]
        own += [
            training.validation_data,
            training.teacher,
            training.loss_graph,
            training.checkpoint,
            training.log,
        ]
        kept = [Path(each) for each in own if isinstance(each, str | os.PathLike)]
        with drafting_folder(source, file.path, kept, self.ranks.leads) as drafts:
            for name in ("checkpoint", "log", "teacher", "loss_graph") if len(drafts) > 1 else ():
                if getattr(training, name) is not None:
                    raise QuantizeError(
                        f"--{name.replace('_', '-')} is for one model, and '{source}' holds {len(drafts)}; "
                        "leave it out, or quantize each file by itself"
                    )
            if (
                len(drafts) > 1
                and next(iter(drafts)).name == ENCODER
                and training.loss not in (None, "distill")
            ):
                raise QuantizeError(
                    "an encoder-decoder's folder trains on what the float model generates; leave out --loss, "
                    "or train each decoder on arrays with labels"
                )
            for model, draft in drafts.items():
                options = (
                    _for_encoder(self.options) if model.name == ENCODER and len(drafts) > 1 else self.options
                )
                with _naming(model.name) if len(drafts) > 1 else contextlib.nullcontext():
                    results.append(self._one(model, replace(file, path=draft), options))
                results[-1].output = file.path / model.relative_to(source)
            self._check_pair(drafts, results)
        return results

    def _check_pair(self, drafts: dict[Path, Path], results: list[Result]) -> None:
        names = [model.name for model in drafts]
        if not isinstance(self.data, Samples) or names[0] != ENCODER or not {FIRST_STEP, MERGED} & set(names):
            return
        if self.ranks.leads:
            self.pair = compare_pair(drafts, self.data, results[1].unseen[:_SAMPLES_FOR_A_PAIR], self.options)
        require_pair(self.ranks.broadcast(self.pair) or Comparison(0), self.options)

    def _one(self, source: ModelSource, file: ModelFile | None, options: QuantizeOptions) -> Result:
        model, files = open_model(source), Destinations()
        float_bytes, output = bytes_of(source_files(model)), None if file is None else file.path
        # The other ranks may be on machines that lack the output's folder.
        if file is not None and self.ranks.leads:
            files.reads(*source_files(model), self.data, self.reading.tokenizer, options.rewriting.plan)
            files.writes_model(file.path, file.external_data)
            files.check()
        if self.data is None:
            model = rewrite(model, options.rewriting, has_data=False)
            record = Record.of(model.graph)
            return Result(quantize_without_data(model, options, file), record, float_bytes, False, output)
        settings = options.threads, self.progress, self.ranks, options.rewriting, options.training, files
        job = Job(model, self.data, self.reading, *settings, options.device)
        del model
        job.lessons, record = self._lessons, Record.of(job.model.graph)
        if isinstance(source, Path) and source.name == ENCODER:
            # The decoders make their samples from these, and the data may be readable only once.
            self.data = job.samples
        outcome = Quantization(job, source, options, self.progress, self.ranks).run(file)
        unseen = job.held_out(options.training.seed) or list(range(len(job.samples)))
        if outcome.export is None and file is None:
            outcome.export = Export(export_in_place(job.model, options.export))
        return Result(outcome, record, float_bytes, job.came_quantized, output, unseen)


def _for_encoder(options: QuantizeOptions) -> QuantizeOptions:
    """The gates and the labels are about the tokens that the decoder picks."""
    gate = GateOptions(min_agreement=0 if options.gate.min_agreement == 0 else None)
    return replace(options, gate=gate, training=replace(options.training, loss="distill"))


@contextlib.contextmanager
def _naming(file: str) -> Iterator[None]:
    try:
        yield
    except QuantizeError as error:
        error.args = (f"{file}: {error}",)
        raise
