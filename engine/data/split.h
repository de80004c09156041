#pragma once

// Choosing the samples of a set to validate on. A choice has a flag for each sample, set if it is held out.

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "engine/data/dataset.h"

namespace traind {

struct Split {
  Split(const std::shared_ptr<const Dataset>& dataset, const std::vector<bool>& is_held_out);

  Subset kept;
  Subset held_out;
};

struct SplitOptions {
  double fraction = 0;
  uint64_t seed = 0;
  int threads = 1;
  // Whether a sample must stay in training. It is asked only about those that would be held out. May be null.
  std::function<bool(int64_t)> must_train;
};

// Ranks each class's samples by a hash of their names, and holds out the first: the nearest whole number to `fraction`.
// A class of two or more gives at least one, and every class keeps one. Copies go together or stay together, so fewer
// may be held out, or none.
std::vector<bool> hold_out_by_name(const Dataset& dataset, const SplitOptions& options);

// Holds out the nearest whole number of samples to `fraction`, and at least one, by their positions alone.
std::vector<bool> hold_out_by_position(int64_t samples, double fraction, uint64_t seed);

// Holds out the samples of these names, as escaped_utf8 writes them. Refuses a name that no sample has.
std::vector<bool> hold_out_listed(const Dataset& dataset, std::vector<std::string_view> names);

}  // namespace traind
