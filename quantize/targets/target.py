"""What a runtime demands of a quantized file, as plain data."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal, get_args

import onnx

from quantize.targets.conventions import CONVENTIONS, Conventions, Style
from quantize.targets.options import ExportFormat
from rewrites.errors import QuantizeError
from rewrites.layers import LINEAR_OPS
from rewrites.options import check_choice

RuntimeName = Literal["htp", "openvino", "tensorrt"]
Signedness = Literal["either", "unsigned", "signed"]


@dataclass(frozen=True)
class Target:
    """A deployment target. `dataclasses.replace` on a profile does what a subclass would.

    Attributes:
        name: What `target=` and `--target` call it.
        weight_bits: The bit widths that weights may have, from 2 to 16.
        activation_bits: The bit widths that activations may have, from 2 to 16.
        activations: "either" means unsigned, unless the user asks for symmetric ones.
        float8: Whether it runs float8 E4M3 in place of integers.
        block_sizes: The sizes of blocks that it runs weight-only matrix products with, if any.
        block_bits: The bit widths that such weights may have.
        formats: The formats that it loads.
        layers: The operators with weights that read their other input as integers too.
        integer_outputs: The layers that also write integers.
        integer_biases: The layers whose bias is int32, at the input's scale times the weight's.
        unsigned_weights: The operators whose weights are unsigned and per tensor, not symmetric and per channel.
        float_weights: The operators whose weights it cannot load as integers.
        integer_ops: Other operators that write integers if they read only integers.
        rounds_skips: Whether an Add reads a Conv's output as it is, and its other input as integers.
        shares_concat_grids: Whether all inputs of a Concat must have the same scale and zero point.
        isolates_reductions: Whether a Reduce operator must be kept from fusing with its neighbours.
        saturates: Whether kernels may add pairs of products in 16 bits, which limits weights to 7.
        binary_fixed_ranges: Whether the scale after Sigmoid, Softmax and Tanh must be a power of two.
        narrowest_range: No range is narrower than this.
        multiplier_bits: The significant bits of the factor that takes a layer's sums to 16-bit activations.
        static: Whether it needs fixed shapes and indices that are not negative. Unless its style is "htp", If,
            Loop and Scan are refused.
        packs_weights: Whether weights of up to 4 bits may be stored as int4, behind a Cast to int8.
        keeps_float16: Whether it computes in the types of the file, so that a float16 model must stay one.
        runtime: The runtime, beside onnxruntime on the CPU, that each export is verified in if it is installed.
        style: "pairs" puts QuantizeLinear and DequantizeLinear only where a new scale and zero point begin, and
            the runtime propagates them.
            "groups" puts them around each operator that can take integers, and on its constants.
            "htp" does so for attention too, mixes 8 and 16 bits, and leaves each float operator to the CPU.
            "onnxruntime" puts them around the operators between layers, and clamps and looks up integers.
            "tensorflow" writes them so too, but places them as tf.contrib.quantize does.
    """

    name: str
    _: KW_ONLY
    weight_bits: Sequence[int] = range(2, 9)
    activation_bits: Sequence[int] = (8,)
    activations: Signedness = "either"
    float8: bool = False
    block_sizes: Sequence[int] = ()
    block_bits: Sequence[int] = (4,)
    formats: Sequence[ExportFormat] = ("qdq",)
    layers: Sequence[str] = LINEAR_OPS
    integer_outputs: Sequence[str] = ()
    integer_biases: Sequence[str] = ()
    unsigned_weights: Sequence[str] = ()
    float_weights: Sequence[str] = ()
    integer_ops: Sequence[str] = ()
    rounds_skips: bool = False
    shares_concat_grids: bool = False
    isolates_reductions: bool = False
    saturates: bool = False
    binary_fixed_ranges: bool = False
    narrowest_range: float = 0.0
    multiplier_bits: int | None = None
    static: bool = False
    packs_weights: bool = False
    keeps_float16: bool = False
    runtime: RuntimeName | None = None
    style: Style = "pairs"

    @property
    def conventions(self) -> Conventions:
        return CONVENTIONS[self.style]

    def __post_init__(self) -> None:
        for field in fields(self):
            given = getattr(self, field.name)
            if isinstance(field.default, tuple | range):
                if isinstance(given, str) or not isinstance(given, Sequence):
                    raise QuantizeError(f"the target's {field.name} is {given!r}; pass a list")
                object.__setattr__(self, field.name, tuple(given))
        check_choice("the target's activations", self.activations, get_args(Signedness))
        check_choice("the target's style", self.style, get_args(Style))
        if self.runtime is not None:
            check_choice("the target's runtime", self.runtime, get_args(RuntimeName))
        for format in self.formats:
            check_choice("a format of the target", format, get_args(ExportFormat))
        for layer in (*self.layers, *self.integer_outputs, *self.integer_biases):
            check_choice("a layer of the target", layer, LINEAR_OPS)
        for op_type in (*self.unsigned_weights, *self.float_weights, *self.integer_ops):
            if not isinstance(op_type, str) or not onnx.defs.has(op_type):
                known = sorted(schema.name for schema in onnx.defs.get_all_schemas())
                check_choice("an operator of the target", op_type, known)
        for label in ("weight_bits", "activation_bits", "block_bits"):
            widths = getattr(self, label)
            if not widths or not set(widths) <= set(range(2, 17)):
                raise QuantizeError(f"the target's {label} is {widths}; list some widths from 2 to 16")
