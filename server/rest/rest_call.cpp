#include "server/rest/rest_call.h"

#include <fmt/format.h>
#include <google/protobuf/util/json_util.h>

#include <charconv>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "proto/json.h"
#include "server/http/url.h"

namespace traind {
namespace {

using google::protobuf::Message;
using Field = google::protobuf::FieldDescriptor;

const Field& find_parameter(const Route& route, const Message& request, const std::string& name) {
  std::vector<std::string> known;
  for (int i = 0; i < request.GetDescriptor()->field_count(); ++i) {
    const Field& field = *request.GetDescriptor()->field(i);
    if (!is_parameter(route, field)) continue;
    if (name == field.name() || name == field.json_name()) return field;
    known.push_back(field.name());
  }
  if (known.empty()) refuse("unknown parameter {:?}; this route has none", name);
  refuse("unknown parameter {:?}; did you mean \"{}\"? This route has {}", name, nearest(name, known),
         fmt::join(known, ", "));
}

template <typename Integer>
Integer whole_number(const Field& field, const std::string& text) {
  Integer number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || rest != text.data() + text.size()) {
    refuse("{} must be a whole number of {} bits, not {:?}", field.name(), sizeof number * 8, text);
  }
  return number;
}

double real_number(const Field& field, const std::string& text) {
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || rest != text.data() + text.size()) {
    refuse("{} must be a number, such as 0.5, not {:?}", field.name(), text);
  }
  return number;
}

const google::protobuf::EnumValueDescriptor* enum_value(const Field& field, const std::string& text) {
  if (const auto* value = field.enum_type()->FindValueByName(text)) return value;
  std::vector<std::string> names;
  for (int i = 1; i < field.enum_type()->value_count(); ++i) names.push_back(field.enum_type()->value(i)->name());
  refuse("{} must be one of {}, not {:?}", field.name(), fmt::join(names, ", "), text);
}

void set_scalar(Message& message, const Field& field, const std::string& text) {
  const google::protobuf::Reflection& fields = *message.GetReflection();
  switch (field.cpp_type()) {
    case Field::CPPTYPE_INT32: return fields.SetInt32(&message, &field, whole_number<int32_t>(field, text));
    case Field::CPPTYPE_INT64: return fields.SetInt64(&message, &field, whole_number<int64_t>(field, text));
    case Field::CPPTYPE_DOUBLE: return fields.SetDouble(&message, &field, real_number(field, text));
    case Field::CPPTYPE_ENUM: return fields.SetEnum(&message, &field, enum_value(field, text));
    case Field::CPPTYPE_STRING:
      return field.is_repeated() ? fields.AddString(&message, &field, text) : fields.SetString(&message, &field, text);
    case Field::CPPTYPE_BOOL:
      if (text != "true" && text != "false") refuse("{} must be true or false, not {:?}", field.name(), text);
      return fields.SetBool(&message, &field, text == "true");
    default: fail(ErrorCode::kInternal, "a query cannot hold {}, a field of type {}", field.name(), field.type_name());
  }
}

// A map's entry is "labels.KEY", as Google's conventions have it, or "labels[KEY]", as OpenAPI's do.
void set_parameter(const Route& route, Message& request, const std::string& name, const std::string& text,
                   bool is_repeated) {
  const size_t end = std::min(name.find_first_of(".["), name.size());
  const Field& field = find_parameter(route, request, name.substr(0, end));
  const std::string suffix = name.substr(end);
  if (is_repeated && (field.is_map() || !field.is_repeated())) refuse("the parameter {:?} is given twice", name);
  if (!field.is_map()) {
    if (!suffix.empty()) refuse("{} is a single value, and has no {:?}", field.name(), suffix);
    return set_scalar(request, field, text);
  }
  const bool has_brackets = suffix.starts_with('[') && suffix.ends_with(']');
  if (!has_brackets && !suffix.starts_with('.')) refuse("give each of {0} as {0}.KEY=VALUE", field.name());
  Message& entry = *request.GetReflection()->AddMessage(&request, &field);
  set_scalar(entry, *field.message_type()->map_key(), suffix.substr(1, suffix.size() - (has_brackets ? 2 : 1)));
  set_scalar(entry, *field.message_type()->map_value(), text);
}

[[noreturn]] void refuse_size(size_t limit, std::string_view what) {
  refuse("{} is too large; the limit is {}", what, format_bytes(static_cast<int64_t>(limit)));
}

}  // namespace

void RestCall::read_url(Message& request) const {
  const Query query = query_of(exchange_.target());
  for (const auto& [name, text] : query) set_parameter(route_, request, name, text, query.count(name) > 1);
  const Field* field = request.GetDescriptor()->FindFieldByName(std::string(route_.key()));
  if (field == nullptr) return;
  const std::string key = percent_decoded(key_);
  const std::string in_body = request.GetReflection()->GetString(request, field);
  if (!in_body.empty() && in_body != key) refuse("the body names {:?}, and the path {:?}", in_body, key);
  set_scalar(request, *field, key);
}

void RestCall::read_json(Message& request, size_t limit, std::string_view what) const {
  if (const std::string body = read_body(limit, what); !body.empty()) {
    if (const auto status = google::protobuf::util::JsonStringToMessage(body, &request); !status.ok()) {
      refuse("{} is not the JSON form of a {}: {}", what, request.GetDescriptor()->name(), status.message().ToString());
    }
  }
  read_url(request);
}

std::string RestCall::read_body(size_t limit, std::string_view what) const {
  check_body_size(limit, what);
  std::string body;
  for (std::string_view bytes; !(bytes = exchange_.read_body()).empty();) {
    body += bytes;
    if (body.size() > limit) refuse_size(limit, what);
  }
  return body;
}

void RestCall::check_body_size(size_t limit, std::string_view what) const {
  if (exchange_.body_size() > limit) refuse_size(limit, what);
}

void RestCall::reply(const Message& message) const { reply_ = HttpResponse{kJsonType, to_json(message) + '\n'}; }

void RestCall::send(std::string_view bytes, const std::string& file_name) const {
  if (!exchange_.has_responded()) {
    HttpResponse head{content_type(route_.reply)};
    head.headers["X-Accel-Buffering"] = "no";  // Or nginx would hold it back.
    if (!file_name.empty()) head.headers["Content-Disposition"] = fmt::format("attachment; filename={:?}", file_name);
    exchange_.start_stream(head);
  }
  exchange_.write(bytes);
}

}  // namespace traind
