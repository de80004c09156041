#include "engine/tensor/elements.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace traind {
namespace {

template <typename Element>
Element load(const std::byte* from) {
  Element element;
  std::memcpy(&element, from, sizeof element);
  return element;
}

template <typename Element>
void store(Element element, std::byte* to) {
  std::memcpy(to, &element, sizeof element);
}

uint16_t to_bf16(float value) {
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace

double load_element(DType dtype, const std::byte* from) {
  switch (dtype) {
    case DType::kF32: return load<float>(from);
    case DType::kI32: return load<int32_t>(from);
    case DType::kU8: return load<uint8_t>(from);
    case DType::kBF16: return std::bit_cast<float>(uint32_t{load<uint16_t>(from)} << 16);
    case DType::kF16: return load<_Float16>(from);
    case DType::kF64: break;
  }
  return load<double>(from);
}

void store_element(DType dtype, double value, std::byte* to) {
  switch (dtype) {
    case DType::kF32: return store(static_cast<float>(value), to);
    case DType::kF64: return store(value, to);
    case DType::kI32: return store(static_cast<int32_t>(value), to);
    case DType::kU8: return store(static_cast<uint8_t>(value), to);
    case DType::kBF16: return store(to_bf16(static_cast<float>(value)), to);
    case DType::kF16: return store(static_cast<_Float16>(value), to);
  }
}

}  // namespace traind
