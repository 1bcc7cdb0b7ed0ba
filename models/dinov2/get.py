"""Write DINOv2-small, up to its class token, as model.onnx, and a folder of images."""

import torch
from transformers import AutoModel

from models.recipes import IMAGES_HELP, export_image_model, folders, write_image_splits


class ClassToken(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="eager")

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=image).pooler_output


if __name__ == "__main__":
    data, output = folders(__doc__, IMAGES_HELP)
    export_image_model(ClassToken(), "embedding", output / "model.onnx")
    write_image_splits(data, output, labelled=False)
