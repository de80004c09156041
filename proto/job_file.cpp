#include "proto/job_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <deque>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "proto/json.h"

namespace traind {
namespace {

using Json = nlohmann::json;
using google::protobuf::Descriptor;
using Field = google::protobuf::FieldDescriptor;

std::string child_path(std::string_view parent, std::string_view key) {
  return parent.empty() ? std::string(key) : fmt::format("{}.{}", parent, key);
}

// A value as a message quotes it: short, and with control codes escaped.
std::string quote(const Json& value) {
  if (value.is_structured()) return value.is_array() ? "a list" : "an object";
  constexpr size_t kMostBytes = 80;
  const auto* text = value.get_ptr<const std::string*>();
  const Json shown = text && text->size() > kMostBytes ? Json(text->substr(0, kMostBytes) + "...") : value;
  return shown.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// Refuses bad syntax, and the duplicate keys and deep nesting that the parser itself lets through.
class SyntaxCheck final : public Json::json_sax_t {
 public:
  explicit SyntaxCheck(std::string_view text) : text_(text) {}

  bool null() override { return count_value(); }
  bool boolean(bool) override { return count_value(); }
  bool number_integer(int64_t) override { return count_value(); }
  bool number_unsigned(uint64_t) override { return count_value(); }
  bool number_float(double, const std::string&) override { return count_value(); }
  bool string(std::string&) override { return count_value(); }
  bool binary(Json::binary_t&) override { return count_value(); }
  bool start_object(size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool start_array(size_t) override { return enter(); }
  bool end_array() override { return leave(); }

  bool key(std::string& name) override {
    levels_.back().key = name;
    if (!levels_.back().keys.insert(name).second) refuse("duplicate key {}; keep one", quote(path()));
    return true;
  }

  bool parse_error(size_t position, const std::string&, const Json::exception& error) override {
    // The library's text is "[ID] WHERE - CAUSE; last read: 'INPUT'", and that input may be any bytes of any length.
    std::string_view cause = error.what();
    cause = cause.substr(0, cause.find("; last read"));
    const size_t dash = cause.find(" - ");
    cause = dash == std::string_view::npos ? "the number is too large" : cause.substr(dash + 3);
    refuse_at(position - 1, cause);
  }

  [[noreturn]] void refuse_at(size_t offset, std::string_view cause) const {
    const std::string_view before = text_.substr(0, offset);
    const size_t line_start = before.rfind('\n') + 1;
    refuse("syntax error at line {}, column {}: {} (a job file is JSON in UTF-8, without comments or trailing commas)",
           std::ranges::count(before, '\n') + 1, before.size() - line_start + 1, cause);
  }

 private:
  struct Level {
    std::set<std::string> keys;  // Empty in a list.
    std::string key;
    size_t values = 0;
  };

  bool count_value() {
    if (!levels_.empty()) ++levels_.back().values;
    return true;
  }

  bool enter() {
    if (levels_.size() == kMaxJobFileDepth) {
      refuse("{} is nested too deeply; the limit is {} levels", quote(path()), kMaxJobFileDepth);
    }
    levels_.emplace_back();
    return true;
  }

  bool leave() {
    levels_.pop_back();
    return count_value();
  }

  std::string path() const {
    std::string path;
    for (const Level& level : levels_) {
      path = child_path(path, level.keys.empty() ? std::to_string(level.values) : level.key);
    }
    return path;
  }

  std::string_view text_;
  std::vector<Level> levels_;
};

Json parse_strictly(std::string_view text) {
  SyntaxCheck check(text);
  Json::sax_parse(text, &check);
  // The parser takes a NUL for the end, and would drop what follows.
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos) check.refuse_at(nul, "a NUL byte");
  return Json::parse(text);
}

// Whether the field takes any JSON, which the worker checks.
bool is_free_form(const Field& field) { return field.message_type() == google::protobuf::Value::descriptor(); }

// The shallowest path in a job file that ends in `name`.
std::optional<std::string> find_anywhere(const std::string& name) {
  std::deque<std::pair<std::string, const Descriptor*>> pending{{"", v1::JobSpec::descriptor()}};
  std::optional<std::string> in_list;
  for (; !pending.empty(); pending.pop_front()) {
    const auto& [path, message] = pending.front();
    if (message->FindFieldByName(name)) return child_path(path, name);
    for (int i = 0; i < message->field_count(); ++i) {
      const Field& field = *message->field(i);
      if (!field.message_type() || field.is_map() || is_free_form(field)) continue;
      if (!field.is_repeated()) {
        pending.emplace_back(child_path(path, field.name()), field.message_type());
      } else if (field.message_type()->FindFieldByName(name)) {
        in_list = child_path(path, fmt::format("{}.0.{}", field.name(), name));
      }
    }
  }
  return in_list;
}

const Field& find_field(const Descriptor& message, const std::string& name, std::string_view path) {
  std::vector<std::string> known;
  for (int i = 0; i < message.field_count(); ++i) {
    const Field& field = *message.field(i);
    if (name == field.name() || name == field.json_name()) return field;
    known.push_back(field.name());
  }
  refuse("unknown field {}; did you mean \"{}\"? The fields of {} are {}", quote(child_path(path, name)),
         find_anywhere(name).value_or(child_path(path, nearest(name, known))), path.empty() ? "a job" : path,
         fmt::join(known, ", "));
}

template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc{} && rest == text.end() ? std::optional(number) : std::nullopt;
}

// Protobuf's mapping allows a number in quotes.
double finite_number(const Json& value, const std::string& path) {
  if (value.is_number()) return value.get<double>();
  const auto number = value.is_string() ? parse_number<double>(value.get<std::string>()) : std::nullopt;
  if (!number) refuse("{} must be a number, not {}", path, quote(value));
  if (!std::isfinite(*number)) refuse("{} must be a finite number, not {}", path, quote(value));
  return *number;
}

template <typename Integer>
Integer whole_number(const Json& value, const std::string& path) {
  using Limits = std::numeric_limits<Integer>;
  const double number = finite_number(value, path);
  if (number != std::trunc(number)) refuse("{} must be a whole number, not {}", path, quote(value));
  if (number < Limits::min() || number > Limits::max()) {
    refuse("{} is out of range: {} is not between {} and {}", path, quote(value), Limits::min(), Limits::max());
  }
  return static_cast<Integer>(number);
}

// The checked_ functions return their value in the one spelling that protobuf prints.
Json checked_message(const Json& value, const Descriptor& message, const std::string& path);

Json checked_element(const Json& value, const Field& field, const std::string& path) {
  switch (field.cpp_type()) {
    case Field::CPPTYPE_MESSAGE:
      return is_free_form(field) ? value : checked_message(value, *field.message_type(), path);
    case Field::CPPTYPE_INT32: return whole_number<int32_t>(value, path);
    case Field::CPPTYPE_UINT32: return whole_number<uint32_t>(value, path);
    case Field::CPPTYPE_DOUBLE: return finite_number(value, path);
    case Field::CPPTYPE_BOOL:
      if (!value.is_boolean()) refuse("{} must be true or false, not {}", path, quote(value));
      return value;
    case Field::CPPTYPE_STRING:
      if (!value.is_string()) refuse("{} must be a string in quotes, not {}", path, quote(value));
      return value;
    default: fail(ErrorCode::kInternal, "job files cannot hold {}, a field of type {}", path, field.type_name());
  }
}

bool holds_numbers(const Field& field) { return !field.message_type() && field.cpp_type() != Field::CPPTYPE_STRING; }

Json checked_field(const Json& value, const Field& field, const std::string& path) {
  if (!field.is_repeated()) return checked_element(value, field, path);
  if (field.is_map()) {
    if (!value.is_object()) refuse("{} must be an object of keys and values, not {}", path, quote(value));
    Json map = Json::object();
    for (const auto& [key, element] : value.items()) {
      map[key] = checked_element(element, *field.message_type()->map_value(), child_path(path, key));
    }
    return map;
  }
  if (!value.is_array()) {
    if (!holds_numbers(field)) refuse("{} must be a list in [ ], not {}", path, quote(value));
    return Json::array({checked_element(value, field, path)});
  }
  Json list = Json::array();
  for (const Json& element : value) {
    list.push_back(checked_element(element, field, child_path(path, std::to_string(list.size()))));
  }
  return list;
}

Json checked_message(const Json& value, const Descriptor& message, const std::string& path) {
  if (!value.is_object()) {
    refuse("{} must be an object such as {{\"{}\": ...}}, not {}", path.empty() ? "a job" : path,
           message.field(0)->name(), quote(value));
  }
  Json object = Json::object();
  for (const auto& [key, member] : value.items()) {
    const Field& field = find_field(message, key, path);
    const std::string field_path = child_path(path, field.name());
    if (object.contains(field.name())) refuse("duplicate key \"{}\", in two spellings; keep one", field_path);
    if (!member.is_null()) object[field.name()] = checked_field(member, field, field_path);
  }
  return object;
}

v1::JobSpec to_spec(const Json& document) {
  v1::JobSpec spec;
  from_json(checked_message(document, *v1::JobSpec::descriptor(), "").dump(), spec);
  return spec;
}

Json typed_value(std::string_view text, bool wants_text) {
  const bool is_json = Json::accept(text) && (!wants_text || text.starts_with('"') || text == "null");
  return is_json ? parse_strictly(text) : Json(text);
}

// Takes the first of the dotted `keys`, and leaves the rest: nothing after the last one.
std::string take_key(std::optional<std::string_view>& keys) {
  const size_t dot = keys->find('.');
  const std::string key(keys->substr(0, dot));
  keys = dot == std::string_view::npos ? std::nullopt : std::optional(keys->substr(dot + 1));
  return key;
}

void assign(Json& object, const Descriptor& message, std::string path, std::optional<std::string_view> keys,
            std::string_view text) {
  const Field& field = find_field(message, take_key(keys), path);
  path = child_path(path, field.name());
  Json* target = &object[field.name()];
  bool is_element = !field.is_repeated();
  if (keys && field.is_map()) {
    const std::string key(*keys);
    (*target)[key] = typed_value(text, true);
    if ((*target)[key].is_null()) target->erase(key);
    return;
  }
  if (keys && is_free_form(field)) {
    if (!target->is_object()) *target = Json::object();
    (*target)[std::string(*keys)] = typed_value(text, false);
    return;
  }
  if (keys && field.is_repeated()) {
    const std::string key = take_key(keys);
    const auto index = parse_number<size_t>(key);
    if (!index || *index > target->size()) {
      refuse("{} is a list of {}, so a position from 0 to {} must follow it, not {}", path, target->size(),
             target->size(), quote(key));
    }
    path = child_path(path, key);
    target = &(*target)[*index];
    is_element = true;
  }
  if (!keys) {
    *target = typed_value(text, is_element && field.cpp_type() == Field::CPPTYPE_STRING);
  } else if (field.message_type()) {
    assign(*target, *field.message_type(), path, keys, text);
  } else {
    refuse("{} is a single value, and has no field {}", path, quote(*keys));
  }
}

}  // namespace

v1::JobSpec parse_job_file(std::string_view text) {
  if (text.size() > kMaxJobFileBytes) refuse("the job file is too large; the limit is 1 MiB");
  // The parser would skip a byte order mark too, but count it in the first line's columns.
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  if (text.find_first_not_of(" \t\r\n") == std::string_view::npos) {
    refuse(R"(the job file is empty; it needs at least "model" and "data")");
  }
  Json document = parse_strictly(text);
  if (document.contains("$schema") && document["$schema"].is_string()) document.erase("$schema");  // For editors.
  return to_spec(document);
}

void override_field(v1::JobSpec& spec, std::string_view assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string_view::npos) refuse("expected FIELD=VALUE, as in optimizer.lr=0.1");
  Json document = Json::parse(to_json(spec));
  assign(document, *v1::JobSpec::descriptor(), "", assignment.substr(0, equals), assignment.substr(equals + 1));
  try {
    spec = to_spec(document);
  } catch (const Json::type_error&) {
    refuse("the text is not valid UTF-8");
  }
}

}  // namespace traind
