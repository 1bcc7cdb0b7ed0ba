"""A step of a language model, in the process of one side: SIDE FOLDER THREADS DEVICE.

Both sides run the float model for each step, since its logits are too large to keep, and minimize the KL divergence.
"""

import copy
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import cast

import numpy as np

from benchmarks.turns import serve

SAMPLES, LENGTH = 2, 256


def our_step(folder: Path, threads: int, device: str) -> Callable[[], object]:
    import quantize
    from quantize.runtime.devices import DeviceName

    options = quantize.TrainOptions(steps=100_000, batch_size=SAMPLES, loss="distill")
    files = folder / "graph.onnx", folder / "ids.npy"
    return quantize.Trainer(*files, options, threads=threads, device=cast(DeviceName, device)).step


def torch_step(folder: Path, threads: int, device_name: str) -> Callable[[], object]:
    import torch

    from benchmarks.torch_models import SmolLm2
    from benchmarks.torch_step import same_device

    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    device, model = same_device(device_name), SmolLm2()
    teacher = copy.deepcopy(model).eval().to(device)
    torch.ao.quantization.prepare_qat(model.train(), inplace=True)
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=1e-6, fused=True)
    ids, rng = np.load(folder / "ids.npy"), np.random.default_rng(0)

    def run() -> float:
        batch = torch.from_numpy(rng.choice(ids, SAMPLES)).to(device)
        with torch.no_grad():
            wanted = teacher(batch).log_softmax(-1)
        got = model(batch).log_softmax(-1)
        loss = torch.nn.functional.kl_div(got, wanted, reduction="batchmean", log_target=True)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run


if __name__ == "__main__":
    side = our_step if sys.argv[1] == "ours" else torch_step
    serve(side(Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4]))
