#pragma once

#include <array>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "engine/collectives/ranks.h"

namespace traind {

class State;

// What a job's ranks settle among themselves, beside the sums of a step. All must make the same calls in the same
// order, and each call waits for the others. A worker that is alone is a team of one, and waits for nothing.
class Team {
 public:
  using Texts = std::map<std::string, std::string>;

  Team() = default;
  // `ranks` must outlive this.
  explicit Team(Ranks& ranks) : ranks_(&ranks) {}

  // Null if it is alone.
  Ranks* ranks() const { return ranks_; }
  int rank() const { return ranks_ ? ranks_->rank() : 0; }
  int size() const { return ranks_ ? ranks_->count() : 1; }
  // The first rank speaks for the job, and writes its checkpoints.
  bool leads() const { return rank() == 0; }

  // For each flag, whether any rank has set it. Quick enough for every step.
  template <typename... Flags>
  std::array<bool, sizeof...(Flags)> any(Flags... flags) const {
    std::array votes{static_cast<float>(flags)...};
    if (ranks_) ranks_->sum(votes);
    return std::apply([](auto... count) { return std::array{count > 0 ...}; }, votes);
  }

  // Replaces each value by its sum over the ranks. All get the same bits.
  void add_up(std::span<double> values) const;
  // All ranks' entries. Where two have the same key, the lower rank's.
  Texts pool(const Texts& own) const;
  // The ranks whose state is not the first one's, to the bit.
  std::vector<int> strays(const State& state) const;

 private:
  std::vector<std::string> gather(const std::string& own) const;

  Ranks* ranks_ = nullptr;
};

}  // namespace traind
