#include "engine/data/shards/shard_stream.h"

#include <algorithm>

namespace traind {

std::string_view ShardStream::peek(int64_t bytes) {
  if (const int64_t kept = std::ssize(unread_); kept < bytes) {
    const int64_t added = std::min(std::max(bytes, block_bytes_) - kept, size_ - read_);
    if (kept < std::ssize(buffer_)) std::ranges::copy(unread_, buffer_.begin());
    buffer_.resize(kept + added);
    file_.read_at(read_, std::as_writable_bytes(std::span(buffer_).subspan(kept)));
    read_ += added;
    unread_ = buffer_;
  }
  return unread_.substr(0, bytes);
}

std::string_view ShardStream::take(int64_t bytes) {
  const std::string_view taken = peek(bytes);
  unread_.remove_prefix(taken.size());
  return taken;
}

// The bytes are read all the same, so that the cache gets a whole copy, and a store's checksum can be verified.
void ShardStream::skip(int64_t bytes) {
  for (; bytes > block_bytes_; bytes -= block_bytes_) take(block_bytes_);
  take(bytes);
}

}  // namespace traind
