#include "base/address.h"

#include "base/error.h"
#include "base/text.h"

namespace traind {

Address Address::parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  const std::optional<int64_t> port = colon == text.npos ? std::nullopt : parse_count(text.substr(colon + 1));
  if (!port || *port > 65535 || colon == 0 || text.find('/') != text.npos) {
    refuse("{:?} is not an address; write it as HOST:PORT, such as 127.0.0.1:7070", text);
  }
  return {std::string(text.substr(0, colon)), static_cast<int>(*port)};
}

std::string Address::text() const { return fmt::format("{}:{}", host, port); }

}  // namespace traind
