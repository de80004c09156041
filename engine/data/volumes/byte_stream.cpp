#include "engine/data/volumes/byte_stream.h"

#include <algorithm>
#include <array>
#include <new>

#include "base/error.h"

namespace traind {
namespace {

constexpr int64_t kPackedBytes = 32 << 10;
// Asks zlib to tell gzip's wrapper from its own.
constexpr int kEitherWrapper = 32;

}  // namespace

ByteStream::ByteStream(const File& file, int64_t offset, bool is_compressed)
    : file_(file), size_(file.size()), is_compressed_(is_compressed), offset_(std::min(offset, size_)) {
  if (!is_compressed) return;
  packed_.resize(kPackedBytes);
  if (::inflateInit2(&stream_, MAX_WBITS + kEitherWrapper) != Z_OK) throw std::bad_alloc();
}

ByteStream::~ByteStream() { ::inflateEnd(&stream_); }

int64_t ByteStream::read_some(std::span<std::byte> into) {
  if (is_compressed_) return inflate_into(into);
  const int64_t count = std::min(std::ssize(into), size_ - offset_);
  file_.read_at(offset_, into.first(count));
  offset_ += count;
  return count;
}

void ByteStream::read(std::span<std::byte> into) {
  if (read_some(into) != std::ssize(into)) fail(ErrorCode::kDataLoss, "{} is truncated", file_.path().string());
}

int64_t ByteStream::inflate_into(std::span<std::byte> into) {
  stream_.next_out = reinterpret_cast<Bytef*>(into.data());
  stream_.avail_out = into.size();
  while (stream_.avail_out > 0 && !has_ended_) {
    if (stream_.avail_in == 0) {
      const int64_t count = std::min(kPackedBytes, size_ - offset_);
      file_.read_at(offset_, std::span(packed_).first(count));
      offset_ += count;
      stream_.next_in = reinterpret_cast<Bytef*>(packed_.data());
      stream_.avail_in = count;
    }
    const int status = ::inflate(&stream_, Z_NO_FLUSH);
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    if (status == Z_BUF_ERROR) fail(ErrorCode::kDataLoss, "{} is truncated", file_.path().string());
    if (status == Z_STREAM_END) {
      has_ended_ = !starts_another_member();
      ::inflateReset(&stream_);
    } else if (status != Z_OK) {
      fail(ErrorCode::kDataLoss, "{} is damaged: it does not decompress", file_.path().string());
    }
  }
  return std::ssize(into) - stream_.avail_out;
}

// bgzip and other parallel tools write several. Anything else after a member is ignored, as gzip ignores it.
bool ByteStream::starts_another_member() const { return is_gzip_at(file_, offset_ - stream_.avail_in); }

bool is_gzip_at(const File& file, int64_t offset) {
  std::array<uint8_t, 2> magic{};
  if (offset + std::ssize(magic) > file.size()) return false;
  file.read_at(offset, std::as_writable_bytes(std::span(magic)));
  return magic[0] == 0x1f && magic[1] == 0x8b;
}

}  // namespace traind
