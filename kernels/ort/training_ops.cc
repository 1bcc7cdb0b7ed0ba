// Operators that each replace a chain of standard ones in a training step. No saved model holds them.
#include "core/aligned.h"
#include "core/errors.h"
#include "core/rows.h"
#include "ort/operators.h"

namespace onnx_qat::ort {
namespace {

struct Vectorized : Kernel {
  explicit Vectorized(const Attributes&) {}

  const Loops& loops = select_loops();
};

// The numbers of the channels, times a factor, repeated to fill the slots. A missing tensor counts as ones.
AlignedNumbers slots_of(const Tensor& channels, const Partition& partition, float factor) {
  AlignedNumbers slots(partition.slots(), factor);
  const size_t count = channels ? channels.size() : 0;
  for (size_t first = 0; count && first < slots.size(); first += count) {
    for (size_t i = 0; i < count; ++i) slots[first + i] *= channels.data()[i];
  }
  return slots;
}

// It writes to its inputs `mean` and `square`, and to `variable` unless the node has the output `next`.
class AdamUpdate : public Vectorized {
 public:
  explicit AdamUpdate(const Attributes& attributes)
      : Vectorized(attributes),
        axis_(attributes.integer("axis")),
        mean_weight_(attributes.real("mean_weight")),
        square_weight_(attributes.real("square_weight")),
        epsilon_(attributes.real("epsilon")) {}

  void compute(const Call& call) const override {
    const Tensor variable = call.input(0), rate = call.input(4), next = call.output(1, variable.shape);
    const auto like_variable = [&](size_t index) { return call.input(index).shaped(variable.shape).data(); };
    const Channels channels = rate.shape.empty() ? Channels{} : Channels{axis_};
    const Partition partition(channels.layout_of(variable));
    const float throttle = *call.input(5).shaped({}).data();
    const auto rates = slots_of(rate.shaped(channels.range_shape(variable)), partition, throttle);
    const AdamArrays arrays{variable.data(),  like_variable(1), rates.data(),
                            like_variable(2), like_variable(3), (next ? next : variable).data(),
                            mean_weight_,     square_weight_,   epsilon_};
    partition.for_each_run(call, [&](size_t, const Run& run) { loops.adam(arrays, run); });
    call.write(0, {}, &throttle);
  }

 private:
  int64_t axis_;
  float mean_weight_, square_weight_, epsilon_;
};

// y = x * scale + shift, along the last axis.
struct ScaleAndShift : Vectorized {
  using Vectorized::Vectorized;

  void compute(const Call& call) const override {
    const Tensor x = call.input(0), scale = call.input(1), shift = call.input(2);
    const Partition partition(x.channels_along(-1));
    const Shape channels = {x.shape.back()};
    const auto scales = slots_of(scale ? scale.shaped(channels) : scale, partition, 1.0f);
    // Of the two zeros, only -0 leaves every sum as it was.
    const auto shifts =
        shift ? slots_of(shift.shaped(channels), partition, 1.0f) : slots_of(shift, partition, -0.0f);
    float* y = call.output(0, x.shape).data();
    partition.for_each_run(call, [&](size_t, const Run& run) {
      loops.scale_and_shift(run, x.data(), scales.data(), shifts.data(), y);
    });
  }
};

Reduction reduction_named(const std::string& name) {
  if (name == "Sum" || name == "Mean") return Reduction::kSum;
  if (name == "SumSquare") return Reduction::kSumSquare;
  if (name == "Min") return Reduction::kMin;
  if (name == "Max") return Reduction::kMax;
  refuse("there is no reduction '", name, "'");
}

// Reduces all axes but the last.
class ReduceRows : public Vectorized {
 public:
  explicit ReduceRows(const Attributes& attributes)
      : Vectorized(attributes),
        kind_(reduction_named(attributes.text("reduction"))),
        mean_(attributes.text("reduction") == "Mean") {}

  void compute(const Call& call) const override {
    const Tensor x = call.input(0);
    const Layout layout = x.channels_along(-1);
    float* y = call.output(0, {x.shape.back()}).data();
    reduce_rows(kind_, x.data(), layout.outer, layout.channels, y, {loops.layers, call});
    for (size_t i = 0; mean_ && layout.outer && i < layout.channels; ++i)
      y[i] /= static_cast<float>(layout.outer);
  }

 private:
  Reduction kind_;
  bool mean_;
};

// A copy of its second input, which cannot be made before the first exists.
struct After : Kernel {
  explicit After(const Attributes&) {}

  void compute(const Call& call) const override {
    const Tensor x = call.input(1);
    call.write(0, x.shape, x.data());
  }
};

struct GatherGrad : Kernel {
  explicit GatherGrad(const Attributes&) {}

  void compute(const Call& call) const override {
    const Tensor indices = call.input(1);
    const int64_t* size = call.input(2).shaped({2}).data<int64_t>();
    Shape gathered = indices.shape;
    gathered.push_back(size[1]);
    const Tensor dy = call.input(0).shaped(gathered), table = call.output(0, {size[0], size[1]});
    std::vector<size_t> rows(indices.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      const int64_t index = indices.data<int64_t>()[i];
      if (index < -size[0] || index >= size[0]) refuse("a table of ", size[0], " rows has no row ", index);
      rows[i] = static_cast<size_t>(index < 0 ? index + size[0] : index);
    }
    add_to_rows(dy.data(), rows, static_cast<size_t>(size[0]), static_cast<size_t>(size[1]), table.data(),
                call);
  }
};

struct ExactGelu : Vectorized {
  using Vectorized::Vectorized;

  void compute(const Call& call) const override {
    const Tensor x = call.input(0), y = call.output(0, x.shape);
    Partition(x.as_one_channel()).for_each_run(call, [&](size_t, const Run& run) {
      loops.layers.gelu(x.data() + run.offset, run.length, y.data() + run.offset);
    });
  }
};

struct ExactGeluGrad : Vectorized {
  using Vectorized::Vectorized;

  void compute(const Call& call) const override {
    const Tensor x = call.input(1), dy = call.input(0).shaped(x.shape), dx = call.output(0, x.shape);
    Partition(x.as_one_channel()).for_each_run(call, [&](size_t, const Run& run) {
      loops.layers.gelu_gradient(dy.data() + run.offset, x.data() + run.offset, run.length,
                                 dx.data() + run.offset);
    });
  }
};

struct SoftmaxGrad : Vectorized {
  using Vectorized::Vectorized;

  void compute(const Call& call) const override {
    const Tensor y = call.input(1), dy = call.input(0).shaped(y.shape), dx = call.output(0, y.shape);
    const Layout layout = y.channels_along(-1);
    Shares(layout.outer, layout.size()).for_each(call, [&](size_t, size_t first, size_t end) {
      const size_t at = first * layout.channels;
      loops.layers.softmax_gradient(dy.data() + at, y.data() + at, end - first, layout.channels,
                                    dx.data() + at);
    });
  }
};

class LayerNormGrad : public Vectorized {
 public:
  explicit LayerNormGrad(const Attributes& attributes)
      : Vectorized(attributes), epsilon_(attributes.real("epsilon")) {}

  void compute(const Call& call) const override {
    const Tensor x = call.input(1), dy = call.input(0).shaped(x.shape);
    const Layout layout = x.channels_along(-1);
    const Shape row = {x.shape.back()};
    layer_norm_gradient({layout.outer, layout.channels, x.data(), call.input(2).shaped(row).data(), epsilon_},
                        dy.data(), call.output(0, x.shape).data(), call.output(1, row).data(),
                        call.output(2, row).data(), {loops.layers, call});
  }

 private:
  float epsilon_;
};

}  // namespace

std::vector<Operator> training_operators() {
  return {
      {"AdamUpdate",
       {real("variable"), real("gradient"), real("mean"), real("square"), real("rate"), real("throttle")},
       {real("done"), optional("next")},
       create<AdamUpdate>},
      {"After", {real("earlier"), real("x")}, {real("y")}, create<After>},
      {"GatherGrad",
       {real("dy"), {"indices", Type::kInt64}, {"shape", Type::kInt64}},
       {real("dtable")},
       create<GatherGrad>},
      {"ExactGelu", {real("x")}, {real("y")}, create<ExactGelu>},
      {"ExactGeluGrad", {real("dy"), real("x")}, {real("dx")}, create<ExactGeluGrad>},
      {"LayerNormGrad",
       {real("dy"), real("x"), real("scale")},
       {real("dx"), real("dscale"), real("dbias")},
       create<LayerNormGrad>},
      {"ScaleAndShift",
       {real("x"), optional("scale"), optional("shift")},
       {real("y")},
       create<ScaleAndShift>},
      {"SoftmaxGrad", {real("dy"), real("y")}, {real("dx")}, create<SoftmaxGrad>},
      {"ReduceRows", {real("x")}, {real("y")}, create<ReduceRows>},
  };
}

}  // namespace onnx_qat::ort
