"""The public functions that calibrate, train and export."""

import os
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from quantize.calibration.options import DEFAULT_SAMPLE_LIMIT, CalibrateOptions, Calibrator
from quantize.calibration.sensitivity import SAMPLES_TO_PROBE, Sensitivity, measure_sensitivities
from quantize.data import Data, DataOptions, Tokenizer
from quantize.data.image_options import Preprocess, Resize
from quantize.graph.files import finished, open_model
from quantize.graph.quantizer import quantizers_in
from quantize.optim.settings import Optimizer, Schedule
from quantize.pipeline.gate import Metric
from quantize.pipeline.job import Job
from quantize.pipeline.quantizing import QuantizeOptions
from quantize.pipeline.whole import WholeRun
from quantize.pipeline.writing import ModelFile, export_checked
from quantize.planning.rewriter import rewrite
from quantize.runtime.devices import DeviceName
from quantize.runtime.mpi import Communicator, ranks_of
from quantize.runtime.progress import QUIET
from quantize.targets.options import BatchNormMode, ExportFormat, ExportOptions, RewriteOptions
from quantize.training.options import Callback, Loss, TrainOptions
from rewrites.loading import ModelSource
from rewrites.options import options_among
from rewrites.values import name_of


def calibrate(
    graph: ModelSource,
    data: Data,
    *,
    calibrator: Calibrator = "auto",
    reconstruct: bool = False,
    reconstruct_steps: int | None = None,
    average_bits: float | None = None,
    calibration_samples: int = DEFAULT_SAMPLE_LIMIT,
    seed: int = 0,
    threads: int = 0,
    device: DeviceName = "cpu",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
    resize: Resize = "crop",
    preprocess: Preprocess | None = None,
    tokenizer: Tokenizer | None = None,
    sequence_length: int | None = None,
    communicator: "Communicator | None" = None,
) -> ir.Model:
    """A copy of a training graph whose ranges fit the data and the weights.

    Args:
        graph: The result of `create_training_graph`, or its file.
        data: A path, a mapping of input name to array, or an iterable of batches; see docs/data.md.
        calibrator: How activations get their ranges. "auto" searches them, and also corrects the weights and
            biases. "minmax", "ema", "percentile", "mse" and "entropy" only set ranges, unless `reconstruct` or
            steps follow in the same call.
        reconstruct: Also refit each layer to the float model's outputs, and below 7 bits learn the rounding block
            by block. It takes many minutes.
        reconstruct_steps: The steps for each block, which implies `reconstruct`. 0 learns nothing. By default
            they suit the model's size.
        average_bits: From 4 to 8: give 4 bits to the least sensitive weights until this is their average.
        calibration_samples: Use at most this many samples, drawn at random.
        seed: Decides that draw.
        threads: How many threads to use; 0 is one per core.
        device: "cpu", "webgpu" or "cuda"; see docs/devices.md.
        mean: For image files, what to subtract from each channel after dividing by 255.
        std: What to divide each channel by after that.
        bgr: Feed image files as BGR. `mean` and `std` are then in that order.
        resize: How an image gets the model's size: "crop" its centre, "letterbox" or "stretch".
        preprocess: A function from a Pillow image to one sample, in place of the four options above.
        tokenizer: For text, a tokenizer.json or its folder. By default it is the one beside the model.
        sequence_length: For text, the tokens in a sample: 128, unless the model fixes that.
        communicator: One of mpi4py's, whose ranks share the work. All must make the same call, and get the
            same result.
    """
    given, ranks = dict(locals()), ranks_of(communicator)
    with ranks.together():
        calibration = options_among(CalibrateOptions, given)
        job = Job(
            open_model(graph), data, options_among(DataOptions, given), threads, ranks=ranks, device=device
        )
        job.calibrate(calibration)
    return finished(job.model)


def train(
    graph: ModelSource,
    data: Data,
    steps: int,
    *,
    batch_size: int | None = None,
    loss: Loss | None = None,
    optimizer: Optimizer = "adam",
    learning_rate: float | None = None,
    schedule: Schedule = "cosine",
    label_output: str | None = None,
    micro_batch_size: int | None = None,
    max_gradient_norm: float | None = None,
    freeze: Sequence[str] = (),
    teacher: ModelSource | None = None,
    loss_graph: ModelSource | None = None,
    validation_data: Data | None = None,
    validate_every: int | None = None,
    patience: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    log: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
    seed: int = 0,
    threads: int = 0,
    device: DeviceName = "cpu",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
    resize: Resize = "crop",
    preprocess: Preprocess | None = None,
    tokenizer: Tokenizer | None = None,
    sequence_length: int | None = None,
    communicator: "Communicator | None" = None,
) -> ir.Model:
    """A copy of a training graph in its best state, if that beats the given one on held-out samples beyond chance.

    A graph that has seen no data is calibrated first. The outcome goes to the logger "onnx_qat".

    Args:
        graph: A training graph, or its file.
        data: As for `calibrate`; so are `threads`, `device`, `mean`, `std`, `bgr`, `resize`,
            `preprocess`, `tokenizer`, `sequence_length` and `communicator`.
        steps: The number of updates.
        batch_size: Samples per update, over all ranks, even if the model's own batch size is fixed. By default 64,
            and for a language model as many as hold 512 tokens.
        loss: "distill" follows the float model, "cross-entropy" the labels. The default is "both" if the
            data has labels, and else "distill". For a QDQ model with labels and no teacher it is "cross-entropy".
        optimizer: "adam", or "sgd" with momentum.
        learning_rate: One learning rate for all parameters. By default the rates are measured on the model.
        schedule: "cosine", after a short warm-up, or "constant".
        label_output: The output that the labels belong to, if not the first.
        micro_batch_size: Run at most this many samples at once, and add up their gradients. It saves memory.
        max_gradient_norm: Scale the gradients down to this length, taken as one vector, if they are longer.
        freeze: Patterns for the nodes and parameters that training leaves as they are.
        teacher: A float model with the same inputs and outputs, to follow instead of the graph's float weights.
        loss_graph: An ONNX model that computes the loss, in place of `loss`; see docs/training.md.
        validation_data: Samples to pick the best state on. By default a fifth of `data` is held out.
        validate_every: Steps between validations. By default there are 2 to 10 in all.
        patience: Stop after this many validations in a row that found no better state.
        checkpoint: A file that keeps the run's state. The same call again goes on from it.
        log: A file that gets a line of JSON for each step.
        callbacks: Each is called with the `StepResult` of every step. One that returns True ends training.
        seed: Decides which samples are held out, and the order of the others.
    """
    given, ranks = dict(locals()), ranks_of(communicator)
    with ranks.together():
        options = options_among(TrainOptions, given)
        job = Job(
            open_model(graph), data, options_among(DataOptions, given), threads, ranks=ranks, device=device
        )
        job.train(options)
    return finished(job.model)


def sensitivity(
    model: ModelSource,
    data: Data,
    *,
    seed: int = 0,
    threads: int = 0,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
    resize: Resize = "crop",
    preprocess: Preprocess | None = None,
    tokenizer: Tokenizer | None = None,
    sequence_length: int | None = None,
) -> dict[str, Sensitivity]:
    """For each weight of a float model or a training graph, how much its rounding harms the outputs.

    It looks at up to 128 samples. The other arguments are those of `calibrate`.
    """
    given, graph = dict(locals()), open_model(model)
    if not any(quantizers_in(graph.graph)):
        graph = rewrite(graph, RewriteOptions())
    job = Job(graph, data, options_among(DataOptions, given), threads)
    found = measure_sensitivities(job.alignment.pinned(graph), job.source(SAMPLES_TO_PROBE, seed))
    return {name_of(quantizer.x): each for quantizer, each in found.items()}


def quantize_model(
    model: ModelSource,
    data: Data | None = None,
    *,
    output: str | os.PathLike[str] | None = None,
    target: str = "ort-cpu",
    weight_bits: int | None = None,
    activation_bits: int | None = None,
    symmetric: bool = False,
    quant_delay: int | None = 0,
    freeze_bn_delay: int | None = None,
    scope: str | None = None,
    skip: Sequence[str] = (),
    batch_norm: BatchNormMode = "fold",
    block_size: int | None = None,
    float8: bool = False,
    format: ExportFormat = "qdq",
    min_runtime: str | None = None,
    skip_runtime_check: bool = False,
    plan: str | os.PathLike[str] | None = None,
    calibrator: Calibrator = "auto",
    reconstruct: bool = False,
    reconstruct_steps: int | None = None,
    average_bits: float | None = None,
    calibration_samples: int = DEFAULT_SAMPLE_LIMIT,
    min_agreement: float | None = None,
    max_drop: float | None = None,
    metric: Metric | None = None,
    steps: int = 0,
    batch_size: int | None = None,
    loss: Loss | None = None,
    optimizer: Optimizer = "adam",
    learning_rate: float | None = None,
    schedule: Schedule = "cosine",
    label_output: str | None = None,
    micro_batch_size: int | None = None,
    max_gradient_norm: float | None = None,
    freeze: Sequence[str] = (),
    teacher: ModelSource | None = None,
    loss_graph: ModelSource | None = None,
    validation_data: Data | None = None,
    validate_every: int | None = None,
    patience: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    log: str | os.PathLike[str] | None = None,
    callbacks: Sequence[Callback] = (),
    seed: int = 0,
    threads: int = 0,
    device: DeviceName = "cpu",
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
    resize: Resize = "crop",
    preprocess: Preprocess | None = None,
    tokenizer: Tokenizer | None = None,
    sequence_length: int | None = None,
    communicator: "Communicator | None" = None,
) -> ir.Model:
    """The export of a float model: `create_training_graph`, `calibrate`, `train` and `export` in turn.

    With no steps it only calibrates. Without data, the weights become integers and nothing is measured.
    Each argument is that of its stage, but for the gates, which calibration spends precision to meet.

    Args:
        output: Also write the export here. For a model's folder this is a folder, with all its other files. If
            that holds several models, the last decoder is returned.
        min_agreement: The least share of top-1 predictions that must equal the float model's. 0 accepts any export.
        max_drop: How much accuracy on the labels, or how much of `metric`, the export may lose.
        metric: A function from an onnxruntime session to a score that is higher if better. It gets the float
            model and each candidate. Without `max_drop`, the score may drop by 1% of the float model's.

    Raises:
        AccuracyError: If the export misses a gate, or is far from float although no gate or width was given.
    """
    given, ranks = dict(locals()), ranks_of(communicator)
    with ranks.together():
        run = WholeRun(data, options_among(DataOptions, given), QuantizeOptions.among(given), QUIET, ranks)
        results = run.quantize(model, None if output is None else ModelFile(Path(output)))
        last = ranks.broadcast(results[-1].output if ranks.leads else None)
    exported = results[-1].outcome.export if results else None
    return open_model(last or model) if exported is None else exported.model


def export(
    graph: ModelSource,
    format: ExportFormat = "qdq",
    *,
    min_runtime: str | None = None,
    skip_runtime_check: bool = False,
) -> ir.Model:
    """A standard model that computes what the eval graph does. A training graph becomes one first.

    An export that fails ONNX's checker, or that onnxruntime or the target's runtime cannot load,
    raises a `QuantizeError`.

    Args:
        graph: A training graph or an eval graph, or its file.
        format: "qdq" has QuantizeLinear and DequantizeLinear around float operators. "qoperator" has
            onnxruntime's integer operators in their place.
        min_runtime: A release of onnxruntime from "1.17" on, which the export must load in.
        skip_runtime_check: Do not verify it in OpenVINO, TensorRT or the HTP's simulator, even if that is installed.
    """
    return export_checked(open_model(graph), ExportOptions(format, min_runtime, skip_runtime_check)).model
