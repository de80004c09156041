#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/file.h"
#include "engine/tensor/type.h"

namespace traind {

// A .npy file, of which only the header is held. Refuses one that is empty or truncated. Thread-safe.
class NpyArray {
 public:
  explicit NpyArray(File file);

  std::string name() const { return file_.path().string(); }
  const Shape& shape() const { return shape_; }
  // The values of one position of the first axis.
  int64_t per_row() const { return shape_.count() / shape_[0]; }
  bool is_float() const;
  // Whether the first axis varies fastest, in an array for which that makes a difference.
  bool fortran_order() const { return fortran_order_; }

  // Reads `count` values from position `first` on, in the stored order, and writes them `stride` apart.
  void read(int64_t first, int64_t count, float* to, int64_t stride = 1) const;
  // Likewise, for an array that holds no floats. A value above the largest int64_t becomes that.
  void read_integers(int64_t first, std::span<int64_t> to) const;

  const File& file() const { return file_; }
  // Where the value at this position lies in the file, and the bytes of this many values.
  int64_t offset_of(int64_t position) const { return start_ + bytes_of(position); }
  int64_t bytes_of(int64_t count) const;

  struct Element;

 private:
  [[noreturn]] void refuse_header() const;
  template <typename Convert>
  void read_runs(int64_t first, int64_t count, const Convert& convert) const;
  std::string read_header();
  std::string_view value_of(std::string_view header, std::string_view key, const char* open, const char* close) const;
  void parse_type(std::string_view type);
  void parse_shape(std::string_view text);

  File file_;
  int64_t start_ = 0;
  const Element* element_ = nullptr;
  bool swapped_ = false;
  bool fortran_order_ = false;
  Shape shape_;
};

}  // namespace traind
