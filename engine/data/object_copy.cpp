#include "engine/data/object_copy.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "engine/data/fingerprints.h"
#include "engine/tensor/random.h"

namespace traind {

// The head's and then the tail's follow a part's bytes.
struct ObjectCopy::Check {
  uint64_t length = 0;
  uint64_t sum = 0;
};

namespace {

constexpr int kHead = 0;
constexpr int kTail = 1;
constexpr int64_t kCheckBytes = 16;
constexpr int64_t kStride = ObjectCopy::kPartBytes + 2 * kCheckBytes;

bool write_at(const File& file, int64_t offset, const void* bytes, int64_t count) {
  return TEMP_FAILURE_RETRY(::pwrite(file.descriptor(), bytes, count, offset)) == count;
}

}  // namespace

int64_t ObjectCopy::file_bytes(int64_t object_bytes) {
  return object_bytes + (object_bytes + kPartBytes - 1) / kPartBytes * 2 * kCheckBytes;
}

int64_t ObjectCopy::size_of(int64_t index) const { return std::min(kPartBytes, object_bytes_ - index * kPartBytes); }

ObjectCopy::Check ObjectCopy::check_of(int64_t index, int end, std::span<const std::byte> bytes) const {
  const uint64_t seed = Random({key_, static_cast<uint64_t>(index), static_cast<uint64_t>(end)}).next();
  return {bytes.size(), hash_of({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, seed)};
}

void ObjectCopy::prefetch(int64_t offset, int64_t bytes) const {
  const int64_t first = offset / kPartBytes;
  const int64_t parts = (offset + bytes - 1) / kPartBytes - first + 1;
  if (parts > 1) ::posix_fadvise(file_.descriptor(), first * kStride, parts * kStride, POSIX_FADV_WILLNEED);
}

void ObjectCopy::read(int64_t index, Part& part) const {
  static_assert(sizeof(Check) == kCheckBytes && sizeof(part.bytes) == kStride);
  part.index = index;
  part.size = part.tail_start = size_of(index);
  part.head_end = 0;
  const int64_t stored = part.size + 2 * kCheckBytes;
  if (TEMP_FAILURE_RETRY(::pread(file_.descriptor(), part.bytes.data(), stored, index * kStride)) != stored) return;
  const std::span<const std::byte> bytes = std::span(part.bytes).first(part.size);
  const auto length_of = [&](int end) -> int64_t {
    Check check;
    std::memcpy(&check, &part.bytes[part.size + end * kCheckBytes], kCheckBytes);
    if (check.length == 0 || check.length > bytes.size()) return 0;
    const std::span piece = end == kHead ? bytes.first(check.length) : bytes.last(check.length);
    return check_of(index, end, piece).sum == check.sum ? std::ssize(piece) : 0;
  };
  part.head_end = length_of(kHead);
  if (part.head_end < part.size) part.tail_start -= length_of(kTail);
  if (part.head_end >= part.tail_start) part.head_end = part.tail_start = part.size;
}

bool ObjectCopy::write(int64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const int64_t index = offset / kPartBytes;
    const int64_t start = offset % kPartBytes;
    const std::span piece = bytes.first(std::min(size_of(index) - start, std::ssize(bytes)));
    if (!(std::ssize(piece) == size_of(index) ? write_whole(index, piece) : extend(index, start, piece))) return false;
    offset += std::ssize(piece);
    bytes = bytes.subspan(piece.size());
  }
  return true;
}

bool ObjectCopy::write_whole(int64_t index, std::span<const std::byte> bytes) const {
  std::array checks{check_of(index, kHead, bytes), Check()};
  const std::array<iovec, 2> pieces{
      {{const_cast<std::byte*>(bytes.data()), bytes.size()}, {checks.data(), sizeof(checks)}}};
  return TEMP_FAILURE_RETRY(::pwritev(file_.descriptor(), pieces.data(), pieces.size(), index * kStride)) ==
         std::ssize(bytes) + 2 * kCheckBytes;
}

// It writes only the new bytes and one check, as the reader of the neighbouring range may be writing the other end.
bool ObjectCopy::extend(int64_t index, int64_t start, std::span<const std::byte> bytes) const {
  Part part;
  read(index, part);
  const int64_t stop = start + std::ssize(bytes);
  const bool extends_head = start <= part.head_end && stop > part.head_end;
  const bool extends_tail = stop >= part.tail_start && start < part.tail_start && part.head_end < part.size;
  if (!extends_head && !extends_tail) return true;
  std::ranges::copy(bytes, part.bytes.begin() + start);
  const std::span<const std::byte> all = std::span(part.bytes).first(part.size);
  const int end = extends_head ? kHead : kTail;
  const Check check = check_of(index, end, extends_head ? all.first(stop) : all.subspan(start));
  return write_at(file_, index * kStride + start, bytes.data(), std::ssize(bytes)) &&
         write_at(file_, index * kStride + part.size + end * kCheckBytes, &check, kCheckBytes);
}

}  // namespace traind
