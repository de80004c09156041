#pragma once

// Telling whether stored data is still what it was, without reading it more than once.

#include <sys/stat.h>

#include <cstdint>
#include <mutex>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace traind {

// What the file system says of some stored data.
struct Stamp {
  int64_t bytes = 0;
  // Moves with every write, even if the modification time is put back. It may also move without one.
  uint64_t version = 0;

  bool operator==(const Stamp&) const = default;
};

Stamp stamp_of(const struct stat& status);
Stamp stamp_of(const File& file);
// For data that lies in two files.
Stamp combined(Stamp one, Stamp other);

// XXH3. Passing one hash as the next one's seed gives a hash of both.
uint64_t hash_of(std::string_view bytes, uint64_t seed = 0);
uint64_t hash_of(const File& file, int64_t offset, int64_t bytes, uint64_t seed = 0);
inline uint64_t hash_of(const File& file) { return hash_of(file, 0, file.size()); }

// How much of a sample is read to tell it from others: nothing, a few KiB, or all.
enum class Effort { kSize, kProbe, kWhole };

// A Dataset::copy_key for a sample whose input is this part of a file.
uint64_t copy_key_of(const File& file, int64_t offset, int64_t bytes, Effort effort);

struct Fingerprint {
  Stamp stamp;
  // Of the content that had this stamp. 0 until that has been read.
  uint64_t hash = 0;
};

// One for each chunk of a data set. Thread-safe.
class Fingerprints {
 public:
  // Forgets all, and makes room for this many.
  void reset(int64_t chunks);
  // Keeps the first of them.
  void truncate(int64_t chunks);

  int64_t size() const;
  int64_t bytes() const { return size() * int64_t{sizeof(Fingerprint)}; }
  Fingerprint get(int64_t chunk) const;
  void set(int64_t chunk, const Fingerprint& fingerprint);

 private:
  mutable std::mutex mutex_;
  std::vector<Fingerprint> all_;
};

}  // namespace traind
