"""What each `Target.style` stands for. The planner and the export read these fields, never the style's name."""

from dataclasses import dataclass, replace
from typing import Literal

Style = Literal["pairs", "groups", "htp", "onnxruntime", "tensorflow"]


@dataclass(frozen=True)
class Conventions:
    """How a family of runtimes reads a QDQ file.

    Attributes:
        propagates_pairs: It moves a pair past pools and reshapes by itself, and has kernels that write floats.
            So a pair stands only where a new scale and zero point begin, and a Relu stays before it.
        integers_everywhere: A float operator would leave the accelerator. So each operator that can take
            integers gets them, for its constants too.
        lacks_floats: It is Qualcomm's HTP, where one float operator stops the whole session. So attention is
            quantized too, with 16 bits where 8 will not do, and the export leaves all float operators to the CPU.
        mixes_activation_widths: One graph may have activations of several bit widths.
        multiplies_wide_activations: It has a kernel for the product of two 16-bit activations.
        computes_on_levels: It runs Clip, Pad, Transpose and Gather directly on integers.
        needs_fusion_barriers: It would fuse some patterns into something worse; see `exporting/fusion_barriers.py`.
        runs_any_parameters: It runs a pair with any scale and zero point, at worst in float.
        fills_last_block: The inputs of a weight need not divide into whole blocks.
        takes_negative_scales: The scale of a block of weights may be negative.
        runs_in_onnxruntime: The file is meant to be fast in onnxruntime, so it is tuned for that and timed there.
        follows_tensorflow: Placement and rounding are those of tf.contrib.quantize, and nothing is corrected.
    """

    propagates_pairs: bool = False
    integers_everywhere: bool = False
    lacks_floats: bool = False
    mixes_activation_widths: bool = True
    multiplies_wide_activations: bool = True
    computes_on_levels: bool = False
    needs_fusion_barriers: bool = False
    runs_any_parameters: bool = False
    fills_last_block: bool = False
    takes_negative_scales: bool = False
    runs_in_onnxruntime: bool = False
    follows_tensorflow: bool = False


_ONNXRUNTIME = Conventions(
    computes_on_levels=True,
    needs_fusion_barriers=True,
    runs_any_parameters=True,
    fills_last_block=True,
    takes_negative_scales=True,
    runs_in_onnxruntime=True,
)
CONVENTIONS: dict[Style, Conventions] = {
    "pairs": Conventions(propagates_pairs=True),
    "groups": Conventions(
        integers_everywhere=True, mixes_activation_widths=False, multiplies_wide_activations=False
    ),
    "htp": Conventions(integers_everywhere=True, lacks_floats=True),
    "onnxruntime": _ONNXRUNTIME,
    "tensorflow": replace(_ONNXRUNTIME, runs_in_onnxruntime=False, follows_tensorflow=True),
}
