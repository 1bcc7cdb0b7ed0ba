"""Run the accuracy trials, and write their tables into the manual and the README."""

import argparse
import json
import re
import tempfile
import time
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import fmean

from benchmarks.accuracy import language
from benchmarks.accuracy.scoring import latency, score
from benchmarks.accuracy.trials import CALIBRATORS, LANGUAGE_MODELS, MAIN_MODELS, OTHER_MODELS, Trial, trials

PAGES = [Path(__file__).parents[2] / name for name in ("docs/accuracy.md", "docs/training.md", "README.md")]
COLUMNS = {
    "accuracy": ".2f",
    "float accuracy": ".2f",
    "perplexity": ".2f",
    "float perplexity": ".2f",
    "KL": ".4f",
    "agreement": ".2f",
    "cosine": ".4f",
    "dB": ".1f",
    "MB": ".2f",
    "size": ".2f",
    "latency": ".2f",
    "prompt": ".2f",
    "token": ".2f",
    "seconds": ".0f",
    "peak GB": ".1f",
}
TIMED_TABLES = ("eight", "defaults", "four", "targets")
# The README's rows, and their trials.
HEADLINES = {
    "ResNet-18": "eight/resnet18/onnx-qat",
    "MobileNetV2": "defaults/mobilenetv2/defaults",
    "MobileNetV3-small": "defaults/mobilenetv3/defaults",
    "EfficientNet-B0": "defaults/efficientnet/defaults",
    "DistilBERT": "eight/distilbert/onnx-qat",
    "DINOv2-small": "defaults/dinov2/defaults",
    "MiniLM": "eight/minilm/onnx-qat",
    "MiniLM, without data": "defaults/minilm/no data",
    "MobileNetV2, 4-bit weights, `--reconstruct`, 500 samples": "four/mobilenetv2/W4A8 --reconstruct",
    "DistilBERT, 4-bit weights, `--reconstruct`": "four/distilbert/W4A8 --reconstruct",
}

Results = dict[str, dict[str, float]]


def run(trial: Trial, folder: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        output, start = Path(scratch) / "quantized.onnx", time.perf_counter()
        figures = trial.write(folder, output) or {}
        figures["seconds"] = time.perf_counter() - start
        if trial.table == "language":
            return figures | language.score(folder, output)
        if trial.table in TIMED_TABLES:
            figures["latency"] = latency(folder, output, trial.runtime)
        return figures | score(folder, output, folder / trial.scored_on, trial.runtime)


def markdown(rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def closeness(figures: dict[str, float] | None) -> str:
    if figures is None:
        return ""
    return f"{figures['agreement']:.1f}%" if "agreement" in figures else f"cosine {figures['cosine']:.3f}"


def headlines(results: Results) -> str:
    rows = [["Model", "Agreement with float", "onnxruntime's quantizer", "Size to float", "Latency to float"]]
    for title, key in HEADLINES.items():
        if key in results:
            peer = (
                results.get(key.replace("/onnx-qat", "/onnxruntime")) if key.endswith("/onnx-qat") else None
            )
            ratios = (f"{results[key][each]:.2f}" for each in ("size", "latency"))
            rows.append([title, closeness(results[key]), closeness(peer), *ratios])
    return markdown(rows)


def over_seeds(found: dict[tuple[str, str], dict[str, float]]) -> str:
    runs = defaultdict(list)
    for (model, setting), figures in found.items():
        runs[model, *setting.split("; ")[:-1]].append(figures)
    rows = [["model", "bits", "samples", "flags", "agreement", "accuracy", "KL", "seconds"]]
    for names, each in runs.items():
        agreements = [figures["agreement"] for figures in each]
        spread = f"{fmean(agreements):.1f} ({min(agreements):.1f} to {max(agreements):.1f})"
        means = (format(fmean(figures[c] for figures in each), COLUMNS[c]) for c in rows[0][-3:])
        rows.append([*names, spread, *means])
    return markdown(rows)


def table(name: str, results: Results) -> str:
    if name == "headlines":
        return headlines(results)
    found = {(t.model, t.setting): results[t.key] for t in trials() if t.table == name and t.key in results}
    if name == "training":
        return over_seeds(found)
    if name == "calibrators":
        cells = {key: f"{figures['dB']:.1f}" for key, figures in found.items()}
        rows = [[model, *(cells.get((model, each), "") for each in CALIBRATORS)] for model in MAIN_MODELS]
        return markdown([["model", *CALIBRATORS], *rows])
    columns = [column for column in COLUMNS if any(column in figures for figures in found.values())]
    rows = [
        [*key, *(format(f[c], COLUMNS[c]) if c in f else "" for c in columns)] for key, f in found.items()
    ]
    return markdown([["model", "setting", *columns], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder",
        type=Path,
        help=f"holds a folder for each of {', '.join(MAIN_MODELS + OTHER_MODELS + LANGUAGE_MODELS)}",
    )
    parser.add_argument(
        "--only", nargs="*", default=["*"], metavar="GLOB", help="trials, such as 'four/fashion/*'"
    )
    arguments = parser.parse_args()
    log = arguments.folder / "accuracy.jsonl"
    for trial in trials():
        if any(fnmatchcase(trial.key, pattern) for pattern in arguments.only):
            line = json.dumps([trial.key, run(trial, arguments.folder / trial.model)])
            print(line, flush=True)
            with log.open("a") as file:
                print(line, file=file)
    results = dict(map(json.loads, log.read_text().splitlines()))
    for path in PAGES:
        page = path.read_text(encoding="utf-8")
        for name in {"headlines", *(key.partition("/")[0] for key in results)}:
            marks = f"(<!-- {name} -->\n).*?(<!-- end -->)"
            page = re.sub(marks, rf"\1{table(name, results)}\n\2", page, flags=re.DOTALL)
        path.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
