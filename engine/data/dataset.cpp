#include "engine/data/dataset.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <string_view>
#include <unordered_set>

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

Subset::Split Subset::split(const std::shared_ptr<const Dataset>& dataset, double fraction, uint64_t seed) {
  const int64_t samples = dataset->info().samples;
  const int64_t wanted = std::clamp<int64_t>(std::llround(samples * fraction), 1, samples);
  std::vector<int32_t> kept;
  std::vector<int32_t> held_out;
  kept.reserve(samples - wanted);
  held_out.reserve(wanted);
  // Selection sampling: every subset of that size is equally likely, and both parts stay in order.
  Random random({seed});
  for (int32_t index = 0; index < samples; ++index) {
    (random.below(samples - index) < wanted - std::ssize(held_out) ? held_out : kept).push_back(index);
  }
  return {{dataset, std::move(kept)}, {dataset, std::move(held_out)}};
}

Subset::Split Subset::split(const std::shared_ptr<const Dataset>& dataset, std::span<const std::string> names) {
  const std::unordered_set<std::string_view> wanted(names.begin(), names.end());
  std::unordered_set<std::string_view> missing = wanted;
  std::vector<int32_t> kept;
  std::vector<int32_t> held_out;
  for (int32_t index = 0; index < dataset->info().samples; ++index) {
    const std::string name = dataset->name(index);
    (wanted.contains(name) ? held_out : kept).push_back(index);
    missing.erase(name);
  }
  for (const std::string& name : names) {
    if (!missing.contains(name)) continue;
    refuse(R"(no sample is named "{}"; the {} samples have names such as "{}")", name, dataset->info().samples,
           dataset->name(0));
  }
  kept.shrink_to_fit();
  held_out.shrink_to_fit();
  return {{dataset, std::move(kept)}, {dataset, std::move(held_out)}};
}

void store_label(int32_t label, std::span<std::byte> target) { view_as<int32_t>(target).front() = label; }

}  // namespace traind
