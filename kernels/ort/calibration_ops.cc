// The statistics that calibration takes. No saved model holds these operators.
#include "core/errors.h"
#include "core/histogram.h"
#include "core/window_moments.h"
#include "ort/operators.h"

namespace onnx_qat::ort {
namespace {

constexpr int64_t kMostBins = 1 << 16;

class Histogram : public Kernel {
 public:
  explicit Histogram(const Attributes& attributes)
      : min_(attributes.real("min")), max_(attributes.real("max")), bins_(attributes.integer("bins")) {
    if (bins_ < 1 || bins_ > kMostBins) refuse("bins is ", bins_, ", but must be from 1 to ", kMostBins);
  }

  void compute(const Call& call) const override {
    const Tensor x = call.input(0), counts = call.output(0, {bins_});
    count_histogram(x.data(), x.size(), min_, max_, counts.data<int64_t>(), counts.size(), call);
  }

 private:
  float min_, max_;
  int64_t bins_;
};

// It adds to its inputs `sums` and `products`.
class AddWindowMoments : public Kernel {
 public:
  explicit AddWindowMoments(const Attributes&) {}

  void compute(const Call& call) const override {
    const Tensor pixels = call.input(0), places = call.input(1), products = call.input(4);
    if (pixels.shape.size() != 2 || places.shape.size() != 2 || products.shape.size() != 4)
      refuse("'pixels' and 'places' need 2 axes, and 'products' 4");
    const int64_t channels = pixels.shape[1], taps = places.shape[1], *place = places.data<int64_t>();
    if (std::any_of(place, place + places.size(), [&](int64_t each) { return each >= pixels.shape[0]; }))
      refuse("a place lies beyond the ", pixels.shape[0], " pixels");
    const int64_t groups = products.shape[0], runs = products.shape[1], length = products.shape[2];
    if (groups < 1 || channels % groups) refuse(channels, " channels do not make ", groups, " groups");
    const int64_t inputs = channels / groups * taps;
    if (runs && (length != products.shape[3] || runs * length < inputs || (runs - 1) * length >= inputs))
      refuse("products of shape ", to_string(products.shape), " do not cover ", inputs, " inputs");
    const auto size = [](int64_t number) { return static_cast<size_t>(number); };
    const WindowTable windows{pixels.data(), size(channels),
                              place,         size(places.shape[0]),
                              size(taps),    call.input(2).shaped({taps, channels}).data()};
    add_window_sums(windows, call.input(3).shaped({groups, inputs}).data<double>(), {loops_, call});
    if (products.size())
      add_window_products(windows, {size(groups), size(runs), size(length)}, products.data(), {loops_, call});
    call.output(0, {0});
  }

 private:
  const LayerLoops& loops_ = select_loops().layers;
};

}  // namespace

std::vector<Operator> calibration_operators() {
  return {
      {"AddWindowMoments",
       {real("pixels"), {"places", Type::kInt64}, real("origin"), {"sums", Type::kDouble}, real("products")},
       {real("done")},
       create<AddWindowMoments>},
      {"Histogram", {real("x")}, {{"counts", Type::kInt64}}, create<Histogram>},
  };
}

}  // namespace onnx_qat::ort
