#include "engine/data/buckets/checksum.h"

#include <openssl/evp.h>
#include <zlib.h>

#include <array>
#include <charconv>

#include "engine/data/crc32c.h"

namespace traind {
namespace {

using Kind = Checksum::Kind;

size_t size_of(Kind kind) {
  switch (kind) {
    case Kind::kNone: return 0;
    case Kind::kMd5: return 16;
    case Kind::kSha1: return 20;
    case Kind::kSha256: return 32;
    case Kind::kCrc32:
    case Kind::kCrc32c: return 4;
    case Kind::kCrc64Nvme: return 8;
  }
  return 0;
}

uint64_t crc64_nvme(std::span<const std::byte> bytes, uint64_t crc) {
  static constexpr auto kTable = [] {
    constexpr uint64_t kReflectedPolynomial = 0x9a6c9329ac4bc9b5;
    std::array<uint64_t, 256> table{};
    for (uint64_t byte = 0; byte < table.size(); ++byte) {
      uint64_t value = byte;
      for (int bit = 0; bit < 8; ++bit) value = value >> 1 ^ ((value & 1) != 0 ? kReflectedPolynomial : 0);
      table[byte] = value;
    }
    return table;
  }();
  crc = ~crc;
  for (const std::byte byte : bytes) crc = crc >> 8 ^ kTable[(crc ^ static_cast<uint8_t>(byte)) & 0xff];
  return ~crc;
}

}  // namespace

Checksum Checksum::from_base64(Kind kind, std::string_view text) {
  const size_t groups = (size_of(kind) + 2) / 3;
  if (text.size() != 4 * groups || text.find('=') != (size_of(kind) * 4 + 2) / 3) return {};
  std::string bytes(3 * groups, '\0');
  if (EVP_DecodeBlock(reinterpret_cast<uint8_t*>(bytes.data()), reinterpret_cast<const uint8_t*>(text.data()),
                      static_cast<int>(text.size())) != std::ssize(bytes)) {
    return {};
  }
  bytes.resize(size_of(kind));
  return {kind, std::move(bytes)};
}

Checksum Checksum::from_hex(Kind kind, std::string_view text) {
  if (text.size() != 2 * size_of(kind)) return {};
  Checksum checksum{kind};
  for (; !text.empty(); text.remove_prefix(2)) {
    uint8_t byte = 0;
    const std::string_view digits = text.substr(0, 2);
    if (std::from_chars(digits.begin(), digits.end(), byte, 16).ptr != digits.end()) return {};
    checksum.bytes += static_cast<char>(byte);
  }
  return checksum;
}

ChecksumCheck::ChecksumCheck(Checksum expected) : expected_(std::move(expected)), digest_(nullptr, EVP_MD_CTX_free) {
  const Kind kind = expected_.kind;
  if (kind != Kind::kMd5 && kind != Kind::kSha1 && kind != Kind::kSha256) return;
  digest_.reset(EVP_MD_CTX_new());
  const EVP_MD* type = kind == Kind::kMd5 ? EVP_md5() : (kind == Kind::kSha1 ? EVP_sha1() : EVP_sha256());
  // A system in FIPS mode has no MD5.
  if (!digest_ || EVP_DigestInit_ex(digest_.get(), type, nullptr) != 1) expected_ = {};
}

void ChecksumCheck::add(std::span<const std::byte> bytes) {
  switch (expected_.kind) {
    case Kind::kNone: break;
    case Kind::kCrc32: crc_ = ::crc32_z(crc_, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()); break;
    case Kind::kCrc32c: crc_ = crc32c(bytes, static_cast<uint32_t>(crc_)); break;
    case Kind::kCrc64Nvme: crc_ = crc64_nvme(bytes, crc_); break;
    default: EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size());
  }
}

bool ChecksumCheck::matches() {
  if (expected_.kind == Kind::kNone) return true;
  std::string found(size_of(expected_.kind), '\0');
  if (digest_) {
    EVP_DigestFinal_ex(digest_.get(), reinterpret_cast<uint8_t*>(found.data()), nullptr);
  } else {
    for (size_t index = found.size(); index-- > 0; crc_ >>= 8) found[index] = static_cast<char>(crc_ & 0xff);
  }
  return found == expected_.bytes;
}

}  // namespace traind
