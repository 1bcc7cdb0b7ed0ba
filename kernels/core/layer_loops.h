// The inner loops of layers and their gradients. Like loops.h, this header defines no function.
#pragma once

#include <cstddef>
#include <cstdint>

namespace onnx_qat {

// c[i][j] = start + the sum over k of a[i][k] * b[k][j], for at most LayerLoops::panel_width columns.
//
// a[i][k] lies at a + a_rows[i] + a_depths[k]. With the right two tables that is a matrix, its transpose, or
// the windows of an image, so one loop serves every convolution.
struct Panel {
  size_t rows, depth, columns;
  const float* a;
  const ptrdiff_t* a_rows;
  const ptrdiff_t* a_depths;
  const float* b;  // Its rows are read in whole vectors.
  size_t b_stride;
  float* c;
  const ptrdiff_t* c_rows;
  bool accumulate;    // Whether to start from c,
  const float* bias;  // or else from one number per column. Null stands for zeros.
};

// A square of pixels. The one at (row, column) lies at origin + row * row_stride + column * column_stride,
// and exists if its bits are set in both masks.
struct Patch {
  ptrdiff_t origin, row_stride, column_stride;
  uint32_t row_mask, column_mask;
  ptrdiff_t ahead = 0;  // In an image: from these pixels to some that a later patch will need.
};

// The linear maps of Winograd's F(4x4, 3x3), with the sizes of the patches that they take and give.
enum class Transform {
  kInput,           // 6 to 6
  kWeight,          // 3 to 6
  kOutput,          // 6 to 4
  kOutputGradient,  // 4 to 6, the transpose of kOutput
  kWeightGradient,  // 6 to 3, the transpose of kWeight
};

// The offsets of two pixels.
struct Pair {
  size_t first, second;
};

// List i holds pairs[starts[i]] up to pairs[starts[i + 1]].
struct PairLists {
  size_t count;
  const size_t* starts;
  const Pair* pairs;
};

// Rows of `width` numbers, which a layer normalization saw as x.
struct NormalizedRows {
  size_t rows, width;
  const float* x;
  const float* scale;
  float epsilon;
};

enum class Reduction { kSum, kSumSquare, kMin, kMax };

struct LayerLoops {
  size_t lanes;
  size_t panel_width;
  // Asks for numbers that will be read soon.
  void (*prefetch)(const float* from, size_t count);
  void (*multiply)(const Panel& panel);
  // to[j][i] = from[i][j]
  void (*transpose)(const float* from, size_t from_stride, size_t rows, size_t columns, float* to,
                    size_t to_stride);
  // to[i] = the first `columns` numbers at from + rows[i], and then zeros up to a whole vector.
  void (*pack_rows)(const float* from, const ptrdiff_t* rows, size_t count, size_t columns, float* to,
                    size_t to_stride);
  // Missing pixels read as 0 and are not written. `channels` is a multiple of `lanes`; `bias` may be null.
  void (*transform)(Transform kind, const float* from, const Patch& source, float* to, const Patch& target,
                    size_t channels, const float* bias);
  // Per channel, y[i] = bias + the sum over list i of a[first] * b[second]. `bias` may be null.
  void (*sum_products)(const PairLists& lists, size_t channels, const float* a, const float* b,
                       const float* bias, float* y);
  // Per channel, y[i] = the largest x[first] of list i. No list is empty.
  void (*max_pool)(const PairLists& windows, size_t channels, const float* x, float* y);
  // Adds dy[i] to dx at the first pixel of list i that holds its largest x.
  void (*max_pool_gradient)(const PairLists& windows, size_t channels, const float* x, const float* dy,
                            float* dx);
  // Reduces each column. A NaN in it gives NaN.
  void (*reduce_rows)(Reduction kind, const float* x, size_t rows, size_t stride, size_t columns, float* y);
  void (*gelu)(const float* x, size_t count, float* y);
  void (*gelu_gradient)(const float* dy, const float* x, size_t count, float* dx);
  void (*softmax_gradient)(const float* dy, const float* y, size_t rows, size_t width, float* dx);
  // Writes dx, and adds to the gradients of the scale and the bias.
  void (*layer_norm_gradient)(const NormalizedRows& input, const float* dy, float* dx, float* dscale,
                              float* dbias);
};

}  // namespace onnx_qat
