#include "core/window_moments.h"

#include <vector>

#include "core/scratch.h"

namespace onnx_qat {
namespace {

// A strip is this many channels of this many windows, which together stay in the second-level cache.
constexpr size_t kStripWidth = 64, kStripDepth = 32;
// A panel's block fits the first-level cache. Several are packed at once, to revisit the products less often.
constexpr size_t kBlockDepth = 128, kPackedDepth = 4 * kBlockDepth;
// Each run fills whole panels, so thousands of small groups are packed fewer windows at a time.
constexpr size_t kMostPacked = 1 << 23;

// Writes some channels of some windows as [window, tap, channel].
void copy_strip(const WindowTable& w, size_t first, size_t depth, size_t channel, size_t width, float* to) {
  for (size_t i = first * w.taps, tap = 0; i < (first + depth) * w.taps; ++i, to += width) {
    const float* origin = w.origin + tap * w.channels + channel;
    tap = tap + 1 == w.taps ? 0 : tap + 1;
    if (w.places[i] < 0) {
      for (size_t c = 0; c < width; ++c) to[c] = -origin[c];
    } else {
      const float* from = w.pixels + static_cast<size_t>(w.places[i]) * w.channels + channel;
      for (size_t c = 0; c < width; ++c) to[c] = from[c] - origin[c];
    }
  }
}

// A depthwise layer has a small matrix for each channel, so a vector holds the same product of many channels.
void add_depthwise_products(const WindowTable& w, float* products, const Machine& machine) {
  const size_t strips = ceil_div(w.channels, kStripWidth), count = w.taps * (w.taps + 1) / 2;
  const size_t strip_size = kStripDepth * w.taps * kStripWidth;
  std::vector<std::vector<Pair>> pairs(strips, std::vector<Pair>(count * kStripDepth));
  std::vector<std::vector<size_t>> starts(strips, std::vector<size_t>(count + 1));
  const Scratch copies(strips * strip_size), results(strips * 2 * count * kStripWidth);
  machine.workers.run(strips, [&](size_t strip) {
    const size_t channel = strip * kStripWidth, width = std::min(kStripWidth, w.channels - channel);
    float* const copy = copies.data() + strip * strip_size;
    float *const terms = results.data() + strip * 2 * count * kStripWidth, *totals = terms + count * width;
    std::fill_n(totals, count * width, 0.0f);
    for (size_t first = 0; first < w.count; first += kStripDepth) {
      const size_t depth = std::min(kStripDepth, w.count - first);
      if (first == 0 || depth < kStripDepth) {
        size_t list = 0, end = 0;
        for (size_t i = 0; i < w.taps; ++i) {
          for (size_t j = 0; j <= i; ++j) {
            for (size_t k = 0; k < depth; ++k)
              pairs[strip][end++] = {(k * w.taps + i) * width, (k * w.taps + j) * width};
            starts[strip][++list] = end;
          }
        }
      }
      copy_strip(w, first, depth, channel, width, copy);
      machine.loops.sum_products({count, starts[strip].data(), pairs[strip].data()}, width, copy, copy,
                                 nullptr, terms);
      for (size_t i = 0; i < count * width; ++i) totals[i] += terms[i];
    }
    for (size_t i = 0; i < w.taps; ++i) {
      for (size_t j = 0; j <= i; ++j, totals += width) {
        for (size_t c = 0; c < width; ++c) products[((channel + c) * w.taps + i) * w.taps + j] += totals[c];
      }
    }
  });
}

// Windows packed as [group, run, panel, window, input of the panel], which serves as both operands.
class PackedWindows {
 public:
  PackedWindows(const WindowTable& windows, const Runs& runs, const Machine& machine)
      : w_(windows),
        runs_(runs),
        machine_(machine),
        width_(machine.loops.panel_width),
        panels_(ceil_div(runs.length, width_)),
        depth_(
            std::clamp<size_t>(kMostPacked / (runs.groups * runs.runs * panels_ * width_), 1, kPackedDepth)),
        // An odd number of cache lines, or the panels of a window would compete for the same few.
        panel_size_(depth_ * width_ + 16),
        packed_(runs.groups * runs.runs * panels_ * panel_size_),
        targets_(w_.taps * w_.channels),
        inputs_(panels_ * width_),
        rows_(runs.length),
        depths_(kBlockDepth) {
    const size_t group_size = w_.channels / runs.groups * w_.taps;
    for (size_t i = 0; i < inputs_.size(); ++i)
      inputs_[i] = signed_size(i / width_ * panel_size_ + i % width_);
    for (size_t i = 0; i < rows_.size(); ++i) rows_[i] = signed_size(i * runs.length);
    for (size_t k = 0; k < kBlockDepth; ++k) depths_[k] = signed_size(k * width_);
    for (size_t input = 0; input < targets_.size(); ++input) {
      const size_t own = input % group_size, run = input / group_size * runs.runs + own / runs.length;
      targets_[input % w_.taps * w_.channels + input / w_.taps] =
          signed_size(run * panels_ * panel_size_) + inputs_[own % runs.length];
    }
    // No window writes to the ends of the runs.
    for (size_t run = 0; run < runs.groups * runs.runs; ++run) {
      const size_t length = std::min(runs.length, group_size - run % runs.runs * runs.length);
      for (size_t panel = length / width_; panel < panels_; ++panel)
        std::fill_n(packed_.data() + (run * panels_ + panel) * panel_size_, panel_size_, 0.0f);
    }
  }

  size_t depth() const { return depth_; }

  void pack(size_t first, size_t depth) {
    Shares(depth, depth * targets_.size()).for_each(machine_.workers, [&](size_t, size_t k, size_t end) {
      for (; k < end; ++k) {
        float* const to = packed_.data() + k * width_;
        for (size_t tap = 0; tap < w_.taps; ++tap) {
          const int64_t place = w_.places[(first + k) * w_.taps + tap];
          const ptrdiff_t* targets = &targets_[tap * w_.channels];
          const float* origin = w_.origin + tap * w_.channels;
          if (place < 0) {
            for (size_t c = 0; c < w_.channels; ++c) to[targets[c]] = -origin[c];
          } else {
            const float* from = w_.pixels + static_cast<size_t>(place) * w_.channels;
            for (size_t c = 0; c < w_.channels; ++c) to[targets[c]] = from[c] - origin[c];
          }
        }
      }
    });
  }

  // A task is one panel of columns, from the diagonal down.
  void add_products(size_t depth, float* products) const {
    const size_t length = runs_.length;
    machine_.workers.run(runs_.groups * runs_.runs * panels_, [&](size_t task) {
      const size_t run = task / panels_, column = task % panels_ * width_;
      for (size_t k = 0; k < depth; k += kBlockDepth) {
        const float* block = packed_.data() + run * panels_ * panel_size_ + k * width_;
        machine_.loops.multiply({length - column, std::min(kBlockDepth, depth - k),
                                 std::min(width_, length - column), block, &inputs_[column], depths_.data(),
                                 block + inputs_[column], width_, products + run * length * length + column,
                                 &rows_[column], true, nullptr});
      }
    });
  }

 private:
  const WindowTable& w_;
  const Runs& runs_;
  const Machine& machine_;
  size_t width_, panels_, depth_, panel_size_;
  Scratch packed_;
  // The offsets of each [tap, channel] in `packed_`, of each input of a run there, and of the products' rows.
  std::vector<ptrdiff_t> targets_, inputs_, rows_, depths_;
};

}  // namespace

void add_window_sums(const WindowTable& w, double* sums, const Machine& machine) {
  const size_t strips = ceil_div(w.channels, kStripWidth), line = w.taps * kStripWidth;
  const Scratch copies(strips * (kStripDepth + 1) * line);
  machine.workers.run(strips, [&](size_t strip) {
    const size_t channel = strip * kStripWidth, width = std::min(kStripWidth, w.channels - channel);
    float *const terms = copies.data() + strip * (kStripDepth + 1) * line, *const copy = terms + line;
    for (size_t first = 0; first < w.count; first += kStripDepth) {
      const size_t depth = std::min(kStripDepth, w.count - first);
      copy_strip(w, first, depth, channel, width, copy);
      machine.loops.reduce_rows(Reduction::kSum, copy, depth, w.taps * width, w.taps * width, terms);
      for (size_t c = 0; c < width; ++c) {
        for (size_t tap = 0; tap < w.taps; ++tap)
          sums[(channel + c) * w.taps + tap] += terms[tap * width + c];
      }
    }
  });
}

void add_window_products(const WindowTable& windows, const Runs& runs, float* products,
                         const Machine& machine) {
  if (runs.groups == windows.channels && runs.runs == 1 && runs.length == windows.taps &&
      runs.groups >= machine.loops.lanes) {
    return add_depthwise_products(windows, products, machine);
  }
  PackedWindows packed(windows, runs, machine);
  for (size_t first = 0; first < windows.count; first += packed.depth()) {
    const size_t depth = std::min(packed.depth(), windows.count - first);
    packed.pack(first, depth);
    packed.add_products(depth, products);
  }
}

}  // namespace onnx_qat
