#include "engine/data/shards/tar.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/text.h"

namespace traind {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kMaxExtensionBytes = 1 << 20;
constexpr size_t kMaxNameBytes = 4096;
// Writers pad with zeros to a multiple of 10 KiB or so. Far more are what a download has reserved and not filled.
constexpr int64_t kMaxPaddingBytes = 1 << 20;

struct HeaderField {
  size_t offset;
  size_t bytes;

  std::string_view in(std::string_view header) const { return header.substr(offset, bytes); }
};

constexpr HeaderField kName{0, 100};
constexpr HeaderField kSize{124, 12};
constexpr HeaderField kChecksum{148, 8};
constexpr HeaderField kMagic{257, 6};
constexpr HeaderField kPrefix{345, 155};
constexpr size_t kTypeOffset = 156;

std::string_view up_to_null(std::string_view text) { return text.substr(0, text.find('\0')); }

// In octal digits, or as GNU tar writes large ones: in base 256, after a first byte of 0x80.
std::optional<int64_t> number_in(std::string_view field) {
  int64_t number = 0;
  if (field.starts_with('\x80')) {
    for (const unsigned char digit : field.substr(1)) {
      if (number >> 54 != 0) return std::nullopt;
      number = number << 8 | digit;
    }
    return number;
  }
  field = up_to_null(field.substr(std::min(field.find_first_not_of(' '), field.size())));
  for (const char digit : field.substr(0, field.find(' '))) {
    if (digit < '0' || digit > '7') return std::nullopt;
    number = number << 3 | (digit - '0');
  }
  return number;
}

// GNU tar has another magic, and keeps times where the prefix would be.
std::string name_in(std::string_view header) {
  const std::string_view prefix = kMagic.in(header) == "ustar\0"sv ? up_to_null(kPrefix.in(header)) : "";
  return fmt::format("{}{}{}", prefix, prefix.empty() ? "" : "/", up_to_null(kName.in(header)));
}

std::string_view without_leading_dots(std::string_view name) {
  while (name.starts_with('/') || name.starts_with("./")) name.remove_prefix(1);
  return name;
}

// What a pax header or a GNU long name says of the member that follows it.
struct Extension {
  std::optional<std::string> name;
  std::optional<int64_t> bytes;
  bool is_sparse = false;

  // Each record is "LENGTH KEY=VALUE\n", and its length counts all of that.
  bool add_pax(std::string_view records) {
    while (!records.empty()) {
      const size_t space = records.find(' ');
      const std::optional<int64_t> length = parse_count(records.substr(0, space));
      if (space == std::string_view::npos || !length || *length > std::ssize(records)) return false;
      const std::string_view record = records.substr(0, *length);
      const size_t equals = record.find('=');
      if (equals == std::string_view::npos || !record.ends_with('\n')) return false;
      const std::string_view key = record.substr(space + 1, equals - space - 1);
      const std::string_view value = record.substr(equals + 1, record.size() - equals - 2);
      if (key == "path" || key == "GNU.sparse.name") name = value;
      if (key.starts_with("GNU.sparse.")) is_sparse = true;
      if (key == "size") bytes = parse_count(value);
      if (key == "size" && !bytes) return false;
      records.remove_prefix(*length);
    }
    return true;
  }
};

[[noreturn]] void refuse_truncated(const ShardStream& stream, std::string_view where) {
  refuse("it is truncated: it ends at byte {}, {}; copy or write it again", stream.size(), where);
}

[[noreturn]] void refuse_header(int64_t offset, std::string_view fault) {
  refuse("the tar header at byte {} {}, so the rest cannot be read; copy or write the file again", offset, fault);
}

}  // namespace

bool is_tar_header(std::string_view block) {
  if (std::ssize(block) != kTarBlockBytes) return false;
  int64_t sum = ' ' * kChecksum.bytes;
  for (const unsigned char byte : block) sum += byte;
  for (const unsigned char byte : kChecksum.in(block)) sum -= byte;
  return number_in(kChecksum.in(block)) == sum;
}

// Members after an end marker are read too, so that tar files that were concatenated lose no sample.
void for_each_tar_member(ShardStream& stream, const std::function<void(const TarMember&)>& visit) {
  Extension extension;
  int64_t zeros = 0;
  while (stream.left() >= kTarBlockBytes) {
    const int64_t offset = stream.offset();
    const std::string_view header = stream.take(kTarBlockBytes);
    if (header.find_first_not_of('\0') == std::string_view::npos) {
      zeros += kTarBlockBytes;
      if (zeros <= kMaxPaddingBytes) continue;
      refuse("it has only zeros from byte {} on, as an unfinished download has; copy it again",
             stream.offset() - zeros);
    }
    zeros = 0;
    if (!is_tar_header(header)) refuse_header(offset, "has a bad checksum");
    const char type = header[kTypeOffset];
    const bool extends = "xXgLK"sv.find(type) != std::string_view::npos;
    const std::optional<int64_t> bytes = extension.bytes && !extends ? extension.bytes : number_in(kSize.in(header));
    if (!bytes || (extends && *bytes > kMaxExtensionBytes)) refuse_header(offset, "gives no usable size");
    const std::string name = extension.name.value_or(name_in(header));
    if (name.size() > kMaxNameBytes) refuse_header(offset, fmt::format("has a name of over {} bytes", kMaxNameBytes));
    if (*bytes > stream.left() - stream.left() % kTarBlockBytes) {
      refuse_truncated(stream, fmt::format("within {:?}", name));
    }

    const int64_t end = stream.offset() + (*bytes + kTarBlockBytes - 1) / kTarBlockBytes * kTarBlockBytes;
    if (type == 'L') {
      extension.name = up_to_null(stream.take(*bytes));
    } else if (type == 'x' || type == 'X') {
      if (!extension.add_pax(stream.take(*bytes))) refuse_header(offset, "has damaged pax records");
    } else if (!extends) {
      const bool is_indirect = extension.is_sparse || type == '1' || type == '2' || type == 'S';
      if ((is_indirect || type == '0' || type == '\0' || type == '7') && !name.ends_with('/')) {
        visit({std::string(without_leading_dots(name)), offset, *bytes, is_indirect});
      }
      extension = {};
    }
    stream.skip(end - stream.offset());
  }
  if (zeros == 0) refuse_truncated(stream, "without the marker that ends a tar file");
}

}  // namespace traind
