"""The benchmark's models as a PyTorch user would write them for eager-mode quantization-aware training."""

from pathlib import Path
from typing import Any

import onnx
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import FloatFunctional


class Sum(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.functional, self.rectified = FloatFunctional(), False

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return self.functional.add_relu(a, b) if self.rectified else self.functional.add(a, b)


class Product(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.functional = FloatFunctional()

    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return self.functional.mul(a, b)


class ConvNet(nn.Module):
    """A module for each node of a convolutional ONNX model, with its weights.

    PyTorch fuses no ReLU6, so a Clip becomes a ReLU, which it does fuse.
    """

    def __init__(self, path: Path, fold_batch_norm: bool) -> None:
        super().__init__()
        graph = onnx.load(path).graph
        weights = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in graph.initializer}
        nodes = [node for node in graph.node if node.op_type != "Constant"]
        self.quant = quantization.QuantStub()
        self.layers = nn.ModuleList(_module(node, weights) for node in nodes)
        self.source, self.result = graph.input[0].name, graph.output[0].name
        self.wires = [
            (node.input[: 2 if node.op_type in ("Add", "Mul") else 1], node.output[0]) for node in nodes
        ]
        self.last_reader = {name: index for index, (inputs, _) in enumerate(self.wires) for name in inputs}
        groups = [
            self._chain(index) for index, layer in enumerate(self.layers) if isinstance(layer, nn.Conv2d)
        ]
        for index, layer in enumerate(self.layers[:-1]):
            if isinstance(layer, Sum) and isinstance(self.layers[index + 1], nn.ReLU):
                layer.rectified, self.layers[index + 1] = True, nn.Identity()
        fuse = quantization.fuse_modules if fold_batch_norm else quantization.fuse_modules_qat
        if chains := [group for group in groups if len(group) > 1]:
            fuse(self.train(not fold_batch_norm), chains, inplace=True)

    def _chain(self, index: int) -> list[str]:
        """The convolution, and the batch norm and the ReLU that follow it."""
        chain = [index]
        for kind in (nn.BatchNorm2d, nn.ReLU):
            following = self.last_reader.get(self.wires[chain[-1]][1])
            if following is not None and isinstance(self.layers[following], kind):
                chain.append(following)
        return [f"layers.{each}" for each in chain]

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        values = {self.source: self.quant(image)}
        for index, (layer, (inputs, output)) in enumerate(zip(self.layers, self.wires, strict=True)):
            # A tensor that the dictionary kept would count against PyTorch's memory.
            values[output] = layer(
                *(values.pop(x) if self.last_reader[x] == index else values[x] for x in inputs)
            )
        return values[self.result]


def _module(node: onnx.NodeProto, weights: dict[str, torch.Tensor]) -> nn.Module:
    given: dict[str, Any] = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    own = [weights[name] for name in node.input if name in weights]
    stride, padding, groups = given.get("strides", 1), given.get("pads", [0, 0])[:2], given.get("group", 1)
    module: nn.Module
    match node.op_type:
        case "Conv":
            filters, channels, *kernel = own[0].shape
            module = nn.Conv2d(
                channels * groups, filters, kernel, stride, padding, groups=groups, bias=len(own) > 1
            )
        case "BatchNormalization":
            module = nn.BatchNorm2d(len(own[0]))
        case "Gemm":
            module = nn.Linear(*reversed(own[0].shape))
        case "MaxPool":
            return nn.MaxPool2d(given["kernel_shape"], stride, padding)
        case "Relu" | "Clip":
            return nn.ReLU()
        case "Add":
            return Sum()
        case "Mul":
            return Product()
        case "Sigmoid":
            return nn.Sigmoid()
        case "GlobalAveragePool" | "ReduceMean":
            return nn.AdaptiveAvgPool2d(1)
        case "Flatten":
            return nn.Flatten()
        case _:
            raise SystemExit(f"the benchmark has no PyTorch module for {node.op_type}")
    for target, source in zip(module.state_dict().values(), own, strict=False):
        target.copy_(source)
    return module


class DistilBert(nn.Module):
    """The published architecture without dropout. Its weights are random, which changes no timing."""

    def __init__(self) -> None:
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        super().__init__()
        config = DistilBertConfig(dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
        self.model = DistilBertForSequenceClassification(config)
        for module in self.modules():
            if isinstance(module, nn.Embedding):
                module.qconfig = quantization.default_embedding_qat_qconfig
            elif isinstance(module, nn.LayerNorm):
                module.qconfig = None

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


class SmolLm2(nn.Module):
    """SmolLM2-135M with random weights. The weights and the outputs of its linear layers are quantized."""

    def __init__(self) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
        self.model = LlamaForCausalLM(
            LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
        )
        for module in self.modules():
            if isinstance(module, nn.Linear):
                module.qconfig = quantization.get_default_qat_qconfig("x86")

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids).logits.flatten(0, 1)
