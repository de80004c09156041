#pragma once

#include <zlib.h>

#include <span>
#include <vector>

#include "base/file.h"

namespace traind {

// A file's bytes from an offset on, inflated if they are a gzip or zlib stream. Damage throws kDataLoss.
class ByteStream {
 public:
  // `file` must outlive this. Its position is left alone.
  ByteStream(const File& file, int64_t offset, bool is_compressed);
  ByteStream(const ByteStream&) = delete;
  ByteStream& operator=(const ByteStream&) = delete;
  ~ByteStream();

  // Fills all of `into` unless the stream ends first, and returns the count.
  int64_t read_some(std::span<std::byte> into);
  void read(std::span<std::byte> into);

 private:
  int64_t inflate_into(std::span<std::byte> into);
  bool starts_another_member() const;

  const File& file_;
  const int64_t size_;
  const bool is_compressed_;
  // Of the first byte that has not been read from the file.
  int64_t offset_;
  z_stream stream_{};
  std::vector<std::byte> packed_;
  bool has_ended_ = false;
};

// Whether the file's bytes at `offset` start a gzip stream.
bool is_gzip_at(const File& file, int64_t offset);

}  // namespace traind
