#pragma once

// One photo's place in a file of decoded photos: a seal, and then parts of one size, each followed by its checksum.
//
// The seal and the checksums depend on a key, which covers all that decides the pixels. So nothing is synced or locked:
// whatever is stale, torn or missing fails its check and is made again, and concurrent writers write the same bytes.

#include <cstdint>
#include <span>
#include <vector>

#include "base/file.h"

namespace traind {

// Thread-safe. Nothing here throws for what the file system refuses.
class CacheSlot {
 public:
  enum class Content { kNothing, kPixels, kNoPixels };

  // Whole pages, so that no two slots share one.
  static int64_t bytes(int64_t parts, int64_t part_bytes);

  // The file must outlive this.
  CacheSlot(const File& file, int64_t offset, int64_t part_bytes, uint64_t key)
      : file_(file), offset_(offset), part_bytes_(part_bytes), key_(key) {}

  // What the seal says.
  Content content() const;
  // Has the kernel start reading these parts from the disk.
  void prefetch(int64_t first, int64_t count) const;
  // False if the part is not as it was written. `part` is then in any state.
  bool read(int64_t index, uint8_t* part) const;

  // The writes return false if they failed. This one takes the only part.
  bool write(const uint8_t* part) const;
  // With kNoPixels, it records that the photo is not worth trying again.
  bool seal(Content content) const;

  // Gathers parts, in their order, into a few large writes.
  class Writer {
   public:
    // It works in `buffer`, which the caller keeps so that its pages need not be faulted in for each photo.
    Writer(const CacheSlot& slot, int64_t parts, std::vector<uint8_t>& buffer);
    Writer(const Writer&) = delete;
    // Frees a buffer that unusually large parts have grown.
    ~Writer();

    // Where the next part is to be made.
    uint8_t* next() { return &buffer_[used_]; }
    void add();
    // Whether all parts have been added and written.
    bool is_done() const { return added_ == parts_ && !has_failed_; }

   private:
    const CacheSlot& slot_;
    const int64_t parts_;
    int64_t added_ = 0;
    // Starts at `offset_` in the file.
    std::vector<uint8_t>& buffer_;
    int64_t offset_;
    int64_t used_ = 0;
    bool has_failed_ = false;
  };

 private:
  int64_t offset_of(int64_t part) const;
  uint64_t checksum(int64_t index, const uint8_t* part) const;
  uint64_t seal_of(Content content) const;

  const File& file_;
  int64_t offset_;
  int64_t part_bytes_;
  uint64_t key_;
};

}  // namespace traind
