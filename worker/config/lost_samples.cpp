#include "worker/config/lost_samples.h"

#include <algorithm>

namespace traind {

void check_lost_samples(const Recipe& recipe, ErrorCode code) {
  int64_t files = 0;
  int64_t samples = 0;
  for (const UsedSet& set : recipe.sets) {
    files += count_files(*set.dataset);
    samples += set.dataset->info().samples;
  }
  const int64_t accepted_without = std::min(files - samples, files / 100);
  if (recipe.skipped.count() > accepted_without + 1) recipe.skipped.check_limit(code);
}

}  // namespace traind
