#include "worker/train/hash_ahead.h"

#include <algorithm>

#include "engine/data/photo_set.h"

namespace traind {

void hash_ahead(std::span<const UsedSet> sets, Reporter& reporter) {
  constexpr int64_t kLeastBytesPerFile = 16 << 10;
  int64_t bytes_left = 256 << 20;
  for (const UsedSet& set : sets) {
    if (set.is_remote()) continue;
    const Fingerprints& fingerprints = set.dataset->fingerprints();
    for (int64_t chunk = 0; chunk < fingerprints.size() && !reporter.suspend_requested(); ++chunk) {
      const Fingerprint known = fingerprints.get(chunk);
      if (known.hash != 0 || known.stamp == Stamp()) continue;
      bytes_left -= std::max(known.stamp.bytes, kLeastBytesPerFile);
      if (bytes_left < 0) return;
      damage_in({}, [&] { set.dataset->check_unchanged(chunk, known.stamp); });  // Reading it will report that.
      reporter.count_batch();
    }
  }
}

}  // namespace traind
