cmake_minimum_required(VERSION 3.18)
project(onnx_qat_kernels LANGUAGES CXX)

option(ONNX_QAT_WERROR "Treat compiler warnings as errors" OFF)
option(ONNX_QAT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

add_library(onnx_qat_kernels MODULE
  core/convolution.cc
  core/fake_quant.cc
  core/grid.cc
  core/histogram.cc
  core/loops.cc
  core/loops_portable.cc
  core/product.cc
  core/ranges.cc
  core/rows.cc
  core/scratch.cc
  core/window_moments.cc
  core/windows.cc
  core/winograd.cc
  ort/adapter.cc
  ort/calibration_ops.cc
  ort/channels_last_ops.cc
  ort/library.cc
  ort/max_pool_ops.cc
  ort/min_max_ops.cc
  ort/quantizer_ops.cc
  ort/scaled_ops.cc
  ort/training_ops.cc
)
target_include_directories(onnx_qat_kernels PRIVATE .)
set_target_properties(onnx_qat_kernels PROPERTIES
  CXX_STANDARD 17
  CXX_STANDARD_REQUIRED ON
  CXX_EXTENSIONS OFF
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  PREFIX ""
)

# The quantizers round once per operation, so no compiler may fuse a multiplication with an addition.
if(MSVC)
  set(avx2_flags /arch:AVX2)
  set(avx512_flags /arch:AVX512)
  target_compile_options(onnx_qat_kernels PRIVATE /W3 /fp:precise $<$<BOOL:${ONNX_QAT_WERROR}>:/WX>)
else()
  set(avx2_flags -mavx2 -mfma)
  set(avx512_flags -mavx512f -mfma)
  target_compile_options(onnx_qat_kernels PRIVATE
    -Wall -Wextra -Wpedantic -Wshadow -Wconversion -ffp-contract=off -fno-math-errno -fno-trapping-math
    $<$<BOOL:${ONNX_QAT_WERROR}>:-Werror>
  )
endif()

# Only these files are built for wider instruction sets; core/loops.cc calls one that the processor runs.
include(CheckCXXSourceCompiles)
check_cxx_source_compiles("
  #if !defined(__x86_64__) && !defined(_M_X64)
  #error
  #endif
  int main() {}" ONNX_QAT_X86_64)
if(ONNX_QAT_X86_64)
  target_sources(onnx_qat_kernels PRIVATE core/loops_avx2.cc core/loops_avx512.cc)
  set_source_files_properties(core/loops_avx512.cc PROPERTIES COMPILE_OPTIONS "${avx512_flags}")
  set_source_files_properties(core/loops_avx2.cc PROPERTIES COMPILE_OPTIONS "${avx2_flags}")
  target_compile_definitions(onnx_qat_kernels PRIVATE ONNX_QAT_X86_64)
endif()

if(ONNX_QAT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(onnx_qat_kernels PRIVATE ${sanitizers} -g -fno-omit-frame-pointer)
  target_link_options(onnx_qat_kernels PRIVATE ${sanitizers})
endif()

# The core without onnxruntime, built as the library is. `make arm64` runs it under emulation.
get_target_property(core_sources onnx_qat_kernels SOURCES)
list(FILTER core_sources INCLUDE REGEX "^core/")
add_executable(check_core EXCLUDE_FROM_ALL checks/core.cc ${core_sources})
foreach(property CXX_STANDARD COMPILE_DEFINITIONS COMPILE_OPTIONS INCLUDE_DIRECTORIES LINK_OPTIONS)
  get_target_property(value onnx_qat_kernels ${property})
  if(value)
    set_property(TARGET check_core PROPERTY ${property} ${value})
  endif()
endforeach()

install(TARGETS onnx_qat_kernels LIBRARY DESTINATION quantize)
