"""How text and image files are to be prepared for a model."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

from quantize.data.image_options import ImageOptions
from rewrites.errors import QuantizeError
from rewrites.options import Flag, check_count

Tokenizer = str | os.PathLike[str]


@dataclass(frozen=True)
class DataOptions(ImageOptions):
    tokenizer: Annotated[
        Tokenizer | None, Flag("data", "for text: a tokenizer.json or its folder (the model's)")
    ] = None
    sequence_length: Annotated[int | None, Flag("data", "for text: the tokens in a sample (128)")] = None
    # The file that the model came from. A tokenizer or an encoder may lie beside it.
    model_file: Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sequence_length is not None:
            check_count("the sequence length", self.sequence_length, 2)
        if not isinstance(self.tokenizer, str | os.PathLike | None):
            raise QuantizeError(f"the tokenizer is {self.tokenizer!r}; pass the path of a tokenizer.json")

    @property
    def images(self) -> ImageOptions:
        return ImageOptions(**{field.name: getattr(self, field.name) for field in fields(ImageOptions)})

    @property
    def given_for_text(self) -> list[str]:
        return [name for name in ("tokenizer", "sequence_length") if getattr(self, name) is not None]

    def beside_model(self, name: str) -> Path | None:
        """Return that file of the model's folder. Hub repositories keep the model one folder down, in onnx/."""
        if self.model_file is None:
            return None
        folder = self.model_file.absolute().parent
        places = (folder, folder.parent) if folder.name == "onnx" else (folder,)
        return next((place / name for place in places if (place / name).is_file()), None)
