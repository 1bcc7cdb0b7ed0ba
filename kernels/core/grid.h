// From a range to a grid. quantize/operators/grid.py has the same arithmetic; tests hold the two equal.
#pragma once

#include <cstdint>

#include "core/loops.h"

namespace onnx_qat {

struct GridSpec {
  // Refuses a width outside 2 to 16 bits.
  GridSpec(Formula rounding, int64_t bits, bool narrow, bool is_symmetric);

  Formula formula;
  int num_bits;
  bool narrow_range;
  bool symmetric;
  float lowest_level;
  float highest_level;
};

// One channel's entries of GridArrays.
struct Grid {
  float scale;
  float low;
  float high;
  float inverse_scale;
  float zero_point;
};

// Refuses a range that gives no usable grid.
Grid grid_for(const GridSpec& spec, float min, float max);

struct RangeGradient {
  float min;
  float max;
};

// The gradient of the range's ends, from the two sums of Loops::gradient.
RangeGradient range_gradient(const GridSpec& spec, float min, float max, double first_sum, double second_sum);

}  // namespace onnx_qat
