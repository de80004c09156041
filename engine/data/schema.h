#pragma once

// A sample is a set of named tensors, and a schema lists them.

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/tensor/type.h"

namespace traind {

// The fields that formats give and tasks learn. Each is also the name of a step's input.
namespace fields {
inline constexpr const char* kImage = "image";    // u8 or f32 [D,]H,W,C.
inline constexpr const char* kLabel = "label";    // i32: one class. Mixing turns it into f32[classes].
inline constexpr const char* kTags = "tags";      // f32[K]: 1 for each label that the sample has, else 0.
inline constexpr const char* kValues = "values";  // f32[K]: numbers to regress.
inline constexpr const char* kMask = "mask";      // u8 [D,]H,W: a class at each pixel.
inline constexpr const char* kBoxes = "boxes";    // f32[locations, kTargetNumbers]: see boxes/assignment.h.
}  // namespace fields

// The field that feeds a graph's input of this name. No other field or port can have its name.
inline std::string input_field(std::string_view input) { return "input: " + std::string(input); }

// What augmentation does to a field. An image and its mask or boxes are cropped and flipped together, and only an image
// has its values changed.
enum class Role { kImage, kMask, kBoxes, kPlain };

struct Field {
  std::string name;
  // In a data set's schema, an extent is 0 where samples come in any size.
  TensorType type;
  Role role = Role::kPlain;

  bool operator==(const Field&) const = default;
};

// The fields of one sample or, with a leading axis in each, of a batch.
struct Schema {
  std::vector<Field> fields;

  // Null if there is no such field.
  const Field* find(std::string_view name) const;
  bool has(std::string_view name) const { return find(name) != nullptr; }
  // Samples that feed a graph's inputs by name may have no image.
  bool has_image() const { return has(fields::kImage); }
  const TensorType& image() const { return find(fields::kImage)->type; }

  // For a batch's schema: its number of samples, and the same schema for another number.
  int64_t batch_size() const { return fields.front().type.shape[0]; }
  Schema with_batch_size(int64_t samples) const;
  int64_t bytes() const;

  bool operator==(const Schema&) const = default;
};

// An image and one target, which is a name in `fields`. `outputs` is the K of tags and values.
Schema labelled_image(const TensorType& image, std::string_view target = fields::kLabel, int64_t outputs = 0);

// `sample` with a leading axis.
Schema batch_of(Schema sample, int64_t samples);

// For messages: what a target is, such as "a class for each sample".
std::string_view describe_target(std::string_view target);

// Views of one sample's tensors, by name. It owns neither the names nor the bytes.
class Sample {
 public:
  struct Tensor {
    std::string_view name;
    std::span<std::byte> bytes;
  };

  // The bytes must be aligned for the tensor's element type.
  template <typename T>
  Sample& add(std::string_view name, std::span<T> values) {
    tensors_.push_back({name, std::as_writable_bytes(values)});
    return *this;
  }

  // Empty if the sample has no such tensor.
  template <typename T>
  std::span<T> view(std::string_view name) const {
    for (const auto& [own, bytes] : tensors_) {
      if (own == name) return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
    }
    return {};
  }

 private:
  std::vector<Tensor> tensors_;
};

}  // namespace traind
