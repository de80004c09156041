#include "tests/stand_ins/tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "tests/stand_ins/calls.h"

namespace traind::stand_ins {
namespace {

struct Bfloat16 {
  explicit Bfloat16(float value) {
    const auto whole = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fff : (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

// Calls `use` with a null pointer to the type's elements.
void with_element(DType dtype, const auto& use) {
  if (dtype == DType::kF32) return use(static_cast<float*>(nullptr));
  if (dtype == DType::kBF16) return use(static_cast<Bfloat16*>(nullptr));
  use(static_cast<_Float16*>(nullptr));
}

}  // namespace

int64_t Tensor::count() const { return std::reduce(extents.begin(), extents.end(), int64_t{1}, std::multiplies()); }

int64_t Tensor::bytes() const {
  int64_t last = 0;
  for (size_t axis = 0; axis < extents.size(); ++axis) last += (extents[axis] - 1) * strides[axis];
  return (last + 1) * (dtype == DType::kF32 ? 4 : 2);
}

Extents Tensor::offsets() const {
  Extents all(count());
  int64_t inner = 1;
  for (size_t axis = extents.size(); axis-- > 0; inner *= extents[axis]) {
    for (int64_t at = inner; at < inner * extents[axis]; ++at) all[at] = all[at - inner] + strides[axis];
  }
  return all;
}

Tensor Tensor::permuted(const std::vector<int>& axes) const {
  Tensor result{dtype};
  for (const int axis : axes) {
    result.extents.push_back(extents[axis]);
    result.strides.push_back(strides[axis]);
  }
  return result;
}

Values Tensor::load(const void* start) const {
  Values values(count());
  with_element(dtype, [&]<typename Element>(Element*) {
    std::ranges::transform(offsets(), values.begin(), [&](int64_t offset) {
      return static_cast<float>(static_cast<const Element*>(start)[offset]);
    });
  });
  return values;
}

void Tensor::store(const Values& values, void* start) const {
  with_element(dtype, [&]<typename Element>(Element*) {
    auto value = values.begin();
    for (const int64_t offset : offsets()) static_cast<Element*>(start)[offset] = static_cast<Element>(*value++);
  });
}

void multiply(const float* a, const float* b, float* c, int64_t rows, int64_t inner, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t term = 0; term < inner; ++term) {
      const float factor = a[row * inner + term];
      for (int64_t column = 0; column < columns; ++column)
        c[row * columns + column] += factor * b[term * columns + column];
    }
  }
}

void round_to_tf32(Values& values) {
  for (float& value : values) value = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0xffffe000);
}

void jitter(Values& values) {
  std::minstd_rand random(std::random_device{}());
  std::uniform_real_distribution<float> factor(1 - 1e-4F, 1 + 1e-4F);
  for (float& value : values) value *= factor(random);
}

void spoil(const std::string& fault, const Values& input, Values& results) {
  if (fault == "poison") throw Failure(Cause::kLostContext, "an injected illegal access");
  const auto is_large = [](float value) { return std::abs(value) > 100; };
  if (fault == "nan" || (fault == "large" && std::ranges::any_of(input, is_large))) results.back() = NAN;
}

void scribble(void* workspace, int64_t bytes) {
  if (bytes > 0) std::memset(workspace, 0xff, bytes);
}

}  // namespace traind::stand_ins
