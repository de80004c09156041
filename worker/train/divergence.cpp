#include "worker/train/divergence.h"

#include <xxhash.h>

namespace traind {

std::vector<int> diverged_ranks(const ProcessGroup& group, const State& state) {
  uint64_t hash = 0;
  for (const StateSpec& spec : state.table().specs()) {
    if (spec.role == StateRole::kAccumulator) continue;  // It holds a rank's own gradients.
    const std::vector<float> values = state.read(spec.name);
    hash = XXH3_64bits_withSeed(values.data(), std::span(values).size_bytes(), hash);
  }
  const std::vector<std::string> hashes = group.all_gather(std::to_string(hash));
  std::vector<int> diverged;
  for (int rank = 1; rank < group.size(); ++rank) {
    if (hashes[rank] != hashes[0]) diverged.push_back(rank);
  }
  return diverged;
}

}  // namespace traind
