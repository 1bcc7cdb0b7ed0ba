"""Quantize the Fashion model to 2-bit weights with the real command, without and with training."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

from models.fashion.get import MODEL, model_inputs

COMMAND = Path(sys.executable).with_name("onnx-qat")


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model, train, test = MODEL.relative_to(Path.cwd()), folder / "train.npz", folder / "test.npz"
    np.savez(train, **model_inputs("train"))
    np.savez(test, **model_inputs("test"))
    figures = {}
    for name, flags in (("calibrated", []), ("trained", ["--reconstruct", "--steps", "1000"])):
        output = folder / f"{name}.onnx"
        arguments = ["quantize", model, "--data", train, "--weight-bits", 2, "--activation-bits", 4]
        arguments = [str(each) for each in (*arguments, *flags, "-o", output)]
        print(f"\n$ onnx-qat {shlex.join(arguments)}", flush=True)
        subprocess.run([COMMAND, *arguments], check=True)
        compared = json.loads(
            subprocess.check_output([COMMAND, "compare", model, output, "--data", test, "--json"])
        )
        figures |= {
            "float": (compared["float_accuracy"], 1),
            name: (compared["accuracy"], compared["agreement"]),
        }
    print(f"\nOn {compared['samples']} test images, with 2-bit weights and 4-bit activations:")
    print(f"  {'':<12}{'accuracy':>9}{'agreement with float':>23}")
    for name, (accuracy, agreement) in figures.items():
        print(f"  {name:<12}{accuracy:>9.1%}{agreement:>23.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
