#include "worker/config/fields.h"

#include <fmt/format.h>

namespace traind {

void drop_field(google::protobuf::Message& message, std::string_view prefix, const std::string& name, bool harmless,
                std::string_view why, Warnings& warnings) {
  const auto& access = *message.GetReflection();
  const google::protobuf::FieldDescriptor* field = message.GetDescriptor()->FindFieldByName(name);
  if (field->is_repeated() ? access.FieldSize(message, field) == 0 : !access.HasField(message, field)) return;
  if (!harmless) refuse("{}{} cannot be used here, as {}; remove it", prefix, name, why);
  warnings.push_back(fmt::format("{}{} has no effect, as {}", prefix, name, why));
  access.ClearField(&message, field);
}

}  // namespace traind
