// Reductions down the rows of a matrix.
#pragma once

#include <vector>

#include "core/product.h"

namespace onnx_qat {

void reduce_rows(Reduction kind, const float* x, size_t rows, size_t columns, float* y,
                 const Machine& machine);

inline void sum_rows(const float* x, size_t rows, size_t columns, float* sums, const Machine& machine) {
  reduce_rows(Reduction::kSum, x, rows, columns, sums, machine);
}

// Fills a table with zeros, and adds terms[i] to its row rows[i], in order.
void add_to_rows(const float* terms, const std::vector<size_t>& rows, size_t height, size_t width,
                 float* table, const Workers& workers);

// The gradients of a layer normalization's input, scale and bias.
void layer_norm_gradient(const NormalizedRows& input, const float* dy, float* dx, float* dscale, float* dbias,
                         const Machine& machine);

}  // namespace onnx_qat
