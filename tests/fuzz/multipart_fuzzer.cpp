// An input is a Content-Type and, after a line feed, a form. How the form is cut into pieces must not matter.

#include "server/http/multipart.h"
#include "tests/fuzz/fuzzer.h"

namespace traind {
namespace {

std::string parts_of(std::string_view content_type, std::string_view form, size_t piece_size) {
  MultipartReader reader(content_type, [&] {
    const std::string_view piece = form.substr(0, piece_size);
    form.remove_prefix(piece.size());
    return piece;
  });
  std::string parts;
  while (const auto part = reader.next_part()) {
    parts += fmt::format("<{}|{}>", part->name, part->filename.value_or("none"));
    for (std::string bytes; !(bytes = reader.read()).empty();) parts += bytes;
  }
  return parts;
}

}  // namespace

void fuzz::parse(std::string_view input) {
  const std::string_view content_type = input.substr(0, input.find('\n'));
  const std::string_view form = input.substr(std::min(content_type.size() + 1, input.size()));
  const std::string whole = parts_of(content_type, form, form.size());
  require([&] { return parts_of(content_type, form, 1 + form.size() % 7) == whole; });
}

}  // namespace traind
