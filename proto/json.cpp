#include "proto/json.h"

#include <google/protobuf/util/json_util.h>

#include "base/error.h"

namespace traind {

namespace util = google::protobuf::util;

std::string to_json(const google::protobuf::Message& message, JsonLayout layout) {
  util::JsonPrintOptions options;
  options.add_whitespace = layout == JsonLayout::kIndented;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string text;
  if (const auto status = util::MessageToJsonString(message, &text, options); !status.ok()) {
    fail(ErrorCode::kInternal, "cannot write a {} as JSON: {}", message.GetTypeName(), status.message().ToString());
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

void from_json(std::string_view text, google::protobuf::Message& message) {
  util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  if (const auto status = util::JsonStringToMessage({text.data(), text.size()}, &message, options); !status.ok()) {
    refuse("not the JSON form of a {}: {}", message.GetTypeName(), status.message().ToString());
  }
}

}  // namespace traind
