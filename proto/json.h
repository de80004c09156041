#pragma once

#include <google/protobuf/message.h>

#include <functional>
#include <string>
#include <string_view>

namespace traind {

enum class JsonLayout { kOneLine, kIndented };

// Protobuf's JSON mapping, with snake_case names and zero values. An `optional` or message field that is unset is left
// out. The text has no final newline.
std::string to_json(const google::protobuf::Message& message, JsonLayout layout = JsonLayout::kOneLine);

// Writes what to_json() would, and a newline, for a message whose lists are too long to hold.
class JsonStream {
 public:
  using Write = std::function<void(std::string_view)>;

  // `frame` is the message with those lists empty.
  JsonStream(const google::protobuf::Message& frame, Write write);

  // Adds an element to the field `list`. Lists are filled in the order of their fields.
  void add(std::string_view list, const google::protobuf::Message& element) { add_text(list, to_json(element)); }
  // Like add(), but takes the element's JSON text, or only its start. append() then adds the rest.
  void add_text(std::string_view list, std::string_view text);
  void append(std::string_view text);
  void finish();

 private:
  Write write_;
  std::string rest_of_frame_;
  std::string list_;
  std::string pending_;
};

// Replaces `message`, or refuses text that is not its JSON form. Unknown fields are skipped, as a later version may
// have written them. This is for what programs write; proto/job_file.h reads what people write.
void from_json(std::string_view text, google::protobuf::Message& message);

}  // namespace traind
