#pragma once

// Extents, strides and constants reach a kernel as its last argument, `const Sizes sizes`, so that layers which differ
// only in those share one source. This writes that struct's definition and its value together.

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace traind::gpu {

class Sizes {
 public:
  using Fields = std::initializer_list<std::pair<std::string_view, int64_t>>;

  // These methods add a member, unless there is one of that name, and return the expression that reads it.
  std::string index(std::string_view name, int64_t value);
  std::string real(std::string_view name, float value);
  std::string indices(std::string_view name, Fields fields);

  // These methods add divisors, prepared for fast division. `type` is Radix of kernels/radix.cuh, or a struct of them.
  std::string radix(std::string_view name, int64_t value) { return radices("Radix<Index>", name, {&value, 1}); }
  std::string radices(std::string_view type, std::string_view name, std::span<const int64_t> values);

  // Adds a member of `type`, which is the definition of `other` in some namespace.
  std::string nest(std::string_view type, std::string_view name, const Sizes& other) {
    return add(type, name, other.words_);
  }

  // The definition uses the type Index. Every number is aligned to 8 bytes, so words() is the same for any Index.
  std::string definition() const { return "struct Sizes {\n" + members_ + "};\n"; }
  const std::vector<uint64_t>& words() const { return words_; }

 private:
  std::string add(std::string_view type, std::string_view name, std::span<const uint64_t> words);

  std::string members_;
  std::vector<uint64_t> words_;
};

}  // namespace traind::gpu
