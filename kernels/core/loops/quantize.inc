// The loops of the quantizers. They round once per operation, so they never call `multiply_add`.

Vec clamp(Vec v, Vec low, Vec high) { return at_least(at_most(v, high), low); }

// Calls step(position in the run, number of elements) for each full vector and for the rest.
template <class Step>
void for_each_vector(size_t length, Step step) {
  size_t i = 0;
  for (; i + kLanes <= length; i += kLanes) step(i, kLanes);
  if (i < length) step(i, length - i);
}

struct Grid {
  Vec scale, low, high, inverse_scale, zero_point;
};

// Calls step(position in the run, number of elements, their grids).
template <class Step>
void for_each_vector(const GridArrays& arrays, const Run& run, Step step) {
  const GridArrays g = arrays;  // A local copy, which no store can change, stays in registers.
  const size_t slot = run.slot;
  if (run.interleaved) {
    for_each_vector(run.length, [&](size_t i, size_t n) {
      const size_t at = slot + i;
      step(i, n,
           Grid{load(g.scale + at, n), load(g.low + at, n), load(g.high + at, n),
                load(g.inverse_scale + at, n), load(g.zero_point + at, n)});
    });
  } else {
    const Grid grid{splat(g.scale[slot]), splat(g.low[slot]), splat(g.high[slot]),
                    splat(g.inverse_scale[slot]), splat(g.zero_point[slot])};
    for_each_vector(run.length, [&](size_t i, size_t n) { step(i, n, grid); });
  }
}

template <Formula kFormula>
constexpr bool kFollowsOnnx = kFormula == Formula::kOnnx || kFormula == Formula::kFloat8;

// The nearest level, ties to even, as if the grid had no ends.
template <Formula kFormula>
Vec nearest(Vec steps) {
  if constexpr (kFormula == Formula::kFloat8) {
    // Veltkamp's splitting keeps the leading 4 of float32's 24 bits. Far beyond the ends it would overflow.
    steps = clamp(steps, splat(-2 * kLargestFloat8), splat(2 * kLargestFloat8));
    const Vec magnified = steps * splat(0x1p20f + 1);
    const Vec subnormal = round_to_even(steps * splat(512.0f)) / splat(512.0f);
    const Mask is_small = steps == clamp(steps, splat(-0x1p-6f), splat(0x1p-6f));
    return where(is_small, subnormal) + unless(is_small, magnified - (magnified - steps));
  } else {
    return round_to_even(steps);
  }
}

template <Formula kFormula>
Vec snap(Vec x, const Grid& grid) {
  if constexpr (kFollowsOnnx<kFormula>) {
    // Adding 0 turns -0 into the +0 that an integer would give.
    return (clamp(nearest<kFormula>(x / grid.scale), grid.low, grid.high) + splat(0.0f)) * grid.scale;
  } else {
    const Vec distance = clamp(x, grid.low, grid.high) - grid.low;
    const Vec steps =
        kFormula == Formula::kTensorFlowDivide ? distance / grid.scale : distance * grid.inverse_scale;
    const Vec y = floor((steps - grid.zero_point) + splat(0.5f)) * grid.scale;
    return unless(grid.inverse_scale == splat(0.0f), y);
  }
}

struct NoActivation {
  Vec apply(Vec x) const { return x; }
  Vec pass_back(Vec, Vec dy) const { return dy; }
};

struct Clip {
  Vec low, high, blocked;

  Vec apply(Vec x) const { return clamp(x, low, high); }
  Vec pass_back(Vec x, Vec dy) const { return dy * unless(x == blocked, where(x == apply(x), splat(1.0f))); }
};

template <class Loop>
void with_activation(const Activation* given, Loop loop) {
  given ? loop(Clip{splat(given->low), splat(given->high), splat(given->blocked)}) : loop(NoActivation{});
}

// Calls loop(put), where put(position, count, v) stores to y. Streaming spares the read that a store begins
// with.
template <class Loop>
void with_output(const GridArrays& grids, const Run& run, float* y, Loop loop) {
  constexpr size_t kWorthAFence = 512;
  const bool streams = grids.outgrows_caches && run.length >= kWorthAFence &&
                       reinterpret_cast<uintptr_t>(y) % sizeof(Vec) == 0;
  if (!streams) return loop([=](size_t i, size_t n, Vec v) { store(y + i, n, v); });
  loop([=](size_t i, size_t n, Vec v) { n == kLanes ? stream(y + i, v) : store(y + i, n, v); });
  finish_streaming();
}

template <Formula kFormula>
ONNX_QAT_FLAT void quantize_with(const GridArrays& grids, const Run& run, const float* x, float* y) {
  with_activation(grids.activation, [&](auto activation) {
    with_output(grids, run, y, [&](auto put) {
      for_each_vector(grids, run, [=](size_t i, size_t n, const Grid& grid) {
        put(i, n, snap<kFormula>(activation.apply(load(x + i, n)), grid));
      });
    });
  });
}

void quantize(const GridArrays& grids, const Run& run, const float* x, float* y) {
  const auto loop = grids.formula == Formula::kOnnx     ? quantize_with<Formula::kOnnx>
                    : grids.formula == Formula::kFloat8 ? quantize_with<Formula::kFloat8>
                    : grids.formula == Formula::kTensorFlowDivide
                        ? quantize_with<Formula::kTensorFlowDivide>
                        : quantize_with<Formula::kTensorFlowMultiply>;
  loop(grids, run, x + run.offset, y + run.offset);
}

// What dy is multiplied by for dx and for the two sums. Masks multiply, so an infinite dy gives NaN.
struct Slopes {
  Vec input, first, second;
};

template <Formula kFormula>
Slopes slopes_at(Vec x, const Grid& grid) {
  const Vec one = splat(1.0f);
  if constexpr (kFollowsOnnx<kFormula>) {
    const Vec steps = x / grid.scale;
    const Vec rounded = nearest<kFormula>(steps);
    const Vec clamped = clamp(rounded, grid.low, grid.high);
    const Mask inside = rounded == clamped;
    return {where(inside, one), clamped - where(inside, steps), unless(inside, one)};
  } else {
    const Mask inside = (x == clamp(x, grid.low, grid.high)) | (grid.inverse_scale == splat(0.0f));
    return {where(inside, one), where(x < grid.low, one), where(grid.high < x, one)};
  }
}

template <class Combine>
float across_lanes(Vec v, float start, Combine combine) {
  float lanes[kLanes];
  store(lanes, kLanes, v);
  for (const float lane : lanes) start = combine(start, lane);
  return start;
}

float sum_of(Vec v) {
  return across_lanes(v, 0.0f, [](float a, float b) { return a + b; });
}

template <Formula kFormula>
ONNX_QAT_FLAT void gradient_with(const GridArrays& grids, const Run& run, const float* dy, const float* x,
                                 float* dx, float* first_sums, float* second_sums) {
  // Writes dx, and hands add(position, count, first, second) the terms of the sums.
  const auto sweep = [&](auto add) {
    with_activation(grids.activation, [&](auto activation) {
      with_output(grids, run, dx, [&](auto put) {
        for_each_vector(grids, run, [=](size_t i, size_t n, const Grid& grid) {
          const Vec g = load(dy + i, n), v = load(x + i, n);
          const Slopes slopes = slopes_at<kFormula>(activation.apply(v), grid);
          put(i, n, activation.pass_back(v, g * slopes.input));
          add(i, n, g * slopes.first, g * slopes.second);
        });
      });
    });
  };
  if (!first_sums) return sweep([](size_t, size_t, Vec, Vec) {});
  float* const firsts = first_sums + run.slot;
  float* const seconds = second_sums + run.slot;
  if (run.interleaved) {
    return sweep([=](size_t i, size_t n, Vec first, Vec second) {
      store(firsts + i, n, load(firsts + i, n) + first);
      store(seconds + i, n, load(seconds + i, n) + second);
    });
  }
  Vec first_total = splat(0.0f), second_total = splat(0.0f);
  sweep([&](size_t, size_t, Vec first, Vec second) {
    first_total = first_total + first;
    second_total = second_total + second;
  });
  *firsts += sum_of(first_total);
  *seconds += sum_of(second_total);
}

void gradient(const GridArrays& grids, const Run& run, const float* dy, const float* x, float* dx,
              float* first_sums, float* second_sums) {
  const auto loop = grids.formula == Formula::kOnnx     ? gradient_with<Formula::kOnnx>
                    : grids.formula == Formula::kFloat8 ? gradient_with<Formula::kFloat8>
                                                        : gradient_with<Formula::kTensorFlowDivide>;
  loop(grids, run, dy + run.offset, x + run.offset, dx + run.offset, first_sums, second_sums);
}

// Every range holds 0, so the lanes that `load` does not fill change nothing.
ONNX_QAT_FLAT bool widen(const Run& run, const float* x, float* lows, float* highs) {
  x += run.offset;
  lows += run.slot;
  highs += run.slot;
  const bool interleaved = run.interleaved;
  Vec low = splat(0.0f), high = splat(0.0f), nans = splat(0.0f);
  for_each_vector(run.length, [&](size_t i, size_t n) {
    const Vec v = load(x + i, n);
    nans = nans + unless(v == v, v);
    if (interleaved) {
      store(lows + i, n, at_most(load(lows + i, n), v));
      store(highs + i, n, at_least(load(highs + i, n), v));
    } else {
      low = at_most(low, v);
      high = at_least(high, v);
    }
  });
  *lows = across_lanes(low, *lows, [](float a, float b) { return b < a ? b : a; });
  *highs = across_lanes(high, *highs, [](float a, float b) { return b > a ? b : a; });
  return sum_of(nans) == 0.0f;
}
