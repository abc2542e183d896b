#include "bench/codec_ggml.h"

#include <dlfcn.h>

#include <stdexcept>

namespace statecache::bench {
namespace {

void* loaded(void* handle) {
  if (handle == nullptr) {
    throw std::runtime_error(std::string("can't load ggml: ") + ::dlerror());
  }
  return handle;
}

template <typename Function>
Function find(void* library, const std::string& name) {
  return reinterpret_cast<Function>(loaded(::dlsym(library, name.c_str())));
}

}  // namespace

GgmlCodec::GgmlCodec(const std::string& directory, CacheQuantType type) : type_(type) {
  void* library = loaded(::dlopen((directory + "/libggml-cpu.so").c_str(), RTLD_NOW));
  find<void (*)()>(library, "ggml_cpu_init")();
  widen_ = find<ToFloats>(library, "ggml_cpu_fp16_to_fp32");
  narrow_ = find<FromFloats>(library, "ggml_cpu_fp32_to_fp16");
  // These are the functions in ggml's type traits. Names, unlike the traits' layout, are checked on loading.
  const std::string row = "quantize_row_" + std::string(to_string(type));
  quantize_ = find<FromFloats>(library, row);
  quantize_reference_ = find<FromFloats>(library, row + "_ref");
  dequantize_ = find<ToFloats>(library, "de" + row);
}

void GgmlCodec::encode(Route route, std::span<const uint16_t> halves, std::byte* output) {
  const FromFloats quantize = route.reference ? quantize_reference_ : quantize_;
  const size_t row_bytes = type_.row_bytes(route.row_values);
  const auto count = static_cast<int64_t>(route.row_values);
  for (size_t start = 0; start < halves.size(); start += route.row_values, output += row_bytes) {
    widen_(&halves[start], row_, count);
    quantize(row_, output, count);
  }
}

void GgmlCodec::decode(Route route, const std::byte* input, std::span<uint16_t> halves) {
  const size_t row_bytes = type_.row_bytes(route.row_values);
  const auto count = static_cast<int64_t>(route.row_values);
  for (size_t start = 0; start < halves.size(); start += route.row_values, input += row_bytes) {
    dequantize_(input, row_, count);
    narrow_(row_, &halves[start], count);
  }
}

}  // namespace statecache::bench
