#include "engine/data/dataset.h"

#include <fmt/format.h>

#include "base/error.h"

namespace traind {

void Dataset::read_targets(int64_t index, const Sample& sample) const {
  for (int32_t& label : sample.view<int32_t>(fields::kLabel)) label = class_of(index);
}

std::vector<int32_t> Dataset::tags_of(int64_t index) const {
  std::vector<float> flags(info_.outputs);
  read_targets(index, Sample().add(fields::kTags, std::span(flags)));
  std::vector<int32_t> tags;
  for (int32_t tag = 0; tag < info_.outputs; ++tag) {
    if (flags[tag] > 0) tags.push_back(tag);
  }
  return tags;
}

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
