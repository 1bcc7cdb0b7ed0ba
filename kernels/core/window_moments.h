// The sums and the products of a layer's input windows, from which calibration takes means and covariances.
#pragma once

#include <cstdint>

#include "core/product.h"

namespace onnx_qat {

// Input c * taps + t of window i is pixels[places[i][t]][c] - origin[t][c]. The pixel at a negative place is
// 0.
struct WindowTable {
  const float* pixels;
  size_t channels;
  const int64_t* places;
  size_t count, taps;
  const float* origin;
};

// The inputs of each group are cut into `runs` of `length`, of which the last may fall short.
struct Runs {
  size_t groups, runs, length;
};

// Adds each input of each window to its sum.
void add_window_sums(const WindowTable& windows, double* sums, const Machine& machine);

// Adds the product of two inputs of a run to products[group][run][i][j], for j <= i. What lies above the
// diagonal means nothing afterwards.
void add_window_products(const WindowTable& windows, const Runs& runs, float* products,
                         const Machine& machine);

}  // namespace onnx_qat
