#include "engine/data/schema.h"

#include <algorithm>

#include "engine/data/boxes/assignment.h"

namespace traind {

const Field* Schema::find(std::string_view name) const {
  const auto found = std::ranges::find(fields, name, &Field::name);
  return found == fields.end() ? nullptr : &*found;
}

Schema Schema::with_batch_size(int64_t samples) const {
  Schema resized = *this;
  for (Field& field : resized.fields) field.type.shape[0] = samples;
  return resized;
}

int64_t Schema::bytes() const {
  int64_t total = 0;
  for (const Field& field : fields) total += field.type.bytes();
  return total;
}

Schema labelled_image(const TensorType& image, std::string_view target, int64_t outputs) {
  Field field{std::string(target), {DType::kF32, {outputs}}};
  if (target == fields::kLabel) field.type = {DType::kI32, {}};
  if (target == fields::kMask) {
    field.type = {DType::kU8, Shape(std::span(image.shape.begin(), image.shape.end() - 1))};
    field.role = Role::kMask;
  }
  if (target == fields::kBoxes) field = {field.name, {DType::kF32, {0, kTargetNumbers}}, Role::kBoxes};
  return {{{fields::kImage, image, Role::kImage}, field}};
}

Schema batch_of(Schema sample, int64_t samples) {
  for (Field& field : sample.fields) {
    Shape shape{samples};
    for (const int64_t extent : field.type.shape) shape.push_back(extent);
    field.type.shape = shape;
  }
  return sample;
}

std::string_view describe_target(std::string_view target) {
  if (target.empty()) return "whatever the graph's own loss asks for";
  if (target == fields::kLabel) return "a class for each sample";
  if (target == fields::kTags) return "a set of labels for each sample";
  if (target == fields::kValues) return "values to regress";
  if (target == fields::kBoxes) return "boxes around objects";
  return "a label for each pixel or voxel";
}

}  // namespace traind
