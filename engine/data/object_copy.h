#pragma once

// The file that has a copy of an object, or of some of it.
//
// It is cut into parts. Reads start and end anywhere, so each part may have a head and a tail, each with its length and
// a checksum that depends on the object and the place. Nothing is synced or locked: whatever is stale, torn or missing
// fails its check and is fetched again, and concurrent writers write the same bytes.

#include <array>
#include <cstdint>
#include <span>

#include "base/file.h"

namespace traind {

// Nothing here throws for what the file system refuses.
class ObjectCopy {
 public:
  // With its checksums, a part takes whole pages.
  static constexpr int64_t kPartBytes = (16 << 10) - 32;

  // What the file has of one part.
  struct Part {
    int64_t index = 0;
    int64_t size = 0;
    // The bytes between these are missing.
    int64_t head_end = 0;
    int64_t tail_start = 0;
    std::array<std::byte, 16 << 10> bytes;

    int64_t offset() const { return index * kPartBytes; }
  };

  static int64_t file_bytes(int64_t object_bytes);

  ObjectCopy(File file, int64_t object_bytes, uint64_t key)
      : file_(std::move(file)), object_bytes_(object_bytes), key_(key) {}

  // Has the kernel start reading this range of the object from the disk.
  void prefetch(int64_t offset, int64_t bytes) const;
  void read(int64_t index, Part& part) const;
  // Keeps the bytes, unless they lie within one part and touch neither its head nor its tail. False if a write failed.
  bool write(int64_t offset, std::span<const std::byte> bytes) const;

 private:
  struct Check;

  int64_t size_of(int64_t index) const;
  Check check_of(int64_t index, int end, std::span<const std::byte> bytes) const;
  bool write_whole(int64_t index, std::span<const std::byte> bytes) const;
  bool extend(int64_t index, int64_t start, std::span<const std::byte> bytes) const;

  File file_;
  int64_t object_bytes_;
  uint64_t key_;
};

}  // namespace traind
