"""Runs and scores language models, with none of onnx-qat's code in the scoring."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime as ort

SEQUENCES, LENGTH = 16, 256
PROMPT, TIMED_TOKENS, TURNS = 128, 8, 5


def command(flags: str = "", with_text: bool = True) -> Callable[[Path, Path], dict[str, float]]:
    """A process of its own shows the peak memory."""

    def write(folder: Path, output: Path) -> dict[str, float]:
        data = ["--data", str(folder / "calibration.txt")] if with_text else []
        line = [
            sys.executable,
            "-m",
            "quantize",
            "quantize",
            str(folder),
            *data,
            *flags.split(),
            "-o",
            str(output),
        ]
        _, status, usage = os.wait4(subprocess.Popen(line, stdout=sys.stderr).pid, 0)
        if status:
            raise SystemExit(f"{' '.join(line)} failed")
        return {"peak GB": usage.ru_maxrss * 1024 / 1e9}

    return write


class Decoder:
    def __init__(self, path: Path, head_size: int = 64) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = ort.InferenceSession(path, options)
        self._shapes = {each.name: each.shape for each in self._session.get_inputs()}
        self._empty = {
            name: np.zeros((1, shape[1], 0, shape[3] if isinstance(shape[3], int) else head_size), np.float32)
            for name, shape in self._shapes.items()
            if name.startswith("past_key_values.")
        }

    def run(self, ids: np.ndarray, seen: int = 0) -> np.ndarray:
        """Return the logits of the tokens from `seen` on. The run before must have ended there."""
        feeds = dict(self._caches if seen else self._empty)
        feeds |= {"input_ids": ids[None, seen:], "attention_mask": np.ones_like(ids[None])}
        feeds["position_ids"] = np.arange(seen, len(ids))[None]
        names = ["logits", *(name.replace("past_key_values", "present") for name in self._empty)]
        logits, *presents = self._session.run(names, {name: feeds[name] for name in self._shapes})
        self._caches = dict(zip(self._empty, presents, strict=True))
        return logits[0]

    def log_probabilities(self, ids: np.ndarray) -> np.ndarray:
        logits = self.run(ids)[:-1]
        logits -= logits.max(axis=1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    def seconds(self, ids: np.ndarray) -> tuple[float, float]:
        """Return the time of the prompt, and the median of the tokens after it."""
        times = []
        for end in range(PROMPT, PROMPT + TIMED_TOKENS + 1):
            start = time.thread_time()
            self.run(ids[:end], 0 if end == PROMPT else end - 1)
            times.append(time.thread_time() - start)
        return times[0], float(np.median(times[1:]))


def score(folder: Path, quantized: Path) -> dict[str, float]:
    from tokenizers import Tokenizer

    text = (folder / "test.txt").read_text("utf-8")
    ids = np.array(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids, np.int64)
    pieces = [
        ids[start : start + LENGTH] for start in np.linspace(0, len(ids) - LENGTH, SEQUENCES).astype(int)
    ]
    models, rows = (Decoder(folder / "model.onnx"), Decoder(quantized)), []
    for piece in pieces:
        wanted, got = (model.log_probabilities(piece) for model in models)
        losses = [-each[np.arange(LENGTH - 1), piece[1:]].mean() for each in (wanted, got)]
        divergence = (np.exp(wanted) * (wanted - got)).sum(axis=1).mean()
        rows.append([*losses, divergence, np.mean(wanted.argmax(1) == got.argmax(1))])
    exact, rounded, divergence, agreement = np.mean(rows, axis=0).tolist()
    times = np.array([[model.seconds(pieces[0]) for model in models] for _ in range(TURNS)])
    prompt, token = np.median(times[:, 1] / times[:, 0], axis=0).tolist()
    size = sum(file.stat().st_size for file in quantized.parent.glob(f"{quantized.name}*"))
    figures = {
        "perplexity": float(np.exp(rounded)),
        "float perplexity": float(np.exp(exact)),
        "KL": divergence,
    }
    return figures | {"agreement": 100 * agreement, "MB": size / 1e6, "prompt": prompt, "token": token}
