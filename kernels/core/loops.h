// The inner loops, once per instruction set.
//
// Files built for a wider instruction set include nothing but this header and their intrinsics, and it
// defines no function: one shared with other files could be linked in the form that an older processor lacks.
#pragma once

#include <cstddef>
#include <limits>

#include "core/layer_loops.h"

namespace onnx_qat {

enum class Formula {
  kOnnx,                // QuantizeLinear, then DequantizeLinear.
  kFloat8,              // The same, through float8 E4M3.
  kTensorFlowDivide,    // FakeQuantWithMinMaxVars.
  kTensorFlowMultiply,  // FakeQuantWithMinMaxArgs and FakeQuantWithMinMaxVarsPerChannel.
};

constexpr float kLargestFloat8 = 448.0f;

// Consecutive elements. They all belong to `slot`, or, if interleaved, to consecutive slots from there.
struct Run {
  size_t offset;
  size_t length;
  size_t slot;
  bool interleaved;
};

// A Relu or a Clip that acts on x before a quantizer does. Its bounds enclose 0.
struct Activation {
  float low;
  float high;
  float blocked;  // An x within the bounds that gets no gradient: 0 for Relu, and NaN, so none, for Clip.
};

// One grid per slot.
struct GridArrays {
  Formula formula;
  const float* scale;
  const float* low;   // The grid's ends: real numbers for TensorFlow, else steps from the zero point.
  const float* high;  //
  const float* inverse_scale;  // TensorFlow's only. It is 0 where the range is [0, 0].
  const float* zero_point;     // In TensorFlow's formulas, in steps from `low`.
  bool outgrows_caches;  // Whether the tensor is so large that its results may as well go straight to memory.
  const Activation* activation;  // May be null.
};

// One step of Adam. `next` may be `variable`.
struct AdamArrays {
  const float* variable;
  const float* gradient;
  const float* rates;  // One per slot.
  float* mean;
  float* square;
  float* next;
  float mean_weight;
  float square_weight;
  float epsilon;
};

struct Loops {
  void (*quantize)(const GridArrays& grids, const Run& run, const float* x, float* y);
  // Unless they are null, adds to two sums per slot. TensorFlow: dy below the grid, and dy above it.
  // ONNX: dy * (y / scale - x / scale inside the grid, y / scale outside), and dy outside the grid.
  void (*gradient)(const GridArrays& grids, const Run& run, const float* dy, const float* x, float* dx,
                   float* first_sums, float* second_sums);
  // Widens each slot's ends to cover x, and says whether x held no NaN.
  bool (*widen)(const Run& run, const float* x, float* lows, float* highs);
  void (*adam)(const AdamArrays& arrays, const Run& run);
  // y = x * scale + shift, with one scale and one shift per slot.
  void (*scale_and_shift)(const Run& run, const float* x, const float* scales, const float* shifts, float* y);
  LayerLoops layers;
};

namespace portable {
extern const Loops kLoops;
}
namespace avx2 {
extern const Loops kLoops;
}
namespace avx512 {
extern const Loops kLoops;
}

// The widest that this processor runs, unless the environment variable ONNX_QAT_ISA names another.
const Loops& select_loops();

}  // namespace onnx_qat
