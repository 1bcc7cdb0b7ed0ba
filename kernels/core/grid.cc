#include "core/grid.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/errors.h"

namespace onnx_qat {
namespace {

constexpr float kSmallestNormal = std::numeric_limits<float>::min();
constexpr float kScaleOfEmptyRange = std::numeric_limits<float>::epsilon();

[[noreturn]] void refuse_range(float min, float max, const char* reason) {
  refuse("the range [", min, ", ", max, "] ", reason);
}

bool follows_onnx(Formula formula) { return formula == Formula::kOnnx || formula == Formula::kFloat8; }

float steps_in(const GridSpec& spec) { return spec.highest_level - spec.lowest_level; }

float measured_scale(const GridSpec& spec, float min, float max) {
  if (follows_onnx(spec.formula) && spec.symmetric) {
    return std::max(std::abs(min), std::abs(max)) / spec.highest_level;
  }
  return (max - min) / steps_in(spec);
}

float unrounded_zero_point(const GridSpec& spec, float min, float scale) {
  return spec.lowest_level - min / scale;
}

Grid onnx_grid(const GridSpec& spec, float min, float max) {
  float scale = measured_scale(spec, min, max);
  if (!std::isfinite(scale)) refuse_range(min, max, "is too wide for float32");
  if (scale < kSmallestNormal) scale = kScaleOfEmptyRange;
  const float zero_point = spec.symmetric ? 0.0f
                                          : std::clamp(std::rint(unrounded_zero_point(spec, min, scale)),
                                                       spec.lowest_level, spec.highest_level);
  return {scale, spec.lowest_level - zero_point, spec.highest_level - zero_point, 0.0f, zero_point};
}

Grid tensorflow_grid(const GridSpec& spec, float min, float max) {
  if (min == 0.0f && max == 0.0f) return {kScaleOfEmptyRange, 0.0f, 0.0f, 0.0f, 0.0f};
  const float scale = measured_scale(spec, min, max);
  const float inverse_scale = steps_in(spec) / (max - min);
  if (!std::isnormal(scale) || !std::isnormal(inverse_scale)) {
    refuse_range(min, max, "is too narrow or too wide to give a float32 scale");
  }
  const float zero_point =
      std::round(std::clamp(unrounded_zero_point(spec, min, scale), spec.lowest_level, spec.highest_level));
  const float low = (spec.lowest_level - zero_point) * scale;
  const float high = (spec.highest_level - zero_point) * scale;
  return {scale, low, high, inverse_scale, std::floor(-low * inverse_scale + 0.5f)};
}

}  // namespace

GridSpec::GridSpec(Formula rounding, int64_t bits, bool narrow, bool is_symmetric)
    : formula(rounding), num_bits(static_cast<int>(bits)), narrow_range(narrow), symmetric(is_symmetric) {
  if (bits < 2 || bits > 16) refuse("num_bits is ", bits, ", but must be from 2 to 16");
  if (formula == Formula::kFloat8) {
    if (bits != 8 || !narrow || !symmetric) refuse("float8 needs num_bits of 8, narrow_range and symmetric");
    lowest_level = -kLargestFloat8;
    highest_level = kLargestFloat8;
    return;
  }
  const int first = formula == Formula::kOnnx && symmetric ? -(1 << (num_bits - 1)) : 0;
  lowest_level = static_cast<float>(first + (narrow ? 1 : 0));
  highest_level = static_cast<float>(first + (1 << num_bits) - 1);
}

Grid grid_for(const GridSpec& spec, float min, float max) {
  if (!std::isfinite(min) || !std::isfinite(max)) refuse_range(min, max, "is not finite");
  if (min > max) refuse_range(min, max, "has its min above its max");
  return follows_onnx(spec.formula) ? onnx_grid(spec, min, max) : tensorflow_grid(spec, min, max);
}

// For ONNX's grid this is the learned step size gradient: every rounding, that of the zero point included,
// counts as the identity. With y = (q - z) * s, the first sum is dL/ds and the second is -(dL/dz) / s.
RangeGradient range_gradient(const GridSpec& spec, float min, float max, double first_sum,
                             double second_sum) {
  if (!follows_onnx(spec.formula)) {
    if (min == 0.0f && max == 0.0f) return {0.0f, 0.0f};
    return {static_cast<float>(first_sum), static_cast<float>(second_sum)};
  }
  const float scale = measured_scale(spec, min, max);
  if (scale < kSmallestNormal) return {0.0f, 0.0f};
  if (spec.symmetric) {
    // The end that is farther from 0 sets the scale. Equal ends share the gradient, and so stay equal.
    const float magnitude = static_cast<float>(first_sum) / spec.highest_level;
    const float share_of_min = std::abs(min) > std::abs(max)    ? 1.0f
                               : std::abs(min) == std::abs(max) ? 0.5f
                                                                : 0.0f;
    return {magnitude * std::copysign(share_of_min, min),
            magnitude * std::copysign(1.0f - share_of_min, max)};
  }
  const float zero_point = std::rint(unrounded_zero_point(spec, min, scale));
  const bool zero_point_moves = spec.lowest_level <= zero_point && zero_point <= spec.highest_level;
  const double shift = zero_point_moves ? second_sum : 0.0;
  const double width = (first_sum - shift * (min / scale)) / steps_in(spec);
  return {static_cast<float>(shift - width), static_cast<float>(width)};
}

}  // namespace onnx_qat
