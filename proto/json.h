#pragma once

#include <google/protobuf/message.h>

#include <string>
#include <string_view>

namespace traind {

enum class JsonLayout { kOneLine, kIndented };

// Protobuf's JSON mapping, with snake_case names and zero values. An `optional` or message field that is unset is left
// out. The text has no final newline.
std::string to_json(const google::protobuf::Message& message, JsonLayout layout = JsonLayout::kOneLine);

// Replaces `message`, or refuses text that is not its JSON form. Unknown fields are skipped, as a later version may
// have written them. This is for what programs write; proto/job_file.h reads what people write.
void from_json(std::string_view text, google::protobuf::Message& message);

}  // namespace traind
