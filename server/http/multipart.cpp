#include "server/http/multipart.h"

#include <boost/beast/http/rfc7230.hpp>

#include "base/error.h"

namespace traind {
namespace {

namespace beast = boost::beast;

constexpr size_t kMaxLineBytes = 16 << 10;

bool starts_with_any_case(std::string_view text, beast::string_view start) {
  return beast::iequals(beast::string_view(text.data(), text.size()).substr(0, start.size()), start);
}

// Browsers and curl leave a backslash in a file's name as it is, and other clients escape a quote or a backslash with
// one. This doubles those of the first kind, as Beast knows only the second.
std::string with_backslashes_escaped(std::string_view header) {
  std::string text;
  for (size_t i = 0; i < header.size(); ++i) {
    text += header[i];
    if (header[i] != '\\') continue;
    const bool escapes = i + 1 < header.size() && (header[i + 1] == '\\' || header[i + 1] == '"');
    text += escapes ? header[++i] : '\\';
  }
  return text;
}

// Of a header such as `form-data; name="a"`.
std::optional<std::string> parameter(std::string_view header, const char* name) {
  const std::string list = with_backslashes_escaped(header.substr(std::min(header.find(';'), header.size())));
  for (const auto& [key, value] : beast::http::param_list(list)) {
    if (beast::iequals(key, name)) return std::string(value);
  }
  return std::nullopt;
}

}  // namespace

bool is_multipart(std::string_view content_type) { return starts_with_any_case(content_type, "multipart/form-data"); }

MultipartReader::MultipartReader(std::string_view content_type, Input input) : input_(std::move(input)) {
  const std::string boundary = parameter(content_type, "boundary").value_or("");
  if (boundary.empty()) refuse("the Content-Type multipart/form-data has no boundary; let your HTTP library set it");
  delimiter_ = "\r\n--" + boundary;
}

std::optional<MultipartReader::Part> MultipartReader::next_part() {
  while (!read().empty()) continue;
  pending_.erase(0, delimiter_.size());
  while (pending_.size() < 2) fill();
  if (pending_.starts_with("--")) {
    while (!input_().empty()) continue;
    return std::nullopt;
  }
  take_line();
  Part part;
  for (std::string line = take_line(); !line.empty(); line = take_line()) {
    if (!starts_with_any_case(line, "content-disposition:")) continue;
    part = {parameter(line, "name").value_or(""), parameter(line, "filename")};
  }
  return part;
}

std::string MultipartReader::read() {
  size_t end = 0;
  // Without a delimiter in sight, the last few bytes may be the start of one.
  while ((end = pending_.find(delimiter_)) == std::string::npos && pending_.size() <= delimiter_.size()) fill();
  std::string bytes = pending_.substr(0, end == std::string::npos ? pending_.size() - delimiter_.size() : end);
  pending_.erase(0, bytes.size());
  return bytes;
}

void MultipartReader::fill() {
  const std::string_view more = input_();
  if (more.empty()) refuse("the form ends before its last boundary");
  pending_ += more;
}

std::string MultipartReader::take_line() {
  size_t end = 0;
  while ((end = pending_.find("\r\n")) == std::string::npos && pending_.size() <= kMaxLineBytes) fill();
  if (end > kMaxLineBytes) refuse("a header in the form is larger than 16 KiB");
  std::string line = pending_.substr(0, end);
  pending_.erase(0, end + 2);
  return line;
}

}  // namespace traind
