#include "proto/spec_fields.h"

#include <fmt/format.h>

#include <vector>

#include "base/error.h"

namespace traind {
namespace {

using google::protobuf::Message;
using google::protobuf::Value;
using Field = google::protobuf::FieldDescriptor;

// `index` counts only in a repeated field.
Value element_of(const Message& message, const Field& field, int index) {
  const google::protobuf::Reflection& get = *message.GetReflection();
  const Field* one = &field;
  const bool many = field.is_repeated();
  Value value;
  switch (field.cpp_type()) {
    case Field::CPPTYPE_INT32:
      value.set_number_value(many ? get.GetRepeatedInt32(message, one, index) : get.GetInt32(message, one));
      break;
    case Field::CPPTYPE_UINT32:
      value.set_number_value(many ? get.GetRepeatedUInt32(message, one, index) : get.GetUInt32(message, one));
      break;
    case Field::CPPTYPE_DOUBLE:
      value.set_number_value(many ? get.GetRepeatedDouble(message, one, index) : get.GetDouble(message, one));
      break;
    case Field::CPPTYPE_BOOL:
      value.set_bool_value(many ? get.GetRepeatedBool(message, one, index) : get.GetBool(message, one));
      break;
    case Field::CPPTYPE_STRING:
      value.set_string_value(many ? get.GetRepeatedString(message, one, index) : get.GetString(message, one));
      break;
    case Field::CPPTYPE_MESSAGE:
      value.CopyFrom(many ? get.GetRepeatedMessage(message, one, index) : get.GetMessage(message, one));
      break;
    default: fail(ErrorCode::kInternal, "a job cannot hold {}, a field of type {}", field.name(), field.type_name());
  }
  return value;
}

void add_fields(const Message& message, const std::string& prefix, SpecFields& fields) {
  const google::protobuf::Reflection& get = *message.GetReflection();
  std::vector<const Field*> set;
  get.ListFields(message, &set);
  for (const Field* field : set) {
    if (field->is_map()) continue;
    const std::string path = prefix + field->name();
    const bool is_group = field->message_type() != nullptr && field->message_type() != Value::descriptor();
    if (!field->is_repeated()) {
      if (is_group) add_fields(get.GetMessage(message, field), path + ".", fields);
      if (!is_group) fields[path] = element_of(message, *field, 0);
      continue;
    }
    for (int i = 0; i < get.FieldSize(message, field); ++i) {
      if (is_group) add_fields(get.GetRepeatedMessage(message, field, i), fmt::format("{}.{}.", path, i), fields);
      if (!is_group) *fields[path].mutable_list_value()->add_values() = element_of(message, *field, i);
    }
  }
}

std::string inner_text_of(const Value& value) {
  return value.has_string_value() ? fmt::format("{:?}", value.string_value()) : text_of(value);
}

}  // namespace

SpecFields fields_of(const v1::JobSpec& spec) {
  SpecFields fields;
  add_fields(spec, "", fields);
  return fields;
}

std::string text_of(const Value& value) {
  std::vector<std::string> parts;
  switch (value.kind_case()) {
    case Value::kNumberValue: return fmt::format("{}", value.number_value());
    case Value::kStringValue: return value.string_value();
    case Value::kBoolValue: return value.bool_value() ? "true" : "false";
    case Value::kListValue:
      for (const Value& element : value.list_value().values()) parts.push_back(inner_text_of(element));
      return fmt::format("[{}]", fmt::join(parts, ","));
    case Value::kStructValue:
      for (const auto& [key, member] :
           SpecFields(value.struct_value().fields().begin(), value.struct_value().fields().end())) {
        parts.push_back(fmt::format("{:?}:{}", key, inner_text_of(member)));
      }
      return fmt::format("{{{}}}", fmt::join(parts, ","));
    default: return "null";
  }
}

std::string shortened(std::string_view text, size_t bytes) {
  constexpr std::string_view kEllipsis = "...";
  if (text.size() <= bytes) return std::string(text);
  size_t end = bytes - kEllipsis.size();
  while (end > 0 && (text[end] & 0xC0) == 0x80) --end;
  return std::string(text.substr(0, end)).append(kEllipsis);
}

}  // namespace traind
