#include "core/rows.h"

#include "core/scratch.h"

namespace onnx_qat {

void reduce_rows(Reduction kind, const float* x, size_t rows, size_t columns, float* y,
                 const Machine& machine) {
  constexpr size_t kStrip = 4096;
  if (rows <= kMostTasks) {
    return Shares(ceil_div(columns, kStrip), rows * columns)
        .for_each(machine.workers, [&](size_t, size_t strip, size_t end) {
          for (size_t j = strip * kStrip; strip < end; ++strip, j += kStrip) {
            machine.loops.reduce_rows(kind, x + j, rows, columns, std::min(kStrip, columns - j), y + j);
          }
        });
  }
  const Shares shares(rows, rows * columns);
  const Scratch partial(shares.tasks() * columns);
  shares.for_each(machine.workers, [&](size_t task, size_t first, size_t end) {
    machine.loops.reduce_rows(kind, x + first * columns, end - first, columns, columns,
                              partial.data() + task * columns);
  });
  reduce_rows(kind == Reduction::kSumSquare ? Reduction::kSum : kind, partial.data(), shares.tasks(), columns,
              y, machine);
}

void add_to_rows(const float* terms, const std::vector<size_t>& rows, size_t height, size_t width,
                 float* table, const Workers& workers) {
  Shares(height, height * width).for_each(workers, [&](size_t, size_t first, size_t end) {
    std::fill(table + first * width, table + end * width, 0.0f);
    for (size_t i = 0; i < rows.size(); ++i) {
      if (rows[i] < first || rows[i] >= end) continue;
      for (size_t j = 0; j < width; ++j) table[rows[i] * width + j] += terms[i * width + j];
    }
  });
}

void layer_norm_gradient(const NormalizedRows& input, const float* dy, float* dx, float* dscale, float* dbias,
                         const Machine& machine) {
  const size_t width = input.width;
  const Shares shares(input.rows, input.rows * width);
  const Scratch scales(shares.tasks() * width), biases(shares.tasks() * width);
  shares.for_each(machine.workers, [&](size_t task, size_t first, size_t end) {
    float *scale = scales.data() + task * width, *bias = biases.data() + task * width;
    std::fill_n(scale, width, 0.0f);
    std::fill_n(bias, width, 0.0f);
    const size_t at = first * width;
    machine.loops.layer_norm_gradient({end - first, width, input.x + at, input.scale, input.epsilon}, dy + at,
                                      dx + at, scale, bias);
  });
  sum_rows(scales.data(), shares.tasks(), width, dscale, machine);
  sum_rows(biases.data(), shares.tasks(), width, dbias, machine);
}

}  // namespace onnx_qat
