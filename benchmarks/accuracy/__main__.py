"""Run the accuracy trials, and write their tables into docs/accuracy.md."""

import argparse
import json
import re
import tempfile
import time
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.accuracy.scoring import latency, score
from benchmarks.accuracy.trials import CALIBRATORS, MODELS, Trial, trials

PAGE = Path(__file__).parents[2] / "docs" / "accuracy.md"
COLUMNS = {
    "accuracy": ".2f",
    "float accuracy": ".2f",
    "agreement": ".2f",
    "cosine": ".4f",
    "dB": ".1f",
    "MB": ".2f",
}
COLUMNS |= {"latency": ".2f", "seconds": ".0f"}
TIMED_TABLES = ("eight", "four", "targets")

Results = dict[str, dict[str, float]]


def run(trial: Trial, folder: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        output, start = Path(scratch) / "quantized.onnx", time.perf_counter()
        trial.write(folder, output)
        figures = {"seconds": time.perf_counter() - start}
        if trial.table in TIMED_TABLES:
            figures["latency"] = latency(folder, output, trial.runtime)
        return figures | score(folder, output, folder / trial.scored_on, trial.runtime)


def markdown(rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def table(name: str, results: Results) -> str:
    found = {(t.model, t.setting): results[t.key] for t in trials() if t.table == name and t.key in results}
    if name == "calibrators":
        cells = {key: f"{figures['dB']:.1f}" for key, figures in found.items()}
        rows = [[model, *(cells.get((model, each), "") for each in CALIBRATORS)] for model in MODELS]
        return markdown([["model", *CALIBRATORS], *rows])
    columns = [column for column in COLUMNS if any(column in figures for figures in found.values())]
    rows = [
        [*key, *(format(f[c], COLUMNS[c]) if c in f else "" for c in columns)] for key, f in found.items()
    ]
    return markdown([["model", "setting", *columns], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help=f"holds a folder for each of {', '.join(MODELS)}")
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
    page = PAGE.read_text()
    for name in {key.partition("/")[0] for key in results}:
        page = re.sub(
            f"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\1{table(name, results)}\n\2", page, flags=re.DOTALL
        )
    PAGE.write_text(page)


if __name__ == "__main__":
    main()
