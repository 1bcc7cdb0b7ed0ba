"""Export the language model that the last part of OUT names, and copy the two texts beside it."""

import shutil
import subprocess
import sys
import tempfile

from huggingface_hub import snapshot_download

from models.recipes import folders

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BY_GENAI = {"smollm2": SMOLLM2}
BY_OPTIMUM = {
    "smollm2-optimum": SMOLLM2,
    "distilgpt2": "distilbert/distilgpt2",
    "pythia": "EleutherAI/pythia-160m",
}

if __name__ == "__main__":
    data, output = folders(__doc__, "a folder with calibration.txt and test.txt")
    if output.name not in (names := BY_GENAI | BY_OPTIMUM):
        sys.exit(f"end OUT with one of {', '.join(names)}")
    with tempfile.TemporaryDirectory() as scratch:
        snapshot_download(
            names[output.name], local_dir=scratch, allow_patterns=["*.json", "*.txt", "model.safetensors"]
        )
        if output.name in BY_GENAI:
            command = [
                "onnxruntime_genai.models.builder",
                "-i",
                scratch,
                "-o",
                output,
                "-p",
                "fp32",
                "-e",
                "cpu",
            ]
            command += ["-c", scratch, "--extra_options", "hf_token=false"]
        else:
            command = ["optimum.exporters.onnx", "-m", scratch, "--task", "text-generation-with-past", output]
        subprocess.run([sys.executable, "-m", *command], check=True)
    for name in ("calibration.txt", "test.txt"):
        shutil.copyfile(data / name, output / name)
