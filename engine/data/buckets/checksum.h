#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/error.h"

struct evp_md_ctx_st;

namespace traind {

// Of a whole object.
struct Checksum {
  enum class Kind { kNone, kMd5, kSha1, kSha256, kCrc32, kCrc32c, kCrc64Nvme };

  // As providers write them. Of kind kNone if the text is no such checksum, as that of a multipart upload's parts.
  static Checksum from_base64(Kind kind, std::string_view text);
  static Checksum from_hex(Kind kind, std::string_view text);

  Kind kind = Kind::kNone;
  // A CRC's are in big-endian order.
  std::string bytes;
};

// Any of the object's bytes that were read before may be wrong too.
struct ChecksumMismatch : Error {
  using Error::Error;
};

// Takes an object's bytes in order.
class ChecksumCheck {
 public:
  explicit ChecksumCheck(Checksum expected);

  void add(std::span<const std::byte> bytes);
  // To be called once. True if there is no checksum.
  bool matches();

 private:
  Checksum expected_;
  uint64_t crc_ = 0;
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> digest_;
};

}  // namespace traind
