// The arithmetic of the inner loops, written once. The including file defines kLanes, kPanelVectors, Vec,
// Mask and their operations. Lanes that `load` does not fill are 0, and `at_most` and `at_least` let a NaN
// through.

// Arrays of vectors stay in registers only if every call is inlined and every short loop is unrolled.
// With sanitizers, that much code would take minutes to compile.
#if defined(__GNUC__) && !defined(__SANITIZE_ADDRESS__)
#define ONNX_QAT_FLAT __attribute__((flatten, noinline))
#define ONNX_QAT_UNROLL _Pragma("GCC unroll 16")
#else
#define ONNX_QAT_FLAT
#define ONNX_QAT_UNROLL
#endif

// clang-format off
#include "core/loops/quantize.inc"
#include "core/loops/product.inc"
#include "core/loops/winograd.inc"
#include "core/loops/windows.inc"
#include "core/loops/rows.inc"
// clang-format on

constexpr Loops kTable = {
    quantize,
    gradient,
    widen,
    adam,
    scale_and_shift,
    {kLanes, kPanelVectors * kLanes, prefetch_range, multiply, transpose, pack_rows, transform, sum_products,
     max_pool, max_pool_gradient, reduce_rows, gelu, gelu_gradient, softmax_gradient, layer_norm_gradient}};
