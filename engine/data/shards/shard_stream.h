#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/file.h"

namespace traind {

// The most that a member of a tar file or a record may have, if it is to be read.
inline constexpr int64_t kMaxSampleBytes = 256 << 20;

// Reads a file once, from its start, in long reads. `file` must outlive this.
class ShardStream {
 public:
  ShardStream(const File& file, int64_t block_bytes) : file_(file), size_(file.size()), block_bytes_(block_bytes) {}

  int64_t size() const { return size_; }
  int64_t offset() const { return read_ - std::ssize(unread_); }
  int64_t left() const { return size_ - offset(); }

  // None of these may be asked for more than is left. What they give is valid until the next call.
  std::string_view peek(int64_t bytes);
  std::string_view take(int64_t bytes);
  void skip(int64_t bytes);

 private:
  const File& file_;
  int64_t size_;
  int64_t block_bytes_;
  int64_t read_ = 0;
  std::string buffer_;
  // The end of the buffer.
  std::string_view unread_;
};

}  // namespace traind
