#include "client/trainctl/upload/names.h"

#include <iconv.h>

#include <algorithm>
#include <memory>

#include "base/error.h"

namespace traind::trainctl {
namespace {

bool has_word(std::string_view words, std::string_view name, bool may_be_ending) {
  const auto lower = [](char letter) { return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter; };
  for (size_t start = 0, end = 0; start < words.size(); start = end + 1) {
    end = std::min(words.find(' ', start), words.size());
    const std::string_view word = words.substr(start, end - start);
    const size_t skipped = may_be_ending ? name.size() - std::min(name.size(), word.size()) : 0;
    if (std::ranges::equal(name.substr(skipped), word, {}, lower)) return true;
  }
  return false;
}

}  // namespace

bool has_ending(std::string_view name, std::string_view endings) { return has_word(endings, name, true); }

bool is_called(const std::filesystem::path& path, std::string_view names) {
  return has_word(names, path.filename().native(), false);
}

// The workers have the same list.
bool is_photo(std::string_view name) {
  return has_ending(name,
                    ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .heic .heif .avif .jxl .jp2 .ppm .pgm .pbm");
}

bool is_archive(std::string_view name) {
  return has_ending(name, ".zip .tar .tar.gz .tgz .tar.bz2 .tbz2 .tbz .tar.xz .txz .tar.zst .tzst");
}

bool is_hidden(std::string_view name) { return name.starts_with('.') || name == "__MACOSX"; }

std::string decoded(std::string text, const char* encoding) {
  iconv_t opened = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(opened) == -1) refuse("this system cannot read text in {}", encoding);
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  std::string result(3 * text.size(), '\0');
  char* from = text.data();
  char* to = result.data();
  size_t unread = text.size();
  size_t room = result.size();
  iconv(converter.get(), &from, &unread, &to, &room);
  if (unread > 0) refuse("it is damaged {}; save it in UTF-8", encoding);
  result.resize(result.size() - room);
  return result;
}

}  // namespace traind::trainctl
