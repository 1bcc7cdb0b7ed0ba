"""What is measured. A trial writes a quantized file for a folder that a recipe under models/ made."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import quantize
from benchmarks.accuracy.language import command
from benchmarks.accuracy.peers import genai_builder, nncf_quantizer, onnxruntime_blocks, onnxruntime_quantizer
from benchmarks.accuracy.runtimes import Runtime, onnxruntime, openvino

# The first four have all trials, and the others those of the defaults.
MAIN_MODELS = ("fashion", "resnet18", "distilbert", "minilm")
OTHER_MODELS = (
    *("mobilenetv2", "mobilenetv3", "efficientnet", "dinov2"),
    *("resnet50.a1_in1k", "convnext_atto.d2_in1k", "deit_tiny_patch16_224.fb_in1k"),
)
LANGUAGE_MODELS = ("smollm2", "smollm2-optimum", "distilgpt2", "pythia")
CALIBRATORS = ("auto", "minmax", "ema", "percentile", "mse", "entropy")
RANDOM_ASSIGNMENTS = 10
AVERAGE_BITS = 5
SEEDS = 3


@dataclass(frozen=True)
class Trial:
    table: str
    model: str
    setting: str
    # It may return figures of its own.
    write: Callable[[Path, Path], dict[str, float] | None]
    # Calibrators are compared on training samples that they did not see, as the default is chosen by that.
    scored_on: str = "test.npz"
    runtime: Runtime = onnxruntime

    @property
    def key(self) -> str:
        return f"{self.table}/{self.model}/{self.setting}"


def ours(data: str | None = "calibration.npz", **options: Any) -> Callable[[Path, Path], None]:
    return lambda folder, output: quantize.save(
        quantize.quantize_model(folder / "model.onnx", folder / data if data else None, **options), output
    )


def wide_layers(sizes: dict[str, int]) -> Iterator[set[str]]:
    """Layers get 8 bits in a random order, each if the budget still has room for it. No choice comes twice."""
    seen = []
    for seed in itertools.count():
        room, wide = sum(sizes.values()) * (AVERAGE_BITS - 4) / 4, set()
        for name in np.random.default_rng(seed).permutation(list(sizes)):
            if sizes[name] <= room:
                room -= sizes[name]
                wide.add(name)
        if wide not in seen:
            seen.append(wide)
            yield wide


def random_assignment(number: int) -> Callable[[Path, Path], None]:
    def write(folder: Path, output: Path) -> None:
        weights = onnx.load(folder / "model.onnx").graph.initializer
        sizes = {each.name: int(np.prod(each.dims)) for each in weights if each.dims[1:]}
        wide = next(itertools.islice(wide_layers(sizes), number, None))
        rules = [f'[[rule]]\nmatch = "{name}"\nweight_bits = 8' for name in sorted(wide)]
        output.with_suffix(".toml").write_text("\n".join(["weight_bits = 4", *rules]))
        ours(plan=output.with_suffix(".toml"))(folder, output)

    return write


def trials() -> Iterator[Trial]:
    for model in MAIN_MODELS:
        yield Trial("eight", model, "onnx-qat", ours())
        yield Trial("eight", model, "onnxruntime", onnxruntime_quantizer)
        yield Trial("eight", model, "NNCF", nncf_quantizer)
    for model in OTHER_MODELS:
        yield Trial("defaults", model, "defaults", ours())
    yield Trial("defaults", "efficientnet", "--activation-bits 8", ours(activation_bits=8))
    yield Trial("defaults", "minilm", "no data", ours(None))
    yield from training_trials()
    yield Trial("targets", "resnet18", "openvino, in OpenVINO", ours(target="openvino"), runtime=openvino)
    yield Trial("targets", "resnet18", "--format qoperator", ours(format="qoperator"))
    yield Trial("targets", "distilbert", "W4, --block-size 32", ours(weight_bits=4, block_size=32))
    yield Trial("mixed", "resnet18", f"--average-bits {AVERAGE_BITS}", ours(average_bits=AVERAGE_BITS))
    for number in range(RANDOM_ASSIGNMENTS):
        yield Trial("mixed", "resnet18", f"random {number}", random_assignment(number))
    for model in MAIN_MODELS:
        for calibrator in CALIBRATORS:
            write = ours(calibrator=calibrator, min_agreement=0)
            yield Trial("calibrators", model, calibrator, write, scored_on="validation.npz")
    yield from language_trials()


def on_first(count: int, labelled: bool, **options: Any) -> Callable[[Path, Path], None]:
    def write(folder: Path, output: Path) -> None:
        arrays = np.load(folder / "train.npz")
        data = {name: arrays[name][:count] for name in arrays if labelled or name != "labels"}
        quantize.save(quantize.quantize_model(folder / "model.onnx", data, **options), output)

    return write


def training_trials() -> Iterator[Trial]:
    steps, long_run = {"steps": 300}, {"steps": 3000}
    short, learned = {"steps": 200, "batch_size": 8}, {"reconstruct": True}
    for model, bits, count, labelled, settings in (
        ("fashion", (8, 8), 20000, True, [{}, steps]),
        ("fashion", (4, 4), 512, False, [{}, steps, learned]),
        ("fashion", (4, 4), 20000, True, [{}, steps, long_run]),
        ("fashion", (2, 4), 512, False, [{}, steps, learned]),
        ("fashion", (2, 4), 20000, True, [{}, steps, long_run, learned | {"steps": 2000}]),
        ("mobilenetv2", (4, 8), 500, False, [{}, short]),
    ):
        for options, seed in itertools.product(settings, range(SEEDS)):
            given = {"weight_bits": bits[0], "activation_bits": bits[1], "seed": seed} | options
            samples = f"{count:,}{' labelled' if labelled else ''}"
            setting = f"W{bits[0]}A{bits[1]}; {samples}; {_flags(options)}; {seed}"
            yield Trial("training", model, setting, on_first(count, labelled, **given))
    poor_start = {"calibrator": "mse", "steps": 200, "batch_size": 16}
    for model, bits, count, settings in (
        ("mobilenetv2", (4, 8), 500, [{}, poor_start, learned]),
        ("resnet18", (4, 4), 500, [{}, learned]),
        ("distilbert", (4, 8), 128, [{}, learned]),
    ):
        for options in settings:
            write = on_first(count, False, weight_bits=bits[0], activation_bits=bits[1], **options)
            yield Trial("four", model, f"W{bits[0]}A{bits[1]} {_flags(options)}".strip(), write)


def _flags(options: dict[str, Any]) -> str:
    flags = (f"--{name.replace('_', '-')} {value}".removesuffix(" True") for name, value in options.items())
    return " ".join(flags)


def language_trials() -> Iterator[Trial]:
    blocks = "--weight-bits 4 --block-size 32"
    for model in LANGUAGE_MODELS:
        yield Trial("language", model, "defaults", command())
        yield Trial("language", model, "W4, blocks of 32", command(blocks))
        if model == "smollm2":
            yield Trial("language", model, "no data", command(with_text=False))
            trained = command(f"{blocks} --reconstruct --steps 100")
            yield Trial("language", model, "W4, blocks of 32, --reconstruct --steps 100", trained)
            for bits in (8, 4):
                yield Trial(
                    "language", model, f"onnxruntime, W{bits}, blocks of 32", onnxruntime_blocks(bits)
                )
            yield Trial("language", model, "onnxruntime-genai's builder, int4", genai_builder)
