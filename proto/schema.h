#pragma once

#include <google/protobuf/descriptor.h>

#include <nlohmann/json_fwd.hpp>
#include <string>

// JSON Schemas of the API's messages, made from the .proto files and the rules in field_rules.h.
namespace traind {

// JobService's descriptor. Unlike the generated code's descriptors, it keeps the comments of the .proto files.
const google::protobuf::ServiceDescriptor& documented_service();

// The comment above a descriptor that was reached from documented_service(), as one line.
template <typename Descriptor>
std::string comment_on(const Descriptor& descriptor) {
  google::protobuf::SourceLocation location;
  descriptor.GetSourceLocation(&location);
  std::erase(location.leading_comments, '\n');
  return location.leading_comments.erase(0, 1);  // Each line starts with a space.
}

// Makes schemas that refer to messages by name, and gathers those messages' own schemas.
class SchemaMaker {
 public:
  // Each message's schema is added to `definitions`, and is referred to as `prefix` followed by the message's name.
  SchemaMaker(nlohmann::ordered_json& definitions, std::string prefix)
      : definitions_(definitions), prefix_(std::move(prefix)) {}

  nlohmann::ordered_json of(const google::protobuf::Descriptor& message);
  nlohmann::ordered_json of(const google::protobuf::FieldDescriptor& field);

 private:
  nlohmann::ordered_json of_element(const google::protobuf::FieldDescriptor& field);

  nlohmann::ordered_json& definitions_;
  std::string prefix_;
};

// The schema of a job file, for editors.
std::string job_file_schema();

}  // namespace traind
