#include "server/strings.h"

#include <random>

#include "base/utf8.h"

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

std::string as_message(std::string_view bytes) { return valid_utf8(std::string(bytes.substr(0, 2048))); }

}  // namespace traind
