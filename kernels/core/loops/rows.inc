// Loops that pass over a tensor once: the optimizer, sums, and the gradients of a transformer's small layers.

Vec magnitude(Vec v) { return at_least(v, splat(0.0f) - v); }

// Calls step(position in the tensor, number of elements, a function that reads their slots of an array).
template <class Step>
void for_each_vector(const Run run, Step step) {
  if (run.interleaved) {
    return for_each_vector(run.length, [&](size_t i, size_t n) {
      step(run.offset + i, n, [&](const float* slots) { return load(slots + run.slot + i, n); });
    });
  }
  for_each_vector(run.length, [&](size_t i, size_t n) {
    step(run.offset + i, n, [&](const float* slots) { return splat(slots[run.slot]); });
  });
}

// An average that gets only zeros would decay into subnormal numbers, which are slow on many processors.
Vec averaged(Vec before, Vec sample, float weight) {
  const Vec after = multiply_add(sample - before, splat(weight), before);
  return unless(magnitude(after) < splat(1e-34f), after);
}

ONNX_QAT_FLAT void adam(const AdamArrays& arrays, const Run& run) {
  for_each_vector(run, [a = arrays](size_t i, size_t n, auto slots_of) {
    const Vec slope = load(a.gradient + i, n);
    const Vec mean = averaged(load(a.mean + i, n), slope, a.mean_weight);
    const Vec square = averaged(load(a.square + i, n), slope * slope, a.square_weight);
    store(a.mean + i, n, mean);
    store(a.square + i, n, square);
    const Vec direction = mean / (square_root(square) + splat(a.epsilon));
    store(a.next + i, n, load(a.variable + i, n) - direction * slots_of(a.rates));
  });
}

ONNX_QAT_FLAT void scale_and_shift(const Run& run, const float* x, const float* scales, const float* shifts,
                                   float* y) {
  for_each_vector(run, [=](size_t i, size_t n, auto slots_of) {
    store(y + i, n, load(x + i, n) * slots_of(scales) + slots_of(shifts));
  });
}

template <class Term, class Join>
void fold_rows(const float* x, size_t rows, size_t stride, size_t columns, float* y, float start, Term term,
               Join join) {
  for_each_vector(columns, [=](size_t i, size_t n) { store(y + i, n, splat(start)); });
  size_t row = 0;
  for (; row + 4 <= rows; row += 4, x += 4 * stride) {
    for_each_vector(columns, [=](size_t i, size_t n) {
      const auto at = [=](size_t r) { return term(load(x + r * stride + i, n)); };
      store(y + i, n, join(load(y + i, n), join(join(at(0), at(1)), join(at(2), at(3)))));
    });
  }
  for (; row < rows; ++row, x += stride) {
    for_each_vector(columns,
                    [=](size_t i, size_t n) { store(y + i, n, join(load(y + i, n), term(load(x + i, n)))); });
  }
}

ONNX_QAT_FLAT void reduce_rows(Reduction kind, const float* x, size_t rows, size_t stride, size_t columns,
                               float* y) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const auto fold = [=](float start, auto term, auto join) {
    fold_rows(x, rows, stride, columns, y, start, term, join);
  };
  const auto same = [](Vec v) { return v; };
  const auto add = [](Vec a, Vec b) { return a + b; };
  switch (kind) {
    case Reduction::kSum:
      return fold(0.0f, same, add);
    case Reduction::kSumSquare:
      return fold(0.0f, [](Vec v) { return v * v; }, add);
    case Reduction::kMin:
      return fold(kInfinity, same, [](Vec a, Vec b) { return at_most(a, b) - unless(b == b, b); });
    case Reduction::kMax:
      return fold(-kInfinity, same, [](Vec a, Vec b) { return at_least(a, b) - unless(b == b, b); });
  }
}

template <size_t kCount>
Vec polynomial(Vec x, const float (&highest_first)[kCount]) {
  Vec sum = splat(highest_first[0]);
  ONNX_QAT_UNROLL
  for (size_t i = 1; i < kCount; ++i) sum = multiply_add(sum, x, splat(highest_first[i]));
  return sum;
}

// exp(x) for x <= 0, as a power of two times a Taylor series. It is 0 long before it would be subnormal.
Vec decay(Vec x) {
  const Vec cutoff = splat(-60.0f), bounded = at_least(x, cutoff);
  const Vec whole = round_to_even(bounded * splat(1.44269504f));
  const Vec rest = multiply_add(whole, splat(-0.693147181f), bounded);
  const Vec series = polynomial(rest, {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f});
  return unless(x < cutoff, series * power_of_two(whole));
}

struct Normal {
  Vec density, distribution;
};

// The tail is formula 26.2.17 of Abramowitz and Stegun, which is within 1e-7.
Normal normal_at(Vec x) {
  const Vec one = splat(1.0f), density = decay(x * x * splat(-0.5f)) * splat(0.398942280f);
  const Vec t = one / multiply_add(magnitude(x), splat(0.2316419f), one);
  const Vec tail =
      density * t * polynomial(t, {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f});
  const Mask negative = x < splat(0.0f);
  return {density, where(negative, tail) + unless(negative, one - tail)};
}

ONNX_QAT_FLAT void gelu(const float* x, size_t count, float* y) {
  for_each_vector(count, [=](size_t i, size_t n) {
    const Vec v = load(x + i, n);
    store(y + i, n, v * normal_at(v).distribution);
  });
}

ONNX_QAT_FLAT void gelu_gradient(const float* dy, const float* x, size_t count, float* dx) {
  for_each_vector(count, [=](size_t i, size_t n) {
    const Vec v = load(x + i, n);
    const Normal normal = normal_at(v);
    store(dx + i, n, load(dy + i, n) * multiply_add(v, normal.density, normal.distribution));
  });
}

// The sum of term(position, number of elements) over a row, in every lane.
template <class Term>
Vec row_sum(size_t width, Term term) {
  Vec sum = splat(0.0f);
  for_each_vector(width, [&](size_t i, size_t n) { sum = sum + term(i, n); });
  return splat(sum_of(sum));
}

// A row that is masked throughout has NaN for y, which attention replaces by 0. So its gradient is 0.
ONNX_QAT_FLAT void softmax_gradient(const float* dy, const float* y, size_t rows, size_t width, float* dx) {
  for (size_t row = 0; row < rows; ++row, dy += width, y += width, dx += width) {
    const auto p = [=](size_t i, size_t n) {
      return where(load(y + i, n) == load(y + i, n), load(y + i, n));
    };
    const Vec mean = row_sum(width, [=](size_t i, size_t n) { return load(dy + i, n) * p(i, n); });
    for_each_vector(width, [=](size_t i, size_t n) { store(dx + i, n, p(i, n) * (load(dy + i, n) - mean)); });
  }
}

// With z the standardized x and g = dy * scale, dx = (g - mean(g) - z * mean(g * z)) / sigma.
ONNX_QAT_FLAT void layer_norm_gradient(const NormalizedRows& input, const float* dy, float* dx, float* dscale,
                                       float* dbias) {
  const size_t width = input.width;
  const float *x = input.x, *scale = input.scale;
  const Vec count = splat(static_cast<float>(width));
  for (size_t row = 0; row < input.rows; ++row, x += width, dy += width, dx += width) {
    const Vec mean = row_sum(width, [=](size_t i, size_t n) { return load(x + i, n); }) / count;
    // dx holds the deviations meanwhile: read back, they are 0 in the lanes beyond the row.
    for_each_vector(width, [=](size_t i, size_t n) { store(dx + i, n, load(x + i, n) - mean); });
    const Vec variance =
        row_sum(width, [=](size_t i, size_t n) { return load(dx + i, n) * load(dx + i, n); }) / count;
    const Vec inverse = splat(1.0f) / square_root(variance + splat(input.epsilon));
    const auto g = [=](size_t i, size_t n) { return load(dy + i, n) * load(scale + i, n); };
    const auto z = [=](size_t i, size_t n) { return load(dx + i, n) * inverse; };
    const Vec mean_g = row_sum(width, g) / count;
    const Vec mean_gz = row_sum(width, [=](size_t i, size_t n) { return g(i, n) * z(i, n); }) / count;
    for_each_vector(width, [=](size_t i, size_t n) {
      store(dscale + i, n, multiply_add(load(dy + i, n), z(i, n), load(dscale + i, n)));
      store(dbias + i, n, load(dbias + i, n) + load(dy + i, n));
      store(dx + i, n, (g(i, n) - mean_g - z(i, n) * mean_gz) * inverse);
    });
  }
}
