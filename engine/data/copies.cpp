#include "engine/data/copies.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "engine/data/parallel.h"

namespace traind {
namespace {

constexpr int64_t kMostReadAcrossClasses = 50'000;

struct Candidate {
  uint64_t key;
  int32_t number;

  auto operator<=>(const Candidate&) const = default;
};

// Sorts them by key, and keeps those that share theirs.
void keep_alike(std::vector<Candidate>& candidates) {
  std::ranges::sort(candidates);
  size_t kept = 0;
  for (size_t i = 0; i < candidates.size(); ++i) {
    const Candidate one = candidates[i];
    const bool like_last = kept > 0 && candidates[kept - 1].key == one.key;
    if (like_last || (i + 1 < candidates.size() && candidates[i + 1].key == one.key)) candidates[kept++] = one;
  }
  candidates.resize(kept);
}

}  // namespace

std::vector<int32_t> find_copies(const std::vector<const Dataset*>& sets, int threads) {
  int64_t samples = 0;
  for (const Dataset* set : sets) samples += set->info().samples;
  if (samples > INT32_MAX) refuse("the sets have {} samples together, and the limit is {}", samples, INT32_MAX);
  std::vector<Candidate> candidates(samples);
  for (int32_t number = 0; number < samples; ++number) candidates[number] = {0, number};

  const auto refine = [&](int readers, const auto& key_of) {
    for_each_index(std::ssize(candidates), readers, [&](int64_t position) {
      Candidate& one = candidates[position];
      int64_t index = one.number;
      auto set = sets.begin();
      while (index >= (*set)->info().samples) index -= (*set++)->info().samples;
      try {
        one.key = Random({one.key, static_cast<uint64_t>(key_of(**set, index))}).next();
      } catch (const Error& error) {
        if (error.code() != ErrorCode::kDataLoss) throw;
        one.key = one.number;  // It will be skipped, so it is like no other.
      }
    });
    keep_alike(candidates);
  };
  refine(1, [](const Dataset& set, int64_t index) { return set.copy_key(index, Effort::kSize); });
  if (std::ssize(candidates) > kMostReadAcrossClasses) {
    refine(1, [](const Dataset& set, int64_t index) { return set.class_of(index); });
  }
  for (const Effort effort : {Effort::kProbe, Effort::kWhole}) {
    std::ranges::sort(candidates, {}, &Candidate::number);  // A disk reads fastest in order.
    refine(threads, [effort](const Dataset& set, int64_t index) { return set.copy_key(index, effort); });
  }

  std::vector<int32_t> next(samples);
  std::iota(next.begin(), next.end(), 0);
  for (size_t i = 1; i < candidates.size(); ++i) {
    if (candidates[i].key == candidates[i - 1].key)
      std::swap(next[candidates[i].number], next[candidates[i - 1].number]);
  }
  return next;
}

int64_t count_in_both(const Subset& train, const Subset& validation, int threads) {
  std::vector sets{&train.dataset()};
  if (&validation.dataset() != sets[0]) sets.push_back(&validation.dataset());
  const std::vector<int32_t> next = find_copies(sets, threads);
  std::vector<bool> is_trained(next.size());
  for (int64_t position = 0; position < train.size(); ++position) {
    for (int64_t copy = train[position]; !is_trained[copy]; copy = next[copy]) is_trained[copy] = true;
  }
  const int64_t first = std::ssize(next) - validation.dataset().info().samples;
  int64_t count = 0;
  for (int64_t position = 0; position < validation.size(); ++position)
    count += is_trained[first + validation[position]] ? 1 : 0;
  return count;
}

}  // namespace traind
