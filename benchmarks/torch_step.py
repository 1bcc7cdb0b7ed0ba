"""The same step in PyTorch: eager QAT, Adam, and the squared error to the float model's stored outputs."""

import itertools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.ao import quantization

from benchmarks.torch_models import ConvNet, DistilBert
from benchmarks.turns import serve


def same_device(ours: str) -> torch.device:
    """PyTorch has no WebGPU, and reaches that GPU by its own means."""
    if ours == "cpu":
        return torch.device("cpu")
    if (found := torch.accelerator.current_accelerator(check_available=True)) is None:
        raise SystemExit("PyTorch finds no GPU; install a build of it for yours")
    return found


def open_step(
    path: Path, data: Path, batch_size: int, device: torch.device, variant: str
) -> Callable[[], float]:
    with np.load(data) as arrays:
        inputs = [arrays[name] for name in arrays if name != "labels"]
    rows = np.arange(2 * batch_size).reshape(2, -1) % len(inputs[0])
    batches = [[torch.from_numpy(x[each]) for x in inputs] for each in rows]
    del inputs
    model = DistilBert() if variant == "transformer" else ConvNet(path, fold_batch_norm="folded" in variant)
    if "NHWC" in variant:
        model.to(memory_format=torch.channels_last)
        batches = [[x.contiguous(memory_format=torch.channels_last) for x in batch] for batch in batches]
    with torch.no_grad():
        lessons = itertools.cycle([(batch, model.eval()(*batch).to(device)) for batch in batches])
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model.train(), inplace=True)
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6, fused=True)

    def run() -> float:
        batch, taught = next(lessons)
        loss = torch.nn.functional.mse_loss(model(*(x.to(device) for x in batch)), taught)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(int(sys.argv[4]))
    serve(
        open_step(
            Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), same_device(sys.argv[5]), sys.argv[6]
        )
    )
