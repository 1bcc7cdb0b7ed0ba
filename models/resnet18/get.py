"""Write timm/resnet18.a1_in1k as model.onnx, and a folder of ImageNet images as train.npz and test.npz."""

import numpy as np
import onnx_ir as ir
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from models.recipes import IMAGES_HELP, folders, write_image_splits


class ResNet:
    """The published architecture around the published weights, with batch normalization unfolded."""

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        self.weights, self.tape = weights, ir.tape.Tape()

    def op(
        self, name: str, op_type: str, inputs: list[ir.Value], *keys: str, **attributes: object
    ) -> ir.Value:
        parameters = [
            self.tape.initializer(ir.tensor(self.weights[f"{name}.{k}"]), f"{name}.{k}") for k in keys
        ]
        node = f"{name.replace('.', '/')}/{op_type}"
        return self.tape.op(
            op_type, inputs + parameters, attributes, name=node, output=ir.Value(name=f"{node}_output")
        )

    def conv_norm(self, x: ir.Value, conv: str, norm: str, stride: int) -> ir.Value:
        size = self.weights[f"{conv}.weight"].shape[-1]
        x = self.op(
            conv, "Conv", [x], "weight", kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4
        )
        return self.op(norm, "BatchNormalization", [x], "weight", "bias", "running_mean", "running_var")

    def block(self, x: ir.Value, name: str) -> ir.Value:
        shrinks = f"{name}.downsample.0.weight" in self.weights
        y = self.op(f"{name}.act1", "Relu", [self.conv_norm(x, f"{name}.conv1", f"{name}.bn1", 1 + shrinks)])
        y = self.conv_norm(y, f"{name}.conv2", f"{name}.bn2", 1)
        skip = self.conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else x
        return self.op(f"{name}.act2", "Relu", [self.op(name, "Add", [y, skip])])

    def model(self) -> ir.Model:
        image = ir.val("image", ir.DataType.FLOAT, ["batch", 3, 224, 224])
        x = self.op("act1", "Relu", [self.conv_norm(image, "conv1", "bn1", 2)])
        x = self.op("maxpool", "MaxPool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for name in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
            x = self.block(x, name)
        x = self.op("pool", "Flatten", [self.op("pool", "GlobalAveragePool", [x])])
        logits = self.op("fc", "Gemm", [x], "weight", "bias", transB=1)
        logits.name, logits.dtype, logits.shape = "logits", ir.DataType.FLOAT, ir.Shape(["batch", 1000])
        parts = {"nodes": self.tape.nodes, "initializers": self.tape.initializers}
        return ir.Model(
            ir.Graph([image], [logits], **parts, opset_imports={"": 17}, name="resnet18"), ir_version=8
        )


if __name__ == "__main__":
    data, output = folders(__doc__, IMAGES_HELP)
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    ir.save(ResNet(weights).model(), output / "model.onnx")
    write_image_splits(data, output)
