// FixedQuantize, LastValueQuantize, MovingAvgQuantize and the gradient that they share.
#include <cmath>

#include "core/ranges.h"
#include "ort/operators.h"
#include "ort/range_kernels.h"

namespace onnx_qat::ort {
namespace {

GridSpec grid_spec(const Attributes& attributes, Formula of_tensorflow) {
  const std::string rounding = attributes.text("rounding");
  if (rounding != "onnx" && rounding != "tensorflow" && rounding != "float8e4m3fn") {
    refuse("rounding is '", rounding, "', but must be 'onnx', 'tensorflow' or 'float8e4m3fn'");
  }
  const Formula formula = rounding == "tensorflow" ? of_tensorflow
                          : rounding == "onnx"     ? Formula::kOnnx
                                                   : Formula::kFloat8;
  return {formula, attributes.integer("num_bits"), attributes.flag("narrow_range"),
          attributes.flag("symmetric")};
}

Numbers copy_of(const Tensor& tensor, const Shape& shape) {
  const float* first = tensor.shaped(shape).data();
  return Numbers(first, first + tensor.size());
}

FixedRange fixed_range(const Attributes& attributes) {
  return {grid_spec(attributes, Formula::kTensorFlowMultiply), attributes};
}

InputRange input_range(const Attributes& attributes) {
  const Channels channels =
      attributes.flag("per_channel") ? Channels{attributes.integer("axis")} : Channels{};
  return {grid_spec(attributes, tensorflow_formula(channels)), channels};
}

InputRange activated_range(const Attributes& attributes) {
  const float low = attributes.real("clip_min"), high = attributes.real("clip_max");
  if (!(low <= 0.0f && 0.0f <= high)) refuse("the bounds [", low, ", ", high, "] must enclose 0");
  InputRange range = input_range(attributes);
  range.fused = Activation{low, high, attributes.flag("relu") ? 0.0f : std::nanf("")};
  return range;
}

using ReadRange = InputRange (*)(const Attributes&);

class VariableQuantize : public Kernel {
 public:
  void compute(const Call& call) const final {
    const Tensor x = call.input(0), mode = call.input(3);
    const Layout layout = range_.channels.layout_of(x);
    const Shape shape = range_.channels.range_shape(x);
    Numbers mins = copy_of(call.input(1), shape), maxs = copy_of(call.input(2), shape);
    const bool training = mode ? *mode.shaped({}).data<bool>() : is_training_;
    if (training)
      observe_range(range_.spec, layout, x.data(), mins.data(), maxs.data(), loops_, call,
                    range_.activation());
    settle_range(call, shape, training, mins, maxs);

    const FakeQuantizer quantizer(range_.spec, layout, mins.data(), maxs.data(), range_.activation());
    quantizer.forward(x.data(), call.output(0, x.shape).data(), loops_, call);
    call.write(1, shape, mins.data());
    call.write(2, shape, maxs.data());
    call.write(3, shape, quantizer.scales());
  }

 protected:
  VariableQuantize(const Attributes& attributes, ReadRange read)
      : range_(read(attributes)), is_training_(attributes.flag("is_training")) {}

  // Turns the observed range, or outside training the stored one, into the range to use.
  virtual void settle_range(const Call& call, const Shape& shape, bool training, Numbers& mins,
                            Numbers& maxs) const = 0;

 private:
  InputRange range_;
  bool is_training_;
  const Loops& loops_ = select_loops();
};

template <ReadRange kRead>
class LastValueQuantize : public VariableQuantize {
 public:
  explicit LastValueQuantize(const Attributes& attributes) : VariableQuantize(attributes, kRead) {}

 private:
  void settle_range(const Call& call, const Shape& shape, bool, Numbers& mins, Numbers& maxs) const override {
    const Tensor floor = call.input(4);
    if (!floor) return;
    const float* least = floor.shaped(shape).data();
    for (size_t i = 0; i < mins.size(); ++i) {
      if (!std::isfinite(least[i])) refuse("the floor is not finite");
      mins[i] = std::min(mins[i], -least[i]);
      maxs[i] = std::max(maxs[i], least[i]);
    }
  }
};

template <ReadRange kRead>
class MovingAvgQuantize : public VariableQuantize {
 public:
  explicit MovingAvgQuantize(const Attributes& attributes)
      : VariableQuantize(attributes, kRead), average_(attributes.real("ema_weight")) {}

 private:
  void settle_range(const Call& call, const Shape& shape, bool training, Numbers& mins,
                    Numbers& maxs) const override {
    if (!training && !call.input(4) && !call.output(4, shape)) return;
    average_end(call, 4, shape, training, mins);
    average_end(call, 6, shape, training, maxs);
  }

  // An end's hidden state comes in at `index` and `index + 1`, and goes out at the same positions.
  void average_end(const Call& call, size_t index, const Shape& shape, bool training, Numbers& end) const {
    Numbers biased = copy_of(call.input(index), shape);
    float step = *call.input(index + 1).shaped({}).data();
    if (training) average_.update(end.data(), biased.data(), end.size(), step);
    call.write(index, shape, biased.data());
    call.write(index + 1, {}, &step);
  }

  MovingAverage average_;
};

template <ReadRange kRead>
std::vector<Operator> ranged_operators(const char* last_value, const char* moving_average,
                                       const char* gradient) {
  const Parameter is_training = optional("is_training", Type::kBool);
  return {
      {last_value,
       {real("x"), real("min"), real("max"), is_training, optional("floor")},
       {real("y"), optional("min_used"), optional("max_used"), optional("scale")},
       create<LastValueQuantize<kRead>>},
      {moving_average,
       {real("x"), real("min"), real("max"), is_training, optional("min_biased"), optional("min_step"),
        optional("max_biased"), optional("max_step")},
       {real("y"), optional("min_used"), optional("max_used"), optional("scale"), optional("new_min_biased"),
        optional("new_min_step"), optional("new_max_biased"), optional("new_max_step")},
       create<MovingAvgQuantize<kRead>>},
      {gradient,
       {real("dy"), real("x"), real("min"), real("max")},
       {real("dx"), optional("dmin"), optional("dmax")},
       create<InputRangeGradient<kRead>>},
  };
}

}  // namespace

std::vector<Operator> quantizer_operators() {
  auto all = ranged_operators<input_range>("LastValueQuantize", "MovingAvgQuantize", "FakeQuantizeGrad");
  all.push_back({"FixedQuantize", {real("x")}, {real("y")}, create<FixedRangeForward<fixed_range>>});
  return all;
}

std::vector<Operator> activated_quantizer_operators() {
  return ranged_operators<activated_range>("ActivatedLastValueQuantize", "ActivatedMovingAvgQuantize",
                                           "ActivatedFakeQuantizeGrad");
}

}  // namespace onnx_qat::ort
