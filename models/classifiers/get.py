"""Write an ImageNet classifier of timm's as model.onnx, and a folder of images. The output folder names the model."""

import timm

from models.recipes import IMAGES_HELP, export_image_model, folders, write_image_splits

NAMES = {
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_small_100.lamb_in1k",
    "efficientnet": "efficientnet_b0.ra_in1k",
}

if __name__ == "__main__":
    data, output = folders(__doc__, IMAGES_HELP)
    model = timm.create_model(NAMES.get(output.name, output.name), pretrained=True)
    export_image_model(model, "logits", output / "model.onnx")
    write_image_splits(data, output)
