#include "core/histogram.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/errors.h"

namespace onnx_qat {
namespace {

constexpr size_t kSmallestTask = 1 << 18;
constexpr size_t kMostTasks = 16;
constexpr size_t kBlock = 256;
// Neighbours often fall into one bin. Tallies that take turns keep each from waiting for the one before.
constexpr size_t kTallies = 4;

}  // namespace

void count_histogram(const float* x, size_t size, float min, float max, int64_t* counts, size_t bins,
                     const Workers& workers) {
  if (!std::isfinite(max - min) || min > max) refuse("the range [", min, ", ", max, "] has no bins");
  const float per_unit = static_cast<float>(bins) / (max - min), last = static_cast<float>(bins - 1);
  // What is not counted goes to one more bin, so that the loop needs no branch.
  const int32_t nowhere = static_cast<int32_t>(bins);
  const size_t stride = bins + 1, tasks = std::clamp<size_t>(size / kSmallestTask, 1, kMostTasks);
  std::vector<int64_t> tallies(tasks * kTallies * stride);
  workers.run(tasks, [&](size_t task) {
    int64_t* const mine = &tallies[task * kTallies * stride];
    const size_t end = size * (task + 1) / tasks;
    int32_t found[kBlock];
    for (size_t start = size * task / tasks; start < end; start += kBlock) {
      const size_t length = std::min(kBlock, end - start);
      for (size_t i = 0; i < length; ++i) {
        const float value = x[start + i], position = (value - min) * per_unit;
        const float above = position > 0.0f ? position : 0.0f;
        const int32_t bin = static_cast<int32_t>(above < last ? above : last);
        // A mask, since a compiler makes a branch of a choice, which the zeros after a Relu defeat.
        const int32_t counted = -static_cast<int32_t>(std::abs(value) > 0.0f);
        found[i] = (bin & counted) | (nowhere & ~counted);
      }
      for (size_t i = 0; i < length; ++i) ++mine[i % kTallies * stride + static_cast<size_t>(found[i])];
    }
  });
  std::fill_n(counts, bins, 0);
  for (size_t part = 0; part < tallies.size(); part += stride) {
    for (size_t bin = 0; bin < bins; ++bin) counts[bin] += tallies[part + bin];
  }
}

}  // namespace onnx_qat
