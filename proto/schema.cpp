#include "proto/schema.h"

#include <google/protobuf/descriptor.pb.h>
#include <google/protobuf/stubs/strutil.h>

#include <limits>
#include <map>
#include <nlohmann/json.hpp>

#include "embedded/api_descriptors.h"
#include "proto/field_rules.h"

namespace traind {
namespace {

namespace pb = google::protobuf;
using Field = pb::FieldDescriptor;
using Json = nlohmann::ordered_json;

constexpr const char* kSpecFile = "traind/v1/job_spec.proto";

// For a field that protobuf leaves free in form.
std::vector<std::string> json_types_of(const Field& field) {
  static const std::map<std::string, std::vector<std::string>> kTypes{{"class_weights", {"array", "object", "string"}},
                                                                      {"strides", {"array"}},
                                                                      {"kernels", {"array"}},
                                                                      {"labels", {"object"}},
                                                                      {"input_columns", {"object"}},
                                                                      {"ignore_label", {"number", "string", "array"}}};
  return kTypes.at(field.name());
}

}  // namespace

const pb::ServiceDescriptor& documented_service() {
  static pb::DescriptorPool pool;
  static const pb::ServiceDescriptor& service = []() -> const pb::ServiceDescriptor& {
    std::string bytes;
    pb::Base64Unescape(std::string(embedded::api_descriptors), &bytes);
    pb::FileDescriptorSet files;
    files.ParseFromString(bytes);
    for (const pb::FileDescriptorProto& file : files.file()) pool.BuildFile(file);
    return *pool.FindServiceByName("traind.v1.JobService");
  }();
  return service;
}

Json SchemaMaker::of(const pb::Descriptor& message) {
  if (message.well_known_type() == pb::Descriptor::WELLKNOWNTYPE_TIMESTAMP) {
    return {{"type", "string"}, {"format", "date-time"}};
  }
  if (message.well_known_type() == pb::Descriptor::WELLKNOWNTYPE_VALUE) return Json::object();  // Any JSON.
  if (!definitions_.contains(message.name())) {
    definitions_[message.name()] = nullptr;  // So that it comes before its parts.
    Json schema{{"type", "object"}, {"description", comment_on(message)}, {"properties", Json::object()}};
    if (message.name() == "JobSpec") {
      schema["properties"]["$schema"] = {{"type", "string"}, {"description", "For editors. traind passes over it."}};
    }
    for (int i = 0; i < message.field_count(); ++i) {
      const Field& field = *message.field(i);
      Json property = of(field);
      property["description"] = comment_on(field);
      schema["properties"][field.name()] = std::move(property);
      if (is_required(field)) schema["required"].push_back(field.name());
    }
    // Replies stay open, as later versions add to them.
    if (message.file()->name() == kSpecFile) schema["additionalProperties"] = false;
    definitions_[message.name()] = std::move(schema);
  }
  return {{"$ref", prefix_ + message.name()}};
}

Json SchemaMaker::of(const Field& field) {
  if (field.is_map()) {
    return {{"type", "object"}, {"additionalProperties", of_element(*field.message_type()->map_value())}};
  }
  if (field.message_type() != nullptr &&
      field.message_type()->well_known_type() == pb::Descriptor::WELLKNOWNTYPE_VALUE) {
    return {{"type", json_types_of(field)}};
  }
  Json element = of_element(field);
  if (!field.is_repeated()) return element;
  const bool one_number_will_do =
      field.file()->name() == kSpecFile && !field.message_type() && field.cpp_type() != Field::CPPTYPE_STRING;
  return {{"type", one_number_will_do ? Json::array({"array", element["type"]}) : Json("array")}, {"items", element}};
}

Json SchemaMaker::of_element(const Field& field) {
  switch (field.cpp_type()) {
    case Field::CPPTYPE_MESSAGE: return of(*field.message_type());
    case Field::CPPTYPE_BOOL: return {{"type", "boolean"}};
    case Field::CPPTYPE_FLOAT:
    case Field::CPPTYPE_DOUBLE: return {{"type", "number"}, {"format", field.type_name()}};
    case Field::CPPTYPE_INT32: return {{"type", "integer"}, {"format", "int32"}};
    case Field::CPPTYPE_UINT32:
      return {{"type", "integer"}, {"minimum", 0}, {"maximum", std::numeric_limits<uint32_t>::max()}};
    case Field::CPPTYPE_INT64:
    case Field::CPPTYPE_UINT64: return {{"type", "string"}, {"format", field.type_name()}, {"pattern", "^-?[0-9]+$"}};
    case Field::CPPTYPE_ENUM: {
      Json names = Json::array();
      for (int i = 0; i < field.enum_type()->value_count(); ++i) names.push_back(field.enum_type()->value(i)->name());
      return {{"type", "string"}, {"enum", names}};
    }
    case Field::CPPTYPE_STRING: break;
  }
  Json text{{"type", "string"}};
  if (field.type() == Field::TYPE_BYTES) text["format"] = "byte";
  if (const Json choices = choices_of(field); !choices.empty()) text["enum"] = choices;
  return text;
}

std::string job_file_schema() {
  Json definitions = Json::object();
  SchemaMaker(definitions, "#/definitions/")
      .of(*documented_service().file()->pool()->FindMessageTypeByName("traind.v1.JobSpec"));
  Json schema{{"$schema", "http://json-schema.org/draft-07/schema#"}, {"title", "A traind job file"}};
  schema.update(definitions["JobSpec"]);
  definitions.erase("JobSpec");
  schema["definitions"] = definitions;
  return schema.dump(2) + '\n';
}

}  // namespace traind
