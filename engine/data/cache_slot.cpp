#include "engine/data/cache_slot.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "engine/data/fingerprints.h"
#include "engine/tensor/random.h"

namespace traind {
namespace {

constexpr int64_t kCheckBytes = sizeof(uint64_t);
constexpr int64_t kPageBytes = 4096;
// Writes end at multiples of this, which lets the kernel cache them in large pages. It must fit what Renderer::bytes
// leaves beside a decoder's tables.
constexpr int64_t kWriteBytes = 128 << 10;
constexpr int64_t kKeptBytes = kWriteBytes + (24 << 10);

bool write_at(const File& file, int64_t offset, const void* bytes, int64_t count) {
  return TEMP_FAILURE_RETRY(::pwrite(file.descriptor(), bytes, count, offset)) == count;
}

}  // namespace

int64_t CacheSlot::bytes(int64_t parts, int64_t part_bytes) {
  return (kCheckBytes + parts * (part_bytes + kCheckBytes) + kPageBytes - 1) / kPageBytes * kPageBytes;
}

int64_t CacheSlot::offset_of(int64_t part) const { return offset_ + kCheckBytes + part * (part_bytes_ + kCheckBytes); }

uint64_t CacheSlot::checksum(int64_t index, const uint8_t* part) const {
  return hash_of({reinterpret_cast<const char*>(part), static_cast<size_t>(part_bytes_)}, key_ + index);
}

uint64_t CacheSlot::seal_of(Content content) const { return Random({key_, static_cast<uint64_t>(content)}).next(); }

CacheSlot::Content CacheSlot::content() const {
  uint64_t seal = 0;
  if (::pread(file_.descriptor(), &seal, kCheckBytes, offset_) != kCheckBytes) return Content::kNothing;
  if (seal == seal_of(Content::kPixels)) return Content::kPixels;
  return seal == seal_of(Content::kNoPixels) ? Content::kNoPixels : Content::kNothing;
}

void CacheSlot::prefetch(int64_t first, int64_t count) const {
  ::posix_fadvise(file_.descriptor(), offset_of(first), count * (part_bytes_ + kCheckBytes), POSIX_FADV_WILLNEED);
}

bool CacheSlot::read(int64_t index, uint8_t* part) const {
  uint64_t stored = 0;
  const std::array<iovec, 2> pieces{{{part, static_cast<size_t>(part_bytes_)}, {&stored, kCheckBytes}}};
  return ::preadv(file_.descriptor(), pieces.data(), pieces.size(), offset_of(index)) == part_bytes_ + kCheckBytes &&
         stored == checksum(index, part);
}

bool CacheSlot::write(const uint8_t* part) const {
  const uint64_t sum = checksum(0, part);
  return write_at(file_, offset_of(0), part, part_bytes_) &&
         write_at(file_, offset_of(0) + part_bytes_, &sum, kCheckBytes);
}

bool CacheSlot::seal(Content content) const {
  const uint64_t seal = seal_of(content);
  return write_at(file_, offset_, &seal, kCheckBytes);
}

CacheSlot::Writer::Writer(const CacheSlot& slot, int64_t parts, std::vector<uint8_t>& buffer)
    : slot_(slot), parts_(parts), buffer_(buffer), offset_(slot.offset_of(0)) {
  const int64_t each = slot.part_bytes_ + kCheckBytes;
  const int64_t needed = std::min(kWriteBytes + each, parts * each);
  if (std::ssize(buffer) >= needed) return;
  buffer = std::vector<uint8_t>();
  buffer.resize(needed);
}

CacheSlot::Writer::~Writer() {
  if (std::ssize(buffer_) > kKeptBytes) buffer_ = std::vector<uint8_t>();
}

void CacheSlot::Writer::add() {
  const uint64_t sum = slot_.checksum(added_++, next());
  std::memcpy(next() + slot_.part_bytes_, &sum, kCheckBytes);
  used_ += slot_.part_bytes_ + kCheckBytes;
  const int64_t bytes = added_ == parts_ ? used_ : used_ - (offset_ + used_) % kWriteBytes;
  if (bytes <= 0) return;
  has_failed_ = has_failed_ || !write_at(slot_.file_, offset_, buffer_.data(), bytes);
  offset_ += bytes;
  used_ -= bytes;
  std::memmove(buffer_.data(), buffer_.data() + bytes, used_);
}

}  // namespace traind
