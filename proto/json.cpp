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

JsonStream::JsonStream(const google::protobuf::Message& frame, Write write)
    : write_(std::move(write)), rest_of_frame_(to_json(frame)) {}

void JsonStream::add_text(std::string_view list, std::string_view text) {
  if (list == list_) {
    pending_ += ',';
  } else {
    // No string can hold this, as its quotes would be escaped.
    const std::string empty_list = fmt::format(R"("{}":[])", list);
    const size_t start = rest_of_frame_.find(empty_list);
    if (start == std::string::npos) fail(ErrorCode::kInternal, "the list {} is out of order", list);
    pending_.append(rest_of_frame_, 0, start + empty_list.size() - 1);
    rest_of_frame_.erase(0, start + empty_list.size() - 1);
    list_ = list;
  }
  append(text);
}

void JsonStream::append(std::string_view text) {
  constexpr size_t kPieceBytes = 64 << 10;
  pending_ += text;
  if (pending_.size() < kPieceBytes) return;
  write_(pending_);
  pending_.clear();
}

void JsonStream::finish() { write_(pending_ + rest_of_frame_ + '\n'); }

void from_json(std::string_view text, google::protobuf::Message& message) {
  util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  if (const auto status = util::JsonStringToMessage({text.data(), text.size()}, &message, options); !status.ok()) {
    refuse("not the JSON form of a {}: {}", message.GetTypeName(), status.message().ToString());
  }
}

}  // namespace traind
