#include "engine/tensor/type.h"

#include <fmt/format.h>

#include "base/error.h"

namespace traind {
namespace {

struct DTypeFacts {
  std::string_view name;
  int64_t size;
  bool is_float;
};

constexpr auto kDTypes = std::to_array<DTypeFacts>({
    {"f32", 4, true},
    {"f64", 8, true},
    {"i32", 4, false},
    {"u8", 1, false},
    {"bf16", 2, true},
    {"f16", 2, true},
});

const DTypeFacts& facts(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }

}  // namespace

int64_t size_of(DType dtype) { return facts(dtype).size; }
bool is_float(DType dtype) { return facts(dtype).is_float; }
std::string_view to_string(DType dtype) { return facts(dtype).name; }

Dims::Dims(std::span<const int64_t> dims) {
  for (const int64_t dim : dims) push_back(dim);
}

Dims Dims::filled(int rank, int64_t value) {
  Dims dims;
  while (dims.rank() < rank) dims.push_back(value);
  return dims;
}

void Dims::push_back(int64_t value) {
  if (rank_ == kMaxRank) refuse("a tensor can have at most {} axes", kMaxRank);
  dims_[rank_++] = value;
}

int64_t Dims::count() const {
  constexpr int64_t kMaxCount = int64_t{1} << 46;
  int64_t product = 1;
  for (const int64_t dim : *this) {
    if (__builtin_mul_overflow(product, dim, &product) || product > kMaxCount) {
      refuse("a tensor of shape {} is too large for any device", to_string(*this));
    }
  }
  return product;
}

std::string to_string(const Dims& dims) { return fmt::format("[{}]", fmt::join(dims, ",")); }
std::string to_string(const TensorType& type) { return std::string(to_string(type.dtype)) + to_string(type.shape); }

}  // namespace traind
