#include "proto/json.h"

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/field_mask_util.h>
#include <google/protobuf/util/json_util.h>
#include <google/protobuf/util/type_resolver_util.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "base/error.h"

namespace traind {
namespace {

namespace util = google::protobuf::util;
using google::protobuf::Message;
using Field = google::protobuf::FieldDescriptor;

constexpr const char* kTypePrefix = "type.googleapis.com";

// A map's own order differs from process to process, and checkpoints must not.
std::string with_sorted_maps(const Message& message) {
  std::string bytes;
  google::protobuf::io::StringOutputStream stream(&bytes);
  google::protobuf::io::CodedOutputStream coded(&stream);
  coded.SetSerializationDeterministic(true);
  message.SerializeToCodedStream(&coded);
  coded.Trim();
  return bytes;
}

// Protobuf's printer takes about 300 bytes for each value, so these lists are printed an element at a time. None if
// they are short, or if the message has an object beside them, in which JsonStream could find a list of the same name.
std::vector<const Field*> long_lists(const Message& message) {
  constexpr int kMostElements = 256;
  constexpr size_t kMostBytes = 128 << 10;
  std::vector<const Field*> lists;
  int64_t elements = 0;
  for (int index = 0; index < message.GetDescriptor()->field_count(); ++index) {
    const Field* field = message.GetDescriptor()->field(index);
    const Field::Type type = field->type();
    if (field->is_map() || (type == Field::TYPE_MESSAGE && !field->is_repeated())) return {};
    if (field->is_repeated() &&
        (type == Field::TYPE_MESSAGE || type == Field::TYPE_FLOAT || type == Field::TYPE_STRING)) {
      lists.push_back(field);
      elements += message.GetReflection()->FieldSize(message, field);
    }
  }
  if (elements == 0 || (elements <= kMostElements && message.ByteSizeLong() <= kMostBytes)) return {};
  return lists;
}

std::string element_json(const Message& message, const Field* list, int index) {
  const google::protobuf::Reflection& fields = *message.GetReflection();
  if (list->type() == Field::TYPE_MESSAGE) return to_json(fields.GetRepeatedMessage(message, list, index));
  if (list->type() == Field::TYPE_STRING) {
    google::protobuf::Value text;
    text.set_string_value(fields.GetRepeatedString(message, list, index));
    return to_json(text);
  }
  const float number = fields.GetRepeatedFloat(message, list, index);
  if (std::isnan(number)) return R"("NaN")";
  if (std::isinf(number)) return number > 0 ? R"("Infinity")" : R"("-Infinity")";
  return fmt::format("{}", number);
}

std::string json_by_elements(const Message& message, const std::vector<const Field*>& lists) {
  google::protobuf::FieldMask others;
  for (int index = 0; index < message.GetDescriptor()->field_count(); ++index) {
    const Field* field = message.GetDescriptor()->field(index);
    if (std::ranges::find(lists, field) == lists.end()) others.add_paths(field->name());
  }
  const std::unique_ptr<Message> frame(message.New());
  if (!others.paths().empty()) util::FieldMaskUtil::MergeMessageTo(message, others, {}, frame.get());
  std::string text;
  JsonStream stream(*frame, [&](std::string_view piece) { text += piece; });
  for (const Field* list : lists) {
    for (int index = 0, size = message.GetReflection()->FieldSize(message, list); index < size; ++index) {
      stream.add_text(list->name(), element_json(message, list, index));
    }
  }
  stream.finish();
  text.pop_back();
  return text;
}

}  // namespace

std::string to_json(const Message& message, JsonLayout layout) {
  if (layout == JsonLayout::kOneLine) {
    if (const std::vector<const Field*> lists = long_lists(message); !lists.empty())
      return json_by_elements(message, lists);
  }
  util::JsonPrintOptions options;
  options.add_whitespace = layout == JsonLayout::kIndented;
  options.always_print_primitive_fields = true;
  options.preserve_proto_field_names = true;
  std::string text;
  static const std::unique_ptr<util::TypeResolver> kTypes(
      util::NewTypeResolverForDescriptorPool(kTypePrefix, google::protobuf::DescriptorPool::generated_pool()));
  const std::string type = fmt::format("{}/{}", kTypePrefix, message.GetTypeName());
  if (const auto status = util::BinaryToJsonString(kTypes.get(), type, with_sorted_maps(message), &text, options);
      !status.ok()) {
    fail(ErrorCode::kInternal, "cannot write a {} as JSON: {}", message.GetTypeName(), status.message().ToString());
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

JsonStream::JsonStream(const Message& frame, Write write) : write_(std::move(write)), rest_of_frame_(to_json(frame)) {}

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

void from_json(std::string_view text, Message& message) {
  util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  if (const auto status = util::JsonStringToMessage({text.data(), text.size()}, &message, options); !status.ok()) {
    refuse("not the JSON form of a {}: {}", message.GetTypeName(), status.message().ToString());
  }
}

}  // namespace traind
