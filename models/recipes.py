"""What the recipes for pretrained models share."""

import argparse
import csv
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

CALIBRATION_SAMPLES = 128
TOKENS = 64
IMAGES_HELP = "a folder with images.zip and labels.csv"
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def folders(purpose: str | None, data_help: str) -> tuple[Path, Path]:
    parser = argparse.ArgumentParser(description=purpose)
    parser.add_argument("data", type=Path, help=data_help)
    parser.add_argument("output", type=Path, help="the folder to write to")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    return arguments.data, arguments.output


def write_splits(output: Path, train: dict[str, np.ndarray], test: dict[str, np.ndarray]) -> None:
    """calibration.npz is the start of the training samples, and validation.npz their end."""
    np.savez(
        output / "calibration.npz", **{name: array[:CALIBRATION_SAMPLES] for name, array in train.items()}
    )
    np.savez(
        output / "validation.npz", **{name: array[-CALIBRATION_SAMPLES:] for name, array in train.items()}
    )
    np.savez(output / "train.npz", **train)
    np.savez(output / "test.npz", **test)


def read_sentences(path: Path, tokenizer_name: str) -> dict[str, np.ndarray]:
    """A file with the header `sentence<TAB>label`, as padded tokens."""
    from transformers import AutoTokenizer

    with path.open(encoding="utf-8") as table:
        rows = list(csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE))
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokens = tokenizer(
        [row["sentence"] for row in rows], padding="max_length", truncation=True, max_length=TOKENS
    )
    arrays = {name: np.array(tokens[name], np.int64) for name in ("input_ids", "attention_mask")}
    return arrays | {"labels": np.array([int(row["label"]) for row in rows])}


def read_images(folder: Path, parity: int) -> dict[str, np.ndarray]:
    """The images of the even or of the odd classes."""
    from PIL import Image

    with (folder / "labels.csv").open(encoding="utf-8") as table:
        rows = [row for row in csv.DictReader(table) if int(row["class_index"]) % 2 == parity]
    with zipfile.ZipFile(folder / "images.zip") as archive:
        pixels = np.stack([np.asarray(Image.open(archive.open(row["file"])).convert("RGB")) for row in rows])
    images = np.ascontiguousarray(((pixels / np.float32(255) - MEAN) / STD).transpose(0, 3, 1, 2))
    return {"image": images, "labels": np.array([int(row["class_index"]) for row in rows])}


def write_image_splits(data: Path, output: Path, labelled: bool = True) -> None:
    """The halves share no class, so the training half's labels would only mislead."""
    test = read_images(data, 1)
    if not labelled:
        del test["labels"]
    write_splits(output, {"image": read_images(data, 0)["image"]}, test)


def export_image_model(module: "torch.nn.Module", output_name: str, path: Path) -> None:
    """For 224 x 224 images in batches of any size."""
    import torch

    torch.onnx.export(
        module.eval(),
        (torch.zeros(2, 3, 224, 224),),
        path,
        input_names=["image"],
        output_names=[output_name],
        dynamic_axes={"image": {0: "batch"}, output_name: {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
