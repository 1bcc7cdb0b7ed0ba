#include "ort/operators.h"

#ifdef _WIN32
#define ONNX_QAT_EXPORT __declspec(dllexport)
#else
#define ONNX_QAT_EXPORT __attribute__((visibility("default")))
#endif

namespace onnx_qat::ort {
namespace {

std::vector<Operator> all_operators() {
  std::vector<Operator> all;
  for (const auto list :
       {activated_quantizer_operators, calibration_operators, channels_last_operators, max_pool_operators,
        min_max_operators, quantizer_operators, scaled_operators, training_operators}) {
    for (Operator& op : list()) all.push_back(std::move(op));
  }
  return all;
}

}  // namespace

// The name that onnxruntime looks for.
extern "C" ONNX_QAT_EXPORT Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) noexcept {
  return register_operators(options, base, all_operators);
}

}  // namespace onnx_qat::ort
