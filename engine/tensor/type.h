#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

namespace traind {

// Only the reference back end computes in kF64: it gives finite differences their precision. kBF16 and kF16 are ways to
// store an fp32 value, and kernels compute on them in fp32.
enum class DType : uint8_t { kF32, kF64, kI32, kU8, kBF16, kF16 };

int64_t size_of(DType dtype);
bool is_float(DType dtype);
std::string_view to_string(DType dtype);

// One number per axis, stored inline.
class Dims {
 public:
  static constexpr int kMaxRank = 8;

  Dims() = default;
  Dims(std::initializer_list<int64_t> dims) : Dims(std::span(dims.begin(), dims.size())) {}
  explicit Dims(std::span<const int64_t> dims);
  static Dims filled(int rank, int64_t value);

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return dims_[axis]; }
  int64_t& operator[](int axis) { return dims_[axis]; }
  int64_t back() const { return dims_[rank_ - 1]; }
  int64_t& back() { return dims_[rank_ - 1]; }
  const int64_t* begin() const { return dims_.data(); }
  const int64_t* end() const { return dims_.data() + rank_; }
  void push_back(int64_t value);

  // The product of all entries. Refuses one too large for any machine, so that byte counts cannot overflow.
  int64_t count() const;

  bool operator==(const Dims& other) const { return std::ranges::equal(*this, other); }

 private:
  std::array<int64_t, kMaxRank> dims_{};
  int rank_ = 0;
};

// Activations are channels-last: N,[D,]H,W,C.
using Shape = Dims;

struct TensorType {
  DType dtype = DType::kF32;
  Shape shape;

  int64_t bytes() const { return shape.count() * size_of(dtype); }
  bool operator==(const TensorType&) const = default;
};

std::string to_string(const Dims& dims);        // "[2,3]"
std::string to_string(const TensorType& type);  // "f32[2,3]"

}  // namespace traind
