#include "engine/data/dataset.h"

#include <fmt/format.h>

#include "base/error.h"

namespace traind {

void Dataset::check_unchanged(int64_t chunk, Stamp now) const {
  const Fingerprint known = fingerprints_.get(chunk);
  if (known.hash != 0 && known.stamp == now) return;
  const uint64_t hash = hash_chunk(chunk);
  if (known.hash != 0 && hash != known.hash) {
    const std::string first = name(chunk * info_.samples_per_chunk);
    fail(ErrorCode::kFailedPrecondition,
         "the data has changed since the job read it: {}{:?} was edited; put it back, or submit a new job with "
         "resume_from",
         info_.samples_per_chunk == 1 ? "the sample " : "a sample at or after ", first);
  }
  fingerprints_.set(chunk, {now, hash});
}

Subset::Subset(std::shared_ptr<const Dataset> dataset, std::vector<int32_t> indices)
    : dataset_(std::move(dataset)), indices_(std::make_shared<const std::vector<int32_t>>(std::move(indices))) {}

}  // namespace traind
