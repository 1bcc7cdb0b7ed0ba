import argparse
from pathlib import Path
from typing import get_args

import numpy as np

from benchmarks import command, quantizers, steps
from models.fashion import get as fashion
from quantize.runtime.devices import DeviceName

_MODELS = {
    "resnet18": "ResNet-18",
    "mobilenetv2": "MobileNetV2",
    "efficientnet": "EfficientNet-B0",
    "distilbert": "DistilBERT",
}
_PARTS = ("quantizers", "fashion", *_MODELS, "smollm2", "steadiness", "command", "chain")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="onnx-qat against its peers")
    for name in (*_MODELS, "smollm2"):
        parser.add_argument(f"--{name}", type=Path, metavar="FOLDER", help="what its recipe in models/ wrote")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--device", choices=get_args(DeviceName), default="cpu", help="for the training steps"
    )
    options = parser.parse_args()
    pace = options.threads, options.rounds

    works = {"fashion": steps.Workload("Fashion net", fashion.MODEL, fashion.model_inputs("test"), 64)}
    for key, name in _MODELS.items():
        if folder := getattr(options, key):
            files = folder / "model.onnx", np.load(folder / "calibration.npz")
            works[key] = steps.Workload(name, *files, 16, is_transformer=key == "distilbert")
        elif key in options.only:
            print(f"{name} is left out; pass --{key} FOLDER")
    if "quantizers" in options.only:
        for side in (1024, 4096):
            quantizers.against_a_copy(side, *pace)
    for key, work in works.items():
        if key in options.only:
            steps.against_pytorch(work, *pace, options.device)
    if "smollm2" in options.only and options.smollm2:
        steps.language_against_pytorch(options.smollm2, *pace, options.device)
    if "steadiness" in options.only:
        steps.steadiness(works["fashion"], *pace)
    if "command" in options.only:
        for work in (works[key] for key in _MODELS if key in works):
            command.against_quantize_static(work, options.rounds)
    if "chain" in options.only:
        command.deep_chains()


if __name__ == "__main__":
    main()
