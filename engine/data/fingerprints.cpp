#include "engine/data/fingerprints.h"

#include <sys/stat.h>
#include <xxhash.h>
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // The same hashes, with the widest vectors that the processor has.
#endif

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "engine/tensor/random.h"

namespace traind {

Stamp stamp_of(const struct stat& status) {
  const auto nanoseconds = [](timespec time) {
    return static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec;
  };
  return {status.st_size, Random({status.st_ino, nanoseconds(status.st_ctim), nanoseconds(status.st_mtim)}).next()};
}

Stamp stamp_of(const File& file) {
  if (const auto& contents = file.contents()) return {contents->size(), contents->version()};
  struct stat status{};
  if (::fstat(file.descriptor(), &status) != 0) {
    fail(ErrorCode::kInternal, "cannot read {}: {}", file.path().string(), std::generic_category().message(errno));
  }
  return stamp_of(status);
}

Stamp combined(Stamp one, Stamp other) {
  return {one.bytes + other.bytes, Random({one.version, other.version}).next()};
}

uint64_t hash_of(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

// Checkpoints store these hashes, so the size of a block must stay.
uint64_t hash_of(const File& file, int64_t offset, int64_t bytes, uint64_t seed) {
  std::array<char, 32 << 10> block;
  for (const int64_t end = offset + bytes; offset < end; offset += std::ssize(block)) {
    const std::span part = std::span(block).first(std::min(std::ssize(block), end - offset));
    file.read_at(offset, std::as_writable_bytes(part));
    seed = hash_of({part.data(), part.size()}, seed);
  }
  return seed;
}

uint64_t copy_key_of(const File& file, int64_t offset, int64_t bytes, Effort effort) {
  constexpr int64_t kProbeBytes = 4096;
  if (effort == Effort::kSize) return bytes;
  // Files often start and end alike, so a probe reads the middle.
  const int64_t count = effort == Effort::kProbe ? std::min(bytes, kProbeBytes) : bytes;
  return hash_of(file, offset + (bytes - count) / 2, count, bytes);
}

void Fingerprints::reset(int64_t chunks) {
  const std::scoped_lock lock(mutex_);
  all_ = std::vector<Fingerprint>(chunks);
}

void Fingerprints::truncate(int64_t chunks) {
  const std::scoped_lock lock(mutex_);
  all_.resize(chunks);
}

int64_t Fingerprints::size() const {
  const std::scoped_lock lock(mutex_);
  return std::ssize(all_);
}

Fingerprint Fingerprints::get(int64_t chunk) const {
  const std::scoped_lock lock(mutex_);
  return all_.at(chunk);
}

void Fingerprints::set(int64_t chunk, const Fingerprint& fingerprint) {
  const std::scoped_lock lock(mutex_);
  all_.at(chunk) = fingerprint;
}

}  // namespace traind
