// The library's operators, a list per file. docs/operators.md specifies them.
#pragma once

#include "ort/adapter.h"

namespace onnx_qat::ort {

std::vector<Operator> activated_quantizer_operators();
std::vector<Operator> calibration_operators();
std::vector<Operator> channels_last_operators();
std::vector<Operator> max_pool_operators();
std::vector<Operator> min_max_operators();
std::vector<Operator> quantizer_operators();
std::vector<Operator> scaled_operators();
std::vector<Operator> training_operators();

}  // namespace onnx_qat::ort
