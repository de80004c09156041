#include "server/strings.h"

#include <boost/locale/encoding_utf.hpp>
#include <charconv>
#include <random>

#include "base/error.h"

namespace traind {

std::string random_name(size_t length) {
  constexpr std::string_view kSymbols = "bcdfghjkmnpqrstvwxz23456789";  // Without vowels it spells no words.
  constexpr size_t kLetters = kSymbols.find('2');
  std::random_device source("/dev/urandom");
  std::string name;
  while (name.size() < length) {
    const size_t choices = name.empty() ? kLetters : kSymbols.size();
    name += kSymbols[std::uniform_int_distribution<size_t>(0, choices - 1)(source)];
  }
  return name;
}

std::string as_message(std::string_view bytes) {
  return boost::locale::conv::utf_to_utf<char>(std::string(bytes.substr(0, 2048)));
}

std::string trimmed(std::string text) {
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  return text;
}

std::optional<int64_t> parse_count(std::string_view text) {
  int64_t count = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), count);
  if (error != std::errc{} || rest != text.end() || count < 0) return std::nullopt;
  return count;
}

Address Address::parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  const std::optional<int64_t> port = colon == text.npos ? std::nullopt : parse_count(text.substr(colon + 1));
  if (!port || *port > 65535 || colon == 0) refuse("{:?} is not an address; write it as 127.0.0.1:7070", text);
  return {std::string(text.substr(0, colon)), static_cast<int>(*port)};
}

std::string Address::text() const { return fmt::format("{}:{}", host, port); }

}  // namespace traind
