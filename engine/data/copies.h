#pragma once

#include <cstdint>
#include <vector>

#include "engine/data/dataset.h"

namespace traind {

// Finds the samples whose stored inputs are the same bytes. Only those of equal size are read. Where that would be over
// 50,000, each is compared within its class alone: a copy in another class cannot raise a score.
//
// The samples are numbered through all the sets. Each one's entry is its next copy, in a ring; or itself.
std::vector<int32_t> find_copies(const std::vector<const Dataset*>& sets, int threads);

// The same for one set, in whose rings the samples of a group are joined too.
std::vector<int32_t> find_companions(const Dataset& dataset, int threads);

// A sample of `train` and one of `validation` that are in one group, by their indices in their sets.
std::optional<std::pair<int64_t, int64_t>> find_shared_group(const Subset& train, const Subset& validation);

// How many samples of `validation` are in `train` too, themselves or as copies.
int64_t count_in_both(const Subset& train, const Subset& validation, int threads);

// The most that these, or a split, hold for each sample while they run.
inline constexpr int64_t kComparingBytesPerSample = 24;

}  // namespace traind
